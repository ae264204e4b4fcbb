// What each op computes, for CUDA and the CPU alike. Who holds which entries is a schedule's job.
//
// A schedule turns inputs into Entries, adds them to a Summary, merges a row's summaries, and
// passes each entry to the op's Finish. An entry's `weight` is exp(value - reference) for a
// reference of the schedule's choice, so one that has room computes each exponential once.
#pragma once

#include "core/problem.h"
#include "core/summary.h"

namespace jax_softmax {

template <class M>
struct Entry {
  typename M::Float value;      // After the options. For kExponential ops, -inf where not kept.
  typename M::Float cotangent;  // Anything where not kept.
  typename M::Float slope;      // Of the logit with respect to the input.
  typename M::Bool keep;
  typename M::Bool is_label;   // False where `lengths` cuts the label off.
  typename M::Float unmasked;  // The value before `where`, which does not hide a label.
};

// The options that come before the bias, in order. Each updates a logit and its slope.
template <class M>
JS_INLINE void apply_scale(typename M::Float& logit, typename M::Float& slope,
                           typename M::Float scale) {
  // Fused into the shift, the product would differ from the maximum that was taken of it.
  logit = M::rounded_product(logit, scale);
  slope = scale;
}

template <class M>
JS_INLINE void apply_softcap(typename M::Float& logit, typename M::Float& slope, float softcap,
                             float inverse_softcap) {
  const auto tanh = M::tanh(logit * M::splat(inverse_softcap));
  logit = M::rounded_product(tanh, M::splat(softcap));
  slope = slope * (M::splat(1) - tanh * tanh);
}

template <class M>
struct LossCotangents {
  typename M::Float log_sum, total, picked;
};

template <class M>
JS_INLINE typename M::Float kept_or_zero(const Entry<M>& entry, typename M::Float value) {
  return M::select(entry.keep, value, M::splat(0));
}

struct Softmax {
  static constexpr unsigned kFields = kExponential;
  static constexpr bool kHasCotangent = false;

  template <class M>
  static JS_INLINE void add(Summary<M, kFields>& summary, const Entry<M>&,
                            typename M::Float weight) {
    summary.exp_sum = summary.exp_sum + weight;
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float share;

    Finish() = default;
    JS_INLINE Finish(const Summary<M, kFields>& row, Float reference, const LossCotangents<M>&)
        : share(row.share(reference)) {}
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      return kept_or_zero(entry, weight * share);
    }
  };
};

struct LogSoftmax : Softmax {
  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float max, log_sum;  // Apart, since their sum loses log_sum when the logits are large.

    Finish() = default;
    JS_INLINE Finish(const Summary<M, kFields>& row, Float, const LossCotangents<M>&)
        : max(row.max), log_sum(M::log(row.normaliser())) {}
    JS_INLINE Float operator()(const Entry<M>& entry, Float) const {
      return M::select(entry.keep, (entry.value - max) - log_sum, M::splat(-INFINITY));
    }
  };
};

// Its values are softmax's outputs.
struct SoftmaxGrad {
  static constexpr unsigned kFields = kTotal;
  static constexpr bool kHasCotangent = true;

  template <class M>
  static JS_INLINE void add(Summary<M, kFields>& summary, const Entry<M>& entry,
                            typename M::Float) {
    summary.total = summary.total + kept_or_zero(entry, entry.value * entry.cotangent);
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float mean;

    Finish() = default;
    JS_INLINE Finish(const Summary<M, kFields>& row, Float, const LossCotangents<M>&)
        : mean(row.total) {}
    JS_INLINE Float operator()(const Entry<M>& entry, Float) const {
      return kept_or_zero(entry, entry.value * (entry.cotangent - mean) * entry.slope);
    }
  };
};

// Starts again from the logits: exp of a 16-bit log-probability is several percent off.
struct LogSoftmaxGrad {
  static constexpr unsigned kFields = kExponential | kTotal;
  static constexpr bool kHasCotangent = true;

