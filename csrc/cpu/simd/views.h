// How the passes reach a strand's entries: in the tile's arrays, or where they lie in memory.
//
// A view has `count` vectors, which lie `step` apart from position 0. It copies what it needs of
// the tile, since after any store the compiler would read the tile again.
#pragma once

#include "core/ops.h"
#include "cpu/simd/math.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// For a tile between its `read` and its `write`. One with no mask must have a row per lane.
template <bool kWithMask>
struct TileView : Strand {
  static constexpr bool kIsInTile = true, kHasMask = kWithMask;

  float* const weights;  // Over the values.
  const int last;        // The last vector's position.

  // With a mask, one instance serves both directions, whose loops differ only in their steps.
  static JS_INLINE bool is_by_lane(const Tile& tile) { return !kHasMask || tile.is_by_lane(); }

  JS_INLINE explicit TileView(const Tile& tile) : TileView(tile, is_by_lane(tile), 0) {}
  JS_INLINE TileView strand(int index) const { return TileView(tile_, by_lane_, index); }

  JS_INLINE int end() const { return count * step; }

  JS_INLINE Floats input(int index, int64_t at) const { return get(place_of(index), at); }

  JS_INLINE Entry<VectorMath> entry(int64_t at, Floats value, Floats second) const {
    if constexpr (!kHasMask) return plain_entry(value, second);
    return {value,
            second,
            get(layout_.slope, at),
            get(layout_.second_slope, at),
            get(layout_.lever, at),
            get(layout_.unmasked, at),
            (Ints)get(layout_.keep, at) != 0,
            (Ints)get(layout_.counts, at) != 0,
            Ints{}};
  }

  JS_INLINE void put(int index, int64_t at, Floats result) const {
    store(weights + place_of(index) + at, result);
  }

 private:
  JS_INLINE TileView(const Tile& tile, bool by_lane, int index)
      : Strand(tile.strand(by_lane, index)),
        weights(tile.data + offset),
        last((count - 1) * step),
        tile_(tile),
        by_lane_(by_lane),
        layout_(tile.group.plan.layout) {}

  JS_INLINE int place_of(int index) const { return index == 0 ? 0 : layout_.second; }
  JS_INLINE Floats get(int array, int64_t at) const { return load(weights + array + at); }

  const Tile& tile_;
  const bool by_lane_;
  const TileLayout layout_;
};

// For rows with no mask: those of a tile that is_direct, or the float32 lines of any other.
template <class Format>
struct RowView : Strand {
  using Element = ElementOf<Format>;
  static constexpr bool kIsInTile = false, kHasMask = false;

  float* weights;
  const int columns;
  // The last vector's position. In memory it moves back, to end where the row does.
  const int last;

  static JS_INLINE bool is_by_lane(const Tile&) { return false; }

  JS_INLINE explicit RowView(const Tile& tile)
      : Strand{0, kLanes, tile.pitch / kLanes, 0},
        weights(tile.data),
        columns(tile.columns),
        last((tile.is_direct() ? columns : tile.pitch) - kLanes),
        input_(tile, tile.group.problem.rows.inputs, 0),
        second_input_(tile, tile.group.problem.rows.inputs, 1),
        output_(tile, tile.group.problem.rows.outputs, 0),
        second_output_(tile, tile.group.problem.rows.outputs, 1) {}

  // Of the first strand's view.
  JS_INLINE RowView strand(int index) const {
    RowView view = *this;
    view.weights += index * count * kLanes;
    view.input_.move(index);
    view.second_input_.move(index);
    view.output_.move(index);
    view.second_output_.move(index);
    return view;
  }

  // The whole vectors end here. The tail has any columns after them, and overlap or padding.
  JS_INLINE int end() const { return columns & -kLanes; }
  JS_INLINE bool has_tail() const { return end() < columns; }
  JS_INLINE Ints new_lanes_of_tail() const {
    return (Bits)(lane_numbers() + (last - end())) < uint32_t(columns - end());
  }

  JS_INLINE const Element* row(int index) const {
    return index == 0 ? input_.start : second_input_.start;
  }
  JS_INLINE Floats input(int index, int64_t at) const {
    return read_vector<Format>(row(index) + at);
  }
  JS_INLINE Entry<VectorMath> entry(int64_t, Floats value, Floats second) const {
    return plain_entry(value, second);
  }
  JS_INLINE void put(int index, int64_t at, Floats result) const {
    write_vector<Format>((index == 0 ? output_.start : second_output_.start) + at, result);
  }

  // These two are of the first strand's view, and give each of those rows a lane.
  JS_INLINE Entry<VectorMath> labelled_entries(const Tile& tile, Span rows) const {
    Element values[kLanes] = {};
    for (int s = rows.begin; s < rows.end; ++s) {
      values[s - rows.begin] =
          input_.start[s * input_.stride + (tile.labels[s] < 0 ? 0 : tile.labels[s])];
    }
    Entry<VectorMath> entry = plain_entry(read_vector<Format>(values), splat(0));
    entry.is_label = load<Ints>(tile.labels + rows.begin) >= 0;
    return entry;
  }
  JS_INLINE void put_at_labels(const Tile& tile, Span rows, Floats results) const {
    Element values[kLanes];
    write_vector<Format>(values, results);
    for (int s = rows.begin; s < rows.end; ++s) {
      if (tile.labels[s] >= 0)
        output_.start[s * output_.stride + tile.labels[s]] = values[s - rows.begin];
    }
  }

 private:
  // Null, with no stride, for an absent array.
  struct Run {
    ElementOf<Format>* start = nullptr;
    int64_t stride = 0;

    JS_INLINE Run(const Tile& tile, const Array* arrays, int index) {
      if (!arrays[index].data) return;
      if (tile.is_direct()) {
        stride = arrays[index].outer_stride;
        start = static_cast<ElementOf<Format>*>(arrays[index].data) +
                (tile.group.first_slab * stride + tile.first_column);
      } else {
        stride = tile.pitch;
        start =
            reinterpret_cast<ElementOf<Format>*>(tile.data + index * tile.group.plan.layout.second);
      }
    }
    JS_INLINE void move(int rows) { start += rows * stride; }
  };

  Run input_, second_input_, output_, second_output_;
};

template <class View>
struct ViewType {
  using Type = View;
};

// Calls visit(ViewType<the tile's kind of view>). The plan asks only for those in kKernels.
template <Kernels kKernels, class Visit>
JS_INLINE void visit_view(const Tile& tile, Visit visit) {
  const bool has_mask = tile.group.plan.layout.keep;
  if constexpr (kKernels == Kernels::kAll && kHasDirect16BitRows) {
    const DType dtype =
        tile.is_direct() ? tile.group.problem.rows.inputs[0].dtype : DType::kFloat32;
    if (dtype == DType::kFloat16) return visit(ViewType<RowView<Float16>>{});
    if (dtype == DType::kBFloat16) return visit(ViewType<RowView<BFloat16>>{});
  }
  if constexpr (kKernels >= Kernels::kFloat32) {
    if (tile.is_by_lane() && !has_mask) return visit(ViewType<TileView<false>>{});
  }
  if constexpr (kKernels >= Kernels::kFloat32Rows) {
    if (!has_mask) return visit(ViewType<RowView<Float32>>{});
  }
  return visit(ViewType<TileView<true>>{});
}

}  // namespace jax_softmax::cpu::JS_ISA
