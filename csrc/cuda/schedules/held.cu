// The warp and block schedules: rows go straight from memory to registers.
#include "cuda/device/row_cut.cuh"
#include "cuda/schedules/in_registers.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

template <class Op, class Format, int kSlots>
__global__ void __launch_bounds__(kMaxHeldThreads)
    held_kernel(const __grid_constant__ typename Format::Params params, int granule) {
  const Rows& rows = Format::rows(params);
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= rows.outer) return;
  const int width = rows.width;
  const RowCut<Format::kPack, int> cut(row * rows.values.outer_stride, width, granule);
  const int loose_column = cut.loose_column(threadIdx.x);
  run_in_registers<0, kSlots, Team::kFromGlobal>(
      params, row, Streams<Op, Format>::at(rows, row),
      {1, cut.head, cut.packs, loose_column < width ? loose_column : -1, true});
}

}  // namespace

cudaError_t launch_held(const Launch& launch) {
  const Plan& plan = launch.plan;
  const int rows_per_block = plan.threads / plan.lanes;
  const Grid grid{ceil_div<int64_t>(launch.problem.rows.outer, rows_per_block),
                  dim3(plan.lanes, rows_per_block)};
  return visit_packed(launch, [&](auto op, auto format) {
    using Op = decltype(op);
    using Format = decltype(format);
    auto kernel = held_kernel<Op, Format, 2>;
    if constexpr (!Format::kHasOptions) {
      if (plan.slots == 1) kernel = held_kernel<Op, Format, 1>;
    }
    if constexpr (max_held_slots(Format::kVariant, Op::kHasCotangent) == 4) {
      if (plan.slots > 2) kernel = held_kernel<Op, Format, 4>;
    }
    return enqueue(kernel, grid, launch.stream, Format::params(launch.problem), plan.granule);
  });
}

}  // namespace jax_softmax::cuda
