// The two-pass schedules, for rows that the chip cannot hold. One launch summarises the parts of
// each row, a small one merges them, and a third finishes the entries. No block waits for another,
// so each pass streams at full speed.
#include "cuda/device/reduce.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

constexpr int kMostThreads = 1024;

// Threads along x take neighbouring rows, and along y share their parts.
template <unsigned kFields>
__global__ void __launch_bounds__(kMostThreads)
    merge_parts_kernel(SummaryTable<Summary<Math, kFields>> of_parts, int parts, int rows,
                       SummaryArrays of_rows) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  RunningSummary<Math, kFields> running;
  if (row < rows) {
#pragma unroll 4
    for (int part = threadIdx.y; part < parts; part += blockDim.y) {
      running.add(of_parts.get(part * rows + row));
    }
  }
  auto summary = running.result();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  if (blockDim.x == 1) {
    summary = merge_block(summary, thread, threads);
  } else {
    __shared__ float words[field_count(kFields) * kMostThreads];
    const SummaryTable<Summary<Math, kFields>> table{words, kMostThreads};
    table.put(thread, summary);
    merge_table(table, blockDim.x, blockDim.y, thread, threads);
    summary = table.get(thread);
  }
  if (threadIdx.y == 0 && row < rows) write_summary(of_rows, row, summary);
}

// Laid out as a SummaryTable.
SummaryArrays arrays_in(float* words, int64_t size, unsigned fields) {
  const auto next = [&](Fields field) { return fields & field ? (words += size) - size : nullptr; };
  return {next(kExponential), next(kExponential), next(kTotal), next(kPicked)};
}

cudaError_t launch_parts(const Problem& problem, const Launch& launch) {
  const Launch pass{problem, launch.plan, launch.device, nullptr, launch.stream};
  return launch.plan.schedule == Schedule::kTwoPass ? launch_staged(pass) : launch_columns(pass);
}

template <unsigned kFields>
cudaError_t launch_passes(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const int count = rows.count(), parts = launch.plan.parts;
  const SummaryTable<Summary<Math, kFields>> of_parts{static_cast<float*>(launch.scratch),
                                                      parts * count};
  Problem pass = launch.problem;
  pass.rows.phase = Phase::kSummarise;
  pass.rows.summary = arrays_in(of_parts.words, of_parts.size, kFields);
  if (const cudaError_t error = launch_parts(pass, launch)) return error;

  float* after_parts = of_parts.words + int64_t{of_parts.size} * field_count(kFields);
  pass.rows.summary =
      rows.phase == Phase::kWhole ? arrays_in(after_parts, count, kFields) : rows.summary;
  const int lanes = std::clamp(count / launch.device.multiprocessors, 1, kWarpSize);
  const dim3 threads(lanes, std::min(round_up(ceil_div(parts, 2), lanes == 1 ? kWarpSize : 1),
                                     kMostThreads / lanes));
  const cudaError_t error = enqueue(merge_parts_kernel<kFields>, {ceil_div(count, lanes), threads},
                                    launch.stream, of_parts, parts, count, pass.rows.summary);
  if (error || rows.phase == Phase::kSummarise) return error;

  pass.rows.phase = Phase::kFinish;
  const Plan plan = plan_rows(pass, {}, launch.device);
  return launch_planned({pass, plan, launch.device, nullptr, launch.stream});
}

}  // namespace

cudaError_t launch_two_pass(const Launch& launch) {
  if (launch.problem.rows.phase == Phase::kFinish) return launch_parts(launch.problem, launch);
  return visit_op(launch.problem.rows.op,
                  [&](auto op) { return launch_passes<decltype(op)::kFields>(launch); });
}

}  // namespace jax_softmax::cuda
