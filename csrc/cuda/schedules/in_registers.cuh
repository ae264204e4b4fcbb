// A row that its threads keep in registers: one read and one exponential for each entry.
#pragma once

#include "cuda/device/reduce.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/streams.cuh"

namespace jax_softmax::cuda {

// A thread's share of a row: packs threadIdx.x, threadIdx.x + blockDim.x, ... and a loose entry.
struct RowShare {
  unsigned step;  // Elements from one column to the next.
  int head;
  int packs;         // The whole team's.
  int loose_column;  // Negative for none.
  bool writes;       // False for threads that only keep their warp company.
};

// Who holds a row, and where it comes from.
enum class Team {
  kFromGlobal,  // blockDim.x threads: a power of two up to a warp, or else the whole block.
  kFromShared,  // The same, up to a warp.
  kOneThread,   // From shared memory, in Phase::kWhole.
};

struct RowIsWhole {
  template <class S>
  __device__ S operator()(const S& summary) const {
    return summary;
  }
};

// Every thread has at least kSureSlots packs. Where the team has only a part of the row,
// `merge_parts` turns its summary into the row's.
template <int kSureSlots, int kSlots, Team kTeam, class Op, class Format,
          class MergeParts = RowIsWhole>
__device__ __forceinline__ void run_in_registers(const typename Format::Params& params,
                                                 int64_t row_number,
                                                 const Streams<Op, Format>& streams,
                                                 const RowShare& share,
                                                 MergeParts merge_parts = {}) {
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const Row<Op, Format> row(params, row_number);
  constexpr bool kAlone = kTeam == Team::kOneThread, kInSharedMemory = kTeam != Team::kFromGlobal;
  const int lane = kAlone ? 0 : threadIdx.x, lanes = kAlone ? 1 : blockDim.x;
  const Phase phase = kAlone ? Phase::kWhole : rows.phase;

  const auto first =
      (streams + (share.head + lane * N) * share.step).template pinned<kInSharedMemory>();
  InputBits bits[kSlots + 1];
  uint2 masks[kSlots + 1];
  Pack<Op, N> packs[kSlots];
  Pack<Op, 1> loose;
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int index = lane + slot * lanes;
      if (slot >= kSureSlots && index >= share.packs) continue;
      visit(packs[slot], slot, share.head + index * N, first + slot * (lanes * N * share.step));
    }
    if (share.loose_column < 0) return;
    visit(loose, kSlots, share.loose_column, streams + static_cast<unsigned>(share.loose_column));
  };

  for_each_pack([&](auto& pack, int slot, int column, const auto& place) {
    constexpr int kSize = std::decay_t<decltype(pack)>::kSize;
    if (row.reaches(column)) bits[slot] = place.template load<kSize>();
    masks[slot] = row.template load_mask<kSize>(params, column);
  });
  float peak = -FLT_MAX;
  for_each_pack([&](auto& pack, int slot, int column, const auto& place) {
    constexpr int kSize = std::decay_t<decltype(pack)>::kSize;
    pack = row.complete(params, place.template unpack<kSize>(bits[slot]), masks[slot], column);
    peak = pack.peak(peak);
  });
  auto own = SummaryOf<Op>::up_to(peak);
  for_each_pack([&](auto& pack, int, int, const auto&) { pack.add_to(own); });

  const auto summary = phase == Phase::kFinish ? given_summary<Op>(rows, row_number)
                                               : merge_parts(!kInSharedMemory && lanes > kWarpSize
                                                                 ? merge_block(own, lane, lanes)
                                                                 : merge_lanes(own, lanes));
  // The results replace what idle threads were reading.
  if (kTeam == Team::kFromShared) __syncwarp();
  if (!share.writes) return;
  if (phase == Phase::kSummarise) {
    if (lane == 0) write_summary(rows.summary, row_number, summary);
    return;
  }
  const auto finish = make_finish<Op>(rows, row_number, summary, own.max);
  for_each_pack([&](auto& pack, int, int, const auto& place) { place.write(pack, finish); });
}

}  // namespace jax_softmax::cuda
