#pragma once

#include "core/ops/weights.h"

namespace jax_softmax {

// Its summary holds all that cross-entropy and logsumexp need of a row. Its output is the gradient
// of weight * loss, for a caller that knows each row's weight before the forward pass.
struct Loss : OpDefaults {
  static constexpr const char* kName = "loss";
  static constexpr std::array kInputs{"logits"};
  static constexpr std::array kOutputs{"d_logits"};

  static constexpr std::array kRowOperands{
      optional_operand("weight", 1), optional_operand("smoothing"), optional_operand("z_loss")};
  template <class F>
  struct RowOperands {
    F weight, smoothing, z_loss;
  };
  static constexpr bool kTakesLabels = true;
  static constexpr bool kFinishesFromWeight = true;
  static constexpr unsigned kWhenHeld =
      kPlainKernels | kCappedKernels | kScaledKernels | kTypedCappedKernels;
  static constexpr unsigned kWhenStreamed = kEveryPlainKernel | kOtherAxisKernels | kMaskedKernels |
                                            kCappedKernels | kScaledKernels | kTypedCappedKernels;

  // `total` is kSumScale times the sum of value - max, over the `count` entries that count.
  template <class F>
  struct Fields {
    F max, others, own, picked, total, count;
  };
  static constexpr std::array kResults{"max",   "others", "own",     "picked",
                                       "total", "count",  "exp_sum", "plain_total"};
  static constexpr int kFinishFields = 6;
  static constexpr unsigned kLabelFields = 1 << 2 | 1 << 3;
  static constexpr unsigned kDearResults = 1 << 4 | 1 << 7;  // The two totals, for label smoothing.

  template <class M>
  static JS_INLINE void add(Summary<M, Loss>& row, const Entry<M>& entry, typename M::Float weight,
                            const Given<M, Loss>& given) {
    const auto scale = M::splat(kSumScale);
    ApartFromLabel::add(row, entry, weight);
    row.picked = M::select(entry.is_label, entry.unmasked, row.picked);
    row.count = row.count + zero_unless<M>(entry.counts, M::splat(1));
    if (given.skips_dear_results) return;
    row.total =
        row.total + zero_unless<M>(entry.counts, M::fma(entry.value, scale, -row.max * scale));
  }

  template <class M>
  static JS_INLINE void rescale(Summary<M, Loss>& row, const Shift<M>& shift) {
    const auto scale = M::splat(kSumScale);
    ApartFromLabel::rescale(row, shift);
    row.total = M::fma(row.count, shift.from * scale - shift.to * scale, row.total);
  }

  template <class M>
  static JS_INLINE void report(const Summary<M, Loss>& row, typename M::Float* results) {
    OpDefaults::report(row, results);
    results[row.kSize] = row.others + row.own;
    results[row.kSize + 1] =
        M::fma(row.count, row.max * M::splat(kSumScale), row.total) * M::splat(1 / kSumScale);
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float factor, constant, at_label;
    Float activity;  // 0 for a row whose gradient is 0, whatever it holds.

    Finish() = default;
    JS_INLINE Finish(const Summary<M, Loss>& row, Float reference, const Given<M, Loss>& given) {
      const Float exp_sum = row.others + row.own, share = given.weight * normaliser<M>(exp_sum);
      const Float z_slope = zero_unless<M>(
          given.z_loss != M::splat(0), M::splat(2) * given.z_loss * (row.max + M::log(exp_sum)));
      factor = row.weight_of(reference) * share * (M::splat(1) + z_slope);
      constant = -given.weight * given.smoothing * M::reciprocal(row.count);
      at_label = share * (row.own * (z_slope + given.smoothing) -
                          row.others * (M::splat(1) - given.smoothing));
      activity = zero_unless<M>(row.count > M::splat(0), given.weight);
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      const Float gradient =
          M::select(entry.is_label, at_label + zero_unless<M>(entry.keep, constant),
                    M::fma(weight, factor, constant));
      return zero_unless<M>((entry.keep | entry.is_label) & (activity != M::splat(0)),
                            gradient * entry.slope);
    }
  };
};

}  // namespace jax_softmax
