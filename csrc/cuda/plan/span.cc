// Plans for rows so narrow that a block takes many as one run of memory.
#include <numeric>

#include "cuda/plan/call.h"

namespace jax_softmax::cuda {

Plan plan_span(const Call& call) {
  const Rows& rows = call.rows;
  if (!call.is_packable || !call.is_dense) {
    return refusal("the span schedule needs dense, aligned arrays");
  }
  const bool is_held = call.is_bare();
  Plan plan = call.in(is_held ? Family::kBare : Family::kByEntry)
                  .start(Schedule::kSpan, "Narrow rows move as one run through shared memory.");
  plan.pack = is_held ? 1 : 4;
  const int most_entries = is_held ? kSpanSlots : call.limits.span_entries;
  const int64_t slab_size = rows.width * rows.inner, slab_bytes = slab_size * call.entry_bytes;
  // Runs of this many slabs start on a pack in any dtype.
  const int aligned_slabs = 8 / std::gcd<int64_t>(slab_size, 8);
  if (rows.width > kWarpSize * most_entries ||
      slab_bytes * aligned_slabs > call.limits.span_bytes) {
    return refusal(kTooWide);
  }
  plan.threads = call.limits.narrow_threads;
  plan.lanes = ceil_power_of_two(ceil_div<int64_t>(rows.width, most_entries));
  plan.slots = ceil_div<int64_t>(rows.width, plan.lanes);

  const int64_t to_fill_gpu = rows.outer / (call.limits.span_blocks * call.device.multiprocessors);
  const int run_bytes = is_held ? call.limits.span_bytes : call.limits.walked_span_bytes;
  const int64_t slabs = std::min(run_bytes / slab_bytes, to_fill_gpu);
  const int teams = plan.threads / plan.lanes;
  const int multiple = rows.inner > 1 ? aligned_slabs : std::max(aligned_slabs, teams);
  plan.slabs = std::max<int64_t>(slabs / multiple, 1) * multiple;
  plan.shared_bytes = SpanGeometry(rows, plan).layout.bytes;
  return plan;
}

Plan choose_span(const Call& call) {
  const Thresholds& limits = call.limits;
  const int fewest_packs = call.in(Family::kByEntry).variant != Variant::kPlain && !call.is_bare()
                               ? limits.fewest_ragged_packs_with_options
                           : call.pack == 8 ? limits.fewest_ragged_packs_16_bit
                                            : limits.fewest_ragged_packs_32_bit;
  return call.is_ragged() && call.row_packs() < fewest_packs ? plan_span(call) : refusal(kTooWide);
}

}  // namespace jax_softmax::cuda
