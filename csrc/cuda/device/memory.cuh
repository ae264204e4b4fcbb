// Moves N neighbouring entries between memory and float32 registers, in one access.
// N is 1, 4, or 8; only a store takes 8 float32 entries. A constant `dtype` costs no branch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"

namespace jax_softmax::cuda {

// Loading and decoding are apart so that many loads can be in flight before the first use.
template <int N>
__device__ __forceinline__ uint4 load_bits(const char* from, DType dtype) {
  const bool wide = dtype == DType::kFloat32;
  if constexpr (N == 1) {
    return {wide ? *reinterpret_cast<const uint32_t*>(from)
                 : *reinterpret_cast<const uint16_t*>(from)};
  } else {
    if (N == 8 || wide) return *reinterpret_cast<const uint4*>(from);
    const uint2 bits = *reinterpret_cast<const uint2*>(from);
    return {bits.x, bits.y};
  }
}

template <int N>
__device__ __forceinline__ void decode(uint4 bits, DType dtype, float* to) {
  const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
  if (N < 8 && dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = __uint_as_float(words[i % 4]);
  } else if (dtype == DType::kBFloat16) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      to[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const __half2 pair = *reinterpret_cast<const __half2*>(&words[i / 2]);
      to[i] = i % 2 ? __high2float(pair) : __low2float(pair);
    }
  }
}

// The larger of each pair of 16-bit entries, two to an instruction.
__device__ __forceinline__ uint4 larger_entries(uint4 a, uint4 b, DType dtype) {
  const auto larger = [&](uint32_t x, uint32_t y) {
    const auto as = [&](auto pair) {
      using Pair = decltype(pair);
      pair = __hmax2(*reinterpret_cast<const Pair*>(&x), *reinterpret_cast<const Pair*>(&y));
      return *reinterpret_cast<const uint32_t*>(&pair);
    };
    return dtype == DType::kFloat16 ? as(__half2{}) : as(__nv_bfloat162{});
  };
  return {larger(a.x, b.x), larger(a.y, b.y), larger(a.z, b.z), larger(a.w, b.w)};
}

template <int N, class Round>
__device__ __forceinline__ void store_16_bit(char* to, const float* from, Round round) {
  const auto word = [&](int i) {
    const auto pair = round(from[i], N > 1 ? from[i + 1] : 0);
    return *reinterpret_cast<const uint32_t*>(&pair);
  };
  if constexpr (N == 1) *reinterpret_cast<uint16_t*>(to) = word(0);
  if constexpr (N == 4) *reinterpret_cast<uint2*>(to) = {word(0), word(2)};
  if constexpr (N == 8) *reinterpret_cast<uint4*>(to) = {word(0), word(2), word(4), word(6)};
}

template <int N>
__device__ __forceinline__ void store(char* to, DType dtype, const float* from) {
  if (dtype == DType::kBFloat16) {
    store_16_bit<N>(to, from, [](float a, float b) { return __floats2bfloat162_rn(a, b); });
  } else if (dtype == DType::kFloat16) {
    store_16_bit<N>(to, from, [](float a, float b) { return __floats2half2_rn(a, b); });
  } else if constexpr (N == 1) {
    *reinterpret_cast<float*>(to) = from[0];
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      reinterpret_cast<float4*>(to)[i / 4] = {from[i], from[i + 1], from[i + 2], from[i + 3]};
    }
  }
}

// Starts to copy what load_bits<N> would read into shared memory, past the registers.
template <int N>
__device__ __forceinline__ void start_copy(uint4* to, const char* from, DType dtype) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  if (N == 8 || dtype == DType::kFloat32) {
    // L2 fetches the whole line, so a neighbouring tile finds the other half there.
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(from) : "memory");
  }
#else
  *to = load_bits<N>(from, dtype);
#endif
}

// Which half of its 4-byte word a 16-bit entry is, in bytes.
__device__ __forceinline__ int place_in_word(const char* entry, DType dtype) {
  return dtype == DType::kFloat32 ? 0 : reinterpret_cast<uintptr_t>(entry) & 2;
}

// The same for one entry. No copy is smaller than its word, all of which must lie in the array.
__device__ __forceinline__ void start_entry_copy(uint32_t* to, const char* from, DType dtype) {
  const int place = place_in_word(from, dtype);
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from - place)
               : "memory");
#else
  *to = load_bits<1>(from, dtype).x << 8 * place;
#endif
}

// Waits for this thread's copies only.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#else
  asm volatile("" ::: "memory");  // A slot may be read as another type than it was filled with.
#endif
}

// Hints. A run starts on a 16-byte boundary.
__device__ __forceinline__ void prefetch_run(const char* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes & -16));
#endif
}

__device__ __forceinline__ void prefetch_pack(const char* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// The same address, as a value whose origin the compiler cannot see.
template <bool kShared>
__device__ __forceinline__ char* pin(const char* address) {
  if constexpr (kShared) {
    uint32_t bits = __cvta_generic_to_shared(address);
    asm volatile("" : "+r"(bits));
    return static_cast<char*>(__cvta_shared_to_generic(bits));
  } else {
    size_t bits = __cvta_generic_to_global(address);
    asm volatile("" : "+l"(bits));
    return static_cast<char*>(__cvta_global_to_generic(bits));
  }
}

__device__ __forceinline__ uint4* dynamic_shared_memory() {
  extern __shared__ __align__(128) uint4 memory[];
  return memory;
}

}  // namespace jax_softmax::cuda
