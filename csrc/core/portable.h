// Lets one function serve CUDA kernels and CPU kernels.
#pragma once

// Forced inlining also keeps code built for one CPU instruction set out of another's callers.
#ifdef __CUDACC__
#define JS_INLINE __host__ __device__ __forceinline__
#else
#define JS_INLINE inline __attribute__((always_inline))
#endif

namespace jax_softmax {

template <class Int>
JS_INLINE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class Int>
JS_INLINE constexpr Int round_up(Int a, Int multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace jax_softmax
