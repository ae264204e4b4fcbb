// Plans for contiguous rows that one block or a cluster keeps in shared memory: staged and cluster.
#include "cuda/plan/call.h"

namespace jax_softmax::cuda {
namespace {

// Whether instructions limit the kernel, so that a thread needs more packs to pay for its set-up:
// with options beyond a scale, with a label, or with an exponential and a second input.
bool is_arithmetic_heavy(const Call& call) {
  return call.variant > Variant::kScaled || call.op.takes_labels ||
         (call.op.inputs > 1 && call.op.maxima > 0);
}

// Typed options beyond a scale have sizes of their own, unless a label's set-up decides them.
bool has_typed_sizes(const Call& call) {
  return is_typed(call.variant) && call.variant > Variant::kScaled && !call.op.takes_labels;
}

int64_t part_bytes(const Call& call, int64_t parts) {
  return call.staged_bytes(call.part_packs(parts));
}

// The fewest parts that are small enough for a multiprocessor to hold `blocks` of them.
int64_t parts_for_blocks(const Call& call, int blocks) {
  int64_t parts = 1;
  while (parts <= kLargestCluster && part_bytes(call, parts) > call.shared_bytes_for(blocks))
    ++parts;
  return parts;
}

int64_t parts_by_size(const Call& call) {
  const Thresholds& limits = call.limits;
  if (!is_arithmetic_heavy(call)) {
    const bool is_light = call.op.inputs == 1 && call.variant == Variant::kPlain;
    return ceil_div<int64_t>(call.row_bytes(),
                             is_light ? limits.light_part_bytes : limits.part_bytes);
  }
  if (has_typed_sizes(call))
    return ceil_power_of_two(ceil_div<int64_t>(call.row_bytes(), limits.typed_part_bytes));
  // Twice as many blocks of half the size wait less at their barriers. With a tanh they do not
  // wait.
  const int64_t small_parts = parts_for_blocks(call, 2 * limits.heavy_blocks);
  const bool may_be_small = !is_typed(call.variant) && call.options.softcap == 0 && call.pack == 8;
  return may_be_small && small_parts <= call.most_parts(Schedule::kCluster)
             ? small_parts
             : parts_for_blocks(call, limits.heavy_blocks);
}

int64_t cluster_parts(const Call& call) {
  const Thresholds& limits = call.limits;
  const int chip = call.device.multiprocessors;
  // This many parts would give every multiprocessor a block or two.
  const int64_t to_fill_gpu =
      std::min(3 * chip / (2 * call.rows.outer), call.row_bytes() / limits.smallest_part);
  const int64_t parts = std::max(parts_by_size(call), to_fill_gpu);
  if (parts <= limits.portable_cluster) return parts;
  // Few rows are done soonest if each block has a multiprocessor. Clusters cannot use all of them.
  const int64_t one_wave =
      std::min<int64_t>(chip * 3 / 4 / call.rows.outer, limits.portable_cluster);
  if (!call.has_very_few_rows() && one_wave > limits.portable_cluster / 2 &&
      part_bytes(call, one_wave) <= call.shared_bytes_for(1)) {
    return one_wave;
  }
  return round_up<int64_t>(parts, 4);  // Other sizes leave multiprocessors unused.
}

int staged_threads(const Call& call, const Plan& plan) {
  const Thresholds& limits = call.limits;
  const bool is_alone = call.rows.outer * plan.parts <= call.device.multiprocessors;
  const int64_t packs = call.part_packs(plan.parts) * call.op.inputs;
  if (has_typed_sizes(call) && !is_alone) {
    const int wanted = call.op.maxima > 0 ? limits.typed_packs : limits.usual_packs;
    // Each pass waits for the bias, which takes more threads to hide.
    const int blocks = call.variant == Variant::kTypedBiased ? 5 : limits.heavy_blocks;
    const bool has_few_neighbours = plan.shared_bytes > call.shared_bytes_for(blocks);
    return std::clamp<int64_t>(floor_power_of_two(call.part_packs(plan.parts) / wanted), kWarpSize,
                               (has_few_neighbours ? 2 : 1) * limits.usual_threads);
  }
  if (!is_typed(call.variant) && !is_alone) {
    // A multiprocessor has registers for one block of the largest size, and its blocks share them.
    int blocks = limits.heavy_blocks;
    while (blocks > 1 && plan.shared_bytes > call.shared_bytes_for(blocks)) --blocks;
    const int most = std::min(max_staged_threads(call.variant) / blocks, 2 * limits.usual_threads);
    if (blocks < limits.heavy_blocks) return most;
    return std::clamp<int64_t>(floor_power_of_two(packs / limits.heavy_packs), kWarpSize, most);
  }
  const bool is_heavy = is_arithmetic_heavy(call);
  const int fewest_packs = is_alone   ? limits.packs_when_alone
                           : is_heavy ? limits.heavy_packs * 2 / call.size
                                      : limits.usual_packs;
  // Registers leave room for three heavy blocks on a multiprocessor only with the usual threads.
  const bool has_few_neighbours =
      is_alone || plan.shared_bytes > call.shared_bytes_for(is_heavy ? 3 : 5);
  return std::clamp<int64_t>(floor_power_of_two(packs / fewest_packs),
                             is_alone ? limits.usual_threads : kWarpSize,
                             (has_few_neighbours ? 2 : 1) * limits.usual_threads);
}

bool fits(const Plan& plan, int most_bytes) {
  return !plan.refusal && plan.shared_bytes <= most_bytes;
}

// A large part keeps other blocks off its multiprocessor, so the clusters come in whole waves.
bool suits_cluster(const Call& call, const Plan& cluster) {
  const int64_t blocks = call.rows.outer * cluster.parts, chip = call.device.multiprocessors;
  if (blocks * 4 <= chip) return fits(cluster, call.limits.largest_lone_cluster_part);
  if (blocks >= 4 * chip) {
    // One 16-bit input needs an exponential for every two bytes. Memory would be idle during that
    // work unless a second block shares the multiprocessor.
    const bool may_be_alone = call.entry_bytes > 2;
    return fits(cluster,
                may_be_alone ? call.limits.largest_cluster_part : call.shared_bytes_for(2));
  }
  const bool is_one_wave = blocks <= chip && cluster.parts <= call.limits.portable_cluster;
  return fits(cluster, call.shared_bytes_for(is_one_wave ? 1 : 2));
}

}  // namespace

Plan plan_staged(const Call& call, Schedule schedule) {
  if (!call.has_contiguous_rows()) return refusal(kNeedsLastAxis);
  Plan plan = call.start(schedule, schedule == Schedule::kCluster
                                       ? "A row fits in the shared memory of a cluster."
                                       : "A row fits in the shared memory of a block.");
  plan.parts = call.parts_near(cluster_parts(call), schedule);
  if (!plan.parts) return refusal(kNeedsSharing);
  if (part_bytes(call, plan.parts) > call.shared_bytes_for(1)) return refusal(kTooWide);
  plan.shared_bytes = part_bytes(call, plan.parts);
  plan.threads = plan.lanes = staged_threads(call, plan);
  plan.slots = ceil_div<int64_t>(call.part_packs(plan.parts), plan.threads);
  if (is_typed(call.variant) && has_masks(call.variant)) {
    // Now that the threads are known, so are their words of masks.
    plan.shared_bytes = call.bytes_of(call.part_packs(plan.parts)) +
                        plan.threads * ceil_div(plan.slots * plan.pack, 32) * 4;
  }
  plan.granule = call.granule_for(plan.threads);
  plan.ahead = call.staged_prefetch_distance(plan);
  return plan;
}

// Tries the schedules from the fastest, and takes the first that has room for a row.
Plan choose_in_shared_memory(const Call& call) {
  const Plan alone = plan_staged(call, Schedule::kStaged);
  if (cluster_parts(call) < 2) return alone;
  const Plan cluster = plan_staged(call, Schedule::kCluster);
  if (suits_cluster(call, cluster)) return cluster;
  if (fits(alone, call.shared_bytes_for(2))) return alone;
  if (const Call split = call.in(Family::kSplit); split.can_hold()) {
    if (const Plan plan = plan_split(split); !plan.refusal) return plan;
  }
  return cluster.refusal ? alone : cluster;
}

}  // namespace jax_softmax::cuda
