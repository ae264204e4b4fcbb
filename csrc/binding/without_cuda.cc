// Takes the CUDA kernels' place in a build without nvcc, so that no caller needs an #ifdef.
#include "cuda/attention/launch.h"
#include "cuda/launch.h"
#include "cuda/sample/launch.h"

namespace jax_softmax::cuda {

constexpr char kMissing[] = "jax_softmax was built without CUDA";

std::string launch_rows(const Problem&, const Request&, void*, void*) { return kMissing; }
std::string launch_merge(const MergeProblem&, void*) { return kMissing; }
std::string launch_merge_grad(const MergeGradProblem&, void*) { return kMissing; }
std::string launch_sample(const SampleProblem&, const SamplePlan&, void*) { return kMissing; }
std::string attention::launch_forward(const Forward&, void*) { return kMissing; }
std::string attention::launch_backward(const Backward&, void*) { return kMissing; }
std::string attention::launch_pack_mask(const MaskPacking&, void*) { return kMissing; }
std::string current_device_facts(DeviceFacts&) { return kMissing; }

}  // namespace jax_softmax::cuda
