// Where a tile's entries lie, in shared memory and in registers, and how they get there and back.
//
// Four warps, a *team*, compute 64 rows of a product. Both kinds of tensor-core instruction leave
// them alike: a warp has 16 rows, and each *quad* of four lanes has two of those, 8 apart.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/attention/problem.h"
#include "cuda/device/memory.cuh"

namespace jax_softmax::cuda::attention {

inline constexpr int kTeamThreads = 128, kTeamRows = 64, kWarpRows = 16;
inline constexpr unsigned kAllLanes = ~0u;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// By a shuffle, which tells the compiler that all lanes agree.
__device__ __forceinline__ int warp() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// A thread's entries of a team's 64 x kColumns product.
template <int kColumns>
struct Fragment {
  static constexpr int kEntries = kColumns / 2;
  float entries[kEntries];

  // Calls visit(entry, which of the thread's two rows, its column less `own_column()`).
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
    for_each_index<kEntries>([&](int i) { visit(entries[i], i / 2 % 2, i / 4 * 8 + i % 2); });
  }
  __device__ __forceinline__ float& at(int row, int column) {
    return entries[column / 8 * 4 + row * 2 + column % 2];
  }
};

__device__ __forceinline__ int own_column() { return lane() % 4 * 2; }

// Among the rows of the first `teams` teams.
__device__ __forceinline__ int own_row(int row, int teams) {
  return threadIdx.x % (teams * kTeamThreads) / 32 * kWarpRows + lane() / 4 + row * 8;
}

__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16;

template <class T>
__device__ __forceinline__ uint32_t to_pair(float low, float high) {
  const float entries[4] = {low, high};
  return encode<4>(entries, kDTypeOf<T>).x;
}

template <class T>
__device__ __forceinline__ float2 from_pair(uint32_t pair) {
  float entries[4];
  decode<4>({pair}, kDTypeOf<T>, entries);
  return {entries[0], entries[1]};
}

// A fragment in 16 bits, which is how it enters the next product.
template <class T, int kColumns>
struct Rounded {
  uint32_t pairs[kColumns / 4];

  __device__ __forceinline__ void set(const Fragment<kColumns>& from) {
    for_each_index<kColumns / 4>(
        [&](int i) { pairs[i] = to_pair<T>(from.entries[2 * i], from.entries[2 * i + 1]); });
  }
};

// In shared memory a tile is cut along its depth into *panels* of 128 bytes a row. A row's 16-byte
// *chunks* are permuted by its number, so that eight rows never meet in a bank. It is the layout
// that Hopper's copies and products know as the 128-byte swizzle.
inline constexpr int kPanelDepth = 64, kPanelRowBytes = 128, kChunkBytes = 16, kPanelChunks = 8;

template <int kRowCount, int kEntries>
struct SharedTile {
  static constexpr int kRows = kRowCount, kDepth = kEntries;
  static constexpr int kPanels = kDepth / kPanelDepth, kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  uint32_t address;  // A multiple of 1024.

  __device__ __forceinline__ uint32_t chunk(int row, int chunk) const {
    return address + chunk / kPanelChunks * kPanelBytes + row * kPanelRowBytes +
           (chunk % kPanelChunks ^ row % 8) * kChunkBytes;
  }
  __device__ __forceinline__ uint32_t end() const { return address + kBytes; }
};

template <class Entry>
__device__ __forceinline__ Entry* in_shared(uint32_t address) {
  return static_cast<Entry*>(__cvta_shared_to_generic(address));
}

// kThreads threads start to copy a tile from `array`. `row_of` gives each row's number there, or
// a negative one for zeros. Past the array's depth there are zeros too.
template <int kThreads, class Tile, class RowOf>
__device__ __forceinline__ void start_tile_copy(Tile tile, const Tokens& array, RowOf row_of) {
  const int thread = threadIdx.x % kThreads;
#pragma unroll 4
  for (int row = thread / kPanelChunks; row < Tile::kRows; row += kThreads / kPanelChunks) {
    const int64_t number = row_of(row);
    for_each_index<Tile::kPanels>([&](int panel) {
      const int chunk = panel * kPanelChunks + thread % kPanelChunks;
      const bool exists = number >= 0 && chunk * kDepthStep < array.depth;
      const int64_t entry = exists ? number * array.depth + chunk * kDepthStep : 0;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile.chunk(row, chunk)),
                   "l"(static_cast<const uint16_t*>(array.data) + entry),
                   "r"(exists ? kChunkBytes : 0)
                   : "memory");
    });
  }
}

// kThreads threads zero the NaNs and infinities from `first_row` on. Such rows have weight 0, but
// a product would still spread a NaN.
template <class T, int kThreads, class Tile>
__device__ __forceinline__ void scrub_tile(Tile tile, int first_row) {
  constexpr uint32_t kExponents = kDTypeOf<T> == DType::kFloat16 ? 0x7c007c00 : 0x7f807f80;
  const auto scrubbed = [](uint32_t pair) {
    return pair & __vcmpne2(pair & kExponents, kExponents);
  };
  constexpr int kRowChunks = Tile::kPanels * kPanelChunks;
#pragma unroll 1
  for (int i = max(first_row, 0) * kRowChunks + threadIdx.x; i < Tile::kRows * kRowChunks;
       i += kThreads) {
    uint4& bits = *in_shared<uint4>(tile.chunk(i / kRowChunks, i % kRowChunks));
    bits = {scrubbed(bits.x), scrubbed(bits.y), scrubbed(bits.z), scrubbed(bits.w)};
  }
}

// Writes one of the thread's two rows, times `factor`, to `array` from `first_column` on. A
// negative `number` writes nothing. The whole warp must call it.
template <class T, int kDepth>
__device__ __forceinline__ void store_row(Fragment<kDepth>& from, int row, float factor,
                                          const Tokens& array, int64_t number,
                                          int first_column = 0) {
  const int depth = number < 0 ? 0 : array.depth - first_column;
  const auto entry = [&](int column) { return from.at(row, column) * factor; };
  if (array.dtype == DType::kFloat32) {
    float* to = reinterpret_cast<float*>(array.at(number)) + first_column + own_column();
    for_each_index<kDepth / 8>([&](int i) {
      if (8 * i < depth)
        __stwb(reinterpret_cast<float2*>(to + 8 * i), {entry(8 * i), entry(8 * i + 1)});
    });
    return;
  }
  // Neighbouring lanes swap pairs, so that a quad writes whole 32-byte sectors.
  const bool is_odd = lane() % 2;
  const int own = lane() % 4 / 2 * 4 + is_odd * 8;
  T* to = reinterpret_cast<T*>(array.at(number)) + first_column + own;
  for_each_index<kDepth / 16>([&](int i) {
    const uint32_t low = to_pair<T>(entry(16 * i), entry(16 * i + 1));
    const uint32_t high = to_pair<T>(entry(16 * i + 8), entry(16 * i + 9));
    const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
    const uint2 pairs = is_odd ? uint2{other, high} : uint2{low, other};
    if (16 * i + own < depth) __stwb(reinterpret_cast<uint2*>(to + 16 * i), pairs);
  });
}

}  // namespace jax_softmax::cuda::attention
