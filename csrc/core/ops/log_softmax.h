#pragma once

#include "core/ops/sink.h"
#include "core/ops/weights.h"

namespace jax_softmax {

struct LogSoftmax : WithSink<ExpSum> {
  static constexpr const char* kName = "log_softmax";
  static constexpr std::array kInputs{"logits"};
  static constexpr std::array kOutputs{"result"};
  static constexpr std::array kResults{"max", "exp_sum"};
  static constexpr bool kUsesSlope = false;
  static constexpr int kFinishFields = 2;
  static constexpr unsigned kWhenHeld = WithSink::kWhenHeld | kMaskedKernels | kScaledKernels;

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float max, log_sum;  // Apart, since their sum loses log_sum when the logits are large.

    Finish() = default;
    JS_INLINE Finish(Summary<M, LogSoftmax> row, Float, const Given<M, LogSoftmax>& given) {
      add_sink(row, row.exp_sum, given);
      max = row.max;
      log_sum = M::log(row.exp_sum + (row.exp_sum - row.exp_sum));  // NaN for a row with a +inf.
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float) const {
      return M::select(entry.counts, (entry.value - max) - log_sum, M::splat(-INFINITY));
    }
  };
};

}  // namespace jax_softmax
