// Merges summaries between the threads of one block. Every order is fixed, so the bits are too.
#pragma once

#include "cuda/device/math.cuh"

namespace jax_softmax::cuda {

inline constexpr int kWarpSize = 32;

__device__ __forceinline__ float from_lane_xor(float value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// Merges the lanes whose numbers differ only in the bits from `stride` up to `lanes`, both powers
// of two. Agreeing on the maximum first needs one exponential, not one a step.
template <class M, unsigned kFields>
__device__ __forceinline__ Summary<M, kFields> merge_lanes(Summary<M, kFields> summary,
                                                           int lanes = kWarpSize, int stride = 1) {
  if (lanes <= stride) return summary;
  if constexpr (kFields & kExponential) {
    float max = summary.max;
    for (int distance = lanes / 2; distance >= stride; distance >>= 1) {
      max = M::max(max, from_lane_xor(max, distance));
    }
    summary.move_to(max);
  }
  for (int distance = lanes / 2; distance >= stride; distance >>= 1) {
    summary.add_sums({summary.max, from_lane_xor(summary.exp_sum, distance),
                      kFields & kTotal ? from_lane_xor(summary.total, distance) : 0,
                      kFields & kPicked ? from_lane_xor(summary.picked, distance) : 0});
  }
  return summary;
}

// Summaries in shared memory, a field at a time.
template <class S>
struct SummaryTable {
  float* words;
  int size;

  __device__ __forceinline__ void put(int i, S summary) const {
    summary.for_each_field([&](int field, float value) { words[field * size + i] = value; });
  }
  __device__ __forceinline__ S get(int i) const {
    S summary = S::empty();
    summary.for_each_field([&](int field, float& value) { value = words[field * size + i]; });
    return summary;
  }
};

// For a block of whole warps. Every thread gets the result.
template <class S>
__device__ __forceinline__ S merge_block(S summary, int thread, int threads) {
  __shared__ float words[4 * kWarpSize];
  const SummaryTable<S> warps{words, kWarpSize};
  const int lane = thread % kWarpSize;
  summary = merge_lanes(summary);
  if (threads == kWarpSize) return summary;
  if (lane == 0) warps.put(thread / kWarpSize, summary);
  __syncthreads();
  summary = lane * kWarpSize < threads ? warps.get(lane) : S::empty();
  __syncthreads();
  return merge_lanes(summary);
}

// The table holds `copies` runs of `rows` summaries. This merges them into the first run.
template <class S>
__device__ __forceinline__ void merge_table(const SummaryTable<S>& table, int rows, int copies,
                                            int thread, int threads) {
  __syncthreads();
  while (copies > 1) {
    const int kept = (copies + 1) / 2;
    for (int i = thread; i < (copies - kept) * rows; i += threads) {
      S summary = table.get(i);
      summary.merge(table.get(i + kept * rows));
      table.put(i, summary);
    }
    copies = kept;
    __syncthreads();
  }
}

}  // namespace jax_softmax::cuda
