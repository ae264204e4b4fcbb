// How the passes reach a strand's entries: in the tile's arrays, or where they lie in memory.
//
// A view has `count` vectors, which lie `step` apart from position 0. It copies what it needs of
// the tile, since after any store the compiler would read the tile again.
#pragma once

#include "cpu/simd/storage.h"
#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// For a tile between its `read` and its `write`. Results replace the values.
template <bool kByLane, bool kWithMask>
struct StagedView : Strand {
  static constexpr bool kRowPerLane = kByLane, kHasMask = kWithMask, kIsDirect = false;

  float* const tile_data;
  const int columns;

  JS_INLINE explicit StagedView(const Tile& tile, int index = 0)
      : Strand(tile.strand<kRowPerLane>(index)),
        tile_data(tile.data),
        columns(tile.columns),
        tile_(tile),
        values_(tile.data + offset),
        layout_(tile.group.plan.layout) {}

  JS_INLINE StagedView strand(int index) const { return StagedView(tile_, index); }

  JS_INLINE Floats value(int64_t at) const { return load(values_ + at); }
  JS_INLINE Floats cotangent(int64_t at) const { return load(values_ + layout_.cotangent + at); }
  JS_INLINE Floats slope(int64_t at) const { return load(values_ + layout_.slope + at); }
  JS_INLINE Ints keep(int64_t at) const { return load<Ints>(values_ + layout_.keep + at) != 0; }
  JS_INLINE void put(int64_t at, Floats result) const { store(values_ + at, result); }

 private:
  const Tile& tile_;
  float* const values_;
  const TileLayout layout_;
};

// For a tile that is_direct. Its last vector, the tail, moves back to end where the row does.
template <class Format>
struct DirectView : Strand {
  static constexpr bool kRowPerLane = false, kHasMask = false, kIsDirect = true;

  float* const tile_data;
  const int columns;

  JS_INLINE explicit DirectView(const Tile& tile)
      : Strand{0, kLanes, tile.pitch / kLanes, lane_numbers(), kLanes},
        tile_data(tile.data),
        columns(tile.columns),
        values_(tile, tile.group.problem.rows.values),
        cotangents_(tile, tile.group.problem.rows.cotangent),
        out_(tile, tile.group.problem.rows.out) {}

  // Of the first strand's view.
  JS_INLINE DirectView strand(int index) const {
    DirectView view = *this;
    view.offset = index * count * kLanes;
    view.values_.move(index);
    view.cotangents_.move(index);
    view.out_.move(index);
    return view;
  }

  JS_INLINE Floats value(int64_t at) const { return read_vector<Format>(values_.start + at); }
  JS_INLINE Floats cotangent(int64_t at) const {
    return read_vector<Format>(cotangents_.start + at);
  }
  JS_INLINE void put(int64_t at, Floats result) const {
    write_vector<Format>(out_.start + at, result);
  }

 private:
  // Null, with no stride, for an absent array.
  struct Run {
    ElementOf<Format>* start;
    int64_t stride;

    JS_INLINE Run(const Tile& tile, const Array& array)
        : start(static_cast<ElementOf<Format>*>(array.data)),
          stride(start ? array.outer_stride : 0) {
      if (start) start += tile.group.first_slab * stride + tile.first_column;
    }
    JS_INLINE void move(int rows) { start += rows * stride; }
  };

  Run values_, cotangents_, out_;
};

template <class View>
struct ViewType {
  using Type = View;
};

// Calls visit(ViewType<the tile's kind of view>).
template <class Visit>
JS_INLINE void visit_view(const Tile& tile, Visit visit) {
  if (tile.is_direct()) {
    return visit_format(tile.group.problem.rows.values.dtype,
                        [&](auto format) { visit(ViewType<DirectView<decltype(format)>>{}); });
  }
  const bool has_mask = tile.group.plan.layout.keep;
  if (has_row_per_lane(tile.group.plan.schedule)) {
    if (has_mask) return visit(ViewType<StagedView<true, true>>{});
    return visit(ViewType<StagedView<true, false>>{});
  }
  if (has_mask) return visit(ViewType<StagedView<false, true>>{});
  return visit(ViewType<StagedView<false, false>>{});
}

}  // namespace jax_softmax::cpu::JS_ISA
