#pragma once

#include "core/ops/sink.h"
#include "core/ops/weights.h"

namespace jax_softmax {

struct Softmax : WithSink<ExpSum> {
  static constexpr const char* kName = "softmax";
  static constexpr std::array kInputs{"logits"};
  static constexpr std::array kOutputs{"result"};
  static constexpr std::array kResults{"max", "exp_sum"};
  static constexpr bool kUsesSlope = false;
  static constexpr int kFinishFields = 2;
  static constexpr bool kFinishesFromWeight = true, kSharesByWeight = true;
  static constexpr unsigned kWhenHeld =
      WithSink::kWhenHeld | kMaskedKernels | kBiasedKernels | kScaledKernels | kTypedMaskedKernels |
      kTypedBiasedKernels | kTypedCappedKernels | kTypedCappedMaskedKernels | kWideningKernels;
  static constexpr unsigned kWhenStreamed =
      kEveryPlainKernel | kOtherAxisKernels | kBiasedKernels | kScaledKernels;  // logsumexp

  template <class M>
  struct Finish {
    using Float = typename M::Float;
    Float share;

    Finish() = default;
    JS_INLINE Finish(Summary<M, Softmax> row, Float reference, const Given<M, Softmax>& given) {
      add_sink(row, row.exp_sum, given);
      share = row.weight_of(reference) * normaliser<M>(row.exp_sum);
    }
    JS_INLINE Float operator()(const Entry<M>& entry, Float weight) const {
      return zero_unless<M>(entry.counts, weight * share);
    }
  };
};

}  // namespace jax_softmax
