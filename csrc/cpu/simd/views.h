// How the passes reach a strand's entries: in the tile's arrays, or where they lie in memory.
//
// A view has `count` vectors, which lie `step` apart from position 0.
#pragma once

#include "cpu/simd/storage.h"
#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// For a tile between its `read` and its `write`. Results replace the values.
template <bool kByLane, bool kWithMask>
struct StagedView : Strand {
  static constexpr bool kRowPerLane = kByLane, kHasMask = kWithMask, kIsDirect = false;

  JS_INLINE StagedView(const Tile& tile, int index)
      : Strand(tile.strand<kRowPerLane>(index)),
        values_(tile.data + offset),
        layout_(tile.group.plan.layout) {}

  JS_INLINE Floats value(int64_t at) const { return load(values_ + at); }
  JS_INLINE Floats cotangent(int64_t at) const { return load(values_ + layout_.cotangent + at); }
  JS_INLINE Floats slope(int64_t at) const { return load(values_ + layout_.slope + at); }
  JS_INLINE Ints keep(int64_t at) const { return load<Ints>(values_ + layout_.keep + at) != 0; }
  JS_INLINE void put(int64_t at, Floats result) const { store(values_ + at, result); }

 private:
  float* const values_;
  const TileLayout layout_;
};

// For a tile that is_direct. Its last vector, the tail, moves back to end where the row does.
template <class Format>
struct DirectView : Strand {
  static constexpr bool kRowPerLane = false, kHasMask = false, kIsDirect = true;

  JS_INLINE DirectView(const Tile& tile, int index)
      : Strand{index * tile.pitch, kLanes, tile.pitch / kLanes, lane_numbers(), kLanes},
        values_(start_of(tile, index, tile.group.problem.rows.values)),
        cotangents_(start_of(tile, index, tile.group.problem.rows.cotangent)),
        out_(start_of(tile, index, tile.group.problem.rows.out)) {}

  JS_INLINE Floats value(int64_t at) const { return read_vector<Format>(values_ + at); }
  JS_INLINE Floats cotangent(int64_t at) const { return read_vector<Format>(cotangents_ + at); }
  JS_INLINE void put(int64_t at, Floats result) const { write_vector<Format>(out_ + at, result); }

 private:
  static JS_INLINE ElementOf<Format>* start_of(const Tile& tile, int index, const Array& array) {
    if (!array.data) return nullptr;
    return static_cast<ElementOf<Format>*>(array.data) +
           ((tile.group.first_slab + index) * array.outer_stride + tile.first_column);
  }

  ElementOf<Format>*const values_, *const cotangents_, *const out_;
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
