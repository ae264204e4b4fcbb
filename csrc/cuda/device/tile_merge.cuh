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

  // For the whole block, once the table holds `copies` runs of `run_size` summaries. The first run
  // then holds those of the whole rows. One copy of this serves all of an op's kernels.
  static __device__ __noinline__ void merge(TileMerge self, int run_size, int copies) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
    merge_table(self.table(), run_size, copies, thread, threads);
    if (self.cluster_parts_) self.merge_parts(thread, threads);
  }

  __device__ __forceinline__ void end_item() const {
    if (cluster_parts_) exchange().end_item();
  }

 private:
  __device__ __forceinline__ ClusterExchange<Op> exchange() const {
    return ClusterExchange<Op>({table().words + table_size_ * S::kSize, tile_rows_});
  }

  // The block has a thread for each row. Each fetches a few parts' summaries at a time.
  __device__ __forceinline__ void merge_parts(int thread, int threads) const {
    if (thread < tile_rows_) exchange().post(thread, table().get(thread));
    exchange().begin_fetching();
    const int sharers = ceil_div(cluster_parts_, kPartsAtOnce);
#pragma unroll 1
    for (int sharer = 0, place = thread; place < sharers * tile_rows_; place += threads) {
      while ((sharer + 1) * tile_rows_ <= place) ++sharer;
      table().put(place, merged<kPartsAtOnce, S>([&](int i) {
                    const int part = sharer * kPartsAtOnce + i;
                    return part < cluster_parts_
                               ? exchange().fetch(place - sharer * tile_rows_, part)
                               : S::empty();
                  }));
    }
    merge_table(table(), tile_rows_, sharers, thread, threads);
    exchange().end_fetching();
  }

  int table_offset_, table_size_, tile_rows_, cluster_parts_;
};

}  // namespace jax_softmax::cuda
