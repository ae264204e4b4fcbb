// The columns schedules for any op, phase, options and alignment. TileGeometry explains the terms.
//
// Memory still moves in packs: the block copies a round of its tile's lines to shared memory, and
// copies the outputs back. In between, the threads (x, any y) share row x, and read its entries one
// by one.
#include "cuda/device/spaced_entries.cuh"
#include "cuda/device/tile_merge.cuh"
#include "cuda/rows/tile_copy.cuh"
#include "cuda/rows/tile_launch.cuh"

namespace jax_softmax::cuda {
namespace {

template <class Op, class Format>
struct TileReader {
  using S = SummaryOf<Op>;
  using Copy = TileCopy<Op, Format>;

  const typename Format::Params& params;
  const Sharing& sharing;
  const TileGeometry& geometry;
  const TilePlace& tile;
  const int across = threadIdx.x;  // Past the tile's last row, a thread only helps to copy.
  bool holds_last_round = false;

  __device__ const Rows& rows() const { return Format::rows(params); }
  __device__ int64_t row() const {
    return tile.outer * rows().inner + tile.first_across + min(across, tile.rows - 1);
  }

  // The lines of a tile that is as wide as the slab follow each other, as one run.
  __device__ __forceinline__ Copy copy_of(int64_t first_line, int lines) const {
    const bool is_one_run = geometry.tiles_across == 1;
    return {rows(),
            geometry.layout,
            geometry.pitch,
            (tile.outer * rows().width + first_line) * rows().inner + tile.first_across,
            is_one_run ? lines > 0 : lines,
            is_one_run ? lines * tile.rows : tile.rows};
  }

  // Writing goes backwards: the last round is still on the chip, and those before it are the
  // likeliest to be in L2.
  template <Pass kPass, class Visit>
  __device__ __forceinline__ S walk(const S& start, Visit visit) {
    Stretches<Op> stretches;
    S own = start;
#pragma unroll 1
    for (int done = 0; done < geometry.rounds; ++done) {
      const int round = kPass == Pass::kWrite ? geometry.rounds - 1 - done : done;
      const int64_t offset = int64_t{round} * geometry.round_lines;
      const int lines = max(min(tile.lines - offset, int64_t{geometry.round_lines}), int64_t{0});
      const Copy copy = copy_of(tile.first_line + offset, lines);
      if (!(holds_last_round && done == 0)) {
        if (done > 0) __syncthreads();
        copy.start_fill();
      }
      const Row<Op, Format> options(params, row(), tile.first_line + offset);
      wait_for_copies();
      __syncthreads();
      if (takes_sums<Op>(kPass) && done > 0) {
        stretches.add(own, done == 1);
        own = start;
      }
      if (across < tile.rows) {
        const SpacedEntries<Op, Format> entries{copy.shared() + across, geometry.pitch};
        walk_entries<kPass>(own, options, entries, lines, threadIdx.y, blockDim.y, visit);
      }
      if (kPass == Pass::kWrite && rows().phase != Phase::kSummarise) {
        __syncthreads();
        copy.write_back();
      }
    }
    holds_last_round = true;
    return takes_sums<Op>(kPass) && geometry.rounds > 1 ? stretches.add(own, false) : own;
  }

  __device__ __forceinline__ S merge(const S& own) const {
    const TileMerge<Op> threads(geometry);
    if (!threads.is_needed()) return own;
    threads.table().put(threadIdx.y * blockDim.x + threadIdx.x, own);
    TileMerge<Op>::merge(threads, blockDim.x, blockDim.y);
    return threads.table().get(threadIdx.x);
  }

  __device__ __forceinline__ void report(const S& summary) const {
    if (threadIdx.y == 0 && across < tile.rows) sharing.report(rows(), row(), tile.part, summary);
  }
};

template <class Op, class Format>
__global__ void __launch_bounds__(kMaxTileThreads, 4)
    columns_by_entry_kernel(const __grid_constant__ typename Format::Params params,
                            const __grid_constant__ Sharing sharing,
                            const __grid_constant__ TileGeometry geometry) {
  const Rows& rows = Format::rows(params);
  const TilePlace tile = geometry.place_of(rows, own_item(rows.phase));
  TileReader<Op, Format> reader{params, sharing, geometry, tile};
  run_phase<Op, Format, Duties::kAnyPhase>(rows, reader.row(), reader);
  TileMerge<Op>(geometry).end_item();
}

}  // namespace

cudaError_t launch_columns_by_entry(const Launch& launch, float* table) {
  const TileLaunch tiles(launch, table);
  return visit_instance<Family::kByEntry, 4>(launch, [&](auto op, auto format) {
    return enqueue(columns_by_entry_kernel<decltype(op), decltype(format)>, tiles.grid,
                   launch.stream, format.params(launch.problem), tiles.sharing, tiles.geometry);
  });
}

}  // namespace jax_softmax::cuda