  template <class M>
  static JS_INLINE void add(Summary<M, kFields>& summary, const Entry<M>& entry,
                            typename M::Float weight) {
    summary.exp_sum = summary.exp_sum + weight;
    summary.total = summary.total + kept_or_zero(entry, entry.cotangent);
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float factor;

    Finish() = default;
    JS_INLINE Finish(const Summary<M, kFields>& row, Float reference, const LossCotangents<M>&)
        : factor(row.share(reference) * row.total) {}
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      return kept_or_zero(entry, (entry.cotangent - weight * factor) * entry.slope);
    }
  };
};

// Its summary holds all that cross-entropy needs of a row, and its Finish is that summary's
// pullback. With only the log_sum cotangent, that is the gradient of logsumexp.
struct Loss {
  static constexpr unsigned kFields = kExponential | kTotal | kPicked;
  static constexpr bool kHasCotangent = false;

  template <class M>
  static JS_INLINE void add(Summary<M, kFields>& summary, const Entry<M>& entry,
                            typename M::Float weight) {
    summary.exp_sum = summary.exp_sum + weight;
    summary.total = summary.total + kept_or_zero(entry, entry.value);
    summary.picked = M::select(entry.is_label, entry.unmasked, summary.picked);
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float factor, d_total, d_picked;

    Finish() = default;
    JS_INLINE Finish(const Summary<M, kFields>& row, Float reference, const LossCotangents<M>& d)
        : factor(row.share(reference) * d.log_sum), d_total(d.total), d_picked(d.picked) {}
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      const Float as_class = kept_or_zero(entry, weight * factor + d_total);
      const Float gradient = M::select(entry.is_label, as_class + d_picked, as_class);
      return M::select(entry.keep | entry.is_label, gradient * entry.slope, M::splat(0));
    }
  };
};

// Calls visit(Op{}) with the op that `kind` names.
template <class Visit>
auto visit_op(OpKind kind, Visit visit) {
  switch (kind) {
    case OpKind::kSoftmax:
      return visit(Softmax{});
    case OpKind::kLogSoftmax:
      return visit(LogSoftmax{});
    case OpKind::kSoftmaxGrad:
      return visit(SoftmaxGrad{});
    case OpKind::kLogSoftmaxGrad:
      return visit(LogSoftmaxGrad{});
    case OpKind::kLoss:
      break;
  }
  return visit(Loss{});
}

// A row's summary in Rows::summary, for a scalar `M`.
template <class M, unsigned kFields>
JS_INLINE void write_summary(const SummaryArrays& arrays, int64_t row,
                             const Summary<M, kFields>& summary) {
  if constexpr (kFields & kExponential) {
    arrays.max[row] = summary.max;
    arrays.exp_sum[row] = summary.exp_sum;
  }
  if constexpr (kFields & kTotal) arrays.total[row] = summary.total;
  if constexpr (kFields & kPicked) arrays.picked[row] = summary.picked;
}

// Reads what a Finish needs: the loss's `total` and `picked` are results only, and stay absent.
template <class M, unsigned kFields>
JS_INLINE Summary<M, kFields> read_summary(const SummaryArrays& arrays, int64_t row) {
  auto summary = Summary<M, kFields>::empty();
  if constexpr (kFields & kExponential) {
    summary.max = M::splat(arrays.max[row]);
    summary.exp_sum = M::splat(arrays.exp_sum[row]);
  }
  if constexpr ((kFields & kTotal) && !(kFields & kPicked)) {
    summary.total = M::splat(arrays.total[row]);
  }
  return summary;
}

template <class M, unsigned kFields>
JS_INLINE LossCotangents<M> read_loss_cotangents(const LossCotangentArrays& arrays, int64_t row) {
  if constexpr (kFields & kPicked) {
    return {M::splat(arrays.log_sum[row]), M::splat(arrays.total[row]),
            M::splat(arrays.picked[row])};
  } else {
    return {};
  }
}

}  // namespace jax_softmax
