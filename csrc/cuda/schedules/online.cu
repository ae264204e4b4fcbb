// The plain blockwise online softmax: a row a block, read twice, with any strides.
#include "cuda/device/reduce.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/streams.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

// A thread's entries in one stretch of the row: few enough for a float32 sum.
constexpr int kStretchEntries = 32;

template <class Op, class Format>
__global__ void __launch_bounds__(1024)
    online_kernel(const __grid_constant__ Problem problem, Divisor by_inner) {
  const Rows& rows = problem.rows;
  const int stretch = kStretchEntries * blockDim.x;
  for (int64_t number = blockIdx.x; number < rows.count(); number += gridDim.x) {
    const int64_t outer = by_inner.divide(number), inner = number - outer * rows.inner;
    const auto for_each_entry = [&](int64_t first, auto visit) {
      const Row<Op, Format> row(problem, number, first);
      const int end = min(rows.width - first, int64_t{stretch});
#pragma unroll 1
      for (int column = threadIdx.x; column < end; column += blockDim.x) {
        const auto place = Streams<Op, Format>::at(rows, outer, first + column) + inner;
        const InputBits bits = row.reaches(column) ? place.template load<1>() : InputBits{};
        visit(row.complete(problem, place.template unpack<1>(bits), column), place);
      }
    };

    SummaryOf<Op> summary;
    if (rows.phase == Phase::kFinish) {
      summary = given_summary<Op>(rows, number);
    } else {
      RunningSummary<Math, Op::kFields> running;
      for (int64_t first = 0; first < rows.width; first += stretch) {
        auto own = SummaryOf<Op>::empty();
        for_each_entry(first, [&](Pack<Op, 1> entry, const auto&) { entry.merge_into(own); });
        running.add(own);
      }
      summary = merge_block(running.result(), threadIdx.x, blockDim.x);
    }
    if (rows.phase == Phase::kSummarise) {
      if (threadIdx.x == 0) write_summary(rows.summary, number, summary);
      continue;
    }

    const auto finish = make_finish<Op>(rows, number, summary, summary.max);
    for (int64_t first = 0; first < rows.width; first += stretch) {
      for_each_entry(first, [&](Pack<Op, 1> entry, const auto& place) {
        entry.weigh(summary.max);
        place.write(entry, finish);
      });
    }
  }
}

}  // namespace

cudaError_t launch_online(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  return visit_op(rows.op, [&](auto op) {
    return enqueue(online_kernel<decltype(op), General<1>>,
                   grid_over(rows.count(), launch.plan.threads), launch.stream, launch.problem,
                   Divisor(rows.inner));
  });
}

}  // namespace jax_softmax::cuda
