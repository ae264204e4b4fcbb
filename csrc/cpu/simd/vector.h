// The vector types of the instruction set being compiled, and the shuffles between them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/portable.h"

#if defined(__AVX2__)
// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Keeps stack frames out of recursions, and functions small enough to compile quickly.
#define JS_NOINLINE __attribute__((noinline))

namespace jax_softmax::cpu::JS_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class Vector = Floats>
JS_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Not a memcpy, after which the compiler would have to reload every integer and pointer.
JS_INLINE void store(float* to, Floats vector) {
  typedef float Unaligned __attribute__((vector_size(sizeof vector), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

// A streamed store goes past the caches, so its line is not read first. It must be aligned to its
// size, and other threads see it only after finish_streaming.
template <bool kStreams, class Vector>
JS_INLINE void store_bytes(void* to, Vector vector) {
#ifdef __AVX512F__
  if constexpr (kStreams && sizeof vector == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)vector);
  }
#endif
#ifdef __AVX2__
  if constexpr (kStreams && sizeof vector == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)vector);
  }
  if constexpr (kStreams && sizeof vector == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)vector);
  }
#endif
  std::memcpy(to, &vector, sizeof vector);
}

JS_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

JS_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*rw=*/0, /*locality=*/2);
}

JS_INLINE Floats splat(float value) { return value - Floats{}; }

template <class Int>
JS_INLINE constexpr Int clamp(Int value, Int low, Int high) {
  return value < low ? low : value > high ? high : value;
}

template <class Int>
JS_INLINE constexpr Int lesser(Int a, Int b) {
  return a < b ? a : b;
}

// Some of a line's entries.
struct Span {
  int begin, end;
};

JS_INLINE bool all_lanes(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask) == 0xff;
#else
  return (mask[0] & mask[1] & mask[2] & mask[3]) != 0;
#endif
}

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
JS_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
JS_INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

#ifdef __clang__
#define JS_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JS_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

struct Pair {
  Floats first, second;
};

// The even lanes of `a` then `b`, and the odd ones.
template <int... kLane>
JS_INLINE Pair unzip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return {JS_SHUFFLE(a, b, (2 * kLane)...), JS_SHUFFLE(a, b, (2 * kLane + 1)...)};
}
JS_INLINE Pair unzip(Floats a, Floats b) { return unzip(a, b, EachLane{}); }

// The inverse of unzip.
template <int... kLane>
JS_INLINE Pair zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return {JS_SHUFFLE(a, b, (kLane / 2 + kLane % 2 * kLanes)...),
          JS_SHUFFLE(a, b, ((kLanes + kLane) / 2 + kLane % 2 * kLanes)...)};
}
JS_INLINE Pair zip(Floats a, Floats b) { return zip(a, b, EachLane{}); }

// Lane i of the result combines the lanes of vector i, of kLanes vectors that lie side by side.
template <class Combine>
JS_INLINE Floats fold_each(const float* vectors, Combine combine) {
  const auto fold = [&](Floats a, Floats b) JS_INLINE_LAMBDA {
    const Pair lanes = unzip(a, b);
    return combine(lanes.first, lanes.second);
  };
  Floats folded[kLanes / 2];
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) {
    folded[i] = fold(load(vectors + 2 * i * kLanes), load(vectors + (2 * i + 1) * kLanes));
  }
#pragma GCC unroll 4
  for (int left = kLanes / 4; left > 0; left /= 2) {
#pragma GCC unroll 4
    for (int i = 0; i < left; ++i) folded[i] = fold(folded[2 * i], folded[2 * i + 1]);
  }
  return folded[0];
}

template <int kDistance = kLanes / 2, int... kLane>
JS_INLINE float sum_of_lanes(Floats x, std::integer_sequence<int, kLane...> lanes) {
  x += JS_SHUFFLE(x, x, (kLane ^ kDistance)...);
  if constexpr (kDistance > 1) return sum_of_lanes<kDistance / 2>(x, lanes);
  return x[0];
}
JS_INLINE float sum_of_lanes(Floats x) { return sum_of_lanes(x, EachLane{}); }

}  // namespace jax_softmax::cpu::JS_ISA
