// A thread's next packs in a typed kernel, on their way from memory while it works on earlier ones.
//
// Registers have no room for them, so they arrive in shared memory. Each thread has places of its
// own there, and needs no barrier.
#pragma once

#include "cuda/device/streams.cuh"

namespace jax_softmax::cuda {

// A turn is kSlots packs of each input, blockDim.x packs apart. kQueuedTurns are on their way at
// once. `left` counts the row's packs from a turn's first, and may be 0 or less.
template <class Op, class Format, int kSlots>
class PackQueue {
 public:
  using Place = Streams<Op, Format>;

  __device__ __forceinline__ PackQueue(const Place& first, int left) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    own_ = reinterpret_cast<uint4*>(dynamic_shared_memory()) +
           thread / kWarpSize * kQueuedTurns * kTurnPacks + thread % kWarpSize;
    for_each_index<kQueuedTurns>([&](int turn) { request(first, left, turn); });
  }

  // Takes the oldest turn, which is the one at `place`, and asks for a later one in its stead.
  __device__ __forceinline__ void take(const Place& place, int left, InputBits<1> (&bits)[kSlots]) {
    wait_for_copy_groups<kQueuedTurns - 1>();
    for_each_index<kSlots>([&](int slot) {
      for_each_index<kInputs>([&](int input) { bits[slot].of[input][0] = *cell(slot, input); });
    });
    request(place, left, kQueuedTurns);
  }

 private:
  static constexpr int kInputs = kInputCount<Op>;
  static constexpr int kTurnPacks = kSlots * kInputs * kWarpSize;  // A warp's.

  __device__ __forceinline__ uint4* cell(int slot, int input) const {
    return own_ + oldest_ + (slot * kInputs + input) * kWarpSize;
  }

  __device__ __forceinline__ void request(const Place& place, int left, int turns_later) {
    for_each_index<kSlots>([&](int slot) {
      const int offset = (turns_later * kSlots + slot) * blockDim.x;
      if (offset >= left) return;
      for_each_index<kInputs>([&](int input) {
        start_copy(reinterpret_cast<char*>(cell(slot, input)),
                   place.inputs[input] + offset * kPackBytes);
      });
    });
    end_copy_group();
    static_assert(kQueuedTurns == 2);
    oldest_ ^= kTurnPacks;
  }

  uint4* own_;
  int oldest_ = 0;  // Where that turn's cells start.
};

}  // namespace jax_softmax::cuda
