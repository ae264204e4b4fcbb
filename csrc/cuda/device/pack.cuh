// N entries in a thread's registers, and the op applied to them.
#pragma once

#include "cuda/device/math.cuh"

namespace jax_softmax::cuda {

template <class Op, int N>
struct Pack {
  static constexpr int kSize = N;
  static constexpr bool kExponentials = Op::kFields & kExponential;

  float value[N], cotangent[N], slope[N], weight[N], unmasked[N];
  unsigned keep;  // A bit an entry.
  int label;      // Its place in this pack, if it is here.

  __device__ __forceinline__ Entry<Math> entry(int i) const {
    return {value[i], cotangent[i], slope[i], (keep >> i & 1) != 0, label == i, unmasked[i]};
  }

  __device__ __forceinline__ float peak(float so_far) const {
#pragma unroll
    for (int i = 0; i < N; ++i) so_far = Math::max(so_far, value[i]);
    return so_far;
  }

  __device__ __forceinline__ void weigh(float reference) {
#pragma unroll
    for (int i = 0; i < N; ++i) weight[i] = kExponentials ? Math::exp(value[i] - reference) : 0;
  }

  // summary.max already covers these entries.
  __device__ __forceinline__ void add_to(SummaryOf<Op>& summary) {
    weigh(summary.max);
#pragma unroll
    for (int i = 0; i < N; ++i) Op::add(summary, entry(i), weight[i]);
  }

  // The online step. Summing the pack apart keeps the chain of roundings short.
  __device__ __forceinline__ void merge_into(SummaryOf<Op>& summary) {
    auto own = SummaryOf<Op>::up_to(peak(summary.max));
    add_to(own);
    summary.move_to(own.max);
    summary.add_sums(own);
  }

  // After `weigh`, with the reference that `finish` was made for.
  __device__ __forceinline__ void finish_into(const FinishOf<Op>& finish, float* out) const {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = finish(entry(i), weight[i]);
  }
};

}  // namespace jax_softmax::cuda
