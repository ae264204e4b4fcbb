#include "cuda/plan/plan.h"

#include "cuda/plan/call.h"

namespace jax_softmax::cuda {
namespace {

Plan plan_online(int threads, const char* reason) {
  Plan plan;
  plan.variant = Variant::kGeneral;
  plan.threads = plan.lanes = threads;
  plan.reason = reason;
  return plan;
}

// If a forced schedule holds rows and has no kernel for the call, the streaming schedule that
// shares a row among the same threads runs instead.
Plan plan_forced(const Call& call, Schedule schedule) {
  const Call held = call.in(Family::kHolding), split = call.in(Family::kSplit);
  const bool holds = held.can_hold();
  switch (schedule) {
    case Schedule::kOnline:
      return plan_online(call.limits.usual_threads, "It was asked for.");
    case Schedule::kSpan:
      return plan_span(call);
    case Schedule::kWarp:
      return holds ? plan_warp(held) : plan_stream(call, Schedule::kStream);
    case Schedule::kBlock:
      return holds ? plan_block(held) : plan_stream(call, Schedule::kStream);
    case Schedule::kStaged:
      return holds ? plan_staged(held, schedule) : plan_stream(call, Schedule::kStream);
    case Schedule::kBlockCluster:
      return holds ? plan_block_cluster(held) : plan_stream(call, Schedule::kStreamCluster);
    case Schedule::kCluster:
      return holds ? plan_staged(held, schedule) : plan_stream(call, Schedule::kStreamCluster);
    case Schedule::kSplit:
      return split.can_hold() ? plan_split(split) : plan_stream(call, Schedule::kTwoPass);
    case Schedule::kStream:
    case Schedule::kStreamCluster:
    case Schedule::kTwoPass:
      return plan_stream(call, schedule);
    default:
      return plan_columns(call, schedule);
  }
}

// Tries the schedules from the fastest, and takes the first that suits the rows.
Plan choose_for_last_axis(const Call& call) {
  if (const Plan plan = choose_span(call); !plan.refusal) return plan;
  if (const Call held = call.in(Family::kHolding); held.can_hold()) {
    if (const Plan plan = choose_in_registers(held); !plan.refusal) return plan;
    if (const Plan plan = choose_in_shared_memory(held); !plan.refusal) return plan;
  }
  return choose_streaming(call);
}

}  // namespace

Plan plan_rows(const Problem& problem, const Request& request, const DeviceFacts& device) {
  const Call call(problem, request, device);
  if (request.block_size) return plan_online(request.block_size, "block_size asks for it.");
  if (request.schedule) return plan_forced(call, *request.schedule);
  if (call.is_packable) {
    return call.rows.inner > 1 ? choose_for_other_axis(call) : choose_for_last_axis(call);
  }
  const int64_t threads = ceil_power_of_two(std::min<int64_t>(call.rows.width / 8, 1024));
  return plan_online(std::max<int>(threads, kWarpSize),
                     "The strides or the alignment rule out 16-byte accesses.");
}

}  // namespace jax_softmax::cuda
