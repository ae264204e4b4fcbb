// Where the rows of jax_softmax_rows_v1 and their broadcast operands lie in memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "ffi/arguments.h"

namespace jax_softmax::ffi {

// `values` is logically [batch..., width]. In memory its last axis lies at position `axis`.
class Geometry {
 public:
  Geometry(const Buffer& values, int64_t axis, int64_t pieces);

  int64_t outer() const { return count_elements(shape_, 0, axis_); }
  int64_t width() const { return shape_.back(); }
  int64_t inner() const { return count_elements(shape_, axis_, shape_.size() - 1); }
  bool empty() const;

  // Whether the rows were cut into pieces, and all of them are on this device.
  bool has_all_pieces() const { return has_all_pieces_; }

  const Shape& shape() const { return shape_; }
  Shape per_row(int64_t entries = 1) const;

  // Of an operand that broadcasts to `full`. With all the pieces here, it maps the joined rows.
  Operand locate(const Buffer& buffer, const Shape& full, DType dtype = DType::kFloat32) const;

 private:
  void expect_broadcastable(const Buffer& buffer, const Shape& full) const;

  Shape shape_;
  size_t axis_;
  bool has_all_pieces_ = false;
};

}  // namespace jax_softmax::ffi
