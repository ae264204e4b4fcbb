// A group of rows, and the float32 tiles in which its entries are worked on.
//
// A tile's arrays are made of lines, `pitch` floats apart and padded to whole vectors. A line is a
// row, or a column when each lane has its own row. A row's `place` is its number in the tile.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/plan.h"
#include "cpu/simd/vector.h"
#include "cpu/workspace.h"

namespace jax_softmax::cpu::JS_ISA {

// On x86 the portable kernels serve only processors from before AVX2. They widen 16-bit rows into a
// tile, which is a little slower and leaves fewer kernels to compile.
#if defined(__x86_64__) && !defined(__AVX2__)
inline constexpr bool kHasDirect16BitRows = false;
#else
inline constexpr bool kHasDirect16BitRows = true;
#endif

// The rows (o, i) of `slabs` consecutive o and `inner` consecutive i.
struct Group {
  const Problem& problem;
  const Plan& plan;
  Workspace& workspace;
  int64_t first_slab = 0, first_inner = 0;
  int slabs = 1, inner = 1;
  int slab_places = 1;  // `slabs`, padded to whole vectors by kNarrow.

  Group(const Problem& problem, const Plan& plan, Workspace& workspace, int64_t index);

  JS_INLINE int64_t first_row() const { return first_slab * problem.rows.inner + first_inner; }
  JS_INLINE int places() const { return slab_places * inner; }
  JS_INLINE int row_count() const { return slabs * inner; }
  JS_INLINE bool has_rows_in_order() const { return inner == 1 || slab_places == 1; }
  JS_INLINE int padded_places() const { return (places() + kLanes - 1) & -kLanes; }

  // A table has a line for each row operand or field of a summary, with a float for each place.
  template <class Float>
  JS_INLINE Float* line(Float* table, int index) const {
    return table + index * padded_places();
  }

  // Calls visit(place, row number) for each row.
  template <class Visit>
  JS_INLINE void for_each_row(Visit visit) const {
    const int64_t first = first_row(), all_inner = problem.rows.inner;
    const int inner_count = inner, slab_count = slabs, step = slab_places;
    for (int i = 0; i < inner_count; ++i) {
      for (int s = 0; s < slab_count; ++s) visit(i * step + s, first + s * all_inner + i);
    }
  }
};

// For floats or integers. A call of memcpy would take longer than most of these copies.
template <class T>
JS_INLINE void copy_line(T* to, const T* from, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store_bytes<false>(to + i, load<Ints>(from + i));
  for (; i < count; ++i) to[i] = from[i];
}

// The vectors of a tile that belong to one row or, `by_lane`, to one set of rows with a lane each.
struct Strand {
  int offset, step, count;  // The first two in floats.
  int first_column;         // Of the first vector, within the tile.
};

// The columns of a strand's vector.
JS_INLINE Ints columns_at(bool by_lane, const Strand& strand, int vector) {
  if (by_lane) return vector + Ints{};
  return lane_numbers() + (strand.first_column + vector * kLanes);
}

// Gives each of a strand's lanes its row's item of an array that goes by place.
JS_INLINE Ints lanes_of(bool by_lane, const int32_t* by_place, int strand) {
  return by_lane ? load<Ints>(by_place + strand * kLanes) : by_place[strand] + Ints{};
}
JS_INLINE Floats lanes_of(bool by_lane, const float* by_place, int strand) {
  return by_lane ? load(by_place + strand * kLanes) : splat(by_place[strand]);
}

struct Tile {
  const Group& group;
  float* data;  // Laid out as Plan::layout says.
  int64_t first_column;
  int columns;
  int pitch;
  // By place, and only with options: the tile's columns that `starts` and `lengths` keep.
  int32_t starts[kMaxGroupRows], ends[kMaxGroupRows];
  float fills[kMaxGroupRows];     // By place, and only with that option.
  int32_t labels[kMaxGroupRows];  // By place, for an op that takes them: the column, or -1.

  Tile(const Group& group, int64_t chunk, float* data);

  // Applies the options. Entries that do not count, padding included, become neutral.
  void read() const;
  // Each output takes the place of the input with its number.
  void write() const;

  // Such a tile is worked on where it lies in memory, so `read` and `write` do nothing.
  JS_INLINE bool is_direct() const {
    return group.plan.direct && columns >= 2 * kLanes &&
           (kHasDirect16BitRows || group.problem.rows.inputs[0].dtype == DType::kFloat32);
  }
  JS_INLINE bool is_by_lane() const { return has_row_per_lane(group.plan.schedule); }
  JS_INLINE bool has_options() const { return group.plan.has_options; }

  // The columns of a row that can count. Along rows, no others are read.
  JS_INLINE Span reach(int place) const {
    const bool is_filled = group.problem.options.fill.data && fills[place] != kNoFill;
    return has_options() && !is_filled ? Span{starts[place], ends[place]} : Span{0, columns};
  }

  JS_INLINE int strand_count(bool by_lane) const {
    return by_lane ? group.padded_places() / kLanes : group.places();
  }

  // The strands of the rows that share a vector in a table.
  JS_INLINE Span strands_of(bool by_lane, int vector) const {
    if (by_lane) return {vector, vector + 1};
    return {vector * kLanes, lesser((vector + 1) * kLanes, group.places())};
  }

  // A row's strand covers only its reach.
  JS_INLINE Strand strand(bool by_lane, int index) const {
    if (by_lane) return {index * kLanes, pitch, columns, 0};
    const Span span = reach(index);
    const int first = span.begin & -kLanes;
    return {index * pitch + first, kLanes, ceil_div(span.end - first, kLanes), first};
  }
};

}  // namespace jax_softmax::cpu::JS_ISA
