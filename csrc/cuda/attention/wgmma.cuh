// Hopper's wgmma instruction: a team multiplies 64 x 16 by 16 x N, for N of 64 or 128. Inline
// assembly must name each register, which is all that the macros are for.
#pragma once

#include "cuda/attention/tile.cuh"

namespace jax_softmax::cuda::attention {

// Tells wgmma where a matrix lies in a SharedTile.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, uint32_t panel_bytes) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRowsBytes = 8 * kPanelRowBytes;
  return kSwizzle128 | kEightRowsBytes / 16 << 32 | (panel_bytes / 16 << 16) + address / 16;
}

#define JS_8(kind, i)                                                                         \
  kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), kind(d[i + 4]), kind(d[i + 5]), \
      kind(d[i + 6]), kind(d[i + 7])
#define JS_32(kind, i) JS_8(kind, i), JS_8(kind, i + 8), JS_8(kind, i + 16), JS_8(kind, i + 24)
#define JS_FIRST_32                                                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define JS_NEXT_32                                                                       \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52," \
  "%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JS_OF_TYPE(type, kind, after_32, after_64, ...)                                        \
  if constexpr (N == 64) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" JS_FIRST_32  \
                 "}, " after_32 ";"                                                            \
                 : JS_32(kind, 0)                                                              \
                 : __VA_ARGS__);                                                               \
  } else {                                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" JS_FIRST_32 \
                 "," JS_NEXT_32 "}, " after_64 ";"                                             \
                 : JS_32(kind, 0), JS_32(kind, 32)                                             \
                 : __VA_ARGS__);                                                               \
  }
#define JS_WGMMA(...)                             \
  static_assert(N == 64 || N == 128);             \
  if constexpr (kDTypeOf<T> == DType::kFloat16) { \
    JS_OF_TYPE("f16", __VA_ARGS__)                \
  } else {                                        \
    JS_OF_TYPE("bf16", __VA_ARGS__)               \
  }

// The numbers after the operands are: whether to add to d, the signs of a and b, and whether each
// one in shared memory is transposed.

// d = a x transpose(b)
template <class T, int N>
__device__ __forceinline__ void wgmma_set(float* d, uint64_t a, uint64_t b) {
  JS_WGMMA("=f", "%32, %33, 0, 1, 1, 0, 0", "%64, %65, 0, 1, 1, 0, 0", "l"(a), "l"(b))
}

// d += a x transpose(b)
template <class T, int N>
__device__ __forceinline__ void wgmma_add(float* d, uint64_t a, uint64_t b) {
  JS_WGMMA("+f", "%32, %33, 1, 1, 1, 0, 0", "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b))
}

// d += a x b
template <class T, int N>
__device__ __forceinline__ void wgmma_add(float* d, const uint32_t* a, uint64_t b) {
  JS_WGMMA("+f", "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", "{%64,%65,%66,%67}, %68, 1, 1, 1, 1",
           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

#undef JS_WGMMA
#undef JS_OF_TYPE
#undef JS_NEXT_32
#undef JS_FIRST_32
#undef JS_32
#undef JS_8

}  // namespace jax_softmax::cuda::attention
