// From a tile of scores to its logits, and in the backward pass on to their gradients. Each option
// is one branch a tile, which all threads take alike.
#pragma once

#include <cfloat>

#include "cuda/attention/masks.cuh"
#include "cuda/attention/ring.cuh"
#include "cuda/device/math.cuh"

namespace jax_softmax::cuda::attention {

inline constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

// The GPU's own tanh has only 11 bits, and a cap multiplies its error. These are within 1e-6.
inline constexpr float kSmallForTanh = 0.5f;

__device__ __forceinline__ float tanh_of_small(float x) {
  const float square = x * x;
  return x * fmaf(fmaf(fmaf(-0.044789456f, square, 0.13206714f), square, -0.33328265f), square, 1);
}

__device__ __forceinline__ float tanh_of_any(float x) {
  const float of_large = fmaf(Math::reciprocal(power_of_two(x * (2 * kLog2E)) + 1), -2, 1);
  return fabsf(x) < kSmallForTanh ? tanh_of_small(x) : of_large;
}

// The logits of one group. A tile holds them divided by `unit`. That is the scale where it can be,
// so that the scale costs nothing: it joins the factor that the exponential has anyway.
template <class C>
class Logits {
 public:
  __device__ __forceinline__ Logits(const Inputs& in, int group)
      : scale(in.scale.at(group, 0, 1)), in_(in) {}

  const float scale;

  __device__ __forceinline__ bool defers_scale() const {
    return !has_softcap() && !has_bias() && scale > 0x1p-30f && scale < 0x1p30f;
  }
  __device__ __forceinline__ float unit() const { return defers_scale() ? scale : 1; }
  __device__ __forceinline__ float rate() const { return unit() * kLog2E; }

  // What a tile holds at a masked entry.
  __device__ __forceinline__ float fill() const {
    if (!in_.has_finite_fill()) return -INFINITY;
    return fminf(fmaxf(in_.fill * Math::reciprocal(unit()), -FLT_MAX), FLT_MAX);
  }
  __device__ __forceinline__ float logit_of(float held) const {
    return held == fill() ? in_.fill : fmaxf(held * unit(), -FLT_MAX);
  }
  __device__ __forceinline__ float weight(float held, float max, float log_sum) const {
    return power_of_two(fmaf(held - max, rate(), -log_sum));
  }

  // Applies the scale and the cap. Under a cap it calls on_slope(row, column, slope).
  template <class OnSlope>
  __device__ __forceinline__ void apply(Fragment<C::kColumns>& tile, OnSlope on_slope) const {
    if (defers_scale()) return;
    const float factor = has_softcap() ? scale * Math::reciprocal(in_.softcap) : scale;
    tile.each([&](float& entry, int, int) { entry = __fmul_rn(entry, factor); });
    if (!has_softcap()) return;
    const auto cap = [&](auto tanh) {
      tile.each([&](float& entry, int row, int column) {
        const float share = tanh(entry);
        entry = __fmul_rn(share, in_.softcap);
        on_slope(row, column, fmaf(-share, share, 1));
      });
    };
    // Most tiles lie far below the cap, and then need no exponentials here.
    float largest[2] = {};
    tile.each([&](float entry, int row, int) { largest[row] = fmaxf(largest[row], fabsf(entry)); });
    if (__all_sync(kAllLanes, fmaxf(largest[0], largest[1]) < kSmallForTanh)) {
      cap([](float x) { return tanh_of_small(x); });
    } else {
      cap([](float x) { return tanh_of_any(x); });
    }
  }

 private:
  __device__ __forceinline__ bool has_softcap() const { return C::kHasOptions && in_.softcap; }
  __device__ __forceinline__ bool has_bias() const { return C::kHasOptions && in_.bias.data; }

  const Inputs& in_;
};

// Waits for two products, `scores` and then the weights' `gradients`. Turns the first into the
// weights that met the values, and the second into the scores' gradients, less the scale. For the
// bias they are the logits'. `of_query(line, row, column)` reads a ScratchLine for an entry.
template <class C, class AddBias, class OfQuery>
__device__ __forceinline__ void pull_back(Fragment<C::kColumns>& scores,
                                          Fragment<C::kColumns>& gradients, const Inputs& in,
                                          const Logits<C>& logits, const Masks<C>& masks,
                                          const OwnRows& rows, Note note, AddBias add_bias,
                                          OfQuery of_query) {
  using P = typename C::Products;
  const auto kept = masks.kept(rows, note.column, note.is_mixed);
  const auto centre_gradients = [&] {
    P::template finish<0>(gradients);
    if (masks.has_dropout()) masks.undropped(rows, note.column).replace_others(gradients, 0);
    gradients.each(
        [&](float& entry, int row, int column) { entry -= of_query(kDeltaLine, row, column); });
  };

  P::template finish<1>(scores);
  // A softcap's slopes must meet the gradients at once. Otherwise their product can go on.
  if constexpr (C::kHasOptions) centre_gradients();
  logits.apply(scores, [&](int row, int column, float slope) {
    if constexpr (C::kRole != Role::kBiasGrad) gradients.at(row, column) *= slope;
  });
  add_bias(kept);
  if (note.is_mixed) kept.replace_others(scores, logits.fill());
  scores.each([&](float& entry, int row, int column) {
    entry =
        logits.weight(entry, of_query(kMaxLine, row, column), of_query(kLogSumLine, row, column));
  });
  if constexpr (!C::kHasOptions) centre_gradients();

  if (note.is_mixed && !in.mask_is_added) kept.replace_others(gradients, 0);
  gradients.each([&](float& entry, int row, int column) { entry *= scores.at(row, column); });
  if (C::kRole == Role::kKeyGrad && masks.has_dropout()) {
    masks.undropped(rows, note.column).replace_others(scores, 0);
  }
}

}  // namespace jax_softmax::cuda::attention
