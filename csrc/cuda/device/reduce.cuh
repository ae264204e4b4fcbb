// Merges summaries between the threads of one block. Every order is fixed, so the bits are too.
#pragma once

#include <climits>

#include "cuda/device/math.cuh"

namespace jax_softmax::cuda {

inline constexpr int kWarpSize = 32;

__device__ __forceinline__ float from_lane_xor(float value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// For the lanes that merge_lanes merges. No value is NaN.
__device__ __forceinline__ float max_of_lanes(float value, int lanes, int stride) {
#if __CUDA_ARCH__ >= 800
  if (lanes == kWarpSize && stride == 1) {
    // A warp reduces integers in one instruction, and this map keeps the floats' order.
    const auto flip_negative = [](int bits) { return bits ^ (bits >> 31 & INT_MAX); };
    return __int_as_float(
        flip_negative(__reduce_max_sync(~0u, flip_negative(__float_as_int(value)))));
  }
#endif
  for (int distance = lanes / 2; distance >= stride; distance >>= 1) {
    value = fmaxf(value, from_lane_xor(value, distance));
  }
  return value;
}

// Merges the lanes whose numbers differ only in the bits from `stride` up to `lanes`, both powers
// of two. Agreeing on the maximum first needs one exponential, not one a step.
template <class M, unsigned kFields>
__device__ __forceinline__ Summary<M, kFields> merge_lanes(Summary<M, kFields> summary,
                                                           int lanes = kWarpSize, int stride = 1) {
  if (lanes <= stride) return summary;
  if constexpr (kFields & kExponential) {
    summary.move_to(max_of_lanes(summary.max, lanes, stride));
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
