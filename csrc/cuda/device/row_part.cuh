// One block's part of a contiguous row. Part 0 also has the row's loose entries, one to a thread.
#pragma once

#include "cuda/device/exchange.cuh"
#include "cuda/device/row_cut.cuh"
#include "cuda/device/typed_row.cuh"

namespace jax_softmax::cuda {

template <class Op, class Format>
struct RowPart {
  using Params = typename Format::Params;
  static constexpr int N = Format::kPack;

  const Params& params;
  const int64_t row;
  const int index;
  const RowCut<N, int64_t> cut;
  const int64_t begin, end;  // In packs. `end` is at or below `begin` if the part has none.

  __device__ __forceinline__ RowPart(const Params& params, const PartGeometry& geometry,
                                     int64_t row, int index)
      : params(params),
        row(row),
        index(index),
        cut(row * rows().inputs[0].outer_stride, rows().width, geometry.granule),
        begin(index * geometry.part_packs),
        end(min(begin + geometry.part_packs, cut.packs)) {}

  // Items number the parts of all rows in turn.
  static __device__ __forceinline__ RowPart of_item(const Params& params,
                                                    const PartGeometry& geometry,
                                                    const Sharing& sharing, int64_t item) {
    const int64_t row = sharing.by_parts.divide(item);
    return {params, geometry, row, static_cast<int>(item - row * sharing.parts)};
  }

  __device__ const Rows& rows() const { return Format::rows(params); }
  __device__ int64_t column_of(int64_t pack) const { return cut.head + pack * N; }
  __device__ __forceinline__ Streams<Op, Format> place(int64_t column) const {
    return Streams<Op, Format>::at(rows(), row) + column;
  }

  __device__ bool has_loose(int number) const {
    return index == 0 && cut.loose_column(number) < rows().width;
  }
  __device__ __forceinline__ Streams<Op, Format> loose_place(int number) const {
    return place(cut.loose_column(number));
  }
};

}  // namespace jax_softmax::cuda
