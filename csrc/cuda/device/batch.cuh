// The packs of a row that a thread takes at once.
//
// A kernel that learns its dtypes and options at run time branches once for a whole batch. Sets of
// a batch's entries are words with a bit for each.
#pragma once

#include "core/dtype.h"

namespace jax_softmax::cuda {

// Each of the kSlots has a pack of N entries.
template <int N, int kSlotCount = 1>
struct Batch {
  static constexpr int kPack = N, kSlots = kSlotCount, kEntries = N * kSlots;
  static constexpr unsigned kAll = ~0u >> (32 - kEntries);

  int column;          // Of its first entry.
  int step = 0;        // Columns from one slot to the next.
  int count = kSlots;  // The slots past these are empty.

  // Of packs `first`, `first + lanes`, ... of the `packs` that start at `first_column`.
  static __device__ __forceinline__ Batch of(int first_column, int first, int lanes, int packs) {
    int count = 0;
    for_each_index<kSlots>([&](int slot) { count += first + slot * lanes < packs; });
    return {first_column + first * N, lanes * N, kSlots == 1 ? 1 : count};
  }

  __device__ int column_of(int slot) const { return column + slot * step; }
  __device__ unsigned entries() const {
    return kSlots == 1 ? kAll : __funnelshift_lc(~0u, 0, count * N);
  }

  // Calls visit(slot) for each slot that has some of `wanted`.
  template <class Visit>
  static __device__ __forceinline__ void for_each_slot(unsigned wanted, Visit visit) {
    for_each_index<kSlots>([&](int slot) {
      if (wanted & ((1u << N) - 1) << slot * N) visit(slot);
    });
  }
};

// Calls visit(dtype) with a constant, so that what it does for many entries has no branch.
template <class Format, class Visit>
__device__ __forceinline__ void with_dtype(DType given, Visit visit) {
  if constexpr (Format::kIsTyped) {
    visit(Format::dtype(given));
  } else {
    if constexpr (Format::kPack < 8) {
      if (given == DType::kFloat32) return visit(DType::kFloat32);
    }
    given == DType::kFloat16 ? visit(DType::kFloat16) : visit(DType::kBFloat16);
  }
}

// The same where only the dtype's size matters.
template <class Format, class Visit>
__device__ __forceinline__ void with_size(DType given, Visit visit) {
  if constexpr (!Format::kIsTyped && Format::kPack < 8) {
    given == DType::kFloat32 ? visit(DType::kFloat32) : visit(DType::kBFloat16);
  } else {
    visit(Format::dtype(given));
  }
}

}  // namespace jax_softmax::cuda
