// The sizes that follow from a plan for the span schedule.
#pragma once

#include "cuda/plan/geometry.h"

namespace jax_softmax::cuda {

// One block's rows.
struct SpanPlace {
  int64_t first_row, first_entry;
  int rows;
};

// A block takes whole [width, inner] slabs, which are one run of memory. Of a slab that is too
// large for that, it takes a tile of neighbouring rows, which is a run in each of `width` lines.
struct SpanGeometry {
  int slabs, tile_rows;
  int64_t tiles_across;
  Divisor by_tiles_across;

  // In shared memory, in entries.
  int pitch;                   // From one entry of a row to the next.
  int row_step;                // From one row to the next.
  int slab_gap = 0;            // What comes on top of that from one slab to the next,
  uint32_t slabs_per_row = 0;  // and 1 / inner with 32 bits after the point, rounded up.
  int spread = 1;              // Rows from that of one team of lanes to that of the next.
  SharedArrays layout;

  SpanGeometry(const Rows& rows, const Plan& plan)
      : slabs(plan.slabs),
        tile_rows(plan.tile_rows ? plan.tile_rows : rows.inner),
        tiles_across(ceil_div<int64_t>(rows.inner, tile_rows)),
        by_tiles_across(tiles_across),
        pitch(tile_rows),
        row_step(rows.inner == 1 ? rows.width : 1) {
    const int size = size_of(rows.inputs[0].dtype);
    if (tiles_across > 1) {
      choose_pitch(rows.inner, plan.lanes, size);
    } else if (rows.inner > 1) {
      slab_gap = (rows.width - 1) * rows.inner;
      slabs_per_row = UINT32_MAX / rows.inner + 1;
    } else {
      // Rows of nearly 128 bytes start in the same bank. Those that are some way apart do not.
      const int turns = slabs / (plan.threads / plan.lanes);
      if (turns > 1 && turns * (plan.threads / plan.lanes) == slabs &&
          bank_conflicts(turns * row_step, 1, plan.lanes, size) <
              bank_conflicts(row_step, 1, plan.lanes, size)) {
        spread = turns;
      }
    }
    layout = {rows, slabs * static_cast<int>(rows.width) * pitch + 2 * kLargestPack, true};
  }

  JS_INLINE SpanPlace place_of(const Rows& rows, unsigned block) const {
    const auto at_most = [](int64_t value, int most) { return value < most ? int(value) : most; };
    const unsigned width = rows.width;
    if (tiles_across == 1) {
      const int count = slabs * tile_rows;
      const int64_t first_row = int64_t{block} * count;
      return {first_row, first_row * width, at_most(rows.count() - first_row, count)};
    }
    const unsigned slab = by_tiles_across.divide(block);
    const int64_t across = int64_t{block - slab * static_cast<unsigned>(tiles_across)} * tile_rows;
    const int64_t before = slab * rows.inner;
    return {before + across, before * width + across, at_most(rows.inner - across, tile_rows)};
  }

 private:
  // Lines keep their skew, and the packs at their ends must not overlap. Within that, the pitch
  // spreads the lines that a warp reads over the banks.
  void choose_pitch(int64_t inner, int lanes, int size) {
    const int skew = inner % kLargestPack;
    const int least = round_up(tile_rows, kLargestPack) + (skew ? kLargestPack + skew : 0);
    pitch = least;
    for (int other = least; other * size < least * size + kLineBytes; other += kLargestPack) {
      if (bank_conflicts(1, other, lanes, size) < bank_conflicts(1, pitch, lanes, size))
        pitch = other;
    }
  }

  // The most words that one bank serves when each team of a warp reads the start of its row.
  static int bank_conflicts(int team_step, int lane_step, int lanes, int size) {
    int words[kWarpSize], words_in_bank[kWarpSize] = {};
    for (int thread = 0; thread < kWarpSize; ++thread) {
      words[thread] = (thread / lanes * team_step + thread % lanes * lane_step) * size / 4;
      // Only a neighbour, in the team or across teams, can be in the same word.
      const auto is_shared = [&](int back) {
        return thread >= back && words[thread - back] == words[thread];
      };
      words_in_bank[words[thread] % kWarpSize] += !is_shared(1) && !is_shared(lanes);
    }
    return *std::max_element(words_in_bank, words_in_bank + kWarpSize);
  }
};

}  // namespace jax_softmax::cuda
