// Fetches the next tile's memory during this tile's arithmetic, a little with each vector.
// The passes alone would leave memory and the vector units idle in turns.
#pragma once

#include <cstdint>

#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// Addresses are integers, since they run past the array's end.
class Lookahead {
 public:
  Lookahead() = default;

  JS_INLINE Lookahead(const Tile& tile, const Array& array) {
    address_ = reinterpret_cast<uintptr_t>(array.data);
    const Group& group = tile.group;
    const Rows& rows = group.problem.rows;
    const uintptr_t size = size_of(array.dtype);
    const uintptr_t slab = array.outer_stride * size, column = array.column_stride * size;
    const int64_t next_column = tile.first_column + tile.columns;
    const int64_t next_inner = group.first_inner + group.inner;
    address_ += group.first_slab * slab;
    address_ += next_column < rows.width  ? next_column * column + group.first_inner * size
                : next_inner < rows.inner ? next_inner * size
                                          : group.slabs * slab;
    if (group.plan.schedule == Schedule::kRows) {
      vector_step_ = kLanes * column;
      strand_step_ = slab;
    } else if (group.plan.schedule == Schedule::kColumns) {
      vector_step_ = column;
      strand_step_ = kLanes * size;
    } else {
      // The tile is one run of memory, which the strands share out in order.
      vector_step_ = kLanes * size;
      strand_step_ = tile.columns * (group.plan.schedule == Schedule::kNarrow ? kLanes : 1) * size;
    }
  }

  JS_INLINE Lookahead for_strand(int index) const {
    Lookahead result = *this;
    result.address_ += index * strand_step_;
    return result;
  }

  JS_INLINE void fetch_next() {
    prefetch(address_);
    address_ += vector_step_;
  }

  JS_INLINE void fetch_at(uintptr_t bytes) const { prefetch(address_ + bytes); }

 private:
  uintptr_t address_, vector_step_, strand_step_;
};

// For each of the op's inputs, and then each of its outputs. One that is not wanted repeats the
// first, which costs less than a test.
JS_NOINLINE inline void find_lookaheads(const Tile& tile, bool will_write, Lookahead* found) {
  const Rows& rows = tile.group.problem.rows;
  const Plan& plan = tile.group.plan;
  for (int i = 0; i < plan.op.inputs; ++i) found[i] = Lookahead(tile, rows.inputs[i]);
  for (int i = 0; i < plan.op.outputs; ++i) {
    const bool is_wanted = will_write && !plan.streams && rows.outputs[i].data;
    found[plan.op.inputs + i] = is_wanted ? Lookahead(tile, rows.outputs[i]) : found[0];
  }
}

// The first kCount of those, for one strand of a view.
template <int kCount, class View>
class Lookaheads {
 public:
  JS_INLINE Lookaheads(const Lookahead* of_tile, int strand) {
    for_each_index<kCount>([&](int i)
                               JS_INLINE_LAMBDA { arrays_[i] = of_tile[i].for_strand(strand); });
  }

  // Along rows the loop's own position serves, which saves an addition for each array. It runs
  // ahead for a tile that was widened from 16 bits, and no harm is done.
  JS_INLINE void fetch([[maybe_unused]] int64_t position) {
    for_each_index<kCount>([&](int i) JS_INLINE_LAMBDA {
      if constexpr (View::kIsInTile) {
        arrays_[i].fetch_next();
      } else {
        arrays_[i].fetch_at(position * sizeof(typename View::Element));
      }
    });
  }

 private:
  Lookahead arrays_[2 * kMaxArrays];
};

}  // namespace jax_softmax::cpu::JS_ISA
