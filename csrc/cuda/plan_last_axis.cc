// Plans for contiguous rows.
#include <numeric>

#include "cuda/planner.h"

namespace jax_softmax::cuda {
namespace {

constexpr char kNeedsLastAxis[] = "this schedule needs the last axis, contiguous and aligned";
constexpr char kTooWide[] = "the rows are too wide for this schedule";

// Bytes of input, counting the cotangent.
constexpr int kSpanBytes = 16 * kKB;
constexpr int kWidestInRegisters = 16 * kKB;
constexpr int kSmallestPart = 4 * kKB;
constexpr int kStreamingRoundBytes = 32 * kKB;

// With this many blocks on a multiprocessor, some are loading while others compute.
constexpr int kOverlappingBlocks = 3;

int64_t packs_of(const Call& call) { return std::max<int64_t>(call.rows.width / call.pack, 1); }
int64_t row_bytes(const Call& call) { return packs_of(call) * kPackBytes * call.inputs; }

bool is_ragged(const Call& call) {
  const Rows& rows = call.rows;
  return rows.width % call.pack || (rows.outer > 1 && rows.values.outer_stride % call.pack);
}

// Aligning packs to 128-byte lines needs a thread for each loose entry.
int granule_for(const Call& call, int lanes) {
  return std::min<int>(floor_power_of_two(lanes / 2), 128 / call.size);
}

int most_held_slots(const Call& call) { return max_held_slots(call.variant, call.inputs > 1); }

// Two loads a thread keep enough bytes in flight, and more cost registers.
int64_t wanted_lanes(const Call& call) {
  return ceil_div<int64_t>(packs_of(call),
                           call.variant != Variant::kPlain ? most_held_slots(call) : 2);
}

// How many parts would give every multiprocessor some work.
int64_t parts_to_fill_gpu(const Call& call, int blocks) {
  return std::min(blocks * call.device.multiprocessors / call.rows.outer,
                  row_bytes(call) / kSmallestPart);
}

// Whole rows are in progress together, so this shares the resident blocks out evenly among them.
int64_t split_parts(const Call& call, int64_t needed, int blocks) {
  const int64_t resident = blocks * call.device.multiprocessors;
  const int64_t most_rows = std::max<int64_t>(resident / needed, 1);
  const int64_t waves = ceil_div(call.rows.outer, most_rows);
  return std::min(resident / ceil_div(call.rows.outer, waves), row_bytes(call) / kSmallestPart);
}

}  // namespace

Plan plan_span(const Call& call) {
  const Rows& rows = call.rows;
  if (!call.packable || !call.dense)
    return refusal("the span schedule needs dense, aligned arrays");
  const int most_slots = call.variant != Variant::kPlain ? kGeneralSpanSlots : kSpanSlots;
  const int64_t slab_size = rows.width * rows.inner;
  const int aligned_slabs = call.pack / std::gcd<int64_t>(slab_size, call.pack) * 8 / call.pack;
  const int64_t slab_bytes = slab_size * kPackBytes / call.pack * call.inputs;
  if (rows.width > kWarpThreads * most_slots || slab_bytes * aligned_slabs > kSpanBytes) {
    return refusal(kTooWide);
  }
  Plan plan = call.start(Schedule::kSpan, 1, "Narrow rows move as one run through shared memory.");
  plan.threads = 128;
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
  const int most_lanes = by_warp ? kWarpThreads : kMaxHeldThreads;
  if (packs_of(call) > most_held_slots(call) * most_lanes) return refusal(kTooWide);
  Plan plan = call.start(schedule, call.pack,
                         by_warp ? "A row fits in the registers of a warp, or part of one."
                                 : "A row fits in the registers of a block.");
  const int64_t lanes = by_warp ? ceil_power_of_two(wanted_lanes(call))
                                : round_up<int64_t>(wanted_lanes(call), kWarpThreads);
  const int fewest_lanes = !by_warp          ? 2 * kWarpThreads
                           : is_ragged(call) ? 2 * call.pack
                                             : std::min<int64_t>(packs_of(call), 2);
  plan.lanes = std::clamp<int64_t>(lanes, fewest_lanes, most_lanes);
  plan.slots = ceil_div<int64_t>(packs_of(call), plan.lanes);
  plan.threads = by_warp ? 128 : plan.lanes;
  plan.granule = is_ragged(call) ? granule_for(call, plan.lanes) : 1;
  return plan;
}

Plan plan_staged(const Call& call, Schedule schedule) {
  if (!call.packable || call.rows.inner > 1) return refusal(kNeedsLastAxis);
  Plan plan =
      call.start(schedule, call.pack,
                 schedule == Schedule::kStaged    ? "A block takes a row through shared memory."
                 : schedule == Schedule::kCluster ? "A cluster's blocks share a row."
                                                  : "Blocks all over the GPU share a row.");
  const bool reads_twice = call.rows.phase == Phase::kWhole;
  const int blocks = schedule == Schedule::kSplit ? 2 : kOverlappingBlocks;
  const int room = call.shared_bytes_for(blocks);
  const int64_t needed = call.rows.phase == Phase::kSummarise
                             ? 1
                             : ceil_div<int64_t>(row_bytes(call) + 256 * blocks,
                                                 reads_twice ? room : kStreamingRoundBytes);
  int64_t parts = schedule == Schedule::kSplit && call.rows.phase != Phase::kFinish
                      ? split_parts(call, needed, blocks)
                      : std::max(needed, parts_to_fill_gpu(call, reads_twice ? 1 : 4));
  if (schedule != Schedule::kStaged) parts = std::max<int64_t>(parts, 2);
  plan.parts = std::clamp<int64_t>(parts, 1, std::max<int64_t>(call.most_parts(plan, blocks), 1));
  if (schedule != Schedule::kStaged && plan.parts < 2) {
    return refusal("this schedule needs clusters, or scratch, that this call does not have");
  }

  const int64_t part_packs = round_up<int64_t>(ceil_div<int64_t>(packs_of(call), plan.parts), 8);
  const int64_t part_bytes = part_packs * kPackBytes * call.inputs;
  const int most_bytes = !reads_twice ? std::min(kStreamingRoundBytes, room)
                         : schedule == Schedule::kSplit || part_bytes > call.shared_bytes_for(1)
                             ? room
                             : call.shared_bytes_for(1);
  const int64_t round_packs =
      std::min<int64_t>(part_packs, most_bytes / (kPackBytes * call.inputs));
  plan.threads = plan.lanes =
      round_packs * kPackBytes * call.inputs > call.shared_bytes_for(kOverlappingBlocks) &&
              call.variant != Variant::kGeneral
          ? 512
          : 256;
  plan.slots = round_packs == part_packs ? ceil_div<int64_t>(round_packs, plan.threads)
                                         : round_packs / plan.threads;
  plan.granule = granule_for(call, plan.threads);
  plan.shared_bytes = StagedGeometry(call.rows, plan).shared_bytes;
  return plan;
}

Plan plan_last_axis(const Call& call) {
  if (is_ragged(call) && packs_of(call) < 24) {
    if (const Plan plan = plan_span(call); !plan.refusal) return plan;
  }
  if (packs_of(call) <= most_held_slots(call) * kWarpThreads)
    return plan_held(call, Schedule::kWarp);
  if (row_bytes(call) <= kWidestInRegisters) return plan_held(call, Schedule::kBlock);

  const Plan alone = plan_staged(call, Schedule::kStaged);
  if (call.rows.phase == Phase::kFinish) return alone;
  const bool is_whole = call.rows.phase == Phase::kWhole;
  const bool fits_block = !is_whole || row_bytes(call) <= call.shared_bytes_for(kOverlappingBlocks);
  if (fits_block && parts_to_fill_gpu(call, is_whole ? 1 : 4) < 2) return alone;

  const Plan cluster = plan_staged(call, Schedule::kCluster);
  const bool fits_cluster =
      !is_whole || row_bytes(call) <= cluster.parts * int64_t{call.shared_bytes_for(2)};
  const bool leaves_gpu_idle = call.rows.outer * cluster.parts * 2 <= call.device.multiprocessors &&
                               row_bytes(call) > cluster.parts * 64 * kKB;
  if (!cluster.refusal && fits_cluster && !leaves_gpu_idle) return cluster;
  const Plan split = plan_staged(call, Schedule::kSplit);
  return !split.refusal ? split : !cluster.refusal ? cluster : alone;
}

}  // namespace jax_softmax::cuda
