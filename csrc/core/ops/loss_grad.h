#pragma once

#include "core/ops/op.h"

namespace jax_softmax {

// The backward pass of the loss, logsumexp, log_prob and the entropy. With u = logit * rate and
// g = u - max * rate, the gradient of u is p * (factor + tilt * g) + constant. The label's is
// `at_label`, which the caller works out without cancellation, plus the former if `label_as_class`.
struct LossGrad : OpDefaults {
  static constexpr const char* kName = "loss_grad";
  static constexpr std::array kInputs{"logits"};
  static constexpr std::array kOutputs{"d_logits"};

  static constexpr std::array kRowOperands{RowOperand{"max"},
                                           RowOperand{"exp_sum"},
                                           optional_operand("rate", 1),
                                           optional_operand("factor"),
                                           optional_operand("tilt"),
                                           optional_operand("constant"),
                                           optional_operand("at_label"),
                                           optional_operand("label_as_class")};
  template <class F>
  struct RowOperands {
    F max, exp_sum, rate, factor, tilt, constant, at_label, label_as_class;
  };
  static constexpr bool kTakesLabels = true;
  static constexpr bool kUsesLever = true;
  static constexpr bool kIsOneStep = true;
  static constexpr unsigned kWhenStreamed =
      kEveryPlainKernel | kOtherAxisKernels | kCappedKernels | kScaledKernels | kTypedCappedKernels;

  template <class F>
  struct Fields {
    F d_scale, d_rate;
  };
  static constexpr std::array kResults{"d_scale", "d_rate"};
  static constexpr int kMaxima = 0;

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float max, rate, factor, tilt, constant, at_label, label_as_class;
    Float activity;  // 0 for a row whose gradient is 0, whatever it holds.

    Finish() = default;
    JS_INLINE Finish(const Summary<M, LossGrad>&, Float, const Given<M, LossGrad>& given)
        : max(given.max),
          rate(given.rate),
          factor(given.factor * normaliser<M>(given.exp_sum)),
          tilt(given.tilt * normaliser<M>(given.exp_sum)),
          constant(given.constant),
          at_label(given.at_label),
          label_as_class(given.label_as_class),
          activity(M::abs(given.factor) + M::abs(given.tilt) + M::abs(constant) +
                   M::abs(at_label)) {}

    JS_INLINE typename M::Bool reaches(const Entry<M>& entry) const {
      return (entry.keep | entry.is_label) & (activity != M::splat(0));
    }
    JS_INLINE Float d_u(const Entry<M>& entry) const {
      const Float g = (entry.value - max) * rate;
      const Float as_class = M::fma(M::exp(g), M::fma(tilt, floored<M>(g), factor), constant);
      const auto label_is_class = entry.keep & (label_as_class != M::splat(0));
      return M::select(entry.is_label, at_label + zero_unless<M>(label_is_class, as_class),
                       as_class);
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float) const {
      return zero_unless<M>(reaches(entry), d_u(entry) * (rate * entry.slope));
    }
  };

  template <class M>
  static JS_INLINE void add(Summary<M, LossGrad>& row, const Entry<M>& entry, typename M::Float,
                            const Given<M, LossGrad>& given) {
    const Finish<M> finish(row, given.max, given);
    const auto d_u = finish.d_u(entry);
    const auto is_reached = finish.reaches(entry);
    row.d_scale =
        M::select(is_reached, M::fma(d_u * given.rate, entry.lever, row.d_scale), row.d_scale);
    const auto shifted = finite_or_zero<M>(entry.value - given.max);
    row.d_rate = M::select(is_reached, M::fma(d_u, shifted, row.d_rate), row.d_rate);
  }
};

}  // namespace jax_softmax
