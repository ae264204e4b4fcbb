// Converts runs of stored elements to and from float32, touching no element outside the run.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

// GCC's own code for these takes twice the instructions or more.
#if defined(__AVX512F__)
JS_INLINE Bits zero_extend(Bytes x) { return (Bits)_mm512_cvtepu8_epi32((__m128i)x); }
JS_INLINE Bits zero_extend(Halves x) { return (Bits)_mm512_cvtepu16_epi32((__m256i)x); }
#elif defined(__AVX2__)
JS_INLINE Bits zero_extend(Bytes x) {
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)x));
}
JS_INLINE Bits zero_extend(Halves x) { return (Bits)_mm256_cvtepu16_epi32((__m128i)x); }
#elif defined(__aarch64__)
JS_INLINE Bits zero_extend(Bytes x) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8((uint32_t)x))));
}
JS_INLINE Bits zero_extend(Halves x) { return vmovl_u16(x); }
JS_INLINE Halves truncate(Bits x) { return vmovn_u32(x); }
#else
JS_INLINE Bits zero_extend(Bytes x) { return __builtin_convertvector(x, Bits); }
JS_INLINE Bits zero_extend(Halves x) { return __builtin_convertvector(x, Bits); }
JS_INLINE Halves truncate(Bits x) { return __builtin_convertvector(x, Halves); }
#endif

// A format turns a Packed vector of its Elements into Floats and back, rounding to nearest even.
struct Float32 {
  using Element = float;
  using Packed = Floats;
  static JS_INLINE Floats widen(Floats x) { return x; }
  static JS_INLINE Floats narrow(Floats x) { return x; }
};

struct BFloat16 {
  using Element = uint16_t;
  using Packed = Halves;

  static JS_INLINE Floats widen(Halves x) { return (Floats)(zero_extend(x) << 16); }

  // The result is in the upper halves.
  static JS_INLINE Bits round(Floats x) { return (Bits)x + rounding_of((Bits)x); }

  // Rounding could carry a NaN's payload into its sign. Arithmetic has made every NaN quiet.
  static JS_INLINE Halves narrow(Floats x) { return upper_halves(x == x ? round(x) : (Bits)x); }

 private:
#if defined(__AVX512F__)
  static JS_INLINE Bits rounding_of(Bits x) {
    const __mmask16 is_odd = _mm512_test_epi32_mask((__m512i)x, _mm512_set1_epi32(0x10000));
    return (Bits)_mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff),
                                         _mm512_set1_epi32(0x8000));
  }
#else
  static JS_INLINE Bits rounding_of(Bits x) { return 0x7fff + (x >> 16 & 1); }
#endif

#if defined(__AVX512F__)
  static JS_INLINE Halves upper_halves(Bits x) {
    const Ints odd_halves = lane_numbers() * 0x40004 + 0x30001;
    return (Halves)_mm512_castsi512_si256(
        _mm512_permutexvar_epi16((__m512i)odd_halves, (__m512i)x));
  }
#elif defined(__AVX2__)
  static JS_INLINE Halves upper_halves(Bits x) {
    const __m256i in_each_half =
        _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(0x0f0e0b0a07060302));
    return (Halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(in_each_half, 0b1000));
  }
#else
  static JS_INLINE Halves upper_halves(Bits x) { return truncate(x >> 16); }
#endif
};

