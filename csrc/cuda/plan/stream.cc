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
  Call with_options = any_call;
  with_options.variant = std::max(any_call.variant, Variant::kMasked);
  const Call call = with_options.in(Family::kStreaming);
  return streams_any_phase(call.variant, is_one_step) ? call : call.as_general();
}

// How many threads would best share a row.
int64_t wanted_sharers(const Call& call, int busy_threads_per_block) {
  const Thresholds& limits = call.limits;
  const bool is_plain = call.variant == Variant::kPlain, merges = call.rows.phase != Phase::kFinish;
  const int busy_threads = stream_blocks(call.variant) * busy_threads_per_block;
  const int64_t in_one_wave = int64_t{busy_threads} * call.device.multiprocessors / call.rows.outer;
  const int packs_to_pay_off =
      merges ? limits.summary_packs : limits.output_packs * (is_plain ? 1 : limits.options_factor);
  const int64_t to_pay_off = ceil_div<int64_t>(call.row_packs(), packs_to_pay_off);
  const int64_t to_keep_busy = std::min(in_one_wave, call.row_packs());
  // A last wave that is nearly empty would take as long as a full one.
  if (merges && in_one_wave >= limits.fewest_sharers) return to_keep_busy;
  const int64_t sharers = std::max(to_pay_off, to_keep_busy);
  return merges ? std::min<int64_t>(sharers, kMaxStreamThreads) : sharers;
}

int64_t wanted_parts(const Call& call) {
  const int64_t sharers = wanted_sharers(call, call.limits.busy_threads_in_clusters);
  if (call.rows.phase == Phase::kFinish) return ceil_div<int64_t>(sharers, kMaxStreamThreads);
  const int64_t worth_meeting = call.row_bytes() / call.limits.smallest_part;
  return std::max<int64_t>(std::min(sharers / kMaxStreamThreads, worth_meeting), 1);
}

int lanes_for(const Call& call, const Plan& plan) {
  if (plan.parts > 1) return kMaxStreamThreads;
  // Together they read a 128-byte line, if the row has one for each slot, and at least a sector.
  const int64_t fewest = std::clamp<int64_t>(ceil_div<int64_t>(call.row_packs(), plan.slots),
                                             std::min<int64_t>(call.row_packs(), 2), 8);
  const int64_t sharers = wanted_sharers(call, call.limits.busy_threads_per_block);
  const int lanes = std::clamp<int64_t>(sharers, fewest, kMaxStreamThreads);
  return lanes > kWarpSize ? lanes / kWarpSize * kWarpSize : ceil_power_of_two(lanes);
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
  plan.slots = stream_slots(plan.variant, call.op.inputs, plan.pack);
  plan.lanes = lanes_for(call, plan);

  plan.threads = plan.lanes > kWarpSize ? plan.lanes : call.limits.narrow_threads;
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
