// A row of a broadcast operand. It need not share the input's alignment, or be contiguous.
#pragma once

#include "core/problem.h"
#include "cuda/device/batch.cuh"
#include "cuda/device/unaligned.cuh"

namespace jax_softmax::cuda {

class OperandRow {
 public:
  OperandRow() = default;
  __device__ __forceinline__ OperandRow(const Operand& operand, int size, int64_t row,
                                        int64_t first_column) {
    if (!operand.data) return;
    first_ = static_cast<const char*>(operand.data) +
             (operand.rows.offset(row) + first_column * operand.column_stride) * size;
  }

  // Those of `wanted` whose flag is set. A flag is a byte, 0 or 1.
  template <class B>
  __device__ __forceinline__ unsigned read_flags(const Operand& operand, const B& batch,
                                                 unsigned wanted) const {
    constexpr int N = B::kPack, kWords = ceil_div(N, 4);
    unsigned flags = 0;
    if constexpr (N > 1) {
      const char* from = first_ + batch.column;
      const int skew = reinterpret_cast<uintptr_t>(from) & 3;
      const auto words_of = [&](int slot) {
        return reinterpret_cast<const uint32_t*>(from - skew +
                                                 static_cast<unsigned>(slot * batch.step));
      };
      // A pack that is not aligned takes one word more.
      if (operand.column_stride == 1 &&
          (skew == 0 || words_of(batch.count - 1) + kWords + 1 <= operand.end)) {
        uint32_t words[B::kSlots][kWords + 1];
        B::for_each_slot(wanted, [&](int slot) {
          for_each_index<kWords>([&](int i) { words[slot][i] = __ldg(words_of(slot) + i); });
          if (skew) words[slot][kWords] = __ldg(words_of(slot) + kWords);
        });
        for_each_index<B::kEntries / 4>([&](int i) {
          const uint32_t* pair = words[i / kWords] + i % kWords;
          // The product gathers the lowest bit of each byte in its top four bits.
          const uint32_t gathered = __funnelshift_r(pair[0], pair[1], skew * 8) * 0x10204080;
          flags = flags >> 4 | gathered & 0xf0000000;
        });
        return flags >> (32 - B::kEntries) & wanted;
      }
    }
    if (N > 1 && operand.column_stride == 0) return __ldg(first_) ? wanted : 0;
#pragma unroll 4
    for (unsigned i = 0; i < B::kEntries; ++i) {
      const char* from = first_ + (batch.column_of(i / N) + i % N) * operand.column_stride;
      if (wanted >> i & 1) flags |= unsigned{__ldg(from) != 0} << i;
    }
    return flags;
  }

  // Each slot's bits are as load_bits gives them.
  template <class Format, class B>
  __device__ __forceinline__ void load_floats(const Operand& operand, const B& batch,
                                              unsigned wanted, uint4 (&bits)[B::kSlots]) const {
    constexpr int N = B::kPack;
    with_size<Format>(operand.dtype, [&](DType dtype) {
      const int size = size_of(dtype);
      const int64_t stride = Format::kGeneral ? operand.column_stride : 1;
      const char* first = first_ + static_cast<unsigned>(batch.column) * stride * size;
      __builtin_assume(__isGlobal(first));
      const auto pack_of = [&](int slot) {
        return first + static_cast<unsigned>(slot * batch.step * size) * stride;
      };
      if (N == 1 || (stride == 1 && (reinterpret_cast<uintptr_t>(first) & (N * size - 1)) == 0)) {
        B::for_each_slot(wanted,
                         [&](int slot) { bits[slot] = load_bits<N>(pack_of(slot), dtype); });
        return;
      }
      B::for_each_slot(wanted, [&](int slot) {
        uint32_t words[4] = {};
        for_each_index<N>([&](int i) {
          words[i * size / 4 % 4] |= load_bits<1>(pack_of(slot) + i * stride * size, dtype).x
                                     << i * size % 4 * 8;
        });
        bits[slot] = {words[0], words[1], words[2], words[3]};
      });
    });
  }

  // A hint for `load_floats`, for a contiguous operand.
  template <class B>
  __device__ __forceinline__ void prefetch(const Operand& operand, const B& batch,
                                           unsigned wanted) const {
    B::for_each_slot(wanted, [&](int slot) {
      prefetch_pack(first_ + static_cast<unsigned>(batch.column_of(slot) * size_of(operand.dtype)));
    });
  }

 private:
  const char* first_ = nullptr;
};

// Calls use(i, value) for each entry of what `load_floats` gave.
template <class Format, class B, class Use>
__device__ __forceinline__ void for_each_float(const uint4 (&bits)[B::kSlots], DType given,
                                               Use use) {
  with_dtype<Format>(given, [&](DType dtype) {
    for_each_index<B::kSlots>([&](int slot) {
      float values[B::kPack];
      decode<B::kPack>(bits[slot], dtype, values);
      for_each_index<B::kPack>([&](int i) { use(slot * B::kPack + i, values[i]); });
    });
  });
}

// For an operand with one value a row.
template <class T>
__device__ __forceinline__ T value_for(const Operand& operand, int64_t row) {
  return __ldg(static_cast<const T*>(operand.data) + operand.rows.offset(row));
}

__device__ __forceinline__ float float_for(const Operand& operand, int64_t row) {
  const int64_t offset = operand.rows.offset(row) * size_of(operand.dtype);
  return float_at(static_cast<const char*>(operand.data) + offset, operand.dtype);
}

}  // namespace jax_softmax::cuda
