#pragma once

#include "core/ops/op.h"

namespace jax_softmax {

// Softmax's backward pass, from its output. The options matter only through their slope.
struct SoftmaxGrad : OpDefaults {
  static constexpr const char* kName = "softmax_grad";
  static constexpr std::array kInputs{"probabilities", "cotangent"};
  static constexpr int kLogitInputs = 0;
  static constexpr std::array kOutputs{"d_logits"};

  static constexpr std::array kRowOperands{optional_operand("sink_share")};
  template <class F>
  struct RowOperands {
    F sink_share;
  };
  static constexpr bool kTakesFill = true;
  static constexpr bool kRowDataIsOption = true;
  static constexpr unsigned kWhenHeld = kEveryPlainKernel | kOtherAxisKernels | kMaskedKernels |
                                        kAnyDtypeKernels | kScaledKernels | kTypedMaskedKernels;
  static constexpr unsigned kWhenStreamed = kGeneralOnly;

  // Rounded probabilities do not sum to 1. On a confident row that error would be the whole
  // gradient, so the mean divides by the mass that they do have.
  template <class F>
  struct Fields {
    F total, mass;
  };
  static constexpr std::array kResults{"total", "mass"};
  static constexpr int kMaxima = 0, kFinishFields = 2;

  template <class M>
  static JS_INLINE void add(Summary<M, SoftmaxGrad>& row, const Entry<M>& entry, typename M::Float,
                            const Given<M, SoftmaxGrad>&) {
    row.total = M::fma(entry.value, entry.second, row.total);
    row.mass = row.mass + entry.value;
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float mean;

    Finish() = default;
    JS_INLINE Finish(const Summary<M, SoftmaxGrad>& row, Float,
                     const Given<M, SoftmaxGrad>& given) {
      const Float mass = given.any ? row.mass + given.sink_share : row.mass;
      mean = M::select(mass < M::splat(FLT_MIN), row.total, row.total * M::reciprocal(mass));
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float) const {
      return zero_unless<M>(entry.keep, entry.value * (entry.second - mean) * entry.slope);
    }
  };
};

}  // namespace jax_softmax
