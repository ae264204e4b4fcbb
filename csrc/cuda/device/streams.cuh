// A place in the op's full-sized arrays, in global memory or in a block's copy of them.
#pragma once

#include "cuda/device/batch.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/device/unaligned.cuh"
#include "cuda/plan/geometry.h"

namespace jax_softmax::cuda {

// Loading and decoding are apart, so that many loads can be in flight before the first use.
template <int kSlots>
struct InputBits {
  uint4 of[kMaxArrays][kSlots];
  uint4 bias[kSlots];
  uint32_t bias_words[kBiasWords], flag_words[kFlagWords];  // In a typed kernel.
};

// Offsets count entries from the place, and a batch starts at it.
template <class Op, class Format>
struct Streams {
  static constexpr int kInputs = kInputCount<Op>, kOutputs = kOutputCount<Op>;

  const Rows& rows;
  char* inputs[kMaxArrays];
  char* outputs[kMaxArrays];

  // Entry (outer, column, 0) of each array.
  static __device__ __forceinline__ Streams at(const Rows& rows, int64_t outer,
                                               int64_t column = 0) {
    return Streams{rows}.with([&](char*, const Array& array, int size) {
      return static_cast<char*>(array.data) +
             (outer * array.outer_stride + column * array.column_stride) * size;
    });
  }

  static __device__ __forceinline__ Streams in_shared_memory(const Rows& rows,
                                                             const SharedArrays& layout) {
    char* memory = dynamic_shared_memory();
    return {rows,
            {memory, memory + layout.inputs[1]},
            {memory + layout.outputs[0], memory + layout.outputs[1]}};
  }

  static __device__ __forceinline__ DType dtype(const Array& array) {
    return Format::dtype(array.dtype);
  }
  static __device__ __forceinline__ int size(const Array& array) { return size_of(dtype(array)); }

  // An op with one output and nothing else to do always has it.
  __device__ __forceinline__ bool has_output(int i) const {
    return (kOutputs == 1 && !(Op::kIsOneStep && !Format::kIsTyped)) || rows.outputs[i].data;
  }

  template <class Offset>
  __device__ __forceinline__ Streams operator+(Offset offset) const {
    return with([&](char* place, const Array&, int size) { return place + offset * size; });
  }

  // Moves the inputs' places only.
  template <class Offset>
  __device__ __forceinline__ void advance(Offset offset) {
    for_each_index<kInputs>([&](int i) { inputs[i] += offset * size(rows.inputs[i]); });
  }

  // Keeps the addresses in registers. Otherwise the compiler works them out again for each access.
  template <bool kShared>
  __device__ __forceinline__ Streams pinned() const {
    return with([](char* place, const Array&, int) { return pin<kShared>(place); });
  }

  template <class B>
  __device__ __forceinline__ void load(const B& batch, unsigned wanted,
                                       InputBits<B::kSlots>& bits) const {
    for_each_index<kInputs>([&](int i) {
      with_size<Format>(rows.inputs[i].dtype, [&](DType type) {
        B::for_each_slot(wanted, [&](int slot) {
          bits.of[i][slot] = load_bits<B::kPack>(inputs[i] + offset_of(batch, slot, type), type);
        });
      });
    });
  }

  // 16 bytes of each input, past L1, which shared memory may have left small.
  __device__ __forceinline__ void load_through_l2(InputBits<1>& bits) const {
    for_each_index<kInputs>(
        [&](int i) { bits.of[i][0] = __ldcg(reinterpret_cast<const uint4*>(inputs[i])); });
  }

  // Starts to copy a pack of each input to this place in shared memory.
  __device__ __forceinline__ void start_fill(const Streams& from) const {
    for_each_index<kInputs>([&](int i) {
      start_copy(inputs[i], from.inputs[i], Format::kPack * size(rows.inputs[i]));
    });
  }

  // A hint, for one thread to give.
  __device__ __forceinline__ void prefetch(int entries) const {
    for_each_index<kInputs>(
        [&](int i) { prefetch_run(inputs[i], entries * size(rows.inputs[i])); });
  }

  // A hint for `load`.
  template <class B>
  __device__ __forceinline__ void prefetch(const B& batch, unsigned wanted) const {
    B::for_each_slot(wanted, [&](int slot) {
      for_each_index<kInputs>(
          [&](int i) { prefetch_pack(inputs[i] + offset_of(batch, slot, dtype(rows.inputs[i]))); });
    });
  }

  template <class B>
  __device__ __forceinline__ void unpack(const B&, const InputBits<B::kSlots>& bits,
                                         Pack<Op, B::kEntries>& pack) const {
    for_each_index<kInputs>([&](int i) {
      with_dtype<Format>(rows.inputs[i].dtype, [&](DType type) {
        for_each_index<B::kSlots>([&](int slot) {
          decode<B::kPack>(bits.of[i][slot], type,
                           (i ? pack.second : pack.value) + slot * B::kPack);
        });
      });
    });
  }

  // Calls put(place, dtype, results) for each output, given a pack that has its weights.
  template <int N, class Put>
  __device__ __forceinline__ void for_each_output(const Pack<Op, N>& pack,
                                                  const Finisher<Op>& finisher, Put put) const {
    const auto finish = [&](auto number) {
      constexpr int kOutput = decltype(number)::value;
      if (!has_output(kOutput)) return;
      float results[N];
      pack.template finish_into<kOutput, has_masks(Format::kVariant)>(finisher, results);
      const auto put_as = [&](DType type) { put(outputs[kOutput], type, results); };
      if constexpr (Format::kIsTyped) {
        put_as(Format::output_dtype({}));
      } else {
        with_dtype<Format>(rows.outputs[kOutput].dtype, put_as);
      }
    };
    finish(std::integral_constant<int, 0>{});
    if constexpr (kOutputs > 1) finish(std::integral_constant<int, 1>{});
  }

  template <class B>
  __device__ __forceinline__ void write_weighed(const B& batch, const Pack<Op, B::kEntries>& pack,
                                                const Finisher<Op>& finisher) const {
    for_each_output(pack, finisher, [&](char* to, DType type, const float* results) {
      B::for_each_slot(batch.entries(), [&](int slot) {
        store<B::kPack>(to + offset_of(batch, slot, type), type, results + slot * B::kPack);
      });
    });
  }

  template <class B>
  __device__ __forceinline__ void write(const B& batch, Pack<Op, B::kEntries>& pack,
                                        const Finisher<Op>& finisher) const {
    pack.weigh(finisher.reference);
    write_weighed(batch, pack, finisher);
  }

 private:
  template <class B>
  static __device__ unsigned offset_of(const B& batch, int slot, DType type) {
    return slot * batch.step * size_of(type);
  }

  template <class Moved>
  __device__ __forceinline__ Streams with(Moved moved) const {
    Streams result{rows};
    for_each_index<kInputs>(
        [&](int i) { result.inputs[i] = moved(inputs[i], rows.inputs[i], size(rows.inputs[i])); });
    for_each_index<kOutputs>([&](int i) {
      const Array& array = rows.outputs[i];
      result.outputs[i] = moved(outputs[i], array, size_of(Format::output_dtype(array.dtype)));
    });
    return result;
  }
};

}  // namespace jax_softmax::cuda
