// Plans for rows that their threads keep in registers: warp, block and block_cluster.
#include "cuda/plan/call.h"

namespace jax_softmax::cuda {
namespace {

int slots_available(const Call& call) { return most_slots(call.variant, call.op, call.pack); }

int most_threads(const Call& call, bool in_cluster = false) {
  return max_register_threads(call.variant, call.op, call.pack, in_cluster);
}

// With options the kernel numbers its rows in 32 bits.
bool can_number_rows(const Call& call) {
  return call.variant == Variant::kPlain || call.rows.outer <= INT32_MAX;
}

int slots_wanted(const Call& call) {
  // A small problem takes as long as one thread's work. So each thread gets the fewest slots that
  // still let all threads run at once.
  const int one_wave = call.device.multiprocessors * call.device.threads_per_multiprocessor *
                       call.limits.one_wave_eighths / 8;
  const int64_t for_one_wave =
      ceil_power_of_two(ceil_div<int64_t>(call.rows.outer * call.row_packs(), one_wave));
  // A batch costs the same however many of its slots are empty.
  if (call.variant != Variant::kPlain) return slots_available(call);
  if (for_one_wave <= slots_available(call)) return for_one_wave;

  return !call.op.takes_labels ? call.limits.plain_slots : slots_available(call);
}

// The slots of the instance that holds that many packs in a thread.
int slots_compiled(const Call& call, int64_t packs) {
  int slots = packs;
  while (slots < slots_available(call) &&
         !has_smaller_instance(call.variant, call.op, call.pack, slots))
    ++slots;
  return slots;
}

// Under typed options an empty slot costs as much as a full one, and so does a thread's set-up.
int lanes_with_least_work(const Call& call) {
  const auto work = [&](int lanes) {
    return lanes * (slots_compiled(call, ceil_div<int64_t>(call.row_packs(), lanes)) + 1);
  };
  int best = most_threads(call);
  for (int lanes = best; lanes * slots_available(call) >= call.row_packs(); lanes -= kWarpSize) {
    if (work(lanes) < work(best)) best = lanes;
  }
  return best;
}

int lanes_in_warp(const Call& call) {
  // Three slots may let half as many lanes hold the row, where two would leave many lanes idle.
  const int wanted = slots_wanted(call);
  const int slots = wanted == 2 ? std::min(3, slots_available(call)) : wanted;
  const int64_t for_packs = ceil_power_of_two(ceil_div<int64_t>(call.row_packs(), slots));
  // One lane alone would read half of a 32-byte sector at a time, so a row gets two. From six packs
  // on, a plain row is faster with four, even if some of their slots are empty.
  int64_t fewest = call.row_packs() < 6 || call.variant != Variant::kPlain
                       ? std::min<int64_t>(call.row_packs(), 2)
                       : 4;
  if (call.is_ragged()) {
    // The row has up to two packs' worth of loose entries.
    const int slots_if_few_lanes = ceil_div<int64_t>(call.row_packs(), call.pack);
    fewest = 2 * call.pack / most_loose_entries(call.variant, call.pack, slots_if_few_lanes);
  }
  return std::min<int64_t>(std::max(for_packs, fewest), kWarpSize);
}

Plan with_lanes(const Call& call, Plan plan, int lanes) {
  plan.lanes = lanes;
  plan.threads = plan.schedule == Schedule::kWarp ? call.limits.narrow_threads : lanes;
  const int64_t packs = plan.parts > 1 ? call.part_packs(plan.parts) : call.row_packs();
  plan.slots = ceil_div<int64_t>(packs, lanes);
  plan.granule = call.is_ragged() ? call.granule_for(lanes) : 1;
  if (plan.variant != Variant::kPlain && plan.parts > 1) {
    plan.ahead = call.prefetch_distance(
        plan, call.device.multiprocessors * call.limits.block_cluster_ahead / 2);
  }
  return plan;
}

bool has_few_rows(const Call& call) {
  return call.rows.outer <= call.limits.few_rows * call.device.multiprocessors;
}

// A row in registers has its options applied once, and one in shared memory twice. That matters
// unless the op keeps so much that a thread holds too few entries to pay for its set-up.
bool gains_from_registers(const Call& call) {
  return call.variant == Variant::kMasked || is_light(call.op);
}

bool suits_block(const Call& call) {
  if (has_typed_softcap(call.variant) && !is_light(call.op) && !has_few_rows(call) &&
      call.row_bytes() > call.limits.widest_capped_row_in_registers) {
    return false;
  }
  // Shared memory is otherwise no alternative with a softcap, whose tanh it would compute twice.
  const bool may_stage = call.variant != Variant::kPlain && call.options.softcap == 0;
  if (may_stage && !gains_from_registers(call) && !has_few_rows(call) &&
      call.row_bytes() >= call.limits.narrowest_staged_row) {
    return false;
  }
  const int slots = has_few_rows(call) ? slots_available(call) : slots_wanted(call);
  return call.row_packs() <= slots * most_threads(call);
}

// A block_cluster starts sooner than a staged kernel, but has fewer loads in flight on a full GPU.
bool suits_block_cluster(const Call& call, const Plan& plan) {
  if (plan.refusal) return false;
  if (has_typed_options(call.variant)) {
    if (is_light(call.op) && call.variant != Variant::kScaled && !suits_block(call)) return true;
  } else if (call.variant != Variant::kPlain && gains_from_registers(call) && !suits_block(call)) {
    // The more a second pass would cost, the larger the cluster that still pays.
    const Thresholds& limits = call.limits;
    const bool has_small_packs = call.pack * call.size < kPackBytes;
    const bool gains_little =
        call.variant == Variant::kMasked ? call.pack == 8 && !is_light(call.op) : has_small_packs;
    if (!gains_little || plan.parts <= limits.largest_small_gain_cluster) return true;
  }
  // Otherwise it must finish in one wave. Clusters can use about 7/8 of the GPU's places.
  const int resident =
      call.op.inputs == 1 ? call.limits.light_cluster_threads : call.limits.heavy_cluster_threads;
  const int64_t places = call.device.multiprocessors * (resident / plan.threads) * 7 / 8;
  return call.has_very_few_rows() || call.rows.outer * plan.parts <= places;
}

// For 16-bit entries an empty slot costs as much as a full one, and a row that is a little too wide
// for a warp leaves many empty. Calls with options and one input stay in registers anyway.
bool wastes_slots(const Call& call, const Plan& block) {
  const bool is_plain = call.variant == Variant::kPlain;
  if (call.pack != 8 || has_few_rows(call) || block.lanes > 3 * kWarpSize ||
      (is_plain ? !call.is_bare() : call.op.inputs == 1))
    return false;
  const int slots = is_plain ? block.slots : slots_compiled(call, block.slots);
  return call.row_packs() * 100 < block.lanes * slots * call.limits.emptiest_block;
}

}  // namespace

Plan plan_warp(const Call& call) {
  if (!call.has_contiguous_rows()) return refusal(kNeedsLastAxis);
  if (call.row_packs() > slots_available(call) * kWarpSize) return refusal(kTooWide);
  const Plan plan =
      call.start(Schedule::kWarp, "A row fits in the registers of a warp, or part of one.");
  return with_lanes(call, plan, lanes_in_warp(call));
}

Plan plan_block(const Call& call) {
  if (!call.has_contiguous_rows()) return refusal(kNeedsLastAxis);
  if (call.row_packs() > slots_available(call) * most_threads(call)) return refusal(kTooWide);
  const Plan plan = call.start(Schedule::kBlock, "A row fits in the registers of a block.");
  const auto lanes_with = [&](int slots) {
    return round_up<int>(ceil_div<int64_t>(call.row_packs(), slots), kWarpSize);
  };
  int lanes = lanes_with(slots_wanted(call));
  // With only a few large blocks on a multiprocessor, all would load and then all write at the same
  // time. So blocks are made smaller, unless there are few rows anyway.
  if (lanes > call.limits.largest_busy_block && !has_few_rows(call)) {
    lanes = lanes_with(slots_available(call));
  }
  if (has_typed_options(call.variant)) lanes = lanes_with_least_work(call);
  // Instructions limit 16-bit rows, so avoid empty slots and merges among many warps.
  if (call.is_bare() && call.pack == 8 && slots_wanted(call) > 1 && !has_few_rows(call)) {
    const bool takes_three =
        lanes_with(3) <= kMaxThreeSlotThreads && lanes_with(3) * 3 <= lanes_with(4) * 4;
    lanes = lanes_with(takes_three ? 3 : 4);
  }
  return with_lanes(call, plan, std::clamp(lanes, 2 * kWarpSize, most_threads(call)));
}

Plan plan_block_cluster(const Call& call) {
  if (!call.has_contiguous_rows()) return refusal(kNeedsLastAxis);
  Plan plan = call.start(Schedule::kBlockCluster, "A row fits in the registers of a cluster.");
  // Typed options are fastest with four slots, where a cluster has room for the row with those.
  const bool takes_four =
      has_smaller_instance(call.variant, call.op, call.pack, 4) &&
      call.row_packs() <= 4 * most_threads(call, true) * call.most_parts(plan.schedule);
  const int slots = takes_four ? 4 : slots_available(call);
  const auto parts_of = [&](int threads) {
    return ceil_div<int64_t>(call.row_packs(), slots * threads);
  };
  const int64_t needed = parts_of(most_threads(call, true));
  int64_t wanted = parts_of(has_typed_options(call.variant) && !has_few_rows(call)
                                ? call.limits.typed_cluster_part_threads
                                : call.limits.cluster_part_threads);
  if (wanted > call.limits.portable_cluster) wanted = round_up<int64_t>(wanted, 2);
  plan.parts = call.parts_near(std::max(wanted, needed), Schedule::kBlockCluster);
  if (!plan.parts) return refusal(kNeedsSharing);
  if (plan.parts < needed) return refusal(kTooWide);
  const int lanes = ceil_div<int64_t>(call.part_packs(plan.parts), slots);
  return with_lanes(call, plan, round_up(lanes, kWarpSize));
}

Plan choose_in_registers(const Call& call) {
  if (!can_number_rows(call)) return refusal("there are too many rows for this schedule");
  const int warp_slots = slots_wanted(call) == 1 ? 1 : slots_available(call);
  if (call.row_packs() <= warp_slots * kWarpSize) return plan_warp(call);
  if (call.row_packs() > call.limits.fewest_cluster_packs) {
    if (const Plan plan = plan_block_cluster(call); suits_block_cluster(call, plan)) return plan;
  }
  if (!suits_block(call)) return refusal(kTooWide);
  const Plan block = plan_block(call);
  return wastes_slots(call, block) ? refusal("too many slots would be empty") : block;
}

}  // namespace jax_softmax::cuda
