// Plans for rows so narrow that a block takes many. SpanGeometry explains the terms.
#include <numeric>

#include "cuda/plan/call.h"
#include "cuda/plan/span_geometry.h"

namespace jax_softmax::cuda {
namespace {

// A block takes slabs in multiples of this number, so that its run starts on a pack in any dtype
// and is cheaper to copy. It is 1 if a block has no room for such a multiple.
int slabs_in_unit(const Call& call) {
  const int64_t slab_size = call.rows.width * call.rows.inner;
  const int aligned = kLargestPack / std::gcd<int64_t>(slab_size, kLargestPack);
  return aligned * slab_size * call.entry_bytes <= call.limits.span_tile_bytes ? aligned : 1;
}

// The rows of a tile, such that the tiles share the slab evenly. A skewed line touches one more
// pack than it fills, so one is left spare, and a team of threads still copies the line at once.
int tile_rows_near(const Call& call, int64_t wanted) {
  const int64_t inner = call.rows.inner;
  const int64_t most = floor_power_of_two(std::max<int64_t>(wanted, 2 * kLargestPack)) -
                       (inner % call.pack ? kLargestPack : 0);
  const int unit =
      inner % call.pack ? kLargestPack : std::min<int64_t>(most, kLineBytes / call.size);
  return round_up<int64_t>(ceil_div(inner, ceil_div(inner, most)), unit);
}

}  // namespace

Plan plan_span(const Call& call) {
  const Rows& rows = call.rows;
  const Thresholds& limits = call.limits;
  if (!call.is_packable || !call.is_dense) {
    return refusal("the span schedule needs dense, aligned arrays");
  }
  const bool is_held = call.is_bare();
  Plan plan = call.in(is_held ? Family::kBare : Family::kByEntry)
                  .start(Schedule::kSpan, "Many narrow rows move together through shared memory.");
  plan.pack = is_held ? 1 : 4;
  const int most_entries = is_held ? kSpanSlots : limits.span_entries;
  if (rows.width > kWarpSize * most_entries) return refusal(kTooWide);
  plan.lanes = ceil_power_of_two(ceil_div<int64_t>(rows.width, most_entries));
  plan.slots = ceil_div<int64_t>(rows.width, plan.lanes);

  const int64_t row_bytes = rows.width * call.entry_bytes, slab_bytes = rows.inner * row_bytes;
  const int64_t to_fill_gpu = rows.count() / (limits.span_blocks * call.device.multiprocessors);
  const auto rows_in = [&](int bytes) { return std::min(bytes / row_bytes, to_fill_gpu); };
  const int run_bytes = limits.span_bytes * (is_held ? call.op.inputs : 1);
  const bool has_small_slabs = rows.inner == 1 || slabs_in_unit(call) * slab_bytes <= run_bytes;
  plan.threads = is_held && has_small_slabs ? limits.held_span_threads : limits.narrow_threads;
  if (rows.inner == 1 || slab_bytes <= limits.span_tile_bytes) {
    // Along the last axis, each team of lanes also gets as many rows as the others.
    const int unit = std::max(slabs_in_unit(call), rows.inner == 1 ? plan.threads / plan.lanes : 1);
    plan.slabs = std::max<int64_t>(rows_in(run_bytes) / rows.inner / unit, 1) * unit;
  } else {
    plan.slabs = 1;
    const int fewest = plan.threads / plan.lanes;
    const int tile_rows =
        tile_rows_near(call, std::max<int64_t>(rows_in(limits.span_tile_bytes), fewest));
    if (tile_rows < rows.inner) plan.tile_rows = tile_rows;
  }
  plan.shared_bytes = SpanGeometry(rows, plan).layout.bytes;
  return plan.shared_bytes <= call.shared_bytes_for(limits.fewest_span_blocks) ? plan
                                                                               : refusal(kTooWide);
}

Plan choose_span(const Call& call) {
  const Thresholds& limits = call.limits;
  const bool has_options = call.in(Family::kByEntry).variant != Variant::kPlain && !call.is_bare();
  const bool holds_pairs = call.is_bare() && call.pack == 8;
  const int fewest_packs = has_options      ? limits.fewest_ragged_packs_with_options
                           : holds_pairs    ? limits.fewest_held_ragged_packs
                           : call.pack == 8 ? limits.fewest_ragged_packs_16_bit
                                            : limits.fewest_ragged_packs_32_bit;
  // In the warp schedule, one of such a row's two lanes would have a pack fewer than the other.
  const bool is_awkward = holds_pairs && (call.row_packs() == 3 || call.row_packs() == 5);
  const bool suits = is_awkward || (call.is_ragged() && call.row_packs() < fewest_packs);
  return suits ? plan_span(call) : refusal(kTooWide);
}

}  // namespace jax_softmax::cuda
