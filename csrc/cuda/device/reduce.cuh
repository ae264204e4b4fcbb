// Merges summaries between the threads of one block. Every order is fixed, so the bits are too.
#pragma once

#include <climits>

#include "cuda/device/math.cuh"
#include "cuda/plan/geometry.h"

namespace jax_softmax::cuda {

__device__ __forceinline__ float from_lane_xor(float value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// No value is NaN.
__device__ __forceinline__ float max_of_warp(float value) {
#if __CUDA_ARCH__ >= 800
  // A warp reduces integers in one instruction, and this map keeps the floats' order.
  const auto flip_negative = [](int bits) { return bits ^ (bits >> 31 & INT_MAX); };
  return __int_as_float(
      flip_negative(__reduce_max_sync(~0u, flip_negative(__float_as_int(value)))));
#else
  for (int distance = kWarpSize / 2; distance > 0; distance >>= 1) {
    value = fmaxf(value, from_lane_xor(value, distance));
  }
  return value;
#endif
}

// Calls step(distance) for the powers of two from `stride` up to, but not including, `lanes`. A
// loop's own instructions would outnumber those of a short step, so such steps are written out.
template <bool kIsShort, int kDistance = 1, class Step>
__device__ __forceinline__ void for_each_distance(int lanes, int stride, Step step) {
  if constexpr (!kIsShort) {
#pragma unroll 1
    for (int distance = stride; distance < lanes; distance *= 2) step(distance);
  } else if constexpr (kDistance < kWarpSize) {
    if (kDistance >= lanes) return;
    if (kDistance >= stride) step(kDistance);
    for_each_distance<true, 2 * kDistance>(lanes, stride, step);
  }
}

// Merges the lanes whose numbers differ only in the bits from `stride` up to `lanes`, both powers
// of two. Agreeing on the peaks first needs one exponential, not one a step. A thread's N
// summaries stay apart, and go together only so that their shuffles overlap.
template <class S, int N>
__device__ __forceinline__ void merge_lanes_of_each(S (&summaries)[N], int lanes, int stride) {
  if (lanes <= stride) return;
  if constexpr (S::kPeaks > 0) {
    S joint[N];
    for_each_index<N>([&](int i) { joint[i] = summaries[i]; });
    const auto update_peaks = [&](auto updated) {
      for_each_index<N>([&](int i) {
        for_each_index<S::kPeaks>([&](int peak) { joint[i][peak] = updated(joint[i][peak]); });
      });
    };
    if (lanes == kWarpSize && stride == 1) {
      update_peaks([](float peak) { return max_of_warp(peak); });
    } else {
      for_each_distance<N == 1>(lanes, stride, [&](int distance) {
        update_peaks([&](float peak) { return fmaxf(peak, from_lane_xor(peak, distance)); });
      });
    }
    for_each_index<N>([&](int i) { summaries[i].move_to(joint[i]); });
  }
  for_each_distance<N == 1>(lanes, stride, [&](int distance) {
    for_each_index<N>([&](int i) {
      for_each_index<S::kSize - S::kPeaks>([&](int sum) {
        summaries[i][S::kPeaks + sum] += from_lane_xor(summaries[i][S::kPeaks + sum], distance);
      });
    });
  });
}

template <class S>
__device__ __forceinline__ S merge_lanes(S summary, int lanes = kWarpSize, int stride = 1) {
  S alone[] = {summary};
  merge_lanes_of_each(alone, lanes, stride);
  return alone[0];
}

// Summaries in memory, a field at a time.
template <class S>
struct SummaryTable {
  float* words;
  int size;

  __device__ SummaryTable from(int first) const { return {words + first, size}; }
  __device__ __forceinline__ void put(int i, S summary) const {
    for_each_index<S::kSize>([&](int field) { words[field * size + i] = summary[field]; });
  }
  __device__ __forceinline__ S get(int i) const {
    S summary;
    for_each_index<S::kSize>([&](int field) { summary[field] = words[field * size + i]; });
    return summary;
  }
};

// For a block of whole warps. Every thread gets the result.
template <class S>
__device__ __forceinline__ S merge_block(S summary, int thread, int threads) {
  __shared__ float words[S::kSize * kWarpSize];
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

// For the blockDim.x threads that share a row: a power of two up to a warp, or the whole block.
template <class S>
__device__ __forceinline__ S merge_team(S summary) {
  return blockDim.x > kWarpSize ? merge_block(summary, threadIdx.x, blockDim.x)
                                : merge_lanes(summary, blockDim.x);
}

// Merges get(0) up to get(N - 1).
template <int N, class S, class Get>
__device__ __forceinline__ S merged(Get get) {
  S each[N], joint = S::empty();
  for_each_index<N>([&](int i) {
    each[i] = get(i);
    for_each_index<S::kPeaks>([&](int peak) { joint[peak] = fmaxf(joint[peak], each[i][peak]); });
  });
  for_each_index<N>([&](int i) {
    each[i].move_to(joint);
    joint.add_sums(each[i]);
  });
  return joint;
}

// Merges `count` summaries that lie `step` apart.
template <class S>
__device__ __forceinline__ S merged_down(const SummaryTable<S>& table, int step, int count) {
  S joint = S::empty();
  if constexpr (S::kPeaks > 0) {
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const S each = table.get(i * step);
      for_each_index<S::kPeaks>([&](int peak) { joint[peak] = fmaxf(joint[peak], each[peak]); });
    }
  }
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    S each = table.get(i * step);
    each.move_to(joint);
    joint.add_sums(each);
  }
  return joint;
}

// The table holds `copies` runs of `rows` summaries, `pitch` apart. This merges them into the first
// run, where row i is the work of thread i % threads. The others need a barrier to see it.
template <class S>
__device__ __forceinline__ void merge_table(const SummaryTable<S>& table, int rows, int pitch,
                                            int copies, int thread, int threads) {
  // Rounds in which all threads take a few copies are quick, but each costs them instructions. So
  // the last copies are left to one thread for each row.
  constexpr unsigned kInRound = 4, kLast = 16;
  __syncthreads();
  while (copies > kLast) {
    const int kept = ceil_div<unsigned>(copies, kInRound), step = kept * pitch,
              end = copies * pitch;
#pragma unroll 1
    for (int first = thread; first < step; first += threads) {
      table.put(first, merged<kInRound, S>([&](int i) {
                  return i == 0 || first + i * step < end ? table.get(first + i * step)
                                                          : S::empty();
                }));
    }
    copies = kept;
    __syncthreads();
  }
#pragma unroll 1
  for (int row = thread; row < rows; row += threads) {
    table.put(row, merged_down(table.from(row), pitch, copies));
  }
}

}  // namespace jax_softmax::cuda
