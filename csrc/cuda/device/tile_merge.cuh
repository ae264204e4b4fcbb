// Merges the summaries of a tile's rows between a block's threads, and between a cluster's blocks.
#pragma once

#include "cuda/device/exchange.cuh"
#include "cuda/device/memory.cuh"
#include "cuda/plan/tile_geometry.h"

namespace jax_softmax::cuda {

// TileGeometry says where its table lies in shared memory.
template <class Op>
class TileMerge {
 public:
  using S = SummaryOf<Op>;

  __device__ __forceinline__ explicit TileMerge(const TileGeometry& geometry)
      : table_offset_(geometry.table_offset),
        table_size_(geometry.table_size),
        tile_rows_(geometry.tile_rows),
        cluster_parts_(geometry.in_cluster ? geometry.parts : 0) {}

  // False if no two threads share a row.
  __device__ bool is_needed() const { return table_size_ > 0; }

  __device__ __forceinline__ SummaryTable<S> table() const {
    return {reinterpret_cast<float*>(dynamic_shared_memory() + table_offset_), table_size_};
  }

  // For the whole block, once the table holds `copies` runs of the tile's summaries, `pitch` apart.
  // The first run then holds those of the whole rows. One copy of this serves all of an op's
  // kernels.
  static __device__ __noinline__ void merge(TileMerge self, int pitch, int copies) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
    merge_table(self.table(), self.tile_rows_, pitch, copies, thread, threads);
    if (self.cluster_parts_) self.merge_parts(thread);
    __syncthreads();
  }

  __device__ __forceinline__ void end_item() const {
    if (cluster_parts_) exchange().end_item();
  }

 private:
  __device__ __forceinline__ ClusterExchange<Op> exchange() const {
    return ClusterExchange<Op>({table().words + table_size_ * S::kSize, tile_rows_});
  }

  // The block has a thread for each row, which fetches a few parts' summaries at a time.
  __device__ __forceinline__ void merge_parts(int row) const {
    constexpr int kAtOnce = 4;
    if (row < tile_rows_) exchange().post(row, table().get(row));
    exchange().begin_fetching();
    if (row < tile_rows_) {
      S joint = S::empty();
#pragma unroll 1
      for (int first = 0; first < cluster_parts_; first += kAtOnce) {
        joint = merged<kAtOnce + 1, S>([&](int i) {
          if (i == kAtOnce) return joint;
          return first + i < cluster_parts_ ? exchange().fetch(row, first + i) : S::empty();
        });
      }
      table().put(row, joint);
    }
    exchange().end_fetching();
  }

  int table_offset_, table_size_, tile_rows_, cluster_parts_;
};

}  // namespace jax_softmax::cuda
