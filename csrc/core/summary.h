// The summary of a run of values, and the merge that threads, blocks and partitions all use.
//
// `M` supplies the arithmetic, so that the same code runs on a GPU thread's float and on a CPU's
// SIMD vector:
//   M::Float, M::Bool   the lanes, with + - *, and a mask over them
//   M::splat(float)
//   M::select(mask, a, b)
//   M::max(a, b), M::min(a, b)   a is never NaN; if b is, the result is either of them
//   M::exp(x)           -inf gives 0, +inf gives +inf, NaN gives NaN, 0 gives exactly 1
//   M::log(x), M::tanh(x), M::reciprocal(x)
//   M::rounded_product(a, b)   never fused into a following addition
#pragma once

#include <cfloat>
#include <cmath>

#include "core/portable.h"

namespace jax_softmax {

// Which fields of a Summary an op uses. The others cost nothing.
enum Fields : unsigned { kExponential = 1, kTotal = 2, kPicked = 4 };

JS_INLINE constexpr int field_count(unsigned fields) {
  return (fields & kExponential ? 2 : 0) + (fields & kTotal ? 1 : 0) + (fields & kPicked ? 1 : 0);
}

// `max` is clamped to the finite range, so no shift computes inf - inf and the merge needs no
// guard. The special cases show in `exp_sum`: 0 for only -inf, +inf for a +inf, NaN for a NaN.
template <class M, unsigned kFields>
struct Summary {
  using Float = typename M::Float;

  Float max;
  Float exp_sum;  // Of exp(value - max).
  Float total;    // A plain sum. The op says of what.
  Float picked;   // The value at the row's label.

  static JS_INLINE Summary empty() {
    return {M::splat(-FLT_MAX), M::splat(0), M::splat(0), M::splat(0)};
  }

  // An empty summary that is ready for values up to `peak`, which is at least -FLT_MAX or NaN.
  static JS_INLINE Summary up_to(Float peak) {
    return {M::min(M::splat(FLT_MAX), peak), M::splat(0), M::splat(0), M::splat(0)};
  }

  JS_INLINE Float weight_of(Float value) const { return M::exp(value - max); }

  JS_INLINE void move_to(Float new_max) {
    if constexpr (kFields & kExponential) {
      exp_sum = exp_sum * M::exp(max - new_max);
      max = new_max;
    }
  }

  // For a summary with the same `max`.
  JS_INLINE void add_sums(const Summary& other) {
    if constexpr (kFields & kExponential) exp_sum = exp_sum + other.exp_sum;
    if constexpr (kFields & kTotal) total = total + other.total;
    if constexpr (kFields & kPicked) picked = picked + other.picked;
  }

  JS_INLINE void merge(Summary other) {
    const Float joint_max = M::max(max, other.max);
    move_to(joint_max);
    other.move_to(joint_max);
    add_sums(other);
  }

  // A +inf makes the whole row NaN, as it does in jax.nn.
  JS_INLINE Float normaliser() const { return exp_sum + (exp_sum - exp_sum); }

  // What turns exp(value - reference) into a probability.
  JS_INLINE Float share(Float reference) const {
    return weight_of(reference) * M::reciprocal(normaliser());
  }

  // Calls visit(index, field) for the fields in use, with indices 0 to field_count() - 1.
  template <class Visit>
  JS_INLINE void for_each_field(Visit visit) {
    if constexpr (kFields & kExponential) {
      visit(0, max);
      visit(1, exp_sum);
    }
    if constexpr (kFields & kTotal) visit(field_count(kFields & kExponential), total);
    if constexpr (kFields & kPicked) visit(field_count(kFields) - 1, picked);
  }
};

// Merges any number of one row's summaries in turn, for a scalar `M`. Repeating Summary::merge
// would let rounding grow with their number. Here the sums are doubles, and `max` may lag the true
// maximum by 1, so that whatever is rescaled also shrinks.
template <class M, unsigned kFields>
class RunningSummary {
 public:
  JS_INLINE void add(const Summary<M, kFields>& next) {
    if constexpr (kFields & kExponential) {
      if (next.max - max_ > 1) {
        exp_sum_ *= M::exp(max_ - next.max);
        max_ = next.max;
      }
      exp_sum_ += next.exp_sum * M::exp(next.max - max_);
    }
    if constexpr (kFields & kTotal) total_ += next.total;
    if constexpr (kFields & kPicked) picked_ += next.picked;
  }

  JS_INLINE Summary<M, kFields> result() const {
    return {max_, static_cast<float>(exp_sum_), static_cast<float>(total_), picked_};
  }

 private:
  float max_ = -FLT_MAX;
  float picked_ = 0;
  double exp_sum_ = 0;
  double total_ = 0;
};

}  // namespace jax_softmax
