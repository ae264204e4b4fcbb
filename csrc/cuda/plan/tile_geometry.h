// The sizes that follow from a plan for the columns schedules.
#pragma once

#include <numeric>

#include "cuda/plan/geometry.h"

namespace jax_softmax::cuda {

// One block's part of one tile.
struct TilePlace {
  int64_t outer, first_across, first_line, lines;
  int rows, part;
};

// The columns schedules see a [width, inner] slab as `width` lines of `inner` entries, so that each
// row has one entry in each line. A tile is `tile_rows` neighbouring rows. Its lines are cut into
// parts, one for each block, and a part goes through shared memory in one or more rounds.
//
// By pack, `inner` need not be whole packs. Lines then start at various places within a pack, and a
// tile takes one of two forms:
// - If the lanes span a whole number of lines, the tile is as wide as the slab, and a part is one
//   run of memory. The kernel folds that many lines into one, which is whole packs.
// - Otherwise a tile has fewer rows than its lanes have entries, so that any line fits in them.
struct TileGeometry {
  int tile_rows, parts;
  int tile_step;  // Rows from one tile to the next. Fewer than tile_rows if they overlap.
  bool is_one_run = false;
  int folded_lines = 1;
  int64_t line_step;  // Entries from one line to the next in the array, once they are folded.
  int64_t tiles_across, part_lines;
  int round_lines, rounds;
  Divisor by_parts, by_tiles_across;
  bool in_cluster;

  // Shared memory has the arrays, then a table of summaries through which threads merge, and then
  // what a cluster's blocks show each other.
  SharedArrays layout;
  int pitch;              // Entries from one line to the next there.
  int lines_in_warp = 1;  // By pack: how many lines' threads merge within a warp, before the table.
  int table_offset;       // In bytes.
  int table_size;         // In summaries.
  int table_pitch;        // From one line's summaries to the next. A skewed line needs more room.
  int shared_bytes;

  TileGeometry(const Rows& rows, const Plan& plan)
      : parts(plan.parts),
        by_parts(parts),
        in_cluster(meeting_of(rows, plan) == Meeting::kCluster) {
    cut_across(rows, plan);
    // The parts of one run all have the same skew.
    part_lines = round_up<int64_t>(ceil_div<int64_t>(rows.width, parts), folded_lines);
    round_lines = std::min<int64_t>(
        part_lines, int64_t{plan.slots} * (plan.threads / plan.lanes) * folded_lines);
    rounds = ceil_div<int64_t>(part_lines, round_lines);
    lay_out(rows, plan);
  }

  // Of the part's lines, those in which a pack that starts `across` entries in has anything.
  JS_INLINE int lines_with_pack(const TilePlace& tile, int across) const {
    if (!is_one_run) return across < tile.rows ? tile.lines : 0;
    const int entries = static_cast<int>(tile.lines) * tile_rows;
    return entries > 0 && across < entries ? ceil_div<unsigned>(entries - across, line_step) : 0;
  }

  JS_INLINE TilePlace place_of(const Rows& rows, int64_t item) const {
    const auto at_most = [](int64_t value, int64_t most) { return value < most ? value : most; };
    const auto split_off = [&](const Divisor& by_count, int64_t count) {
      const int64_t whole = item;
      item = by_count.divide(whole);
      return whole - item * count;
    };
    // A cluster's blocks must be neighbours. Otherwise neighbouring tiles are, so that they write
    // the two pieces of a sector while L2 still holds it.
    int part = in_cluster ? split_off(by_parts, parts) : 0;
    const int64_t first_across = split_off(by_tiles_across, tiles_across) * tile_step;
    if (!in_cluster) part = split_off(by_parts, parts);
    const int64_t outer = item;
    const int64_t first_line = at_most(part * part_lines, rows.width);
    return {outer,
            first_across,
            first_line,
            at_most(rows.width - first_line, part_lines),
            static_cast<int>(at_most(rows.inner - first_across, tile_rows)),
            part};
  }

 private:
  void cut_across(const Rows& rows, const Plan& plan) {
    const int lane_entries = plan.lanes * plan.pack;
    const int most_skew = plan.pack - std::gcd<int64_t>(rows.inner, plan.pack);
    is_one_run = most_skew > 0 && lane_entries % rows.inner == 0;
    if (is_one_run) folded_lines = lane_entries / rows.inner;
    line_step = rows.inner * folded_lines;
    tile_rows = std::min<int64_t>(rows.inner, lane_entries - (is_one_run ? 0 : most_skew));
    tile_step = plan.overlaps && tile_rows < rows.inner ? lane_entries - 2 * plan.pack : tile_rows;
    tiles_across = 1 + ceil_div<int64_t>(rows.inner - tile_rows, tile_step);
    by_tiles_across = Divisor(tiles_across);

    pitch = plan.pack > 1 && !is_one_run ? lane_entries : tile_rows;
    // By entry, lines keep their alignment. The packs at their ends must then not overlap.
    if (plan.pack == 1 && tiles_across > 1 && rows.inner % kLargestPack) {
      pitch += kLargestPack + rows.inner % kLargestPack;
    }
    const bool has_one_skew = most_skew == 0 || is_one_run;
    table_pitch = plan.lanes * plan.pack + (has_one_skew ? 0 : plan.pack);
    if (plan.pack > 1 && has_one_skew && kWarpSize % plan.lanes == 0 &&
        plan.threads % kWarpSize == 0) {
      lines_in_warp = kWarpSize / plan.lanes;
    }
  }

  void lay_out(const Rows& rows, const Plan& plan) {
    if (plan.pack == 1 || rows.phase == Phase::kWhole) {
      const int ends = plan.pack == 1 || is_one_run ? 2 * kLargestPack : 0;
      layout = {rows, round_lines * pitch + ends, true};
    }
    const int copies = plan.threads / plan.lanes / lines_in_warp;
    const bool shares_rows = rows.phase != Phase::kFinish && (copies > 1 || is_one_run);
    table_size = shares_rows || in_cluster ? copies * table_pitch : 0;
    table_offset = layout.bytes + kLargestPack * sizeof(float);
    const int words = (table_size + (in_cluster ? tile_rows : 0)) * facts_of(rows.op).fields;
    shared_bytes = table_offset + words * sizeof(float);
  }
};

}  // namespace jax_softmax::cuda
