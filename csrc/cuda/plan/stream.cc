// Plans for contiguous rows that are passed over and not held: stream, stream_cluster and two_pass.
#include "cuda/plan/call.h"

namespace jax_softmax::cuda {
namespace {

Call as_streamed(const Call& any_call, Schedule schedule) {
  const bool is_one_step = any_call.op.outputs > 0 && !any_call.op.is_two_step;
  // The first launch of two_pass only summarises, and the last has its own plan.
  const bool only_summarises = schedule == Schedule::kTwoPass && any_call.wants_holding();
  if (only_summarises || any_call.rows.phase == usual_phase(is_one_step))
    return any_call.in(Family::kStreaming);
  const Call call = any_call.as_untyped().in(Family::kStreaming);
  return streams_any_phase(call.variant, is_one_step) ? call : call.as_general();
}

// A team, the threads that share a row, is a power of two up to a warp, and then whole warps.
int64_t team_for(int64_t threads) {
  return threads > kWarpSize ? threads / kWarpSize * kWarpSize : ceil_power_of_two(threads);
}

// The largest team with which all blocks run at once, or 0.
int64_t team_in_one_wave(const Call& call) {
  const int blocks = stream_blocks(call.variant), multiprocessors = call.device.multiprocessors;
  const int64_t rows = call.rows.outer;
  if (rows <= blocks * multiprocessors) return blocks * multiprocessors / rows * kMaxStreamThreads;
  const int64_t threads = blocks * kMaxStreamThreads / ceil_div<int64_t>(rows, multiprocessors);
  const int64_t team = team_for(threads);
  return team > threads ? team / 2 : team;
}

// The team whose threads each have enough packs to pay for their set-up.
int64_t team_that_pays_off(const Call& call) {
  const Thresholds& limits = call.limits;
  const auto with = [&](int packs) { return ceil_div<int64_t>(call.row_packs(), packs); };
  if (call.rows.phase != Phase::kFinish)
    return team_for(std::min<int64_t>(with(limits.summary_packs), kMaxStreamThreads));
  if (call.variant > Variant::kScaled) return with(limits.output_packs * limits.options_factor);
  // Round to the nearest team size, which is whole blocks if the row needs several.
  const int64_t threads = with(limits.output_packs / call.op.inputs);
  if (threads <= kWarpSize) return team_for(threads * 3 / 4);
  const int step = threads <= kMaxStreamThreads ? kWarpSize : kMaxStreamThreads;
  return (threads + step / 2) / step * step;
}

int64_t wanted_team(const Call& call) {
  const Thresholds& limits = call.limits;
  const bool has_queue = is_typed(call.variant);
  const int64_t in_one_wave = team_in_one_wave(call), to_pay_off = team_that_pays_off(call);
  int64_t to_keep_busy = std::min(in_one_wave, call.row_packs());
  if (has_queue && in_one_wave == 2 * kWarpSize && call.row_packs() < limits.two_warp_packs)
    to_keep_busy = std::min<int64_t>(to_keep_busy, kWarpSize);
  // A last wave that is nearly empty would take as long as a full one.
  const bool takes_one_wave =
      (call.rows.phase != Phase::kFinish && in_one_wave >= limits.fewest_sharers) ||
      (has_queue && to_pay_off <= limits.few_waves * in_one_wave);
  return takes_one_wave ? to_keep_busy : std::max(to_pay_off, to_keep_busy);
}

int64_t wanted_parts(const Call& call) {
  if (call.rows.phase == Phase::kFinish)
    return ceil_div<int64_t>(wanted_team(call), kMaxStreamThreads);
  const int64_t busy_threads = int64_t{stream_blocks(call.variant)} *
                               call.limits.busy_threads_in_clusters * call.device.multiprocessors;
  const int64_t team = std::min(busy_threads / call.rows.outer, call.row_packs());
  const int64_t worth_meeting = call.row_bytes() / call.limits.smallest_part;
  return std::max<int64_t>(std::min(team / kMaxStreamThreads, worth_meeting), 1);
}

// A team should read a 128-byte line at once if the row is long enough, and otherwise at least a
// 32-byte sector. A typed kernel gets smaller teams, so that each thread can fill its queue.
int64_t smallest_team(const Call& call, const Plan& plan) {
  const int64_t packs = call.row_packs();
  if (!is_typed(plan.variant))
    return std::clamp<int64_t>(ceil_div<int64_t>(packs, plan.slots), std::min<int64_t>(packs, 2),
                               8);
  const bool writes_skewed_lines = call.rows.phase == Phase::kFinish && call.is_ragged();
  if (packs >= call.limits.fewest_packs_by_line || writes_skewed_lines) return 8;
  const int for_a_sector = packs > 2 ? 2 : 1;
  return std::clamp<int64_t>(ceil_div<int64_t>(packs, plan.slots * kQueuedTurns), for_a_sector, 4);
}

int lanes_for(const Call& call, const Plan& plan) {
  if (plan.parts > 1) return kMaxStreamThreads;
  return team_for(
      std::clamp<int64_t>(wanted_team(call), smallest_team(call, plan), kMaxStreamThreads));
}

const char* reason_for(const Call& call, Schedule schedule) {
  if (schedule == Schedule::kTwoPass) {
    return "Many blocks summarise a long row, and a later launch merges their summaries.";
  }
  if (call.wants_holding()) return "No schedule can hold these rows, so they are read twice.";
  return schedule == Schedule::kStreamCluster ? "A cluster's blocks pass over a row once."
                                              : "One pass over a row is enough.";
}

}  // namespace

Plan plan_stream(const Call& any_call, Schedule schedule) {
  if (!any_call.has_contiguous_rows()) return refusal(kNeedsLastAxis);
  const Call call = as_streamed(any_call, schedule);
  Plan plan = call.start(schedule, reason_for(call, schedule));
  int64_t parts = wanted_parts(call);
  if (schedule == Schedule::kStreamCluster && !call.has_very_few_rows()) {
    parts = std::min<int64_t>(parts, call.limits.portable_cluster);
  }
  plan.parts = call.parts_near(parts, schedule);
  if (!plan.parts) return refusal(kNeedsSharing);
  plan.slots = stream_slots(plan.variant, call.op, plan.pack);
  plan.lanes = lanes_for(call, plan);

  plan.threads = plan.lanes > kWarpSize ? plan.lanes : call.limits.narrow_threads;
  if (is_typed(plan.variant))
    plan.shared_bytes = plan.threads * kQueuedTurns * call.bytes_of(plan.slots);
  plan.granule = call.is_ragged() ? call.granule_for(plan.lanes) : 1;
  const bool starts_with_a_wait = call.rows.labels || call.rows.given.any() || call.is_ragged();
  plan.fetches_start = starts_with_a_wait && call.reads_whole_rows() &&
                       plan.lanes >= call.limits.fewest_prefetching_lanes;
  return plan;
}

Plan choose_streaming(const Call& any_call) {
  const Call call = as_streamed(any_call, Schedule::kStream);
  const Plan alone = plan_stream(call, Schedule::kStream);
  if (call.rows.phase == Phase::kFinish || wanted_parts(call) < 2) return alone;
  const Plan cluster = plan_stream(call, Schedule::kStreamCluster);
  // Whether a second launch would save more than it costs.
  const Plan& in_one_launch = cluster.refusal ? alone : cluster;
  const bool is_enough =
      in_one_launch.parts >= wanted_parts(call) ||
      (!call.wants_holding() &&
       call.bytes_of(call.part_packs(in_one_launch.parts)) <= call.limits.largest_summary_part);
  if (is_enough) return in_one_launch;
  const Plan two_pass = plan_stream(any_call, Schedule::kTwoPass);
  return two_pass.refusal ? in_one_launch : two_pass;
}

}  // namespace jax_softmax::cuda
