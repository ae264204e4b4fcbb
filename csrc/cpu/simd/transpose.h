// Transposes float32 between `count` packed records of `size` floats and `size` lines, `pitch`
// floats apart. `count` is a whole number of vectors. The records need kLanes floats of slack on
// both sides, which may be read and overwritten.
#pragma once

#include <cstring>

#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

// kWidth fields of kLanes records. As records, each vector holds kLanes / kWidth of them.
template <int kWidth>
struct RecordBlock {
  static constexpr int kRecordsPerVector = kLanes / kWidth;
  Floats vectors[kWidth];

  JS_INLINE void read_records(const float* records, int size) {
#pragma GCC unroll 16
    for (int v = 0; v < kWidth; ++v, records += kRecordsPerVector * size) {
      vectors[v] = load(records);
      if (size == kWidth) continue;
#pragma GCC unroll 16
      for (int r = 1; r < kRecordsPerVector; ++r) {
        vectors[v] = lane_numbers() < r * kWidth ? vectors[v] : load(records + r * (size - kWidth));
      }
    }
  }

  // A record's surplus fields land on the start of the next record.
  JS_INLINE void write_records(float* records, int size) const {
#pragma GCC unroll 16
    for (int v = 0; v < kWidth; ++v, records += kRecordsPerVector * size) {
      store(records, vectors[v]);
      if (size == kWidth) continue;
      const auto* fields = reinterpret_cast<const float*>(&vectors[v]);
#pragma GCC unroll 16
      for (int r = 1; r < kRecordsPerVector; ++r) {
        std::memcpy(records + r * size, fields + r * kWidth, kWidth * sizeof(float));
      }
    }
  }

  template <bool kToLines>
  JS_INLINE void transpose() {
#pragma GCC unroll 16
    for (int round = 1; round < kWidth; round *= 2) {
      const RecordBlock old = *this;
#pragma GCC unroll 16
      for (int i = 0; i < kWidth / 2; ++i) {
        const Pair pair = kToLines ? unzip(old.vectors[2 * i], old.vectors[2 * i + 1])
                                   : zip(old.vectors[i], old.vectors[i + kWidth / 2]);
        vectors[kToLines ? i : 2 * i] = pair.first;
        vectors[kToLines ? i + kWidth / 2 : 2 * i + 1] = pair.second;
      }
    }
  }
};

// Each of these passes on records that are too large for its kWidth.
template <int kWidth = 1>
void records_to_lines(float* lines, int pitch, const float* records, int count, int size) {
  if constexpr (kWidth < kLanes) {
    if (size > kWidth) return records_to_lines<2 * kWidth>(lines, pitch, records, count, size);
  }
  for (int record = 0; record < count; record += kLanes) {
    for (int field = 0; field < size; field += kWidth) {
      RecordBlock<kWidth> block;
      block.read_records(records + record * size + field, size);
      block.template transpose<true>();
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (field + i < size) store(lines + (field + i) * pitch + record, block.vectors[i]);
      }
    }
  }
}

template <int kWidth = 1>
void lines_to_records(float* records, const float* lines, int pitch, int count, int size) {
  if constexpr (kWidth < kLanes) {
    if (size > kWidth) return lines_to_records<2 * kWidth>(records, lines, pitch, count, size);
  }
  for (int record = 0; record < count; record += kLanes) {
    // Backwards, so that real fields overwrite the last block's surplus.
    for (int field = (size - 1) / kWidth * kWidth; field >= 0; field -= kWidth) {
      RecordBlock<kWidth> block;
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        block.vectors[i] = load(lines + lesser(field + i, size - 1) * pitch + record);
      }
      block.template transpose<false>();
      block.write_records(records + record * size + field, size);
    }
  }
}

}  // namespace jax_softmax::cpu::JS_ISA
