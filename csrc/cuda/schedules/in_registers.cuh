// A row that its threads keep in registers: one read and one exponential for each entry.
#pragma once

#include "cuda/device/reduce.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/streams.cuh"

namespace jax_softmax::cuda {

// A thread's share of a row: packs threadIdx.x, threadIdx.x + blockDim.x, ... and a loose entry.
struct RowShare {
  int step;  // Elements from one column to the next.
  int head;
  int packs;         // The whole row's. 0 for threads that only keep the warp company.
  int loose_column;  // Negative for none.
};

// The blockDim.x threads of the row are a power of two up to a warp, or else the whole block.
template <int kSlots, bool kMayFillBlock, class Op, class Format>
__device__ __forceinline__ void run_in_registers(const typename Format::Params& params,
                                                 int64_t row_number,
                                                 const Streams<Op, Format>& streams,
                                                 const RowShare& share) {
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const Row<Op, Format> row(params, row_number);
  const int lane = threadIdx.x, lanes = blockDim.x;

  InputBits bits[kSlots + 1];
  uint2 masks[kSlots + 1];
  Pack<Op, N> packs[kSlots];
  Pack<Op, 1> loose;
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int index = lane + slot * lanes;
      if (index < share.packs) visit(packs[slot], slot, share.head + index * N);
    }
    if (share.loose_column >= 0) visit(loose, kSlots, share.loose_column);
  };

  for_each_pack([&](auto& pack, int slot, int column) {
    constexpr int kSize = std::decay_t<decltype(pack)>::kSize;
    if (row.reaches(column)) bits[slot] = (streams + column * share.step).template load<kSize>();
    masks[slot] = row.template load_mask<kSize>(params, column);
  });
  float peak = -FLT_MAX;
  for_each_pack([&](auto& pack, int slot, int column) {
    constexpr int kSize = std::decay_t<decltype(pack)>::kSize;
    pack = row.complete(params, streams.template unpack<kSize>(bits[slot]), masks[slot], column);
    peak = pack.peak(peak);
  });
  auto own = SummaryOf<Op>::up_to(peak);
  for_each_pack([&](auto& pack, int, int) { pack.add_to(own); });

  const auto summary = rows.phase == Phase::kFinish       ? given_summary<Op>(rows, row_number)
                       : kMayFillBlock && lanes > kWarpSize ? merge_block(own, lane, lanes)
                                                          : merge_lanes(own, lanes);
  if (rows.phase == Phase::kSummarise) {
    if (lane == 0 && (share.packs > 0 || share.loose_column >= 0)) {
      write_summary(rows.summary, row_number, summary);
    }
    return;
  }
  const auto finish = make_finish<Op>(rows, row_number, summary, own.max);
  for_each_pack(
      [&](auto& pack, int, int column) { (streams + column * share.step).write(pack, finish); });
}

}  // namespace jax_softmax::cuda
