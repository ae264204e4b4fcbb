// Moves structs of vectors, such as summaries, to and from a group's tables: see Group::line.
#pragma once

#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// Repeats one lane in each vector.
template <class Vectors>
JS_INLINE Vectors spread_lane(const Vectors& vectors, int lane) {
  Vectors result;
  for_each_index<sizeof vectors / sizeof(Floats)>([&](int i) JS_INLINE_LAMBDA {
    store(reinterpret_cast<float*>(&result) + i * kLanes,
          splat(reinterpret_cast<const float*>(&vectors)[i * kLanes + lane]));
  });
  return result;
}

// Sets the first kCount vectors of `to` from a table's lines, for the rows of one strand.
template <int kCount, class Vectors>
JS_INLINE void read_table(Vectors& to, const float* table, int pitch, bool by_lane, int strand) {
  for_each_index<kCount>(
      [&](int i) JS_INLINE_LAMBDA { to[i] = lanes_of(by_lane, table + i * pitch, strand); });
}

// For the rows of one strand with a row per lane.
template <int kCount, class Vectors>
JS_INLINE void write_table(float* table, int pitch, int strand, const Vectors& from) {
  for_each_index<kCount>(
      [&](int i) JS_INLINE_LAMBDA { store(table + i * pitch + strand * kLanes, from[i]); });
}

}  // namespace jax_softmax::cpu::JS_ISA
