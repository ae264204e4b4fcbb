// What one thread has of a block's part of a tile that is taken by pack, with no options.
// TileGeometry explains the terms.
//
// A pack holds one entry each of N rows, and all of a thread's packs hold the same rows, so a
// thread has N summaries. Thread (x, y) takes pack x of lines y, y + blockDim.y, ...
#pragma once

#include "cuda/device/row.cuh"
#include "cuda/plan/tile_geometry.h"

namespace jax_softmax::cuda {

template <class Op, class Format>
class Strip {
 protected:
  static constexpr int N = Format::kPack;
  static_assert(kOutputCount<Op> == 1 && Op::kMaxima <= 1 && !Format::kHasOptions);

  // `first` is where the thread's pack would lie in line 0, and `line_step` counts entries.
  __device__ __forceinline__ Strip(const Streams<Op, Format>& first, int64_t line_step, int lines)
      : first_(first), line_step_(line_step), lines_(lines) {}

  __device__ __forceinline__ Streams<Op, Format> place(int line) const {
    return first_ + line * line_step_;
  }

  // Calls visit(i, entry) for the pack's entries. row_of(i) is the Row of each.
  template <class RowOf, class Visit>
  __device__ __forceinline__ void for_each_entry(const InputBits<1>& bits, int line, RowOf row_of,
                                                 Visit visit) const {
    Pack<Op, N> inputs;
    first_.unpack(Batch<N>{0}, bits, inputs);
    for_each_index<N>([&](int i) {
      Pack<Op, 1> entry;
      entry.value[0] = inputs.value[i];
      entry.second[0] = inputs.second[i];
      row_of(i).complete(entry, Batch<1>{line}, bits, 1);
      visit(i, entry);
    });
  }

  template <class RowOf>
  __device__ __forceinline__ void finish_line(const InputBits<1>& bits, int line, RowOf row_of,
                                              const Finisher<Op> (&finishers)[N],
                                              float (&results)[N]) const {
    for_each_entry(bits, line, row_of, [&](int i, Pack<Op, 1>& entry) {
      entry.weigh(finishers[i].reference);
      entry.template finish_into<0>(finishers[i], results + i);
    });
  }

  const Streams<Op, Format> first_;
  const int64_t line_step_;
  const int lines_;
};

}  // namespace jax_softmax::cuda