struct Float16 {
  using Element = uint16_t;
  using Packed = Halves;
#if defined(__AVX512F__)
  static JS_INLINE Floats widen(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
  static JS_INLINE Halves narrow(Floats x) {
    return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }
#elif defined(__AVX2__)
  static JS_INLINE Floats widen(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
  static JS_INLINE Halves narrow(Floats x) {
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }
#elif defined(__aarch64__)
  static JS_INLINE Floats widen(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
  static JS_INLINE Halves narrow(Floats x) { return (Halves)vcvt_f16_f32(x); }
#else
  // Neither direction passes through a float32 subnormal, which would be flushed.
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;

  static JS_INLINE Floats widen(Halves x) {
    const Bits bits = zero_extend(x);
    const Ints size = (Ints)(bits & 0x7fff);
    const Bits normal = ((Bits)size << 13) + kBiasDifference;
    const Bits subnormal = (Bits)(__builtin_convertvector(size, Floats) * 0x1p-24f);
    const Bits wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kBiasDifference;
    return (Floats)(wide | (bits & 0x8000) << 16);
  }

  static JS_INLINE Halves narrow(Floats x) {
    const Bits bits = (Bits)x & 0x7fffffff;
    const Floats size = (Floats)bits;
    const Bits normal = (bits - kBiasDifference + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5 is that of a float16 subnormal.
    const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
    const Bits beyond = 0x7c00 | ((Bits)(x != x) & 0x200);
    const Bits half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
    return truncate(half | ((Bits)x >> 16 & 0x8000));
  }
#endif
};

// The bits of a widened boolean are 0 or 1. It is not a number.
struct Boolean {
  using Element = uint8_t;
  using Packed = Bytes;
  static JS_INLINE Floats widen(Bytes x) { return (Floats)zero_extend(x); }
};

template <class Visit>
JS_INLINE void visit_format(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(Float32{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(BFloat16{});
}

template <class Format>
using ElementOf = typename Format::Element;

template <class Format>
JS_INLINE Floats read_vector(const ElementOf<Format>* from) {
  return Format::widen(load<typename Format::Packed>(from));
}

template <class Format>
JS_INLINE void write_vector(ElementOf<Format>* to, Floats vector) {
  store_bytes<false>(to, Format::narrow(vector));
}

// Sets to[i] to element_at(i) within `span`, and the rest of the vectors that it touches to
// padding.
template <class Format, class ElementAt>
JS_INLINE void gather(float* to, Span span, float padding, ElementAt element_at) {
  for (int first = span.begin & -kLanes; first < span.end; first += kLanes) {
    ElementOf<Format> elements[kLanes] = {};
    const int begin = first < span.begin ? span.begin - first : 0;
    const int end = lesser(kLanes, span.end - first);
    for (int i = begin; i < end; ++i) elements[i] = element_at(first + i);
    const Ints is_read = (Bits)(lane_numbers() - begin) < static_cast<uint32_t>(end - begin);
    store(to + first, is_read ? read_vector<Format>(elements) : splat(padding));
  }
}

// Pads as `gather` does.
template <class Format>
JS_INLINE void read_run(float* to, const ElementOf<Format>* from, int64_t stride, Span span,
                        float padding) {
  if (stride != 1 || span.end - span.begin < kLanes) {
    return gather<Format>(to, span, padding, [&](int i) { return from[i * stride]; });
  }
  const auto copy = [&](int i) JS_INLINE_LAMBDA { store(to + i, read_vector<Format>(from + i)); };
  // A first or last vector that is not aligned overlaps its neighbour.
  const int first = (span.begin + kLanes - 1) & -kLanes, last = span.end & -kLanes;
  if (first != span.begin) store(to + first - kLanes, splat(padding));
  if (last != span.end) store(to + last, splat(padding));
  if (first != span.begin) copy(span.begin);
#pragma GCC unroll 2
  for (int i = first; i < last; i += kLanes) copy(i);
  if (last != span.end) copy(span.end - kLanes);
}

// `from` is padded to whole vectors.
template <class Format>
JS_INLINE void write_run(ElementOf<Format>* to, int64_t stride, const float* from, int count) {
  if (stride != 1 || count < kLanes) {
    for (int first = 0; first < count; first += kLanes) {
      ElementOf<Format> elements[kLanes];
      write_vector<Format>(elements, load(from + first));
      const int size = lesser(kLanes, count - first);
      for (int i = 0; i < size; ++i) to[(first + i) * stride] = elements[i];
    }
    return;
  }
#pragma GCC unroll 2
  for (int i = 0; i < count - kLanes; i += kLanes) write_vector<Format>(to + i, load(from + i));
  write_vector<Format>(to + count - kLanes, load(from + count - kLanes));
}

// For whole vectors, aligned as a streamed store needs.
template <class Format>
JS_INLINE void stream_run(ElementOf<Format>* to, const float* from, int count) {
  for (int i = 0; i < count; i += kLanes) store_bytes<true>(to + i, Format::narrow(load(from + i)));
}

}  // namespace jax_softmax::cpu::JS_ISA
