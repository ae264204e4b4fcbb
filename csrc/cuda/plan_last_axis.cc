// Plans for contiguous rows. Sizes in bytes are of input, counting the cotangent.
#include <cmath>
#include <numeric>

#include "cuda/planner.h"

namespace jax_softmax::cuda {
namespace {

constexpr char kNeedsLastAxis[] = "this schedule needs the last axis, contiguous and aligned";
constexpr char kTooWide[] = "the rows are too wide for this schedule";

constexpr int kLineBytes = 128;
constexpr int kSpanBytes = 16 * kKB;
constexpr int kNarrowThreads = 128;
constexpr int kUsualThreads = 256;
constexpr int kNarrowestStaged = 4 * kKB;
constexpr int kSummaryPartBytes = 4 * kRoundBytes;
// Every group of multiprocessors can hold a cluster of this size, but not each a larger one.
constexpr int kPortableCluster = 8;

int64_t packs_of(const Call& call) { return std::max<int64_t>(call.rows.width / call.pack, 1); }
int64_t bytes_of(const Call& call, int64_t packs) { return packs * kPackBytes * call.inputs; }
int64_t row_bytes(const Call& call) { return bytes_of(call, packs_of(call)); }

int64_t part_bytes(const Call& call, int64_t parts) {
  return bytes_of(call, packs_in_part(packs_of(call), parts));
}

bool is_ragged(const Call& call) {
  const Rows& rows = call.rows;
  return rows.width % call.pack || (rows.outer > 1 && rows.values.outer_stride % call.pack);
}

// Aligning packs to lines needs a thread for each loose entry.
int granule_for(const Call& call, int lanes) {
  return std::min<int>(floor_power_of_two(lanes / 2), kLineBytes / call.size);
}

int most_held_slots(const Call& call) { return max_held_slots(call.variant, call.inputs > 1); }

// A small problem takes as long as one thread does, provided that all its threads run at once.
int64_t slots_for_one_wave(const Call& call) {
  const int threads = call.device.multiprocessors * call.device.threads_per_multiprocessor * 3 / 8;
  return ceil_power_of_two(ceil_div<int64_t>(call.rows.outer * packs_of(call), threads));
}

// Two loads a thread keep enough bytes in flight. More spread the cost of a row's set-up.
int wanted_held_slots(const Call& call) {
  const int most = most_held_slots(call);
  if (slots_for_one_wave(call) <= most) return slots_for_one_wave(call);
  return call.variant == Variant::kPlain && call.rows.phase == Phase::kWhole ? 2 : most;
}

// A pack's result then takes two stores, and L2 joins them well only while few threads share a row.
bool widens(const Call& call) {
  return call.rows.out.data && size_of(call.rows.out.dtype) * call.pack > kPackBytes;
}

bool suits_block(const Call& call) {
  const bool is_small = call.rows.outer <= 2 * call.device.multiprocessors;
  // A summary alone pays for a block's merge only if each thread has many packs.
  const bool prefers_staging = call.rows.phase == Phase::kSummarise || widens(call);
  if (!is_small && prefers_staging && row_bytes(call) > kNarrowestStaged) return false;
  return packs_of(call) <=
         (is_small ? most_held_slots(call) : wanted_held_slots(call)) * kMaxHeldThreads;
}

bool has_very_few_rows(const Call& call) {
  return call.rows.outer * kLargestCluster * 2 <= call.device.multiprocessors;
}

// It starts sooner than a staged kernel, but keeps fewer bytes in flight once the GPU is full.
bool suits_block_cluster(const Call& call, const Plan& plan) {
  if (plan.refusal || call.rows.phase != Phase::kWhole) return false;
  // It applies the options once, not twice, and float32 entries leave it enough registers.
  const bool saves_options =
      call.pack == 4 && call.inputs == 1 &&
      (call.variant == Variant::kGeneral || (call.variant == Variant::kMasked && plan.parts <= 4));
  if (saves_options && !suits_block(call)) return true;
  const int64_t threads = call.rows.outer * plan.parts * plan.threads;
  return has_very_few_rows(call) ||
         (plan.parts <= kPortableCluster &&
          threads <= call.device.multiprocessors * call.device.threads_per_multiprocessor / 2);
}

// Options, or an exponential beside a cotangent, leave few instructions for a thread's set-up.
bool is_arithmetic_heavy(const Call& call) {
  return call.variant != Variant::kPlain || call.rows.op == OpKind::kLogSoftmaxGrad;
}

// How many parts of a row would give every multiprocessor a block or two.
int64_t parts_to_fill_gpu(const Call& call) {
  return std::min(3 * call.device.multiprocessors / (2 * call.rows.outer),
                  row_bytes(call) / kSmallestPart);
}

int64_t cluster_parts(const Call& call) {
  const int most_bytes = call.rows.phase != Phase::kWhole ? kSummaryPartBytes
                         : is_arithmetic_heavy(call)      ? call.shared_bytes_for(3) - kKB
                                                          : kPartBytes;
  const int64_t parts =
      std::max(ceil_div<int64_t>(row_bytes(call), most_bytes), parts_to_fill_gpu(call));
  if (parts <= kPortableCluster) return parts;
  // Few rows are done soonest if each block has a multiprocessor. Clusters cannot use all of them.
  const int64_t one_wave =
      std::min<int64_t>(call.device.multiprocessors * 3 / 4 / call.rows.outer, kPortableCluster);
  if (!has_very_few_rows(call) && one_wave > kPortableCluster / 2 &&
      part_bytes(call, one_wave) <= call.shared_bytes_for(1)) {
    return one_wave;
  }
  return round_up<int64_t>(parts, 4);  // Other sizes leave multiprocessors unused.
}

// Whole rows are in progress together, so this shares the multiprocessors out evenly among them.
int64_t split_parts(const Call& call) {
  const int64_t blocks = call.device.multiprocessors;
  const int64_t needed =
      ceil_div<int64_t>(row_bytes(call), call.shared_bytes_for(1) - 2 * kLineBytes);
  const int64_t waves = ceil_div(call.rows.outer, std::max<int64_t>(blocks / needed, 1));
  // Each part reads every other's summary, at about the cost of 512 bytes of input.
  const int64_t balanced = std::sqrt(row_bytes(call) / 512);
  return std::min(blocks / ceil_div(call.rows.outer, waves), std::max(balanced, needed));
}

int64_t wanted_parts(const Call& call, Schedule schedule) {
  if (call.rows.phase == Phase::kFinish) return ceil_div<int64_t>(row_bytes(call), kRoundBytes);
  if (schedule == Schedule::kCluster) return cluster_parts(call);
  if (schedule == Schedule::kSplit) return split_parts(call);
  return ceil_div<int64_t>(row_bytes(call), 2 * kRoundBytes);
}

int staged_threads(const Call& call, const Plan& plan, int round_bytes) {
  const bool is_alone = call.rows.outer * plan.parts <= call.device.multiprocessors;
  const int fewest_packs = is_alone ? 3 : is_arithmetic_heavy(call) ? 12 : 6;  // For each thread.
  // Registers leave room for three blocks on a multiprocessor only with the usual threads.
  int most = is_alone || round_bytes > call.shared_bytes_for(3) ? 2 * kUsualThreads : kUsualThreads;
  if (plan.schedule == Schedule::kSplit && call.inputs == 1) {
    most = max_staged_threads(call.variant == Variant::kGeneral);
  }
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
  const int most_bytes = blocks * 4 <= chip ? 2 * kRoundBytes  // A split launch has more blocks.
                         : blocks <= chip && cluster.parts <= kPortableCluster
                             ? call.shared_bytes_for(1)
                         : blocks >= 4 * chip ? kLargestClusterPart
                                              : call.shared_bytes_for(2);
  return holds_rows(call, cluster, most_bytes);
}

// In order of speed, the first that has room for a row.
Plan plan_wide_rows(const Call& call) {
  const Plan alone = plan_staged(call, Schedule::kStaged);
  if (cluster_parts(call) < 2) return alone;
  const Plan cluster = plan_staged(call, Schedule::kCluster);
  if (suits_cluster(call, cluster)) return cluster;
  if (holds_rows(call, alone, call.shared_bytes_for(2))) return alone;
  const Plan split = plan_staged(call, Schedule::kSplit);
  if (holds_rows(call, split, call.shared_bytes_for(1))) return split;
  const Plan two_pass = plan_staged(call, Schedule::kTwoPass);
  return !two_pass.refusal ? two_pass : !cluster.refusal ? cluster : alone;
}

}  // namespace

Plan plan_span(const Call& call) {
  const Rows& rows = call.rows;
  if (!call.packable || !call.dense)
    return refusal("the span schedule needs dense, aligned arrays");
  const int most_slots = call.variant != Variant::kPlain ? kGeneralSpanSlots : kSpanSlots;
  const int64_t slab_size = rows.width * rows.inner;
  const int64_t slab_bytes = bytes_of(call, slab_size) / call.pack;
  // Runs of this many slabs start on a pack in any dtype.
  const int aligned_slabs = call.pack / std::gcd<int64_t>(slab_size, call.pack) * 8 / call.pack;
  if (rows.width > kWarpSize * most_slots || slab_bytes * aligned_slabs > kSpanBytes) {
    return refusal(kTooWide);
  }
  Plan plan = call.start(Schedule::kSpan, 1, "Narrow rows move as one run through shared memory.");
  plan.threads = kNarrowThreads;
  plan.lanes = ceil_power_of_two(ceil_div<int64_t>(rows.width, most_slots));
  plan.slots = ceil_div<int64_t>(rows.width, plan.lanes);
  const int64_t to_fill_gpu = rows.outer / (4 * call.device.multiprocessors);
  const int64_t slabs = std::min(kSpanBytes / slab_bytes, to_fill_gpu);
  const int multiple =
      rows.inner > 1 ? aligned_slabs : std::max(aligned_slabs, plan.threads / plan.lanes);
  plan.slabs = std::max<int64_t>(slabs / multiple, 1) * multiple;
  plan.shared_bytes = SpanGeometry(rows, plan).shared_bytes;
  return plan;
}

Plan plan_held(const Call& call, Schedule schedule) {
  if (!call.packable || call.rows.inner > 1) return refusal(kNeedsLastAxis);
  const bool by_warp = schedule == Schedule::kWarp;
  const int most_lanes = by_warp ? kWarpSize : kMaxHeldThreads;
  if (packs_of(call) > most_held_slots(call) * most_lanes) return refusal(kTooWide);
  Plan plan = call.start(schedule, call.pack,
                         by_warp ? "A row fits in the registers of a warp, or part of one."
                                 : "A row fits in the registers of a block.");
  // Where two slots would leave over a quarter of a warp's lanes idle, three take half the lanes.
  const int slots = by_warp && wanted_held_slots(call) == 2 ? std::min(3, most_held_slots(call))
                                                            : wanted_held_slots(call);
  const int64_t wanted = ceil_div<int64_t>(packs_of(call), slots);
  // A ragged row needs a lane for each loose entry, and two lanes cover a 32-byte sector.
  const int fewest_in_warp =
      is_ragged(call) ? 2 * call.pack : std::min<int64_t>(packs_of(call), widens(call) ? 4 : 2);
  plan.lanes =
      by_warp
          ? std::min<int64_t>(ceil_power_of_two(std::max<int64_t>(wanted, fewest_in_warp)),
                              most_lanes)
          : std::clamp<int64_t>(round_up<int64_t>(wanted, kWarpSize), 2 * kWarpSize, most_lanes);
  plan.slots = ceil_div<int64_t>(packs_of(call), plan.lanes);
  plan.threads = by_warp ? kNarrowThreads : plan.lanes;
  plan.granule = is_ragged(call) ? granule_for(call, plan.lanes) : 1;
  return plan;
}

Plan plan_block_cluster(const Call& call) {
  if (!call.packable || call.rows.inner > 1) return refusal(kNeedsLastAxis);
  const int64_t most_parts =
      std::min<int64_t>(call.most_parts(Schedule::kBlockCluster), kLargestCluster);
  if (most_parts < 2) return refusal(kNeedsSharing);
  Plan plan =
      call.start(Schedule::kBlockCluster, call.pack, "A row fits in the registers of a cluster.");
  const int slots = most_held_slots(call), most_threads = max_block_cluster_threads(call.variant);
  const int64_t needed = ceil_div<int64_t>(packs_of(call), slots * most_threads);
  if (needed > most_parts) return refusal(kTooWide);
  const int64_t wanted = ceil_div<int64_t>(packs_of(call), slots * kUsualThreads);
  const int64_t quick_to_start = has_very_few_rows(call) ? 12 : kPortableCluster;
  plan.parts =
      std::clamp<int64_t>(std::max(std::min(wanted, quick_to_start), needed), 2, most_parts);
  const int64_t part_packs = packs_in_part(packs_of(call), plan.parts);
  plan.threads = plan.lanes = round_up<int64_t>(ceil_div<int64_t>(part_packs, slots), kWarpSize);
  plan.slots = ceil_div<int64_t>(part_packs, plan.threads);
  plan.granule = is_ragged(call) ? granule_for(call, plan.lanes) : 1;
  return plan;
}

Plan plan_staged(const Call& call, Schedule schedule) {
  if (!call.packable || call.rows.inner > 1) return refusal(kNeedsLastAxis);
  const int fewest_parts = schedule == Schedule::kStaged ? 1 : 2;
  if (call.most_parts(schedule) < fewest_parts) return refusal(kNeedsSharing);
  Plan plan = call.start(schedule, call.pack, staged_reason(schedule));
  plan.parts =
      std::clamp<int64_t>(wanted_parts(call, schedule), fewest_parts, call.most_parts(schedule));

  const int64_t bytes = part_bytes(call, plan.parts);
  const bool keeps_part = call.rows.phase == Phase::kWhole && schedule != Schedule::kTwoPass;
  const bool has_one_round =
      bytes <= call.shared_bytes_for(1) && (keeps_part || bytes <= 2 * kRoundBytes);
  const int round_bytes = has_one_round ? bytes
                          : keeps_part  ? call.shared_bytes_for(2)
                                        : kRoundBytes;

  plan.threads = plan.lanes = staged_threads(call, plan, round_bytes);
  const int slot_bytes = bytes_of(call, plan.threads);
  plan.slots = has_one_round ? ceil_div(round_bytes, slot_bytes) : round_bytes / slot_bytes;
  plan.granule = granule_for(call, plan.threads);
  plan.shared_bytes = StagedGeometry(call.rows, plan).shared_bytes;
  if (keeps_part && has_one_round) plan.ahead = call.prefetch_distance(plan);
  return plan;
}

Plan plan_last_axis(const Call& call) {
  // A warp would leave many of a ragged row's lanes without a pack.
  if (is_ragged(call) && packs_of(call) < 3 * call.pack) {
    if (const Plan plan = plan_span(call); !plan.refusal) return plan;
  }
  const int warp_slots = wanted_held_slots(call) == 1 ? 1 : most_held_slots(call);
  if (packs_of(call) <= warp_slots * kWarpSize) return plan_held(call, Schedule::kWarp);
  if (packs_of(call) > 2 * kMaxHeldThreads) {
    if (const Plan plan = plan_block_cluster(call); suits_block_cluster(call, plan)) return plan;
  }
  if (suits_block(call)) return plan_held(call, Schedule::kBlock);
  switch (call.rows.phase) {
    case Phase::kFinish:
      return plan_staged(call, Schedule::kStaged);
    case Phase::kSummarise:
      return plan_wide_summary(call);
    default:
      return plan_wide_rows(call);
  }
}

}  // namespace jax_softmax::cuda
