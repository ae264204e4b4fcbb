// The two_pass and columns_two_pass schedules, for rows that many blocks share and none keeps.
// No block waits for another, so each pass runs at full speed. There are up to three launches:
//
//   1. Each block summarises one part of a row, and leaves the summary in a table in scratch.
//   2. A small kernel merges each row's summaries.
//   3. If the outputs wait for the summary, the rows are read again in Phase::kFinish.
#include "cuda/device/reduce.cuh"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {
namespace {

constexpr int kMostThreads = 1024;

// Threads along x take neighbouring rows, and along y share their parts.
template <class Op>
__global__ void __launch_bounds__(kMostThreads)
    merge_parts_kernel(SummaryTable<SummaryOf<Op>> of_parts, int parts, int rows,
                       RowValues for_caller, RowValues for_finish) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  RunningSummary<Math, Op> running;
  if (row < rows) {
#pragma unroll 2
    for (int part = threadIdx.y; part < parts; part += blockDim.y) {
      running.add(of_parts.get(part * rows + row));
    }
  }
  auto summary = running.result();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  if (blockDim.x == 1) {
    summary = merge_block(summary, thread, threads);
  } else {
    __shared__ float words[kFieldCount<Op> * kMostThreads];
    const SummaryTable<SummaryOf<Op>> table{words, kMostThreads};
    table.put(thread, summary);
    merge_table(table, blockDim.x, blockDim.x, blockDim.y, thread, threads);
    summary = table.get(thread);
  }
  if (threadIdx.y != 0 || row >= rows) return;
  write_results(for_caller, row, summary);
  write_results(for_finish, row, summary);
}

cudaError_t launch_parts(const Problem& problem, const Launch& launch, float* table) {
  const Launch pass{problem, launch.plan, launch.device, nullptr, launch.stream};
  return launch.plan.schedule == Schedule::kTwoPass ? launch_stream(pass, table)
                                                    : launch_columns(pass, table);
}

cudaError_t launch_merge_parts(const Launch& launch, float* table, const RowValues& for_finish) {
  const Rows& rows = launch.problem.rows;
  const int count = rows.count(), parts = launch.plan.parts;
  // Rows go side by side only once every multiprocessor has one. A thread takes two parts or more.
  const int side_by_side = std::clamp(count / launch.device.multiprocessors, 1, kWarpSize);
  const int sharers = round_up(ceil_div(parts, 2), side_by_side == 1 ? kWarpSize : 1);
  const Grid grid{ceil_div(count, side_by_side),
                  dim3(side_by_side, std::min(sharers, kMostThreads / side_by_side))};
  return visit_op(rows.op, [&](auto op) {
    using Op = decltype(op);
    return enqueue(merge_parts_kernel<Op>, grid, launch.stream,
                   SummaryTable<SummaryOf<Op>>{table, parts * count}, parts, count, rows.summary,
                   for_finish);
  });
}

}  // namespace

cudaError_t launch_two_pass(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  if (rows.phase == Phase::kFinish) return launch_parts(launch.problem, launch, nullptr);
  const OpFacts op = facts_of(rows.op);
  const bool reads_again = op.is_two_step && rows.phase == Phase::kWhole;
  float* table = static_cast<float*>(launch.scratch);

  Problem pass = launch.problem;
  if (reads_again) pass.rows.phase = Phase::kSummarise;
  if (const cudaError_t error = launch_parts(pass, launch, table)) return error;

  // The rows' own summaries follow the table.
  RowValues for_finish;
  for (int field = 0; reads_again && field < op.finish_fields; ++field) {
    for_finish.data[field] =
        table + (int64_t{launch.plan.parts} * op.fields + field) * rows.count();
  }
  const cudaError_t error = launch_merge_parts(launch, table, for_finish);
  if (error || !reads_again) return error;

  pass.rows.phase = Phase::kFinish;
  pass.rows.summary = for_finish;
  const Plan plan = plan_rows(pass, {}, launch.device);
  return launch_planned({pass, plan, launch.device, nullptr, launch.stream});
}

}  // namespace jax_softmax::cuda
