#pragma once

#include "core/ops/sink.h"

namespace jax_softmax {

// Softmax's backward pass where it needs the logits anyway: for a softcap's slope, or for the
// gradient of the scale, which follows from the two lever sums.
struct SoftmaxGradFromLogits : WithSink<> {
  using Self = SoftmaxGradFromLogits;
  static constexpr const char* kName = "softmax_grad_from_logits";
  static constexpr std::array kInputs{"logits", "cotangent"};
  static constexpr std::array kOutputs{"d_logits"};
  static constexpr bool kUsesLever = true;
  static constexpr bool kFinishesFromWeight = true;
  static constexpr unsigned kWhenHeld =
      kCappedKernels | kAnyDtypeKernels | kTypedCappedKernels | kTypedCappedMaskedKernels;

  template <class F>
  struct Fields {
    F max, exp_sum, total, lever_sum, lever_total;
  };
  static constexpr std::array kResults{"max", "exp_sum", "total", "lever_sum", "lever_total"};
  static constexpr int kFinishFields = 3;
  static constexpr unsigned kDearResults = 1 << 3 | 1 << 4;  // The lever sums.

  template <class M>
  static JS_INLINE void add(Summary<M, Self>& row, const Entry<M>& entry, typename M::Float weight,
                            const Given<M, Self>& given) {
    row.exp_sum = row.exp_sum + weight;
    row.total = M::fma(weight, entry.second, row.total);
    if (given.skips_dear_results) return;
    const auto weighted_lever = weight * entry.lever;
    row.lever_sum = row.lever_sum + weighted_lever;
    row.lever_total = M::fma(weighted_lever, entry.second, row.lever_total);
  }

  template <class M>
  static JS_INLINE void rescale(Summary<M, Self>& row, const Shift<M>& shift) {
    row.exp_sum = row.exp_sum * shift.factor;
    row.total = row.total * shift.factor;
    row.lever_sum = rescaled_or_zero(row.lever_sum, shift);
    row.lever_total = rescaled_or_zero(row.lever_total, shift);
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float share, mean;

    Finish() = default;
    JS_INLINE Finish(Summary<M, Self> row, Float reference, const Given<M, Self>& given) {
      add_sink(row, row.exp_sum, given);
      const Float inverse = normaliser<M>(row.exp_sum);
      share = row.weight_of(reference) * inverse;
      mean = row.total * inverse;
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      return zero_unless<M>(entry.keep, weight * share * (entry.second - mean) * entry.slope);
    }
  };
};

}  // namespace jax_softmax
