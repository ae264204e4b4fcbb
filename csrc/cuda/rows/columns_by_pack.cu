// The columns schedules where there are no options, and a thread takes packs of neighbouring rows.
// TileGeometry explains the terms.
#include "cuda/device/tile_merge.cuh"
#include "cuda/rows/held_strip.cuh"
#include "cuda/rows/streamed_strip.cuh"
#include "cuda/rows/tile_launch.cuh"

namespace jax_softmax::cuda {
namespace {

// Turns a thread's summaries of its N rows into those of the whole rows, or of the block's part of
// them. Its pack starts `across` entries into a line. The threads of a row merge within each warp,
// then through the table, then across the cluster.
template <class Op, int N>
__device__ __forceinline__ void merge_strips(SummaryOf<Op> (&summaries)[N],
                                             const TileGeometry& geometry, int across) {
  merge_lanes_of_each(summaries, geometry.lines_in_warp * blockDim.x, blockDim.x);
  const TileMerge<Op> threads(geometry);
  if (!threads.is_needed()) return;
  // In one run, summaries that are a multiple of `inner` apart belong to one row, whatever the
  // skew.
  const int place = geometry.is_one_run ? threadIdx.x * N : across;
  const int shift = __ffs(geometry.lines_in_warp) - 1, copy = threadIdx.y >> shift;
  if (copy << shift == threadIdx.y) {
    const SummaryTable<SummaryOf<Op>> own =
        threads.table().from(copy * geometry.table_pitch + place);
    for_each_index<N>([&](int i) { own.put(i, summaries[i]); });
  }
  const int run_size = geometry.is_one_run ? geometry.tile_rows : geometry.table_pitch;
  TileMerge<Op>::merge(threads, run_size, (blockDim.y >> shift) * geometry.folded_lines);
  if (geometry.is_one_run) {
    int row = place % run_size;
    for_each_index<N>([&](int i) {
      summaries[i] = threads.table().get(row);
      if (++row == run_size) row = 0;
    });
  } else {
    const SummaryTable<SummaryOf<Op>> own = threads.table().from(place);
    for_each_index<N>([&](int i) { summaries[i] = own.get(i); });
  }
}

// As many blocks as leave a thread registers for its summaries.
template <class Op, class Format>
constexpr int kResidentBlocks = kFieldCount<Op> * Format::kPack <= 16 ? 3 : 2;

// For Phase::kWhole, with a tile that fits in shared memory.
template <class Op, class Format>
__global__ void __launch_bounds__(kMaxTileThreads, kResidentBlocks<Op, Format>)
    held_columns_kernel(const __grid_constant__ Rows rows,
                        const __grid_constant__ TileGeometry geometry, unsigned ahead) {
  constexpr int N = Format::kPack;
  const TilePlace tile = geometry.place_of(rows, blockIdx.x);
  HeldStrip<Op, Format> strip(rows, geometry, tile);
  strip.start_fill();
  if (ahead && blockIdx.x + ahead < gridDim.x) {
    wait_for_copies();
    HeldStrip<Op, Format>(rows, geometry, geometry.place_of(rows, blockIdx.x + ahead)).prefetch();
  }
  SummaryOf<Op> summaries[N];
  strip.summarise(summaries);
  merge_strips(summaries, geometry, strip.across());

  Finisher<Op> finishers[N];
  for_each_index<N>([&](int i) { finishers[i] = {summaries[i], {}}; });
  strip.write(finishers);
  TileMerge<Op>(geometry).end_item();
}

// For the op's usual phase: a summary, or outputs that need none.
template <class Op, class Format>
__global__ void __launch_bounds__(kMaxTileThreads, 3)
    streamed_columns_kernel(const __grid_constant__ Rows rows,
                            const __grid_constant__ Sharing sharing,
                            const __grid_constant__ TileGeometry geometry) {
  constexpr int N = Format::kPack;
  const TilePlace tile = geometry.place_of(rows, own_item(rows.phase));
  const StreamedStrip<Op, Format> strip(rows, tile);
  GivenOf<Op> given[N];
  for_each_index<N>([&](int i) { given[i] = given_for<Op, Format>(rows, strip.first_row + i); });

  if constexpr (Op::kIsOneStep) {
    Finisher<Op> finishers[N];
    for_each_index<N>([&](int i) { finishers[i] = {SummaryOf<Op>::start(given[i]), given[i]}; });
    strip.write(finishers);
  } else {
    SummaryOf<Op> summaries[N];
    strip.summarise(summaries, given);
    merge_strips(summaries, geometry, threadIdx.x * N);
    if (threadIdx.y == 0 && threadIdx.x * N < tile.rows) {
      for_each_index<N>(
          [&](int i) { sharing.report(rows, strip.first_row + i, tile.part, summaries[i]); });
    }
    TileMerge<Op>(geometry).end_item();
  }
}

}  // namespace

cudaError_t launch_columns_by_pack(const Launch& launch, float* table) {
  const Rows& rows = launch.problem.rows;
  const TileLaunch tiles(launch, table);
  if (rows.phase == Phase::kWhole) {
    return visit_instance<Family::kBare>(launch, [&](auto op, auto format) {
      return enqueue(held_columns_kernel<decltype(op), decltype(format)>, tiles.grid, launch.stream,
                     rows, tiles.geometry, unsigned(launch.plan.ahead));
    });
  }
  return visit_instance<Family::kAcross, kStreamedRows>(launch, [&](auto op, auto format) {
    return enqueue(streamed_columns_kernel<decltype(op), decltype(format)>, tiles.grid,
                   launch.stream, rows, tiles.sharing, tiles.geometry);
  });
}

}  // namespace jax_softmax::cuda
