// What a kernel knows at compile time of its arrays. `N` is the entries in a pack.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "cuda/plan/instances.h"
#include "cuda/plan/typed_options.h"

namespace jax_softmax::cuda {

template <Variant kWhich, int N>
struct FormatBase {
  static constexpr Variant kVariant = kWhich;
  static constexpr int kPack = N;
  static constexpr bool kHasOptions = kVariant != Variant::kPlain;
  static constexpr bool kIsTyped = is_typed(kVariant);
  // The next three are for kernels that are not typed.
  static constexpr bool kHasBias = kVariant >= Variant::kBiased;
  static constexpr bool kHasSoftcap = kVariant >= Variant::kCapped;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  // Such packs can be compared two entries to an instruction, before they are decoded.
  static constexpr bool kHasPlainPairs = !kHasOptions && N == 8;

  // Plain kernels start sooner without the options' kilobyte of parameters.
  using Params =
      std::conditional_t<!kIsTyped, Problem, std::conditional_t<kHasOptions, TypedProblem, Rows>>;
  static JS_INLINE const Rows& rows(const Params& params) {
    if constexpr (kHasOptions) {
      return params.rows;
    } else {
      return params;
    }
  }
  static Params params(const Problem& problem) {
    if constexpr (!kIsTyped) {
      return problem;
    } else if constexpr (kHasOptions) {
      return {problem.rows, *TypedOptions::of(problem)};
    } else {
      return problem.rows;
    }
  }
};

template <DType kType, int N>
struct Typed : FormatBase<Variant::kPlain, N> {
  static JS_INLINE constexpr DType dtype(DType) { return kType; }
  static JS_INLINE constexpr DType output_dtype(DType) { return kType; }
};

template <Variant kVariant, int N, DType kInput, DType kBias = kInput, DType kOutput = kInput>
struct TypedWithOptions : FormatBase<kVariant, N> {
  static JS_INLINE constexpr DType dtype(DType) { return kInput; }
  static JS_INLINE constexpr DType output_dtype(DType) { return kOutput; }
};

// Reads its dtypes at run time. With N = 8 they are all 16-bit.
template <Variant kVariant, int N>
struct Untyped : FormatBase<kVariant, N> {
  static JS_INLINE DType dtype(DType given) {
    return N < 8 || given == DType::kFloat16 ? given : DType::kBFloat16;
  }
  static JS_INLINE DType output_dtype(DType given) { return dtype(given); }
};

template <int N>
using General = Untyped<Variant::kGeneral, N>;

// Calls visit(Typed{}), with packs of 16 bytes unless that is more than kMostEntries.
template <int kMostEntries = 8, bool kHasFloat16 = true, class Visit>
auto visit_typed(DType dtype, Visit visit) {
  constexpr int kWide = std::min(kMostEntries, 4), kNarrow = kMostEntries;
  if (dtype == DType::kFloat32) return visit(Typed<DType::kFloat32, kWide>{});
  if constexpr (kHasFloat16) {
    if (dtype == DType::kFloat16) return visit(Typed<DType::kFloat16, kNarrow>{});
  }
  return visit(Typed<DType::kBFloat16, kNarrow>{});
}

// Calls visit(TypedWithOptions{}) for a call that the planner gave this variant.
template <Variant kVariant, bool kMayWiden, class Visit>
cudaError_t visit_typed_with_options(const Problem& problem, int pack, Visit visit) {
  return visit_typed(problem.rows.inputs[0].dtype, [&](auto plain) {
    constexpr DType kType = decltype(plain)::dtype({}), kWide = DType::kFloat32;
    constexpr int N = decltype(plain)::kPack;
    if constexpr (N == 8 && kVariant == Variant::kTypedBiased) {
      if (problem.options.bias.dtype == kWide)
        return visit(TypedWithOptions<kVariant, N, kType, kWide>{});
    }
    if constexpr (N == 8 && kMayWiden && kVariant == Variant::kScaled) {
      if (pack == 4) return visit(TypedWithOptions<kVariant, 4, kType, kType, kWide>{});
    }
    if constexpr (N == 8 || !has_masks(kVariant))
      return visit(TypedWithOptions<kVariant, N, kType>{});
    return cudaErrorInvalidDeviceFunction;
  });
}

}  // namespace jax_softmax::cuda
