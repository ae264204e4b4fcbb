// Reads N neighbouring entries of a mask or a bias, which need not share the input's alignment.
//
// Each read has two steps. The first only loads words, so a thread does not wait for them there.
// Neither touches a byte outside the operand.
#pragma once

#include <climits>

#include "cuda/device/memory.cuh"

namespace jax_softmax::cuda {

inline constexpr int kFlagWords = 3, kBiasWords = 8;

template <class T>
__device__ __forceinline__ T value_at(const char* address) {
  return __ldg(reinterpret_cast<const T*>(address));
}

// A float32 is not touched here, so a thread need not wait for it before its other loads.
__device__ __forceinline__ float float_at(const char* address, DType dtype) {
  if (dtype == DType::kFloat32) return value_at<float>(address);
  float value;
  decode<1>({value_at<uint16_t>(address)}, dtype, &value);
  return value;
}

__device__ __forceinline__ unsigned bytes_past(const char* address, unsigned alignment) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(address)) & (alignment - 1);
}

// A row of a mask. A flag is a byte, 0 or 1. The mask starts on a word, and its whole words end at
// `end`. The row's packs start a whole number of words after the column `first_pack`.
class FlagRow {
 public:
  FlagRow() = default;
  __device__ __forceinline__ FlagRow(const char* row, const char* end, int first_pack)
      : skew_(bytes_past(row + first_pack, 4)),
        words_(row - skew_),
        end_(min(end - words_, ptrdiff_t{INT_MAX})) {}

  template <int N>
  __device__ __forceinline__ void load(int column, uint32_t* words) const {
    const char* first = words_ + static_cast<unsigned>(column);
    if constexpr (N == 1) {
      words[0] = value_at<uint8_t>(first + skew_);
    } else {
      static_assert(N == 8);
      for_each_index<2>([&](int i) { words[i] = value_at<uint32_t>(first + 4 * i); });
      if (skew_ == 0) return;
      if (column + N < end_) {
        words[2] = value_at<uint32_t>(first + N);
      } else {
        words[2] = value_at<uint8_t>(first + N);
        if (skew_ > 1) words[2] |= value_at<uint8_t>(first + N + 1) << 8;
        if (skew_ > 2) words[2] |= value_at<uint8_t>(first + N + 2) << 16;
      }
    }
  }

  // A bit for each.
  template <int N>
  __device__ __forceinline__ unsigned decode(const uint32_t* words) const {
    if constexpr (N == 1) {
      return words[0];
    } else {
      const auto four = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * skew_); };
      // The product gathers bits 0 and 4 of every byte in its top byte.
      return (four(0) + (four(1) << 4)) * 0x01020408 >> 24;
    }
  }

 private:
  unsigned skew_;
  const char* words_;
  int end_;
};

// A row of a bias, whose packs start a whole number of packs after the column `first_pack`.
template <DType kType>
class BiasRow {
 public:
  BiasRow() = default;
  __device__ __forceinline__ BiasRow(const char* row, int first_pack)
      : row_(row), skew_(bytes_past(at(first_pack), 16)) {}

  __device__ const char* at(unsigned column) const {
    return row_ + size_t{column} * size_of(kType);
  }

  template <int N>
  __device__ __forceinline__ void load(int column, uint32_t* words) const {
    const char* from = at(column);
    constexpr int kWords = N * size_of(kType) / 4;
    if constexpr (N == 1) {
      words[0] = kWords ? value_at<uint32_t>(from) : value_at<uint16_t>(from);
    } else if (skew_ == 0) {
      static_assert(kWords % 4 == 0);
      for_each_index<kWords / 4>([&](int i) {
        const uint4 bits = value_at<uint4>(from + 16 * i);
        words[4 * i] = bits.x, words[4 * i + 1] = bits.y;
        words[4 * i + 2] = bits.z, words[4 * i + 3] = bits.w;
      });
    } else if (kType == DType::kFloat32 || skew_ % 4 == 0) {
      for_each_index<kWords>([&](int i) { words[i] = value_at<uint32_t>(from + 4 * i); });
    } else if constexpr (kType != DType::kFloat32) {
      // The first and the last entry are alone in their words.
      words[0] = value_at<uint16_t>(from);
      for_each_index<kWords - 1>(
          [&](int i) { words[i + 1] = value_at<uint32_t>(from + 2 + 4 * i); });
      words[kWords] = value_at<uint16_t>(from + 4 * kWords - 2);
    }
  }

  template <int N>
  __device__ __forceinline__ void decode(const uint32_t* words, float* to) const {
    if constexpr (kType == DType::kFloat32) {
      for_each_index<N>([&](int i) { to[i] = __uint_as_float(words[i]); });
    } else if constexpr (N == 1) {
      cuda::decode<1>({words[0]}, kType, to);
    } else {
      const bool is_odd = skew_ % 4 != 0;
      const auto pair = [&](int i) {
        return __byte_perm(words[i], words[i + 1], !is_odd ? 0x3210 : i == 0 ? 0x5410 : 0x5432);
      };
      cuda::decode<N>({pair(0), pair(1), pair(2), pair(3)}, kType, to);
    }
  }

 private:
  const char* row_;
  unsigned skew_;
};

}  // namespace jax_softmax::cuda
