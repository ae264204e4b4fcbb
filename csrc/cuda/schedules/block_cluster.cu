// The block_cluster schedule: each block of a cluster keeps its part of a row in registers. It has
// less to do than the staged kernel, which pays where rows are few.
#include "cuda/device/exchange.cuh"
#include "cuda/device/row_cut.cuh"
#include "cuda/schedules/in_registers.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

template <class Op, class Format>
inline constexpr int kSlots = max_held_slots(Format::kVariant, Op::kHasCotangent);

template <class Op, class Format>
__global__ void __launch_bounds__(max_block_cluster_threads(Format::kVariant))
    block_cluster_kernel(const __grid_constant__ typename Format::Params params, Sharing sharing,
                         int part_packs, int granule) {
  const Rows& rows = Format::rows(params);
  __shared__ float posted[4];
  const ClusterExchange<Op> exchange({posted, 1});
  const unsigned row = sharing.by_parts.divide(blockIdx.x);
  const int part = blockIdx.x - row * sharing.parts, width = rows.width;
  const RowCut<Format::kPack, int> cut(row * rows.values.outer_stride, width, granule);
  const int begin = part * part_packs, loose_column = cut.loose_column(threadIdx.x);
  const RowShare share{1, cut.head + begin * Format::kPack, min(cut.packs - begin, part_packs),
                       part == 0 && loose_column < width ? loose_column : -1,
                       part == 0 || rows.phase != Phase::kSummarise};
  run_in_registers<0, kSlots<Op, Format>, Team::kFromGlobal>(
      params, row, Streams<Op, Format>::at(rows, row), share,
      [&](const SummaryOf<Op>& own) { return merge_parts(exchange, sharing.parts, own); });
  if (sharing.meeting == Meeting::kCluster) exchange.end_item();
}

}  // namespace

cudaError_t launch_block_cluster(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const Sharing sharing(rows, plan);
  const Grid grid{rows.outer * plan.parts, dim3(plan.threads), 0, sharing.meeting, plan.parts};
  const int part_packs = packs_in_part(rows.width / plan.pack, plan.parts);
  return visit_packed(launch, [&](auto op, auto format) {
    return enqueue(block_cluster_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, part_packs, plan.granule);
  });
}

}  // namespace jax_softmax::cuda
