#pragma once

#include "core/ops/sink.h"
#include "core/ops/weights.h"

namespace jax_softmax {

// Starts again from the logits: exp of a 16-bit log-probability is several percent off.
struct LogSoftmaxGrad : WithSink<> {
  static constexpr const char* kName = "log_softmax_grad";
  static constexpr std::array kInputs{"logits", "cotangent"};
  static constexpr std::array kOutputs{"d_logits"};
  static constexpr bool kFinishesFromWeight = true;
  static constexpr unsigned kWhenHeld = WithSink::kWhenHeld | kScaledKernels;

  template <class F>
  struct Fields {
    F max, rest, ties, total;
  };
  static constexpr std::array kResults{"max", "rest", "ties", "total", "exp_sum"};
  static constexpr int kFinishFields = 4;

  template <class M, class Op>
  static JS_INLINE void add(Summary<M, Op>& row, const Entry<M>& entry, typename M::Float weight,
                            const Given<M, Op>&) {
    ApartFromTop::add(row, entry, weight);
    row.total = row.total + entry.second;
  }

  template <class M, class Op>
  static JS_INLINE void rescale(Summary<M, Op>& row, const Shift<M>& shift) {
    ApartFromTop::rescale(row, shift);
  }

  template <class M, class Op>
  static JS_INLINE void report(const Summary<M, Op>& row, typename M::Float* results) {
    OpDefaults::report(row, results);
    results[row.kSize] = row.rest + row.ties;
  }

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    ApartFromTop::Excess<M> excess;

    Finish() = default;
    template <class Op>
    JS_INLINE Finish(Summary<M, Op> row, Float reference, const Given<M, Op>& given) {
      add_sink(row, row.rest, given);
      excess = {row.rest, row.ties, row.total, row.weight_of(reference)};
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      return zero_unless<M>(entry.keep, excess(entry.second, weight) * entry.slope);
    }
  };
};

}  // namespace jax_softmax
