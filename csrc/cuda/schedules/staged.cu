// The staged and cluster schedules: each block keeps its part of a row in shared memory.
// A part that does not fit goes through in rounds.
#include "cuda/schedules/in_shared_memory.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

template <class Op, class Format>
__global__ void __launch_bounds__(max_staged_threads(Format::kGeneral), 1)
    staged_kernel(const __grid_constant__ typename Format::Params params,
                  const __grid_constant__ Sharing sharing, StagedGeometry geometry,
                  unsigned ahead) {
  const Rows& rows = Format::rows(params);
  __shared__ float posted[4];
  const ClusterExchange<Op> exchange({posted, 1});
  const unsigned item = own_item(rows.phase);
  const RowPart<Op, Format> part(params, sharing, geometry, item);

  Pack<Op, 1> loose;
  RunningSummary<Math, Op::kFields> running;
  int64_t first = part.begin;
  for (;; first += geometry.round_packs) {
    const auto round = part.round(first);
    round.start_fill();
    if (first == part.begin) loose = part.load_loose();
    // Memory would otherwise idle from here until the writes begin.
    if (ahead && threadIdx.x == 0 && item + ahead < gridDim.x) {
      RowPart<Op, Format>(params, sharing, geometry, item + ahead).first_round().prefetch();
    }
    if (rows.phase != Phase::kFinish) running.add(round.summarise());
    if (first + geometry.round_packs >= part.end) break;
    wait_for_copies();
  }

  auto summary = rows.phase == Phase::kFinish ? given_summary<Op>(rows, part.row)
                                              : part.merge_threads(running.result(), loose);
  if (sharing.meeting == Meeting::kCluster) summary = merge_parts(exchange, sharing.parts, summary);

  if (rows.phase == Phase::kSummarise) {
    if (threadIdx.x == 0) write_part_summary(rows, sharing, part.row, part.index, summary);
  } else {
    const auto finish = make_finish<Op>(rows, part.row, summary, summary.max);
    part.write_loose(loose, finish, summary.max);
    const auto round_at = [&](int64_t pack) { return part.round(pack); };
    write_rounds(part.begin, first, geometry.round_packs, round_at, finish, summary.max);
  }
  if (sharing.meeting == Meeting::kCluster) exchange.end_item();
}

}  // namespace

cudaError_t launch_staged(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const StagedGeometry geometry(rows, plan);
  const Sharing sharing(rows, plan);
  const Grid grid{rows.outer * plan.parts, dim3(plan.threads), geometry.shared_bytes,
                  sharing.meeting, plan.parts};
  return visit_packed(launch, [&](auto op, auto format) {
    return enqueue(staged_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry, unsigned(plan.ahead));
  });
}

}  // namespace jax_softmax::cuda
