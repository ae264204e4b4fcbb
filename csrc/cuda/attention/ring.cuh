// How a block divides its work. One warp, the *producer*, decides which tiles matter and copies
// them into a ring of slots in shared memory. The teams compute on whatever arrives.
#pragma once

#include "cuda/attention/tile.cuh"

namespace jax_softmax::cuda::attention {

enum class Role { kForward, kFewQueries, kQueryGrad, kKeyGrad, kBiasGrad };

struct Tiling {
  int teams;                 // One or two. Each has 64 rows.
  int columns;               // Of a tile of scores.
  int slots;                 // Of the ring.
  int blocks = 1;            // That should fit on a multiprocessor.
  bool stages_bias = false;  // Each slot has room for a tile of it.
};

// A kernel's compile-time choices. `Products` is Portable or Hopper. Without options, a kernel has
// no code for a softcap, a bias or dropout, and more registers for its tiles.
template <class ProductKind, class Entry, int kPaddedDepth, Role kOwnRole, bool kWithOptions>
struct Config {
  using Products = ProductKind;
  using T = Entry;
  static constexpr Role kRole = kOwnRole;
  static constexpr bool kHasOptions = kWithOptions;
  static constexpr int kDepth = kPaddedDepth;
  static constexpr int kTeams = Products::tiling(kRole, kDepth, kHasOptions).teams;
  static constexpr int kColumns = Products::tiling(kRole, kDepth, kHasOptions).columns;
  static constexpr int kSlots = Products::tiling(kRole, kDepth, kHasOptions).slots;
  static constexpr int kBlocks = Products::tiling(kRole, kDepth, kHasOptions).blocks;
  static constexpr bool kStagesBias = Products::tiling(kRole, kDepth, kHasOptions).stages_bias;
  static constexpr int kComputingThreads = kTeams * kTeamThreads;
  static constexpr int kThreads = kComputingThreads + Products::producer_threads(kTeams);
  // A tile's rows are queries and its columns are keys, but for the keys' gradient.
  static constexpr bool kIsTransposed = kRole == Role::kKeyGrad;
};

// A barrier in shared memory. It counts arrivals, and on Hopper bytes, and then flips its phase.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }
  __device__ __forceinline__ void wait(int phase) const {
#if __CUDA_ARCH__ >= 900
#define JS_BARRIER_TEST "try_wait"
#else
#define JS_BARRIER_TEST "test_wait"
#endif
    asm volatile("{ .reg .pred done; AGAIN: mbarrier." JS_BARRIER_TEST
                 ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(address),
                 "r"(phase)
                 : "memory");
#undef JS_BARRIER_TEST
  }
};

// What the producer says about a slot.
struct alignas(16) Note {
  int column;             // The tile's first. It is negative after the last tile.
  int is_mixed;           // Some of its entries are masked.
  int head = 0, row = 0;  // Where these change from tile to tile.

  __device__ __forceinline__ bool is_end() const { return column < 0; }
};

struct Slot {
  uint32_t address;
  Barrier barrier;  // The one at which its holder must arrive.
  Note note;
};

// A block's shared memory: the tiles that stay, then the slots, their notes and their barriers.
template <class C, int kResidentBytes, int kSlotBytes>
class Ring {
 public:
  static constexpr int kNotes = kResidentBytes + C::kSlots * kSlotBytes;
  static constexpr int kBarriers = kNotes + C::kSlots * sizeof(Note);
  static constexpr int kSharedBytes = kBarriers + 2 * C::kSlots * sizeof(uint64_t);

  // The block must synchronise before it uses the ring.
  __device__ __forceinline__ Ring() {
    extern __shared__ __align__(1024) char tiles[];
    base_ = __cvta_generic_to_shared(tiles);
    if (threadIdx.x < C::kSlots) {
      filled(threadIdx.x).init(C::Products::kArrivalsOfCopy);
      freed(threadIdx.x).init(C::kComputingThreads);
      C::Products::publish_writes();
    }
  }

  __device__ __forceinline__ uint32_t resident() const { return base_; }

  // For the producer's whole warp. `copy(address, barrier)` starts copies of `bytes` in all.
  template <class Copy>
  __device__ __forceinline__ void put(Note note, int bytes, Copy copy) {
    freed(slot_).wait(phase_ ^ 1);
    if (lane() == 0) *own_note() = note;
    C::Products::fill(filled(slot_), bytes, [&] { copy(own_slot(), filled(slot_)); });
    advance();
  }
  __device__ __forceinline__ void put_end() {
    put({-1}, 0, [](uint32_t, Barrier) {});
    wait_for_copies();
  }

  // For each computing thread.
  __device__ __forceinline__ Slot take() {
    filled(slot_).wait(phase_);
    const Slot slot{own_slot(), freed(slot_), *own_note()};
    advance();
    return slot;
  }
  static __device__ __forceinline__ void release(const Slot& slot) { slot.barrier.arrive(); }

 private:
  __device__ __forceinline__ Barrier filled(uint32_t slot) const {
    return {base_ + kBarriers + slot * 8};
  }
  __device__ __forceinline__ Barrier freed(uint32_t slot) const { return filled(C::kSlots + slot); }
  __device__ __forceinline__ uint32_t own_slot() const {
    return base_ + kResidentBytes + slot_ * kSlotBytes;
  }
  __device__ __forceinline__ Note* own_note() const {
    return in_shared<Note>(base_ + kNotes) + slot_;
  }
  __device__ __forceinline__ void advance() {
    if (++slot_ == C::kSlots) slot_ = 0, phase_ ^= 1;
  }

  uint32_t base_;
  int slot_ = 0, phase_ = 0;
};

// Runs `produce` on the producer's warp, and `compute` on the teams.
template <class C, class Produce, class Compute>
__device__ __forceinline__ void split_roles(Produce produce, Compute compute) {
  if (warp() >= C::kComputingThreads / 32) {
    C::Products::template give_up_registers<C::kTeams>();
    if (warp() == C::kComputingThreads / 32) produce();
  } else {
    C::Products::template take_registers<C::kTeams>();
    compute();
  }
}

// Makes what the teams have written to shared memory visible to all their products.
template <class C>
__device__ __forceinline__ void sync_teams() {
  C::Products::publish_writes();
  asm volatile("bar.sync 1, %0;" ::"n"(C::kComputingThreads) : "memory");
}

// Two teams take turns to start their products, so that one's exponentials run beside another's
// products. Left alone, they fall into step.
template <class C>
class Turns {
 public:
  __device__ __forceinline__ Turns() : team_(warp() / 4) {
    if (team_ == 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    if constexpr (kIsOn) asm volatile("bar.sync %0, %1;" ::"r"(kFirst + team_), "n"(kThreads));
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kIsOn)
      asm volatile("bar.arrive %0, %1;" ::"r"(kFirst + 1 - team_), "n"(kThreads));
  }

 private:
  static constexpr bool kIsOn = C::Products::kIsAsynchronous && C::kTeams == 2;
  static constexpr int kFirst = 2, kThreads = C::kComputingThreads;  // kFirst numbers a barrier.
  int team_;
};

}  // namespace jax_softmax::cuda::attention
