// Plans for contiguous rows that go through shared memory.
#include <cmath>

#include "cuda/planner.h"

namespace jax_softmax::cuda {
namespace {

constexpr int kSummaryPartBytes = 4 * kRoundBytes;

int64_t part_bytes(const Call& call, int64_t parts) {
  return call.bytes_of(packs_in_part(call.row_packs(), parts));
}

// Options, or an exponential beside a cotangent, leave few instructions for a thread's set-up.
bool is_arithmetic_heavy(const Call& call) {
  return call.variant != Variant::kPlain || call.rows.op == OpKind::kLogSoftmaxGrad;
}

// How many parts of a row would give every multiprocessor a block or two.
int64_t parts_to_fill_gpu(const Call& call) {
  return std::min(3 * call.device.multiprocessors / (2 * call.rows.outer),
                  call.row_bytes() / kSmallestPart);
}

int64_t cluster_parts(const Call& call) {
  const int most_bytes = call.rows.phase != Phase::kWhole ? kSummaryPartBytes
                         : is_arithmetic_heavy(call)      ? call.shared_bytes_for(3) - kKB
                                                          : kPartBytes;
  const int64_t parts =
      std::max(ceil_div<int64_t>(call.row_bytes(), most_bytes), parts_to_fill_gpu(call));
  if (parts <= kPortableCluster) return parts;
  // Few rows are done soonest if each block has a multiprocessor. Clusters cannot use all of them.
  const int64_t one_wave =
      std::min<int64_t>(call.device.multiprocessors * 3 / 4 / call.rows.outer, kPortableCluster);
  if (!call.has_very_few_rows() && one_wave > kPortableCluster / 2 &&
      part_bytes(call, one_wave) <= call.shared_bytes_for(1)) {
    return one_wave;
  }
  return round_up<int64_t>(parts, 4);  // Other sizes leave multiprocessors unused.
}

// How a split launch's rows take turns on the chip, if `blocks` share each multiprocessor.
struct Waves {
  int64_t fewest_parts, rows_on_chip, count;

  Waves(const Call& call, int blocks)
      : fewest_parts(
            ceil_div<int64_t>(call.row_bytes(), call.shared_bytes_for(blocks) - 2 * kLineBytes)),
        rows_on_chip(std::max<int64_t>(blocks * call.device.multiprocessors / fewest_parts, 1)),
        count(ceil_div(call.rows.outer, rows_on_chip)) {}

