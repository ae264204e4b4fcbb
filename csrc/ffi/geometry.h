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
  Geometry(const Buffer& values, int64_t axis);

  int64_t outer() const { return count_elements(shape_, 0, axis_); }
  int64_t width() const { return shape_.back(); }
  int64_t inner() const { return count_elements(shape_, axis_, shape_.size() - 1); }
  bool empty() const;

  const Shape& shape() const { return shape_; }
  Shape per_row(int64_t entries = 1) const;

  // Of an operand that broadcasts to `full`.
  Operand locate(const Buffer& buffer, const Shape& full, DType dtype = DType::kFloat32) const;

 private:
  Shape shape_;
  size_t axis_;
};

}  // namespace jax_softmax::ffi
