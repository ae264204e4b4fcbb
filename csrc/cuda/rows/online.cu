// The online schedule, the plain blockwise online softmax: a row a block, an entry at a time, with
// any strides.
#include "cuda/device/phases.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {
namespace {

using Format = General<1>;

// A thread's entries in one stretch of the row: few enough for a float32 sum.
constexpr int kStretchEntries = 32;

template <class Op>
struct OnlineReader {
  using S = SummaryOf<Op>;

  const Problem& problem;
  const int64_t number, outer, inner;

  template <Pass kPass, class Visit>
  __device__ __forceinline__ S walk(const S& start, Visit visit) const {
    const Rows& rows = problem.rows;
    const int stretch = kStretchEntries * blockDim.x;
    Stretches<Op> stretches;
    S all = start;
#pragma unroll 1
    for (int64_t first = 0; first < rows.width; first += stretch) {
      const Row<Op, Format> row(problem, number, first);
      const int end = min(rows.width - first, int64_t{stretch});
      S own = start;
#pragma unroll 1
      for (int column = threadIdx.x; column < end; column += blockDim.x) {
        const auto place = Streams<Op, Format>::at(rows, outer, first + column) + inner;
        take_batch<kPass>(own, row, place, Batch<1>{column}, visit);
      }
      if (takes_sums<Op>(kPass)) all = stretches.add(own, first == 0);
    }
    return all;
  }

  __device__ __forceinline__ S merge(const S& summary) const {
    return merge_block(summary, threadIdx.x, blockDim.x);
  }

  __device__ __forceinline__ void report(const S& summary) const {
    if (threadIdx.x == 0) write_results(problem.rows.summary, number, summary);
  }
};

template <class Op>
__global__ void __launch_bounds__(1024)
    online_kernel(const __grid_constant__ Problem problem, Divisor by_inner) {
  const Rows& rows = problem.rows;
  for (int64_t number = blockIdx.x; number < rows.count(); number += gridDim.x) {
    const int64_t outer = by_inner.divide(number);
    OnlineReader<Op> reader{problem, number, outer, number - outer * rows.inner};
    run_phase<Op, Format, Duties::kAnyPhase>(rows, number, reader);
  }
}

}  // namespace

cudaError_t launch_online(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  return visit_op(rows.op, [&](auto op) {
    return enqueue(online_kernel<decltype(op)>, grid_over(rows.count(), launch.plan.threads),
                   launch.stream, launch.problem, Divisor(rows.inner));
  });
}

}  // namespace jax_softmax::cuda
