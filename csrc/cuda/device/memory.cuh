// Moves N neighbouring entries between memory and float32 registers, in one access.
// N is 1, 4, or 8; only a store takes 8 float32 entries. A constant `dtype` costs no branch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"

namespace jax_softmax::cuda {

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
    for_each_index<N>([&](int i) { to[i] = __uint_as_float(words[i % 4]); });
  } else if (dtype == DType::kBFloat16) {
    for_each_index<N>([&](int i) {
      to[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    });
  } else {
    for_each_index<N>([&](int i) {
      const __half2 pair = *reinterpret_cast<const __half2*>(&words[i / 2]);
      to[i] = i % 2 ? __high2float(pair) : __low2float(pair);
    });
  }
}

// Two 16-bit NaNs, which lose to any number in `larger_pair`.
inline constexpr uint32_t kNoPair = ~0u;

// Takes the larger of the 16-bit entries in each half of a word.
__device__ __forceinline__ uint32_t larger_pair(uint32_t a, uint32_t b, DType dtype) {
#if __CUDA_ARCH__ >= 800
  const auto as = [&](auto pair) {
    using Pair = decltype(pair);
    pair = __hmax2(*reinterpret_cast<const Pair*>(&a), *reinterpret_cast<const Pair*>(&b));
    return *reinterpret_cast<const uint32_t*>(&pair);
  };
  return dtype == DType::kFloat16 ? as(__half2{}) : as(__nv_bfloat162{});
#else
  // These GPUs have no such instruction, and nvcc 12.0 and 12.1 do not emulate it.
  float entries[4];
  decode<4>({a, b}, dtype, entries);
  const auto takes_a = [&](int i) { return entries[i] >= entries[i + 2] || isnan(entries[i + 2]); };
  return (takes_a(0) ? a : b) & 0xffffu | (takes_a(1) ? a : b) & 0xffff0000u;
#endif
}

__device__ __forceinline__ uint32_t largest_pair(uint32_t so_far, uint4 pack, DType dtype) {
  const uint32_t of_pack =
      larger_pair(larger_pair(pack.x, pack.y, dtype), larger_pair(pack.z, pack.w, dtype), dtype);
  return larger_pair(so_far, of_pack, dtype);
}

__device__ __forceinline__ float larger_of(uint32_t pair, DType dtype) {
  float entries[4];
  decode<4>({pair}, dtype, entries);
  return fmaxf(entries[0], entries[1]);
}

// The inverse of `decode`.
template <int N>
__device__ __forceinline__ uint4 encode(const float* from, DType dtype) {
  uint32_t words[4] = {};
  const auto in_pairs = [&](auto round) {
    for_each_index<ceil_div(N, 2)>([&](int i) {
      const auto pair = round(from[2 * i], N > 1 ? from[2 * i + 1] : 0);
      words[i] = *reinterpret_cast<const uint32_t*>(&pair);
    });
  };
  if (N < 8 && dtype == DType::kFloat32) {
    for_each_index<N>([&](int i) { words[i % 4] = __float_as_uint(from[i]); });
  } else if (dtype == DType::kBFloat16) {
    in_pairs([](float a, float b) { return __floats2bfloat162_rn(a, b); });
  } else {
    in_pairs([](float a, float b) { return __floats2half2_rn(a, b); });
  }
  return {words[0], words[1], words[2], words[3]};
}

// Packs go only to global memory. An assignment would let the compiler store their words one by
// one.
template <int N>
__device__ __forceinline__ void store(char* to, DType dtype, const float* from) {
  const bool wide = dtype == DType::kFloat32;
  if constexpr (N == 8) {
    if (wide)
      return store<4>(to, DType::kFloat32, from), store<4>(to + 16, DType::kFloat32, from + 4);
  }
  const uint4 bits = encode<N>(from, dtype);
  if constexpr (N == 1) {
    if (wide) *reinterpret_cast<uint32_t*>(to) = bits.x;
    if (!wide) *reinterpret_cast<uint16_t*>(to) = bits.x;
  } else if (N == 8 || wide) {
    __stwb(reinterpret_cast<uint4*>(to), bits);
  } else {
    __stwb(reinterpret_cast<uint2*>(to), {bits.x, bits.y});
  }
}

// Stores the bytes of a 16-byte pack from `begin` up to `end`. Either may lie outside the pack.
__device__ __forceinline__ void store_between(char* to, uint4 bits, int entry_size, int begin,
                                              int end) {
  if (begin <= 0 && end >= 16) return __stwb(reinterpret_cast<uint4*>(to), bits);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  const auto below = [](int byte) { return (1u << min(max(byte, 0), 16)) - 1; };
  const unsigned wanted = below(end) & ~below(begin);  // A bit a byte.
  if (entry_size == 4) {
    for_each_index<4>([&](int i) {
      if (wanted >> 4 * i & 1) reinterpret_cast<uint32_t*>(to)[i] = words[i];
    });
  } else {
    for_each_index<8>([&](int i) {
      if (wanted >> 2 * i & 1) reinterpret_cast<uint16_t*>(to)[i] = words[i / 2] >> i % 2 * 16;
    });
  }
}

// Starts to copy a pack of 16 or 8 bytes into shared memory, past the registers.
__device__ __forceinline__ void start_copy(char* to, const char* from, int bytes = 16) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  if (bytes == 16) {
    // L2 fetches the whole line, so a neighbouring tile finds the other half there.
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(from) : "memory");
  }
#else
  if (bytes == 16) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  } else {
    *reinterpret_cast<uint2*>(to) = *reinterpret_cast<const uint2*>(from);
  }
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

// Makes a group of the copies that this thread has started since its last group, even of none.
__device__ __forceinline__ void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest kSpared.
template <int kSpared>
__device__ __forceinline__ void wait_for_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kSpared) : "memory");
#endif
}

// Hints. A run is cut to the 16-byte boundaries within it.
__device__ __forceinline__ void prefetch_run(const char* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  const int head = -reinterpret_cast<uintptr_t>(from) & 15, whole = bytes - head & -16;
  if (whole <= 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + head), "r"(whole));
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

// Keeps the compiler from reusing what it has computed from these bits. It sees through anything
// that leaves no instruction, but does not know that blocks have only two dimensions.
__device__ __forceinline__ void forget_origin(uint4& bits) {
  const uint32_t zero = threadIdx.z;
  bits = {bits.x ^ zero, bits.y ^ zero, bits.z ^ zero, bits.w ^ zero};
}

__device__ __forceinline__ char* dynamic_shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

}  // namespace jax_softmax::cuda
