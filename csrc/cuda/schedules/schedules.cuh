// The row schedules' launchers, one for each kernel, and how they pick its instance.
#pragma once

#include "cuda/device/format.cuh"
#include "cuda/enqueue.cuh"

namespace jax_softmax::cuda {

struct Launch {
  const Problem& problem;
  const Plan& plan;
  const DeviceFacts& device;
  void* scratch;
  cudaStream_t stream;
};

cudaError_t launch_online(const Launch& launch);
cudaError_t launch_span(const Launch& launch);
cudaError_t launch_held(const Launch& launch);
cudaError_t launch_block_cluster(const Launch& launch);
cudaError_t launch_staged(const Launch& launch);
cudaError_t launch_split(const Launch& launch);
cudaError_t launch_columns(const Launch& launch);
cudaError_t launch_two_pass(const Launch& launch);

// The one of those that the plan names.
cudaError_t launch_planned(const Launch& launch);

// Calls visit(Op{}, Format{}) for a kernel that moves packs of 16 bytes.
template <class Visit>
cudaError_t visit_packed(const Launch& launch, Visit visit) {
  return visit_op(launch.problem.rows.op, [&](auto op) {
    const auto with = [&](auto format) { return visit(op, format); };
    const DType dtype = launch.problem.rows.values.dtype;
    if (launch.plan.variant == Variant::kPlain) return visit_typed<Variant::kPlain>(dtype, with);
    if (launch.plan.variant == Variant::kMasked) return visit_typed<Variant::kMasked>(dtype, with);
    return launch.plan.pack == 8 ? with(General<8>{}) : with(General<4>{});
  });
}

// The same for a kernel that moves single entries.
template <class Visit>
cudaError_t visit_single(const Launch& launch, Visit visit) {
  return visit_op(launch.problem.rows.op, [&](auto op) {
    const auto with = [&](auto format) { return visit(op, format); };
    if (launch.plan.variant != Variant::kPlain) return with(General<1>{});
    return visit_typed<Variant::kPlain, 1>(launch.problem.rows.values.dtype, with);
  });
}

}  // namespace jax_softmax::cuda
