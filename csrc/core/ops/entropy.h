#pragma once

#include "core/ops/weights.h"

namespace jax_softmax {

// What a row's entropy and its label's log-probability need. `moment` is the sum of each weight
// times its logarithm, so the entropy is log(exp_sum) - moment / exp_sum.
struct Entropy : OpDefaults {
  static constexpr const char* kName = "entropy";
  static constexpr std::array kInputs{"logits"};

  static constexpr std::array kRowOperands{optional_operand("rate", 1)};
  template <class F>
  struct RowOperands {
    F rate;
  };
  static constexpr bool kTakesLabels = true;
  static constexpr unsigned kWhenStreamed = kEveryPlainKernel | kCappedKernels;

  template <class F>
  struct Fields {
    F max, rate, others, own, picked, moment;
  };
  static constexpr bool kHasRate = true;
  static constexpr unsigned kLabelFields = 1 << 3 | 1 << 4;
  static constexpr std::array kResults{"max", "others", "own", "picked", "moment", "exp_sum"};

  template <class M>
  static JS_INLINE void add(Summary<M, Entropy>& row, const Entry<M>& entry,
                            typename M::Float weight, const Given<M, Entropy>&) {
    ApartFromLabel::add(row, entry, weight);
    row.picked = M::select(entry.is_label, entry.value, row.picked);
    row.moment = M::fma(weight, floored<M>(row.times_rate(entry.value - row.max)), row.moment);
  }

  template <class M>
  static JS_INLINE void rescale(Summary<M, Entropy>& row, const Shift<M>& shift) {
    row.moment =
        M::fma(row.others + row.own, floored<M>(shift.exponent), row.moment) * shift.factor;
    ApartFromLabel::rescale(row, shift);
  }

  template <class M>
  static JS_INLINE void report(const Summary<M, Entropy>& row, typename M::Float* results) {
    report_as(results, row.max, row.others, row.own, row.picked, row.moment, row.others + row.own);
  }
};

}  // namespace jax_softmax
