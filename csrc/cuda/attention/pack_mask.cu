// Packs a boolean mask into bits, and marks its squares as empty, full or mixed. A warp takes one
// square, with its lanes along the keys, so rows may start at any byte.
#include "cuda/attention/launch.h"
#include "cuda/attention/tile.cuh"
#include "cuda/device/enqueue.cuh"

namespace jax_softmax::cuda::attention {
namespace {

constexpr int kWarps = 4, kHalves = kMarkedSide / kWordBits;

__global__ void __launch_bounds__(kWarps * 32)
    pack_mask_kernel(const MaskPacking problem, Divisor by_down, Divisor by_across) {
  const int queries = problem.queries, keys = problem.keys;
  const int down = ceil_div(queries, kMarkedSide), across = ceil_div(keys, kMarkedSide);
  const int64_t square = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int64_t line = by_across.divide(square), head = by_down.divide(line);
  if (head >= problem.heads) return;
  const int top = (line - head * down) * kMarkedSide, left = (square - line * across) * kMarkedSide;
  const uint8_t* mask = problem.mask + head * queries * keys;

  uint32_t marks = 0;
  for (int query = top; query < min(top + kMarkedSide, queries); query += kWordBits) {
    // Entries outside the mask repeat its edge. That leaves the marks right, and it broadcasts.
    uint32_t of_key[kHalves] = {};
    const int rows = min(kWordBits, queries - query);
    const auto read_row = [&](int row, uint32_t bits) {
      const uint8_t* entries = mask + int64_t{query + row} * keys;
      for_each_index<kHalves>([&](int half) {
        of_key[half] |= __ldg(entries + min(left + half * kWordBits + lane(), keys - 1)) ? bits : 0;
      });
    };
    if (rows == kWordBits) {
      for_each_index<kWordBits>([&](int row) { read_row(row, 1u << row); });
    } else {
#pragma unroll 4
      for (int row = 0; row < rows; ++row) read_row(row, (row + 1 < rows ? 1u : ~0u) << row);
    }
    for_each_index<kHalves>([&](int half) {
      const int key = left + half * kWordBits;
      marks |= (of_key[half] != 0 ? kKeepsSome : 0) | (of_key[half] != ~0u ? kMasksSome : 0);
      // Transposes the warp's 32 x 32 bits, by swapping ever smaller blocks of them.
      uint32_t of_query = of_key[half], low = 0xffff;
      for (int side = 16; side > 0; side /= 2, low ^= low << side) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, of_query, side);
        of_query = lane() & side ? (of_query & ~low) | (other >> side & low)
                                 : (of_query & low) | (other << side & ~low);
      }
      if (key < keys && lane() < rows) {
        problem
            .bits[(head * ceil_div(keys, kWordBits) + key / kWordBits) * queries + query + lane()] =
            of_query;
      }
      if (problem.transposed && key + lane() < keys) {
        problem.transposed[(head * ceil_div(queries, kWordBits) + query / kWordBits) * keys + key +
                           lane()] = of_key[half];
      }
    });
  }
  const bool keeps_some = __any_sync(kAllLanes, marks & kKeepsSome);
  const bool masks_some = __any_sync(kAllLanes, marks & kMasksSome);
  if (lane() == 0) problem.marks[square] = keeps_some * kKeepsSome | masks_some * kMasksSome;
}

}  // namespace

std::string launch_pack_mask(const MaskPacking& problem, void* stream) {
  const int down = ceil_div(problem.queries, kMarkedSide),
            across = ceil_div(problem.keys, kMarkedSide);
  const Grid grid{ceil_div<int64_t>(problem.heads * down * across, kWarps), kWarps * 32};
  return message_of(enqueue(pack_mask_kernel, grid, static_cast<cudaStream_t>(stream), problem,
                            Divisor(down), Divisor(across)));
}

}  // namespace jax_softmax::cuda::attention
