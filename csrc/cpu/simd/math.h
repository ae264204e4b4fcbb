// The arithmetic that core/summary.h asks for, on vectors. It relies on -ffp-contract=off.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/entry.h"
#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

struct VectorMath {
  using Float = Floats;
  using Bool = Ints;

  static JS_INLINE Floats splat(float value) { return JS_ISA::splat(value); }
  static JS_INLINE Floats select(Ints mask, Floats a, Floats b) { return mask ? a : b; }
  static JS_INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
  static JS_INLINE Floats reciprocal(Floats x) { return 1.f / x; }
  static JS_INLINE Floats rounded_product(Floats a, Floats b) { return a * b; }

  // max and min give `a` when either operand is NaN.
#if defined(__AVX512F__)
  static constexpr bool kHasFma = true;
  static JS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static JS_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(b, a); }
  static JS_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(b, a); }
#elif defined(__AVX2__)
  static constexpr bool kHasFma = true;
  static JS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static JS_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(b, a); }
  static JS_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(b, a); }
#else
#ifdef __aarch64__
  static constexpr bool kHasFma = true;
  static JS_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
  static constexpr bool kHasFma = false;
  static JS_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif
  static JS_INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }
  static JS_INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
#endif

#ifdef __AVX512F__
  // Within 2e-7 + 5e-8 |x|. The two instructions split t at its floor, and need no clamp.
  static JS_INLINE Floats exp(Floats x) {
    const Floats t = x * (1 / kLog2);
    const Floats fraction = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(polynomial(fraction, 1, 0.693151312f, 0.24016445f, 0.0557999132f,
                                       0.00901703028f, 0.00186713009f),
                            t);
  }
#else
  // Within 4e-7 from -87.3 to 88.3. Beyond them it soon reaches 0 and +inf.
  static JS_INLINE Floats exp(Floats x) {
    const auto [power, r] = reduce(min(max(x, splat(-88)), splat(89)));
    return power *
           polynomial(r, 1, 0.999999705f, 0.499991461f, 0.166676401f, 0.0418983901f, 0.0082902293f);
  }
#endif

  // log(2^e m) = e log 2 + 2 atanh((m - 1) / (m + 1)), with m within a factor sqrt(2) of 1.
  static JS_INLINE Floats log(Floats x) {
    constexpr uint32_t kRootOfHalf = 0x3f3504f3;
    const Ints e = (Ints)((Bits)x - kRootOfHalf) >> 23;
    const Floats m = (Floats)((Bits)x - ((Bits)e << 23));
    const Floats s = (m - 1.f) / (m + 1.f);
    const Floats log_m = s * polynomial(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
    const Floats result = fma(__builtin_convertvector(e, Floats), splat(kLog2), log_m);
    return x < FLT_MIN ? splat(-INFINITY) : x <= FLT_MAX ? result : x;
  }

 private:
  static constexpr float kLog2 = 0.693147181f;

  // 2^n and r, for x = n log 2 + r. At n = -127 the power is 0, and at 128 it is +inf.
  static JS_INLINE Pair reduce(Floats x) {
    // Adding this leaves the biased exponent in the sum's lowest bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats exponent = fma(x, splat(1 / kLog2), splat(kRounder));
    const Floats n = exponent - kRounder;
    const Floats power = (Floats)((Bits)exponent << 23);
    if constexpr (kHasFma) return {power, fma(n, splat(-kLog2), x)};
    // The first product is exact.
    return {power, (x - n * 0.693359375f) + n * 2.12194440e-4f};
  }

  // The constant term comes first.
  template <class... Rest>
  static JS_INLINE Floats polynomial([[maybe_unused]] Floats x, float first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return splat(first);
    } else {
      return fma(polynomial(x, rest...), x, splat(first));
    }
  }
};

// An entry that no option has touched, and that is not a label.
JS_INLINE Entry<VectorMath> plain_entry(Floats value, Floats second) {
  return {value, second,  splat(1), splat(1), finite_or_zero<VectorMath>(value),
          value, ~Ints{}, ~Ints{},  Ints{}};
}

// See fold_each. Folding stale vectors too costs less than a loop over the fresh ones.
JS_NOINLINE inline Floats max_of_each(const float* vectors) {
  return fold_each(vectors, VectorMath::max);
}
JS_NOINLINE inline Floats sum_of_each(const float* vectors) {
  return fold_each(vectors, [](Floats a, Floats b) { return a + b; });
}

}  // namespace jax_softmax::cpu::JS_ISA
