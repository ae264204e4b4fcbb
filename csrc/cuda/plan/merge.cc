// Plans for the split-K merge and its gradient.
#include <numeric>

#include "cuda/plan/call.h"

namespace jax_softmax::cuda {
namespace {

int pack_for(const Partitions& in, std::initializer_list<const void*> arrays) {
  const int pack = kPackBytes / size_of(in.dtype);
  bool packable = in.depth % pack == 0;
  for (const void* array : arrays) packable &= reinterpret_cast<uintptr_t>(array) % kPackBytes == 0;
  return packable ? pack : 1;
}

struct Loads {
  int slots, sharers;
};

// How many partitions a thread loads at once (`slots`), and how many neighbouring threads share the
// computing of their weights (`sharers`), which must divide a row's cells. A few partitions are all
// loaded at once, since each further step waits for memory again.
Loads loads_for(int64_t partitions, int64_t row_cells, bool is_small) {
  const int sharers =
      std::gcd(row_cells, std::min<int64_t>(ceil_power_of_two(partitions), is_small ? 8 : 4));
  if (!is_small && (partitions == 3 || partitions == 9)) return {3, 1};
  if (partitions <= sharers) return {sharers, sharers};
  if (sharers == 1) return {3, 1};
  if (partitions == 5 || partitions == 6) return {6, 2};
  return {std::max(sharers, 4), sharers};
}

}  // namespace

MergePlan plan_merge(const MergeProblem& problem, const DeviceFacts& device) {
  const Partitions& in = problem.in;
  MergePlan plan{pack_for(in, {in.partials, problem.out})};
  // A small merge takes as long as one thread does, so each thread gets fewer entries.
  const int64_t busy_threads = device.multiprocessors * kMaxMergeThreads;
  const bool is_small = in.rows * in.depth <= 4 * busy_threads;
  if (is_small) plan.pack = std::min(plan.pack, 4);
  const int64_t row_cells = std::max<int64_t>(in.depth / plan.pack, 1), cells = in.rows * row_cells;
  const auto [slots, sharers] = loads_for(in.count, row_cells, is_small);

  // Threads share a cell while there are too few cells to keep the GPU busy, and where one thread's
  // sum would be long enough to lose accuracy.
  const int64_t for_speed = std::min({ceil_power_of_two(ceil_div<int64_t>(in.count, slots)),
                                      floor_power_of_two(busy_threads / cells), int64_t{64}});
  const int64_t for_accuracy =
      ceil_power_of_two(std::min<int64_t>(in.count / 128, kMaxMergeThreads));
  plan.groups = std::max(for_speed, for_accuracy);
  plan.cells = plan.groups > 1 ? std::min(kWarpSize, kMaxMergeThreads / plan.groups) : 128;
  // A thread with four steps would wait for memory four times, so two half-warps take two each.
  if (plan.groups == 1 && plan.pack == 8 && slots == 4 && ceil_div<int64_t>(in.count, slots) == 4) {
    plan.groups = 2;
    plan.cells = kWarpSize / 2;
  }
  // With many groups, a block may have too few cells for all the sharers.
  plan.slots = sharers <= plan.cells ? slots : plan.cells;
  plan.sharers = std::min(sharers, plan.cells);
  return plan;
}

MergePlan plan_merge(const MergeGradProblem& problem, const DeviceFacts&) {
  const Partitions& in = problem.in;
  MergePlan plan{pack_for(in, {in.partials, problem.out_cotangent, problem.partials_grad})};
  plan.cells = ceil_power_of_two(std::min<int64_t>(in.depth / plan.pack, kWarpSize));
  plan.groups = std::clamp<int64_t>(ceil_power_of_two(in.count / 2), kWarpSize / plan.cells,
                                    256 / plan.cells);
  return plan;
}

}  // namespace jax_softmax::cuda
