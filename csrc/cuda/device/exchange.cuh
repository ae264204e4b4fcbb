// How the blocks that share rows see each other's summaries.
//
// A launch is a list of items, each one part of a tile of rows. Blocks take them in turn, and the
// grid is a multiple of `parts`, so all parts of a tile are in progress together.
#pragma once

#include <cooperative_groups.h>

#include "cuda/device/reduce.cuh"
#include "cuda/geometry.h"

namespace jax_softmax::cuda {

// A cluster barrier. The ordinary one also fences global memory, which is slow under load.
__device__ __forceinline__ void publish_shared_memory() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#elif __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#endif
}

struct Sharing {
  Meeting meeting;
  int parts;
  Divisor by_parts;

  Sharing(const Rows& rows, const Plan& plan)
      : meeting(meeting_of(rows, plan)), parts(plan.parts), by_parts(plan.parts) {}
};

// A block's first item. Finishing goes backwards, since L2 holds the end of what was summarised.
__device__ __forceinline__ int first_item(Phase phase) {
  return phase == Phase::kFinish ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// In Phase::kSummarise. Parts that have not met each keep their own summary, in [parts, rows].
template <class S>
__device__ __forceinline__ void write_part_summary(const Rows& rows, const Sharing& sharing,
                                                   int64_t row, int part, const S& summary) {
  if (part == 0 || sharing.meeting == Meeting::kNone) {
    write_summary(rows.summary, part * rows.count() + row, summary);
  }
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
    float* words = posted_.words;
#if __CUDA_ARCH__ >= 900
    words = cooperative_groups::this_cluster().map_shared_rank(words, part);
#endif
    return SummaryTable<S>{words, posted_.size}.get(index);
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

// Blocks poll scratch, which is safe because a cooperative launch keeps them all resident.
template <class Op>
class ScratchExchange {
 public:
  using S = SummaryOf<Op>;

  // `scratch` is [rows, fields, parts].
  __device__ ScratchExchange(uint32_t* scratch, int parts) : scratch_(scratch), parts_(parts) {}

  // Each block clears every slot that it will post, and then calls `open` once.
  __device__ __forceinline__ void clear(int64_t row, int part) const {
    for (int field = 0; field < kFieldCount; ++field) *slot(row, field, part) = kNotPosted;
  }
  __device__ __forceinline__ void open() const { cooperative_groups::this_grid().sync(); }

  __device__ __forceinline__ void post(int64_t row, int part, S summary) const {
    summary.for_each_field([&](int field, float value) {
      *slot(row, field, part) = min(__float_as_uint(value), kNotPosted - 1);
    });
  }

  __device__ __forceinline__ S fetch(int64_t row, int part) const {
    S summary = S::empty();
    for (bool waiting = true; waiting;) {
      waiting = false;
      summary.for_each_field([&](int field, float& value) {
        const uint32_t bits = *slot(row, field, part);
        waiting |= bits == kNotPosted;
        value = __uint_as_float(bits);
      });
      if (waiting) __nanosleep(200);  // Polling at full speed delays the posts.
    }
    return summary;
  }

 private:
  static constexpr int kFieldCount = field_count(Op::kFields);
  // A NaN that `post` turns into another. Each word announces itself, so no fence is needed.
  static constexpr uint32_t kNotPosted = ~0u;

  __device__ __forceinline__ volatile uint32_t* slot(int64_t row, int field, int part) const {
    return scratch_ + (row * kFieldCount + field) * parts_ + part;
  }

  uint32_t* scratch_;
  int parts_;
};

// For a block that has a part of one row. These two give each of its threads the row's summary.
template <class Op>
__device__ __forceinline__ SummaryOf<Op> merge_parts(const ClusterExchange<Op>& exchange, int parts,
                                                     SummaryOf<Op> summary) {
  if (threadIdx.x == 0) exchange.post(0, summary);
  exchange.begin_fetching();
  const int other = threadIdx.x % kWarpSize;
  summary = merge_lanes(other < parts ? exchange.fetch(0, other) : SummaryOf<Op>::empty());
  exchange.end_fetching();
  return summary;
}

template <class Op>
__device__ __forceinline__ SummaryOf<Op> merge_parts(const ScratchExchange<Op>& exchange, int parts,
                                                     int64_t row, int part, SummaryOf<Op> summary) {
  if (threadIdx.x == 0) exchange.post(row, part, summary);
  summary = SummaryOf<Op>::empty();
#pragma unroll 1
  for (int other = threadIdx.x; other < parts; other += blockDim.x) {
    summary.merge(exchange.fetch(row, other));
  }
  return merge_block(summary, threadIdx.x, blockDim.x);
}

}  // namespace jax_softmax::cuda