  // Many waves of many rows would all load together and then all write. Tickets break that step.
  bool suit_tickets() const { return rows_on_chip > 2 && count > 2; }
};

// Rows that the chip holds all at once get a block on each multiprocessor. More rows queue for it
// in smaller parts, so that a multiprocessor has another block to run while one waits.
int64_t split_parts(const Call& call) {
  const int64_t chip = call.device.multiprocessors, rows = call.rows.outer;
  if (const int64_t fewest = Waves(call, 1).fewest_parts; fewest <= chip / rows) {
    // Each part reads every other's summary, at about the cost of 512 bytes of input.
    return std::clamp<int64_t>(std::sqrt(call.row_bytes() / 512), fewest, chip / rows);
  }
  const Waves waves(call, kQueuedBlocks);
  return waves.suit_tickets() ? waves.fewest_parts
                              : kQueuedBlocks * chip / ceil_div(rows, waves.count);
}

bool is_queued(const Call& call, const Plan& plan) {
  return plan.schedule == Schedule::kSplit &&
         call.rows.outer * plan.parts > call.device.multiprocessors;
}

int most_part_bytes(const Call& call, const Plan& plan) {
  return call.shared_bytes_for(is_queued(call, plan) ? kQueuedBlocks : 1);
}

int64_t wanted_parts(const Call& call, Schedule schedule) {
  if (call.rows.phase == Phase::kFinish) return ceil_div<int64_t>(call.row_bytes(), kRoundBytes);
  if (schedule == Schedule::kCluster) return cluster_parts(call);
  if (schedule == Schedule::kSplit) return split_parts(call);
  return ceil_div<int64_t>(call.row_bytes(), 2 * kRoundBytes);
}

int staged_threads(const Call& call, const Plan& plan, int round_bytes) {
  const bool is_alone = call.rows.outer * plan.parts <= call.device.multiprocessors;
  const int fewest_packs = is_alone ? 3 : is_arithmetic_heavy(call) ? 12 : 6;  // For each thread.
  // Registers leave room for three blocks on a multiprocessor only with the usual threads.
  int most = is_alone || round_bytes > call.shared_bytes_for(3) ? 2 * kUsualThreads : kUsualThreads;
  const int register_limit = max_staged_threads(call.variant == Variant::kGeneral);
  if (plan.schedule == Schedule::kSplit && call.inputs == 1) most = register_limit;
  if (is_queued(call, plan)) most = register_limit / kQueuedBlocks;
  return std::clamp<int64_t>(floor_power_of_two(round_bytes / (fewest_packs * kPackBytes)),
                             is_alone ? kUsualThreads : 2 * kWarpSize, most);
}

const char* staged_reason(Schedule schedule) {
  switch (schedule) {
    case Schedule::kCluster:
      return "A cluster's blocks share a row.";
    case Schedule::kSplit:
      return "Blocks all over the GPU share a row.";
    case Schedule::kTwoPass:
      return "Many blocks summarise a long row, and a later launch merges their summaries.";
    default:
      return "A block takes a row through shared memory.";
  }
}

bool holds_rows(const Call& call, const Plan& plan, int most_bytes) {
  return !plan.refusal &&
         part_bytes(call, plan.parts) <= std::min(most_bytes, call.shared_bytes_for(1));
}

Plan plan_wide_summary(const Call& call) {
  const Plan alone = plan_staged(call, Schedule::kStaged);
  if (cluster_parts(call) < 2) return alone;
  const Plan cluster = plan_staged(call, Schedule::kCluster);
  const bool has_many_rows = call.rows.outer * cluster.parts >= 4 * call.device.multiprocessors;
  if (!cluster.refusal && (has_many_rows || holds_rows(call, cluster, kSummaryPartBytes))) {
    return cluster;
  }
  const Plan two_pass = plan_staged(call, Schedule::kTwoPass);
  if (!has_many_rows && !two_pass.refusal) return two_pass;
  return cluster.refusal ? alone : cluster;
}

// A large part keeps other blocks off its multiprocessor, so the clusters come in whole waves.
bool suits_cluster(const Call& call, const Plan& cluster) {
  const int64_t blocks = call.rows.outer * cluster.parts, chip = call.device.multiprocessors;
  // A split launch would have more blocks.
  if (blocks * 4 <= chip) return holds_rows(call, cluster, 2 * kRoundBytes);
  if (blocks >= 4 * chip) {
    // With an exponential for every two bytes, a block alone would leave memory idle for too long.
    const bool may_be_alone = call.size * call.inputs > 2;
    return holds_rows(call, cluster, may_be_alone ? kLargestClusterPart : call.shared_bytes_for(2));
  }
  const bool is_one_wave = blocks <= chip && cluster.parts <= kPortableCluster;
  return holds_rows(call, cluster, call.shared_bytes_for(is_one_wave ? 1 : 2));
}

// In order of speed, the first that has room for a row.
Plan plan_wide_rows(const Call& call) {
  const Plan alone = plan_staged(call, Schedule::kStaged);
  if (cluster_parts(call) < 2) return alone;
  const Plan cluster = plan_staged(call, Schedule::kCluster);
  if (suits_cluster(call, cluster)) return cluster;
  if (holds_rows(call, alone, call.shared_bytes_for(2))) return alone;
  const Plan split = plan_staged(call, Schedule::kSplit);
  if (!split.refusal) return split;
  const Plan two_pass = plan_staged(call, Schedule::kTwoPass);
  return !two_pass.refusal ? two_pass : !cluster.refusal ? cluster : alone;
}

}  // namespace

Plan plan_staged(const Call& call, Schedule schedule) {
  if (!call.packable || call.rows.inner > 1) return refusal(kNeedsLastAxis);
  Plan plan = call.start(schedule, call.pack, staged_reason(schedule));
  plan.parts = call.parts_near(wanted_parts(call, schedule), schedule);
  if (!plan.parts) return refusal(kNeedsSharing);

  const int64_t bytes = part_bytes(call, plan.parts);
  const bool is_split = meeting_of(call.rows, plan) == Meeting::kScratch;
  const bool keeps_part =
      is_split || (call.rows.phase == Phase::kWhole && schedule != Schedule::kTwoPass);
  const bool has_one_round =
      bytes <= most_part_bytes(call, plan) && (keeps_part || bytes <= 2 * kRoundBytes);
  if (is_split && !has_one_round) return refusal(kTooWide);
  const int round_bytes = has_one_round ? bytes
                          : keeps_part  ? call.shared_bytes_for(2)
                                        : kRoundBytes;

  plan.threads = plan.lanes = staged_threads(call, plan, round_bytes);
  const int step_bytes = call.bytes_of(plan.threads);
  plan.slots = has_one_round ? ceil_div(round_bytes, step_bytes) : round_bytes / step_bytes;
  plan.granule = call.granule_for(plan.threads);
  plan.shared_bytes = StagedGeometry(call.rows, plan).shared_bytes;
  if (keeps_part && has_one_round) plan.ahead = call.prefetch_distance(plan);
  plan.takes_tickets = is_split && Waves(call, kQueuedBlocks).suit_tickets();
  return plan;
}

Plan plan_in_shared_memory(const Call& call) {
  if (call.rows.phase == Phase::kFinish) return plan_staged(call, Schedule::kStaged);
  return call.rows.phase == Phase::kSummarise ? plan_wide_summary(call) : plan_wide_rows(call);
}

}  // namespace jax_softmax::cuda
