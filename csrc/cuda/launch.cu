#include "cuda/launch.h"
#include "cuda/merge.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

template <class AnyMergeProblem>
std::string plan_and_launch(const AnyMergeProblem& problem, void* stream) {
  if (problem.in.rows == 0) return {};
  DeviceFacts device;
  if (std::string error = current_device_facts(device); !error.empty()) return error;
  return message_of(
      launch_planned(problem, plan_merge(problem, device), static_cast<cudaStream_t>(stream)));
}

}  // namespace

cudaError_t launch_planned(const Launch& launch) {
  switch (launch.plan.schedule) {
    case Schedule::kOnline:
      return launch_online(launch);
    case Schedule::kSpan:
      return launch_span(launch);
    case Schedule::kWarp:
    case Schedule::kBlock:
      return launch_held(launch);
    case Schedule::kBlockCluster:
      return launch_block_cluster(launch);
    case Schedule::kStaged:
    case Schedule::kCluster:
      return launch_staged(launch);
    case Schedule::kSplit:
      return launch_split(launch);
    case Schedule::kColumns:
    case Schedule::kColumnsCluster:
      return launch_columns(launch);
    case Schedule::kTwoPass:
    case Schedule::kColumnsTwoPass:
      return launch_two_pass(launch);
  }
  return cudaErrorInvalidValue;
}

std::string launch_rows(const Problem& problem, const Request& request, void* scratch,
                        void* stream) {
  if (problem.rows.count() == 0 || problem.rows.width == 0) return {};
  DeviceFacts device;
  if (std::string error = current_device_facts(device); !error.empty()) return error;
  const Plan plan = plan_rows(problem, request, device);
  if (plan.refusal) return plan.refusal;
  return message_of(
      launch_planned({problem, plan, device, scratch, static_cast<cudaStream_t>(stream)}));
}

std::string launch_merge(const MergeProblem& problem, void* stream) {
  return plan_and_launch(problem, stream);
}

std::string launch_merge_grad(const MergeGradProblem& problem, void* stream) {
  return plan_and_launch(problem, stream);
}

}  // namespace jax_softmax::cuda
