// Transposes between `count` packed records of `size` elements and `size` lines of floats, `pitch`
// floats apart. `count` is a whole number of vectors.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/simd/storage.h"
#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

// Records of any other size must be float32, with kLanes floats of slack before and after them,
// which may be read and overwritten.
JS_INLINE bool is_exact_record_size(int size) { return kLanes % size == 0 || size % kLanes == 0; }

// kWidth fields of kLanes records. As records, each vector holds kLanes / kWidth of them.
template <class Format, int kWidth>
struct RecordBlock {
  static constexpr int kRecordsPerVector = kLanes / kWidth;
  static constexpr bool kAllowsAnySize = std::is_same_v<Format, Float32>;
  Floats vectors[kWidth];

  JS_INLINE void read_records(const ElementOf<Format>* records, int size) {
#pragma GCC unroll 16
    for (int v = 0; v < kWidth; ++v) {
      const auto* first = records + v * kRecordsPerVector * size;
      vectors[v] = read_vector<Format>(first);
      if (!kAllowsAnySize || size == kWidth) continue;
#pragma GCC unroll 16
      for (int r = 1; r < kRecordsPerVector; ++r) {
        vectors[v] = lane_numbers() < r * kWidth ? vectors[v] : load(first + r * (size - kWidth));
      }
    }
  }

  // A record's surplus fields land on the start of the next record.
  JS_INLINE void write_records(ElementOf<Format>* records, int size) const {
#pragma GCC unroll 16
    for (int v = 0; v < kWidth; ++v) {
      auto* first = records + v * kRecordsPerVector * size;
      write_vector<Format>(first, vectors[v]);
      if (!kAllowsAnySize || size == kWidth) continue;
      const auto* fields = reinterpret_cast<const float*>(&vectors[v]);
#pragma GCC unroll 16
      for (int r = 1; r < kRecordsPerVector; ++r) {
        std::memcpy(first + r * size, fields + r * kWidth, kWidth * sizeof(float));
      }
    }
  }

  template <bool kToLines>
  JS_INLINE void transpose() {
#pragma GCC unroll 16
    for (int round = 1; round < kWidth; round *= 2) {
      Floats old[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) old[i] = vectors[i];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth / 2; ++i) {
        const Pair pair =
            kToLines ? unzip(old[2 * i], old[2 * i + 1]) : zip(old[i], old[i + kWidth / 2]);
        vectors[kToLines ? i : 2 * i] = pair.first;
        vectors[kToLines ? i + kWidth / 2 : 2 * i + 1] = pair.second;
      }
    }
  }
};

// Each of these passes on records that are too large for its kWidth.
template <class Format, int kWidth = 1>
void records_to_lines(float* lines, int pitch, const ElementOf<Format>* records, int count,
                      int size) {
  if constexpr (kWidth < kLanes) {
    if (size > kWidth) {
      return records_to_lines<Format, 2 * kWidth>(lines, pitch, records, count, size);
    }
  }
  for (int record = 0; record < count; record += kLanes) {
    for (int field = 0; field < size; field += kWidth) {
      RecordBlock<Format, kWidth> block;
      block.read_records(records + record * size + field, size);
      block.template transpose<true>();
      float* line = lines + field * pitch + record;
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (field + i < size) store(line + i * pitch, block.vectors[i]);
      }
    }
  }
}

template <class Format, int kWidth = 1>
void lines_to_records(ElementOf<Format>* records, const float* lines, int pitch, int count,
                      int size) {
  if constexpr (kWidth < kLanes) {
    if (size > kWidth) {
      return lines_to_records<Format, 2 * kWidth>(records, lines, pitch, count, size);
    }
  }
  for (int record = 0; record < count; record += kLanes) {
    // Backwards, so that real fields overwrite the last block's surplus.
    for (int field = (size - 1) / kWidth * kWidth; field >= 0; field -= kWidth) {
      RecordBlock<Format, kWidth> block;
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
