// The softcap of a few entries in registers.
#pragma once

#include "cuda/device/math.cuh"

namespace jax_softmax::cuda {

// The entries beyond the cap are needed again, so N should be no more than a pack.
template <int N>
__device__ __forceinline__ void apply_softcap(const Softcap<Math>& cap, float* logits,
                                              float* slopes, float* levers) {
  Capped<Math> capped[N];
  float largest = 0;  // A NaN gives NaN either way.
  for_each_index<N>([&](int i) {
    largest = fmaxf(largest, fabsf(logits[i]));
    capped[i] = cap.within(logits[i]);
  });
  if (!cap.is_within(largest)) {
    for_each_index<N>([&](int i) { capped[i] = cap.anywhere(logits[i]); });
  }
  for_each_index<N>([&](int i) {
    logits[i] = capped[i].logit;
    slopes[i] *= capped[i].slope;
    levers[i] *= capped[i].slope;
  });
}

}  // namespace jax_softmax::cuda
