// What a kernel knows at compile time of its arrays. `N` is the entries in a pack.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/plan.h"

namespace jax_softmax::cuda {

template <Variant kWhich, int N>
struct FormatBase {
  static constexpr Variant kVariant = kWhich;
  static constexpr int kPack = N;
  static constexpr bool kHasOptions = kVariant != Variant::kPlain;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;

  // Plain kernels start sooner without the options' kilobyte of parameters.
  using Params = std::conditional_t<kHasOptions, Problem, Rows>;
  static JS_INLINE const Rows& rows(const Rows& params) { return params; }
  static JS_INLINE const Rows& rows(const Problem& params) { return params.rows; }
  static const Params& params(const Problem& problem) {
    if constexpr (kHasOptions) {
      return problem;
    } else {
      return problem.rows;
    }
  }
};

template <Variant kVariant, DType kType, int N>
struct Typed : FormatBase<kVariant, N> {
  static JS_INLINE DType dtype(DType) { return kType; }
};

// With N = 8 the inputs are 16-bit.
template <int N>
struct General : FormatBase<Variant::kGeneral, N> {
  static JS_INLINE DType dtype(DType given) { return given; }
};

// Calls visit(Typed{}), with packs of 16 bytes unless that is more than kMostEntries.
template <Variant kVariant, int kMostEntries = 8, class Visit>
auto visit_typed(DType dtype, Visit visit) {
  constexpr int kWide = std::min(kMostEntries, 4), kNarrow = kMostEntries;
  if (dtype == DType::kFloat32) return visit(Typed<kVariant, DType::kFloat32, kWide>{});
  if (dtype == DType::kFloat16) return visit(Typed<kVariant, DType::kFloat16, kNarrow>{});
  return visit(Typed<kVariant, DType::kBFloat16, kNarrow>{});
}

}  // namespace jax_softmax::cuda
