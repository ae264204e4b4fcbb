// A place in the op's full-sized arrays: the values, the cotangent and the output.
#pragma once

#include "cuda/device/memory.cuh"
#include "cuda/device/pack.cuh"

namespace jax_softmax::cuda {

struct InputBits {
  uint4 values, cotangent;
};

// Offsets count elements from the place.
template <class Op, class Format>
struct Streams {
  const Rows& rows;
  const char* values;
  const char* cotangent;
  char* out;

  // Entry (outer, column, 0) of each array.
  static __device__ __forceinline__ Streams at(const Rows& rows, int64_t outer,
                                               int64_t column = 0) {
    const auto address = [&](const Array& array) {
      return static_cast<char*>(array.data) +
             (outer * array.outer_stride + column * array.column_stride) * size(array);
    };
    return {rows, address(rows.values), address(rows.cotangent), address(rows.out)};
  }

  static __device__ __forceinline__ DType dtype(const Array& array) {
    return Format::dtype(array.dtype);
  }
  static __device__ __forceinline__ int size(const Array& array) { return size_of(dtype(array)); }

  template <class Offset>
  __device__ __forceinline__ Streams operator+(Offset offset) const {
    return {rows, values + offset * size(rows.values), cotangent + offset * size(rows.cotangent),
            out + offset * size(rows.out)};
  }

  // Keeps the addresses in registers. Otherwise the compiler works them out again for each access.
  template <bool kShared>
  __device__ __forceinline__ Streams pinned() const {
    return {rows, pin<kShared>(values), Op::kHasCotangent ? pin<kShared>(cotangent) : nullptr,
            pin<kShared>(out)};
  }

  template <int N>
  __device__ __forceinline__ InputBits load() const {
    return {load_bits<N>(values, dtype(rows.values)),
            Op::kHasCotangent ? load_bits<N>(cotangent, dtype(rows.cotangent)) : uint4{}};
  }

  // A whole pack of each input, past L1, which shared memory may have left small.
  __device__ __forceinline__ InputBits load_through_l2() const {
    const auto pack_at = [](const char* from) {
      return __ldcg(reinterpret_cast<const uint4*>(from));
    };
    return {pack_at(values), Op::kHasCotangent ? pack_at(cotangent) : uint4{}};
  }

  // A hint, for one thread to give.
  __device__ __forceinline__ void prefetch(int entries) const {
    if (entries < 8) return;
    prefetch_run(values, entries * size(rows.values));
    if (Op::kHasCotangent) prefetch_run(cotangent, entries * size(rows.cotangent));
  }

  template <int N>
  __device__ __forceinline__ Pack<Op, N> unpack(const InputBits& bits) const {
    Pack<Op, N> pack{};
    decode<N>(bits.values, dtype(rows.values), pack.value);
    if (Op::kHasCotangent) decode<N>(bits.cotangent, dtype(rows.cotangent), pack.cotangent);
    return pack;
  }

  template <int N>
  __device__ __forceinline__ void write(const float* results) const {
    store<N>(out, dtype(rows.out), results);
  }

  template <int N>
  __device__ __forceinline__ void write(const Pack<Op, N>& pack, const FinishOf<Op>& finish) const {
    float results[N];
    pack.finish_into(finish, results);
    write<N>(results);
  }
};

// Slots of shared memory for packs of the inputs. A slot has one owner, so no barrier is needed.
template <class Op, class Format>
class Stage {
 public:
  static constexpr int N = Format::kPack;

  __device__ Stage(void* memory, int slots)
      : values_(static_cast<Slot*>(memory)), cotangent_(values_ + slots) {}

  __device__ void* end() const {
    return cotangent_ + (Op::kHasCotangent ? cotangent_ - values_ : 0);
  }

  __device__ __forceinline__ void start_fill(int slot, const Streams<Op, Format>& from) const {
    if constexpr (N == 1) {
      start_entry_copy(values_ + slot, from.values, from.dtype(from.rows.values));
      if (Op::kHasCotangent) {
        start_entry_copy(cotangent_ + slot, from.cotangent, from.dtype(from.rows.cotangent));
      }
    } else {
      start_copy<N>(values_ + slot, from.values, from.dtype(from.rows.values));
      if (Op::kHasCotangent) {
        start_copy<N>(cotangent_ + slot, from.cotangent, from.dtype(from.rows.cotangent));
      }
    }
  }

  // Reads only the entries whose bits are set in `wanted`. The others add nothing to a summary.
  __device__ __forceinline__ void fill_partly(int slot, const Streams<Op, Format>& from,
                                              unsigned wanted) const {
    const auto fill = [&](Slot* slots, const char* source, const Array& array, float neutral) {
      const DType dtype = from.dtype(array);
      char* to = reinterpret_cast<char*>(slots + slot) + place_in_word(source, dtype);
      __builtin_assume(__isGlobal(source));
#pragma unroll 4
      for (int i = 0; i < N; ++i, source += size_of(dtype), to += size_of(dtype)) {
        float entry = neutral;
        if (wanted >> i & 1) decode<1>(load_bits<1>(source, dtype), dtype, &entry);
        store<1>(to, dtype, &entry);
      }
    };
    fill(values_, from.values, from.rows.values, Op::kFields & kExponential ? -INFINITY : 0);
    if (Op::kHasCotangent) fill(cotangent_, from.cotangent, from.rows.cotangent, 0);
  }

  __device__ __forceinline__ uint4 value_bits(int slot) const { return values_[slot]; }

  // `from` is where the slot was filled from.
  __device__ __forceinline__ Pack<Op, N> read(int slot, const Streams<Op, Format>& from) const {
    const auto bits = [&](const Slot* slots, const char* source, const Array& array) {
      if constexpr (N == 1) {
        return uint4{slots[slot] >> 8 * place_in_word(source, from.dtype(array))};
      } else {
        return slots[slot];
      }
    };
    return from.template unpack<N>(
        {bits(values_, from.values, from.rows.values),
         Op::kHasCotangent ? bits(cotangent_, from.cotangent, from.rows.cotangent) : uint4{}});
  }

 private:
  using Slot = std::conditional_t<N == 1, uint32_t, uint4>;
  Slot* values_;
  Slot* cotangent_;
};

// The second pass over a part that goes through a stage in rounds. It walks them backwards: the
// last is still on the chip, and the ones before it are the likeliest to be in L2.
template <class RoundAt, class... Finish>
__device__ __forceinline__ void write_rounds(int64_t begin, int64_t last, int step,
                                             RoundAt round_at, const Finish&... finish) {
  for (int64_t first = last; first >= begin; first -= step) {
    const auto round = round_at(first);
    if (first != last) round.start_fill();
    round.write(finish...);
  }
}

}  // namespace jax_softmax::cuda
