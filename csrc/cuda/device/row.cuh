// What belongs to one row besides its entries: the options, the label and the given summary.
#pragma once

#include <climits>
#include <type_traits>

#include "cuda/device/memory.cuh"
#include "cuda/device/pack.cuh"

namespace jax_softmax::cuda {

// A row of a broadcast operand. It need not share the input's alignment.
class OperandRow {
 public:
  OperandRow() = default;
  __device__ __forceinline__ OperandRow(const Operand& operand, int size, int64_t row,
                                        int64_t first_column) {
    if (!operand.data) return;
    first_ = static_cast<const char*>(operand.data) +
             (operand.rows.offset(row) + first_column * operand.column_stride) * size;
  }

  // A byte an entry.
  template <int N>
  __device__ __forceinline__ uint2 load_flags(int64_t stride, unsigned column) const {
    const char* from = first_ + column * stride;
    if (N > 1 && is_vector(stride, from, N)) {
      return N == 8 ? __ldg(reinterpret_cast<const uint2*>(from))
                    : uint2{__ldg(reinterpret_cast<const uint32_t*>(from))};
    }
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      words[i / 4] |= uint32_t{__ldg(reinterpret_cast<const uint8_t*>(from + i * stride))}
                      << i % 4 * 8;
    }
    return {words[0], words[1]};
  }

  template <int N>
  __device__ __forceinline__ void load_floats(const Operand& operand, int column, float* to) const {
    const int size = size_of(operand.dtype);
    const int64_t step = operand.column_stride * size;
    const char* from = first_ + column * step;
    __builtin_assume(__isGlobal(from));
    if (N > 1 && is_vector(operand.column_stride, from, 4 * size)) {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        decode<4>(load_bits<4>(from + i * size, operand.dtype), operand.dtype, to + i);
      }
      return;
    }
    uint4 bits[N];
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = load_bits<1>(from + i * step, operand.dtype);
#pragma unroll
    for (int i = 0; i < N; ++i) decode<1>(bits[i], operand.dtype, to + i);
  }

 private:
  static __device__ bool is_vector(int64_t stride, const char* from, int bytes) {
    return stride == 1 && (reinterpret_cast<uintptr_t>(from) & (bytes - 1)) == 0;
  }

  const char* first_ = nullptr;
};

// Columns count from `first_column`, which keeps them within 32 bits on any row.
template <class Op, class Format>
class Row {
 public:
  using Params = typename Format::Params;

  Row() = default;
  __device__ __forceinline__ Row(const Params& params, int64_t row, int64_t first_column = 0) {
    const auto relative = [&](int64_t column) {
      return static_cast<int>(max(column - first_column, int64_t{-1}));
    };
    if constexpr (Op::kFields & kPicked) label_ = relative(Format::rows(params).labels[row]);
    if constexpr (Format::kHasOptions) {
      const Options& options = params.options;
      const auto floats = [&](const Operand& operand) {
        return OperandRow(operand, size_of(operand.dtype), row, first_column);
      };
      where_ = OperandRow(options.where, 1, row, first_column);
      scale_ = floats(options.scale);
      if (Format::kGeneral) extra_ = floats(kFromOutput ? options.logits : options.bias);
      if (options.scale.data && options.scale.column_stride == 0) {
        scale_.load_floats<1>(options.scale, 0, &row_scale_);
      }
      if (const auto* lengths = static_cast<const int32_t*>(options.lengths.data)) {
        length_ = relative(lengths[options.lengths.rows.offset(row)]);
        if (label_ >= length_) label_ = -1;
      }
    }
  }

  // False for a pack that `lengths` cuts off, which is then not read.
  __device__ __forceinline__ bool reaches(int column) const {
    return !Format::kHasOptions || column < length_;
  }

  template <int N>
  __device__ __forceinline__ uint2 load_mask(const Params& params, int column) const {
    if constexpr (Format::kHasOptions) {
      if (params.options.where.data && reaches(column)) {
        return where_.load_flags<N>(Format::kGeneral ? params.options.where.column_stride : 1,
                                    column);
      }
    }
    return {0x01010101, 0x01010101};
  }

  // Turns a pack of inputs into the op's entries.
  template <int N>
  __device__ __forceinline__ Pack<Op, N> complete(const Params& params, Pack<Op, N> pack,
                                                  uint2 mask, int column) const {
    pack.keep = ~0u;
    pack.label = label_ - column;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.slope[i] = 1;
    if constexpr (Format::kHasOptions) {
      // The product gathers the lowest bit of each byte in the top byte.
      pack.keep = mask.x * 0x01020408 >> 24 | (N > 4 ? mask.y * 0x10204080 >> 24 & 0xf0 : 0);
      pack.keep &= (1u << min(max(length_, column) - column, N)) - 1;
      if (!Format::kGeneral || reaches(column)) transform(params.options, pack, column);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack.unmasked[i] = pack.value[i];
      if (!kFromOutput && !(pack.keep >> i & 1)) pack.value[i] = -INFINITY;
    }
    return pack;
  }

  template <int N>
  __device__ __forceinline__ Pack<Op, N> complete(const Params& params, const Pack<Op, N>& pack,
                                                  int column) const {
    return complete(params, pack, load_mask<N>(params, column), column);
  }

 private:
  // The values are softmax's outputs, and the options matter only through their slope.
  static constexpr bool kFromOutput = std::is_same_v<Op, SoftmaxGrad>;

  template <int N>
  __device__ __forceinline__ void transform(const Options& options, Pack<Op, N>& pack,
                                            int column) const {
    float given[N] = {}, operand[N];
    float* logits = kFromOutput ? given : pack.value;
    if (Format::kGeneral && kFromOutput && options.softcap != 0)
      extra_.load_floats<N>(options.logits, column, given);
    if (Format::kGeneral && options.scale.column_stride != 0 && options.scale.data) {
      scale_.load_floats<N>(options.scale, column, operand);
#pragma unroll
      for (int i = 0; i < N; ++i) apply_scale<Math>(logits[i], pack.slope[i], operand[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) apply_scale<Math>(logits[i], pack.slope[i], row_scale_);
    }
    if (!Format::kGeneral) return;
    if (options.softcap != 0) {
      const float inverse = Math::reciprocal(options.softcap);
      const float refined = fmaf(fmaf(-inverse, options.softcap, 1), inverse, inverse);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        apply_softcap<Math>(logits[i], pack.slope[i], options.softcap, refined);
      }
    }
    if (!kFromOutput && options.bias.data) {
      extra_.load_floats<N>(options.bias, column, operand);
#pragma unroll
      for (int i = 0; i < N; ++i) logits[i] += operand[i];
    }
  }

  OperandRow where_, scale_;
  OperandRow extra_;  // The bias, or the logits behind an output.
  float row_scale_ = 1;
  int length_ = INT_MAX;
  int label_ = -1;
};

template <class Op>
__device__ __forceinline__ SummaryOf<Op> given_summary(const Rows& rows, int64_t row) {
  return read_summary<Math, Op::kFields>(rows.summary, row);
}

template <class Op>
__device__ __forceinline__ FinishOf<Op> make_finish(const Rows& rows, int64_t row,
                                                    const SummaryOf<Op>& summary, float reference) {
  return {summary, reference, read_loss_cotangents<Math, Op::kFields>(rows.loss_cotangents, row)};
}

}  // namespace jax_softmax::cuda
