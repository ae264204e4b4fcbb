// What a kernel knows at compile time of its arrays. `N` is the entries in a pack.
#pragma once

#include "core/problem.h"

namespace jax_softmax::cuda {

// One dtype for all arrays, and no options.
template <DType kType, int N = 16 / size_of(kType)>
struct Plain {
  using Params = Rows;
  static constexpr bool kFused = false;
  static constexpr int kPack = N;
  static JS_INLINE DType dtype(DType) { return kType; }
  static JS_INLINE const Rows& rows(const Rows& params) { return params; }
  static const Rows& params(const Problem& problem) { return problem.rows; }
};

// Dtypes and options are read at run time. With N = 8 the inputs are 16-bit.
template <int N>
struct Fused {
  using Params = Problem;
  static constexpr bool kFused = true;
  static constexpr int kPack = N;
  static JS_INLINE DType dtype(DType given) { return given; }
  static JS_INLINE const Rows& rows(const Problem& params) { return params.rows; }
  static const Problem& params(const Problem& problem) { return problem; }
};

// Calls visit(Plain<dtype>{}), with packs of 16 bytes, or else of one entry.
template <bool kPacked = true, class Visit>
auto visit_plain(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(Plain<DType::kFloat32, kPacked ? 4 : 1>{});
  if (dtype == DType::kFloat16) return visit(Plain<DType::kFloat16, kPacked ? 8 : 1>{});
  return visit(Plain<DType::kBFloat16, kPacked ? 8 : 1>{});
}

}  // namespace jax_softmax::cuda
