// A tile of queries as the keys' and the bias's gradients get it through the ring.
#pragma once

#include "cuda/attention/ring.cuh"
#include "cuda/device/enqueue.cuh"

namespace jax_softmax::cuda::attention {

template <class C, int kRows>
struct StreamedQueries {
  using P = typename C::Products;
  using Tile = SharedTile<kRows, C::kDepth>;
  static constexpr int kLineBytes = kRows * sizeof(float);
  static constexpr int kCopiedBytes = 2 * Tile::kBytes + kFillLine * kLineBytes;
  static constexpr int kBytes = round_up(kCopiedBytes, 1024);

  struct Sources {
    typename P::Source queries, cotangents;

    cudaError_t describe(const Backward& problem) {
      JS_TRY(P::describe(queries, problem.in.query, problem.in.sequences, kRows));
      return P::describe(cotangents, problem.d_output, problem.in.sequences, kRows);
    }
  };

  uint32_t address;

  __device__ __forceinline__ Tile queries() const { return {address}; }
  __device__ __forceinline__ Tile cotangents() const { return {queries().end()}; }
  __device__ __forceinline__ uint32_t line(int number) const {  // A ScratchLine.
    return cotangents().end() + number * kLineBytes;
  }

  // Here and below, `scratch` is the head's first line, and `query` is the tile's first.
  static __device__ __forceinline__ bool fill_has_weight(const Backward& problem,
                                                         const float* scratch, int query) {
    const float* words =
        scratch + int64_t{kFillLine} * problem.padded_queries() + query / kWarpRows;
    bool any = false;
    for_each_index<kRows / kWarpRows>([&](int i) { any |= words[i] != 0; });
    return any;
  }

  __device__ __forceinline__ void copy(const Sources& sources, const Backward& problem,
                                       const float* scratch, int sequence, int query, int head,
                                       Barrier barrier) const {
    P::copy_tile(queries(), sources.queries, sequence, query, head, barrier);
    P::copy_tile(cotangents(), sources.cotangents, sequence, query, head, barrier);
    for_each_index<kFillLine>([&](int i) {
      const float* from = scratch + int64_t{i} * problem.padded_queries() + query;
      P::template copy_floats<kRows>(line(i), from, barrier);
    });
  }
};

}  // namespace jax_softmax::cuda::attention
