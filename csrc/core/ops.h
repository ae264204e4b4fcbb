// The list of ops, and what handlers, planners and schedules ask of one. ops/op.h describes an op.
#pragma once

#include <tuple>
#include <type_traits>

#include "core/ops/entropy.h"
#include "core/ops/kl.h"
#include "core/ops/kl_grad.h"
#include "core/ops/log_softmax.h"
#include "core/ops/log_softmax_grad.h"
#include "core/ops/log_softmax_scale_grad.h"
#include "core/ops/loss.h"
#include "core/ops/loss_grad.h"
#include "core/ops/soft_targets.h"
#include "core/ops/soft_targets_grad.h"
#include "core/ops/softmax.h"
#include "core/ops/softmax_grad.h"
#include "core/ops/softmax_grad_from_logits.h"
#include "core/problem.h"

namespace jax_softmax {

// Softmax comes first, as the op of a default `Rows`.
using Ops = std::tuple<Softmax, LogSoftmax, SoftmaxGrad, SoftmaxGradFromLogits, LogSoftmaxGrad,
                       LogSoftmaxScaleGrad, Loss, Entropy, LossGrad, Kl, KlGrad, SoftTargets,
                       SoftTargetsGrad>;
inline constexpr int kOpCount = std::tuple_size_v<Ops>;

// Calls visit(Op{}) with the op at that place in the list.
template <int kFirst = 0, class Visit>
JS_HOST_INLINE constexpr auto visit_op(int op, Visit visit) {
  if constexpr (kFirst + 1 < kOpCount) {
    if (op != kFirst) return visit_op<kFirst + 1>(op, visit);
  }
  return visit(std::tuple_element_t<kFirst, Ops>{});
}

template <class Op, int kFirst = 0>
constexpr int place_of() {
  if constexpr (std::is_same_v<Op, std::tuple_element_t<kFirst, Ops>>) {
    return kFirst;
  } else {
    return place_of<Op, kFirst + 1>();
  }
}

template <class Op>
inline constexpr int kInputCount = Op::kInputs.size();
template <class Op>
inline constexpr int kOutputCount = Op::kOutputs.size();
template <class Op>
inline constexpr int kRowOperandCount = Op::kRowOperands.size();
template <class Op>
inline constexpr int kResultCount = Op::kResults.size();
template <class Op>
inline constexpr int kFieldCount = sizeof(typename Op::template Fields<float>) / sizeof(float);
// Its outputs wait for the row's summary, so a schedule that reads a row once must hold it.
template <class Op>
inline constexpr bool kIsTwoStep = kOutputCount<Op> > 0 && !Op::kIsOneStep;

// What an entry that does not count holds in that input.
template <class Op>
JS_INLINE constexpr float neutral_input(int input) {
  return input < Op::kLogitInputs ? -INFINITY : 0;
}

// The declaration as data, for code that is not compiled for each op.
struct OpFacts {
  int inputs, logit_inputs, outputs, row_operands, fields, maxima, finish_fields, results;
  bool takes_labels, takes_fill, uses_slope, uses_lever, is_two_step, row_data_is_option;
  unsigned when_held, when_streamed;
};

template <class Op>
constexpr OpFacts facts_of() {
  static_assert(kInputCount<Op> <= kMaxArrays && kOutputCount<Op> <= kMaxArrays);
  static_assert(kRowOperandCount<Op> <= kMaxRowValues && kResultCount<Op> <= kMaxRowValues &&
                kFieldCount<Op> <= kMaxRowValues);
  static_assert(sizeof(typename Op::template RowOperands<float>) / sizeof(float) ==
                kRowOperandCount<Op>);
  static_assert(!kIsTwoStep<Op> || !Op::kHasRate, "a Finish's weights have no rate");
  return {kInputCount<Op>,  Op::kLogitInputs,     kOutputCount<Op>,  kRowOperandCount<Op>,
          kFieldCount<Op>,  Op::kMaxima,          Op::kFinishFields, kResultCount<Op>,
          Op::kTakesLabels, Op::kTakesFill,       Op::kUsesSlope,    Op::kUsesLever,
          kIsTwoStep<Op>,   Op::kRowDataIsOption, Op::kWhenHeld,     Op::kWhenStreamed};
}

JS_HOST_INLINE constexpr OpFacts facts_of(int op) {
  return visit_op(op, [](auto known) { return facts_of<decltype(known)>(); });
}

// A call of that op with no arrays yet, and with the fallbacks of its row operands.
inline Rows rows_for(int op, Phase phase) {
  Rows rows;
  rows.op = op;
  rows.phase = phase;
  visit_op(op, [&](auto known) {
    float* fallback = rows.given.fallback;
    for (const RowOperand& operand : known.kRowOperands) *fallback++ = operand.fallback;
  });
  return rows;
}

template <class Op>
JS_INLINE bool skips_dear_results(const Rows& rows) {
  bool skips = true;
  for_each_index<kResultCount<Op>>([&](int i) JS_INLINE_LAMBDA {
    if (Op::kDearResults >> i & 1) skips &= !rows.summary.data[i];
  });
  return skips;
}

template <class M, class Op>
JS_INLINE Given<M, Op> without_operands(const Rows& rows) {
  Given<M, Op> given{};
  given.any = !Op::kRowDataIsOption;
  given.skips_dear_results = skips_dear_results<Op>(rows);
  return given;
}

// The next three move one row's values, for a scalar `M`.

template <class M, class Op>
JS_INLINE Given<M, Op> read_given(const Rows& rows, int64_t row) {
  Given<M, Op> given = without_operands<M, Op>(rows);
  for_each_index<kRowOperandCount<Op>>([&](int i) JS_INLINE_LAMBDA {
    given[i] = rows.given.read(i, row);
    given.any |= rows.given.data[i] != nullptr;
  });
  return given;
}

// Only the fields that Finish reads.
template <class M, class Op>
JS_INLINE Summary<M, Op> read_summary(const RowValues& values, int64_t row) {
  auto summary = Summary<M, Op>::empty();
  for_each_index<Op::kFinishFields>([&](int i)
                                        JS_INLINE_LAMBDA { summary[i] = values.read(i, row); });
  return summary;
}

template <class M, class Op>
JS_INLINE void write_results(const RowValues& values, int64_t row, const Summary<M, Op>& summary) {
  float results[kResultCount<Op>];
  Op::report(summary, results);
  for_each_index<kResultCount<Op>>([&](int i) JS_INLINE_LAMBDA {
    if (values.data[i]) values.data[i][row] = results[i];
  });
}

}  // namespace jax_softmax
