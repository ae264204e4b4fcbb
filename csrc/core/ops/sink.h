// What softmax, log_softmax and the gradients that start from their logits have in common.
#pragma once

#include "core/ops/op.h"

namespace jax_softmax {

// A sink is one more logit, which joins a row's normaliser and has no output.
template <class Base = OpDefaults>
struct WithSink : Base {
  static constexpr std::array kRowOperands{optional_operand("sink", -INFINITY)};
  template <class F>
  struct RowOperands {
    F sink;
  };
  static constexpr bool kTakesFill = true;
  static constexpr bool kRowDataIsOption = true;
  static constexpr unsigned kWhenHeld =
      kEveryPlainKernel | kOtherAxisKernels | kCappedKernels | kAnyDtypeKernels;
  static constexpr unsigned kWhenStreamed = kGeneralOnly;
};

// Moves the summary to cover the sink, and adds the sink's weight to `sum`, one of its fields.
template <class M, class Op>
JS_INLINE void add_sink(Summary<M, Op>& row, typename M::Float& sum, const Given<M, Op>& given) {
  if (!given.any) return;
  Summary<M, Op> target = row.without_sums();
  target.cover(given.sink, given.sink);
  target.clamp();
  row.move_to(target);
  sum = sum + row.weight_of(given.sink);
}

}  // namespace jax_softmax
