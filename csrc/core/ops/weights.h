// Three ways to sum a row's weights. Each is a set of fields that an op's summary includes.
#pragma once

#include "core/ops/op.h"

namespace jax_softmax {

// `max` and `exp_sum`, for an op whose summary is no more than that.
struct ExpSum : OpDefaults {
  template <class F>
  struct Fields {
    F max, exp_sum;
  };

  template <class M, class Op>
  static JS_INLINE void add(Summary<M, Op>& row, const Entry<M>&, typename M::Float weight,
                            const Given<M, Op>&) {
    row.exp_sum = row.exp_sum + weight;
  }

  template <class M, class Op>
  static JS_INLINE void rescale(Summary<M, Op>& row, const Shift<M>& shift) {
    row.exp_sum = row.exp_sum * shift.factor;
  }
};

// On a confident row, one weight is 1 and the others are lost in a sum with it. A gradient's
// 1 - p is their share, so both of the following keep them apart.

// `own` is the weight at the row's label, and `others` is the sum of the rest.
struct ApartFromLabel {
  template <class M, class Op>
  static JS_INLINE void add(Summary<M, Op>& row, const Entry<M>& entry, typename M::Float weight) {
    row.others = M::select(entry.is_label, row.others, row.others + weight);
    row.own = M::select(entry.is_label, weight, row.own);
  }

  template <class M, class Op>
  static JS_INLINE void rescale(Summary<M, Op>& row, const Shift<M>& shift) {
    row.others = row.others * shift.factor;
    row.own = row.own * shift.factor;
  }
};

// `ties` counts the entries that equal the maximum, and `rest` is the sum of the other weights.
struct ApartFromTop {
  template <class M, class Op>
  static JS_INLINE void add(Summary<M, Op>& row, const Entry<M>& entry, typename M::Float weight) {
    const auto tie = zero_unless<M>(entry.value == row.max, M::splat(1));
    row.ties = row.ties + tie;
    row.rest = row.rest + (weight - tie);
  }

  template <class M, class Op>
  static JS_INLINE void rescale(Summary<M, Op>& row, const Shift<M>& shift) {
    const auto still_tied = zero_unless<M>(shift.from == shift.to, row.ties);
    row.rest = (row.rest + (row.ties - still_tied)) * shift.factor;
    row.ties = still_tied;
  }

  // part - p * total, where `total` is the row's sum of the parts. If the top entry holds the whole
  // total, the first two terms cancel exactly and the third is the answer.
  template <class M>
  struct Excess {
    using Float = typename M::Float;
    Float tied_share, rest_share, per_weight;

    Excess() = default;
    // `unit` is the row's weight of an entry whose given weight is 1.
    JS_INLINE Excess(Float rest, Float ties, Float total, Float unit) {
      const Float inverse = normaliser<M>(rest + ties);
      tied_share = ties * inverse;
      rest_share = rest * inverse;
      per_weight = M::rounded_product(M::rounded_product(total, inverse), unit);
    }
    JS_INLINE Float operator()(Float part, Float weight) const {
      return M::fma(part, rest_share,
                    M::fma(-weight, per_weight, M::rounded_product(part, tied_share)));
    }
  };
};

}  // namespace jax_softmax
