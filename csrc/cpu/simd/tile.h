// A group of rows, and the float32 tiles in which its entries are worked on.
//
// A tile's arrays are made of lines, `pitch` floats apart and padded to whole vectors. A line is a
// row, or a column when each lane has its own row. A row's `place` is its number in the tile.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/plan.h"
#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

// The rows (o, i) of `slabs` consecutive o and `inner` consecutive i.
struct Group {
  const Problem& problem;
  const Plan& plan;
  int64_t first_slab = 0, first_inner = 0;
  int slabs = 1, inner = 1;
  int slab_places = 1;  // `slabs`, padded to whole vectors by kNarrow.

  Group(const Problem& problem, const Plan& plan, int64_t index);

  JS_INLINE int64_t first_row() const { return first_slab * problem.rows.inner + first_inner; }
  JS_INLINE int places() const { return slab_places * inner; }

  // Calls visit(place, row number) for each row.
  template <class Visit>
  JS_INLINE void for_each_row(Visit visit) const {
    const int64_t first = first_row(), all_inner = problem.rows.inner;
    for (int i = 0; i < inner; ++i) {
      for (int s = 0; s < slabs; ++s) visit(i * slab_places + s, first + s * all_inner + i);
    }
  }
};

// The vectors of a tile that belong to one row, or to one set of rows with a lane each.
struct Strand {
  int offset, step, count;  // The first two in floats.
  Ints first_columns;       // Of the first vector's lanes, within the tile.
  int column_step;
};

struct Tile {
  const Group& group;
  float* data;  // Laid out as Plan::layout says.
  int64_t first_column;
  int columns;
  int pitch;
  // By place: how many of the tile's columns `lengths` keeps. Only with options.
  int32_t kept[kMaxGroupRows];

  Tile(const Group& group, int64_t chunk, float* data);

  // Applies the options. Padding gets a value and a cotangent that add nothing to a summary.
  void read() const;
  // From the values' array.
  void write() const;

  // Such a tile is worked on where it lies in memory, so `read` and `write` do nothing.
  JS_INLINE bool is_direct() const { return group.plan.direct && columns >= kLanes; }
  JS_INLINE bool has_options() const { return group.plan.has_options; }
  JS_INLINE int kept_columns(int place) const { return has_options() ? kept[place] : columns; }

  template <bool kRowPerLane>
  JS_INLINE int strand_count() const {
    return kRowPerLane ? ceil_div(group.places(), kLanes) : group.places();
  }

  // A row's strand ends where `lengths` cuts it off.
  template <bool kRowPerLane>
  JS_INLINE Strand strand(int index) const {
    if (kRowPerLane) return {index * kLanes, pitch, columns, Ints{}, 1};
    return {index * pitch, kLanes, ceil_div(kept_columns(index), kLanes), lane_numbers(), kLanes};
  }
};

// Gives each of a strand's lanes its row's item of an array that goes by place.
template <bool kRowPerLane>
JS_INLINE Ints lanes_of(const int32_t* by_place, int strand) {
  return kRowPerLane ? load<Ints>(by_place + strand * kLanes) : by_place[strand] + Ints{};
}

// The row's width, or less under `lengths`.
JS_INLINE int64_t kept_width(const Problem& problem, int64_t row) {
  const Operand& lengths = problem.options.lengths;
  if (!lengths.data) return problem.rows.width;
  const int32_t length = static_cast<const int32_t*>(lengths.data)[lengths.rows.offset(row)];
  return clamp<int64_t>(length, 0, problem.rows.width);
}

}  // namespace jax_softmax::cpu::JS_ISA
