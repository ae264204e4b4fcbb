// The launchers of the row kernels, and how each picks the instance that a plan names.
#pragma once

#include "cuda/device/enqueue.cuh"
#include "cuda/device/format.cuh"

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
cudaError_t launch_in_registers(const Launch& launch);
cudaError_t launch_staged(const Launch& launch);
cudaError_t launch_split(const Launch& launch);

cudaError_t launch_two_pass(const Launch& launch);
// Given a table, these leave each part's summary there: see Sharing.
cudaError_t launch_stream(const Launch& launch, float* table = nullptr);
cudaError_t launch_columns_by_pack(const Launch& launch, float* table);
cudaError_t launch_columns_by_entry(const Launch& launch, float* table);

inline cudaError_t launch_columns(const Launch& launch, float* table = nullptr) {
  return launch.plan.pack > 1 ? launch_columns_by_pack(launch, table)
                              : launch_columns_by_entry(launch, table);
}

// The one of those that the plan names.
cudaError_t launch_planned(const Launch& launch);

// Calls visit(Op{}, Format{}). Only the instances that `specialisations_of` lists are compiled.
// Plain formats have up to kMostEntries in a pack.
template <Family kFamily, int kMostEntries = 8, class Visit>
cudaError_t visit_instance(const Launch& launch, Visit visit) {
  const Plan& plan = launch.plan;
  return visit_op(launch.problem.rows.op, [&](auto op) {
    constexpr OpFacts kOp = facts_of<decltype(op)>();
    if constexpr (serves(kFamily, kOp)) {
      constexpr unsigned kCompiled = specialisations_of(kFamily, kOp);
      const auto with = [&](auto format) { return visit(op, format); };
      if constexpr (kCompiled & kPlainKernels) {
        if (plan.variant == Variant::kPlain) {
          return visit_typed<kMostEntries, (kCompiled & kFloat16Kernels) != 0>(
              launch.problem.rows.inputs[0].dtype, with);
        }
      }
      std::optional<cudaError_t> launched;
      const auto try_variant = [&](auto known) {
        constexpr Variant kVariant = decltype(known)::value;
        if constexpr (kCompiled & kernels_of(kVariant)) {
          if (plan.variant != kVariant) return;
          if constexpr (is_typed(kVariant)) {
            launched = visit_typed_with_options<kVariant, (kCompiled & kWideningKernels) != 0>(
                launch.problem, plan.pack, with);
          } else if (plan.pack == 8) {
            launched = with(Untyped<kVariant, 8>{});
          } else if constexpr (kCompiled & kAnyDtypeKernels) {
            launched = with(Untyped<kVariant, 4>{});
          }
        }
      };
      try_variant(std::integral_constant<Variant, Variant::kScaled>{});
      try_variant(std::integral_constant<Variant, Variant::kTypedMasked>{});
      try_variant(std::integral_constant<Variant, Variant::kTypedBiased>{});
      try_variant(std::integral_constant<Variant, Variant::kTypedCapped>{});
      try_variant(std::integral_constant<Variant, Variant::kTypedCappedMasked>{});
      try_variant(std::integral_constant<Variant, Variant::kMasked>{});
      try_variant(std::integral_constant<Variant, Variant::kBiased>{});
      try_variant(std::integral_constant<Variant, Variant::kCapped>{});
      if (launched) return *launched;
      if constexpr (has_general_kernels(kFamily)) return with(General<4>{});
    }
    return cudaErrorInvalidDeviceFunction;
  });
}

}  // namespace jax_softmax::cuda
