// The threads that share a row, in one block or a cluster, and what they work out together.
//
// Every thread of the team calls each of its functions.
#pragma once

#include "cuda/device/exchange.cuh"
#include "cuda/sample/plan.h"

namespace jax_softmax::cuda::sampling {

inline constexpr unsigned kAllLanes = ~0u;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

// NaN if either is.
__device__ __forceinline__ float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// The sum over this lane and those before it.
__device__ __forceinline__ Amount running_sum(Amount amount) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Amount earlier = __shfl_up_sync(kAllLanes, amount, distance);
    if (lane() >= distance) amount += earlier;
  }
  return amount;
}

// A list with an amount in each lane.
class LaneList {
 public:
  __device__ explicit LaneList(Amount own) : own_(own), running_(running_sum(own)) {}

  __device__ Amount total() const { return __shfl_sync(kAllLanes, running_, kWarpSize - 1); }

  __device__ ListPlace find(Amount point) const {
    const int index = __ffs(__ballot_sync(kAllLanes, running_ > point)) - 1;
    return {index, point - __shfl_sync(kAllLanes, running_ - own_, max(index, 0))};
  }

 private:
  Amount own_, running_;
};

struct Workspace {
  uint32_t histogram[kSampleBins + 1][kWarpSize];  // The last bin is never read.
  // What the other blocks read. Meetings alternate between the two, so one barrier serves each.
  Amount posted[2][kSampleBins];
  Amount warp_amounts[kWarpSize];
  Extremes warp_extremes[kWarpSize];
  Extremes posted_extremes;
  ListPlace place;
};
static_assert(sizeof(Workspace) <= kSampleWorkspaceBytes && kSampleWorkspaceBytes % 128 == 0);

class Team {
 public:
  Workspace& shared;
  const int parts, part;

  __device__ Team(Workspace& shared, int parts)
      : shared(shared), parts(parts), part(blockIdx.x & (parts - 1)) {}

  // `own` is the largest of this thread's entries. If the team's threads form k groups or more,
  // k entries are as large as the least of the groups' maxima.
  __device__ Extremes extremes(float own, int k) {
    const int group_limit = k > 0 ? blockDim.x * parts / k : 0;
    Extremes found{own, own};
    // Lanes that stand for `threads` threads each pool what they have found.
    const auto pool = [&](int threads, int lanes) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        if (distance >= lanes) break;
        const Extremes other = from_lane_xor(found, distance);
        found.peak = larger(found.peak, other.peak);
        const bool is_one_group = 2 * distance * threads <= group_limit;
        found.bound = is_one_group ? found.peak : fminf(found.bound, other.bound);
      }
    };
    pool(1, kWarpSize);
    if (lane() == 0) shared.warp_extremes[warp()] = found;
    __syncthreads();
    found = shared.warp_extremes[lane() & (warps() - 1)];
    pool(kWarpSize, warps());
    if (parts > 1) {
      if (threadIdx.x == 0) shared.posted_extremes = found;
      publish_shared_memory();
      found = *in_block(&shared.posted_extremes, lane() & (parts - 1));
      pool(blockDim.x, parts);
    }
    return {found.peak, group_limit ? fmaxf(found.bound, kLowestFloor) : kLowestFloor};
  }

  // The sum over the blocks, for each of the first `count` threads.
  __device__ Amount sum_bins(Amount own, int count) {
    if (parts == 1) return own;
    const bool has_bin = threadIdx.x < count;
    const Amount* posted = post(own, has_bin) + threadIdx.x;
    if (!has_bin) return 0;
    // Each block starts at a different one, so that they do not all ask the same.
    const auto fetch = [&](int other) { return *in_block(posted, other ^ part); };
    if (parts == 2) return own + fetch(1);
    if (parts == 4) return own + fetch(1) + fetch(2) + fetch(3);
    Amount sum = 0;
#pragma unroll 1
    for (int first = 0; first < parts; first += 8) {
#pragma unroll
      for (int other = 0; other < 8; ++other) sum += fetch(first + other);
    }
    return sum;
  }

  // The blocks' amounts.
  __device__ LaneList list_parts(Amount own) {
    if (parts == 1) return LaneList(lane() == 0 ? own : 0);
    const Amount* posted = post(own, threadIdx.x == 0);
    return LaneList(lane() < parts ? *in_block(posted, lane()) : 0);
  }

  // The amounts of the first `count` warps of this block. A barrier must precede the next call.
  __device__ LaneList list_warps(Amount own, int count) {
    if (lane() == 0) shared.warp_amounts[warp()] = own;
    __syncthreads();
    return LaneList(lane() < count ? shared.warp_amounts[lane()] : 0);
  }

  // A block's shared memory must outlive its readers. Call this after the last meeting,
  __device__ void stop_meeting() const {
#if __CUDA_ARCH__ >= 900
    if (parts > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  // and this at the end.
  __device__ void leave() const {
#if __CUDA_ARCH__ >= 900
    if (parts > 1) __cluster_barrier_wait();
#endif
  }

 private:
  int meetings_ = 0;

  __device__ const Amount* post(Amount amount, bool posts) {
    Amount* posted = shared.posted[meetings_++ % 2];
    if (posts) posted[threadIdx.x] = amount;
    publish_shared_memory();
    return posted;
  }

  static __device__ Extremes from_lane_xor(Extremes own, int distance) {
    return {__shfl_xor_sync(kAllLanes, own.peak, distance),
            __shfl_xor_sync(kAllLanes, own.bound, distance)};
  }
};

}  // namespace jax_softmax::cuda::sampling
