// The unit in which plain_grad.cc moves memory: one load's worth of neighbouring entries.
#pragma once

#include "cpu/simd/storage.h"
#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

// kSize entries as kVectors vectors. `positions` says which entry each lane of a vector holds.
template <class Format>
struct Pack {
  static constexpr int kVectors = 1, kSize = kLanes;
  Floats vectors[kVectors];

  static JS_INLINE Ints positions(int) { return lane_numbers(); }
  static JS_INLINE Pack read(const ElementOf<Format>* from) { return {read_vector<Format>(from)}; }
  JS_INLINE auto packed() const { return Format::narrow(vectors[0]); }
};

// The even entries, then the odd ones, which takes no shuffle in either direction.
template <>
struct Pack<BFloat16> {
  static constexpr int kVectors = 2, kSize = 2 * kLanes;
  Floats vectors[kVectors];

  static JS_INLINE Ints positions(int vector) { return 2 * lane_numbers() + vector; }

  static JS_INLINE Pack read(const uint16_t* from) {
    const Bits pairs = load<Bits>(from);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
  }

  // A NaN must end in 16 zeros, or rounding could change it. Those from bfloat16 inputs do.
  JS_INLINE Bits packed() const {
    return BFloat16::round(vectors[0]) >> 16 | (BFloat16::round(vectors[1]) & 0xffff0000);
  }
};

}  // namespace jax_softmax::cpu::JS_ISA
