// Plans for the split-K merge and its gradient.
#include "cuda/planner.h"

namespace jax_softmax::cuda {
namespace {

int pack_for(const Partitions& in, std::initializer_list<const void*> arrays) {
  const int pack = kPackBytes / size_of(in.dtype);
  bool packable = in.depth % pack == 0;
  for (const void* array : arrays) packable &= reinterpret_cast<uintptr_t>(array) % kPackBytes == 0;
  return packable ? pack : 1;
}

}  // namespace

MergePlan plan_merge(const MergeProblem& problem, const DeviceFacts& device) {
  const Partitions& in = problem.in;
  MergePlan plan{pack_for(in, {in.partials, problem.out})};
  plan.slots = in.count <= 2 ? 2 : 4;
  // Threads share a cell while there are too few cells to keep the GPU busy, and where one thread's
  // sum would be long enough to lose accuracy.
  const int64_t cells = std::max<int64_t>(in.rows * in.depth / plan.pack, 1);
  const int64_t to_fill_gpu =
      std::min<int64_t>(ceil_div<int64_t>(device.multiprocessors * 1024, cells), 128);
  const int64_t groups =
      std::max(std::min(ceil_div<int64_t>(in.count, plan.slots), to_fill_gpu), in.count / 128);
  plan.groups = ceil_power_of_two(std::min<int64_t>(groups, kMaxMergeThreads));
  plan.cells = plan.groups == 1 ? 128
                                : std::min(std::max(kWarpThreads / plan.groups, 2),
                                           kMaxMergeThreads / plan.groups);
  return plan;
}

MergePlan plan_merge(const MergeGradProblem& problem, const DeviceFacts&) {
  const Partitions& in = problem.in;
  MergePlan plan{pack_for(in, {in.partials, problem.out_cotangent, problem.partials_grad})};
  plan.cells = ceil_power_of_two(std::min<int64_t>(in.depth / plan.pack, kWarpThreads));
  plan.groups = std::clamp<int64_t>(ceil_power_of_two(in.count / 2), kWarpThreads / plan.cells,
                                    256 / plan.cells);
  return plan;
}

}  // namespace jax_softmax::cuda
