// How the blocks of a split launch see each other's summaries.
#pragma once

#include <cooperative_groups.h>

#include "cuda/device/reduce.cuh"

namespace jax_softmax::cuda {

// Blocks poll scratch, which is safe because a cooperative launch keeps them all resident.
template <class Op>
class ScratchExchange {
 public:
  using S = SummaryOf<Op>;

  // `scratch` is a ticket counter and then, on 8 bytes, [rows, parts + 1] summaries. The last of
  // each row is the whole row's. They move two words at a time.
  __device__ ScratchExchange(uint32_t* scratch, int parts)
      : counter_(scratch),
        pairs_(reinterpret_cast<uint64_t*>(scratch + 2 -
                                           reinterpret_cast<uintptr_t>(scratch) / 4 % 2)),
        parts_(parts) {}

  // All threads of the grid call this, and then `open` before anything else.
  __device__ __forceinline__ void clear(int64_t rows) const {
    const int64_t pairs = rows * kPairs * (parts_ + 1), threads = gridDim.x * blockDim.x;
    const int thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (thread == 0) *counter_ = gridDim.x;
#pragma unroll 1
    for (int64_t pair = thread; pair < pairs; pair += threads) pairs_[pair] = kNotPosted;
  }
  __device__ __forceinline__ void open() const { cooperative_groups::this_grid().sync(); }

  // The first item that no block has yet.
  __device__ __forceinline__ uint32_t take_ticket() const { return atomicAdd(counter_, 1); }

  __device__ __forceinline__ void post(int64_t row, int part, S summary) const {
    for_each_index<kPairs>([&](int i) {
      const uint64_t low = __float_as_uint(summary[2 * i]);
      const uint64_t high = 2 * i + 1 < S::kSize ? __float_as_uint(summary[2 * i + 1]) : 0;
      slot(row, part)[i] = min(high << 32 | low, kNotPosted - 1);
    });
  }

  // For a whole block. Every thread gets the result.
  __device__ __forceinline__ S merge_parts(int64_t row) const {
    S summary = S::empty();
#pragma unroll 1
    for (int part = threadIdx.x; part < parts_; part += blockDim.x) summary.merge(fetch(row, part));
    return merge_block(summary, threadIdx.x, blockDim.x);
  }

  // Many blocks that each read every part would hold up the loads of queued rows. So the last part
  // merges for all. Only thread 0 gets the result.
  __device__ __forceinline__ S merge_parts_once(int64_t row, int part) const {
    if (part < parts_ - 1) return threadIdx.x == 0 ? fetch(row, parts_) : S::empty();
    const S summary = merge_parts(row);
    if (threadIdx.x == 0) post(row, parts_, summary);
    return summary;
  }

 private:
  static constexpr int kPairs = ceil_div(S::kSize, 2);
  // Two NaNs that `post` turns into others. Each pair announces itself, so no fence is needed.
  static constexpr uint64_t kNotPosted = ~uint64_t{0};

  __device__ __forceinline__ volatile uint64_t* slot(int64_t row, int part) const {
    return pairs_ + (row * (parts_ + 1) + part) * kPairs;
  }

  __device__ __forceinline__ S fetch(int64_t row, int part) const {
    S summary = S::empty();
    for (bool waiting = true; waiting;) {
      waiting = false;
      for_each_index<kPairs>([&](int i) {
        const uint64_t bits = slot(row, part)[i];
        waiting |= bits == kNotPosted;
        summary[2 * i] = __uint_as_float(bits);
        if (2 * i + 1 < S::kSize) summary[2 * i + 1] = __uint_as_float(bits >> 32);
      });
      if (waiting) __nanosleep(100);  // Polling at full speed delays the posts.
    }
    return summary;
  }

  uint32_t* counter_;
  uint64_t* pairs_;
  int parts_;
};

}  // namespace jax_softmax::cuda
