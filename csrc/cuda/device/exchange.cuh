// How blocks share rows, and how those of a cluster see each other's summaries.
//
// A launch is a list of items, each one part of a tile of rows. A block takes one.
#pragma once

#include "cuda/device/reduce.cuh"
#include "cuda/plan/geometry.h"

namespace jax_softmax::cuda {

// A cluster barrier. The ordinary one also fences global memory, which is slow under load.
__device__ __forceinline__ void publish_shared_memory() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#elif __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#endif
}

// The same place in the shared memory of one of the cluster's blocks. This file avoids
// cooperative_groups.h, which adds seconds to the compilation of each file that includes it.
template <class T>
__device__ __forceinline__ T* in_block(T* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(own, block));
#else
  return own;
#endif
}

struct Sharing {
  Meeting meeting;
  int parts;

  Divisor by_parts;
  float* table;  // If set, each part leaves its summary here, in [fields, parts, rows].

  Sharing(const Rows& rows, const Plan& plan, float* table = nullptr)
      : meeting(meeting_of(rows, plan)), parts(plan.parts), by_parts(plan.parts), table(table) {}

  // For one thread of each part. Without a table, the parts have met.
  template <class Op>
  __device__ __forceinline__ void report(const Rows& rows, int64_t row, int part,
                                         const SummaryOf<Op>& summary) const {
    if (table) {
      const int count = rows.count();
      SummaryTable<SummaryOf<Op>>{table, parts * count}.put(part * count + row, summary);
    } else if (part == 0) {
      write_results(rows.summary, row, summary);
    }
  }
};

// Finishing goes backwards, since L2 holds the end of what was summarised.
__device__ __forceinline__ unsigned own_item(Phase phase) {
  return phase == Phase::kFinish ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// The blocks of a cluster read each other's shared memory.
template <class Op>
class ClusterExchange {
 public:
  using S = SummaryOf<Op>;

  // `posted` is shared memory with room for the tile's rows.
  __device__ explicit ClusterExchange(SummaryTable<S> posted) : posted_(posted) {}

  // `index` is the row's place in the tile.
  __device__ __forceinline__ void post(int index, S summary) const { posted_.put(index, summary); }

  // All threads call this between `post` and `fetch`,
  __device__ __forceinline__ void begin_fetching() const { publish_shared_memory(); }

  __device__ __forceinline__ S fetch(int index, int part) const {
    return SummaryTable<S>{in_block(posted_.words, part), posted_.size}.get(index);
  }

  // this once they have used what they fetched,
  __device__ __forceinline__ void end_fetching() const {
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_arrive_relaxed();
#endif
  }

  // and this at the item's end: a block's shared memory must outlive its readers.
  __device__ __forceinline__ void end_item() const {
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_wait();
#endif
  }

 private:
  SummaryTable<S> posted_;
};

// For a block that has a part of one row. Gives each of its threads the row's summary.
template <class Op>
__device__ __forceinline__ SummaryOf<Op> merge_parts(const ClusterExchange<Op>& exchange, int parts,
                                                     SummaryOf<Op> summary) {
  if (threadIdx.x == 0) exchange.post(0, summary);
  exchange.begin_fetching();
  // Each read of another block is a message of its own, so one warp reads for all.
  __shared__ SummaryOf<Op> whole_row;
  if (const int other = threadIdx.x; other < kWarpSize) {
    summary = merge_lanes(other < parts ? exchange.fetch(0, other) : SummaryOf<Op>::empty());
    if (other == 0) whole_row = summary;
  }
  exchange.end_fetching();
  __syncthreads();
  return whole_row;
}

}  // namespace jax_softmax::cuda
