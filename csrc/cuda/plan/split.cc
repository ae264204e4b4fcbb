// Plans for contiguous rows that blocks all over the GPU share.
#include <cmath>

#include "cuda/plan/call.h"

namespace jax_softmax::cuda {
namespace {

// The packs that a part can keep if that many blocks share a multiprocessor, in whole lines.
int64_t room_in_packs(const Call& call, int blocks) {
  constexpr int kLinePacks = kLineBytes / kPackBytes;
  const int room = call.shared_bytes_for(blocks) - call.staged_bytes(0);
  return room / (call.staged_bytes(kLinePacks) - call.staged_bytes(0)) * kLinePacks;
}

// How a split launch's rows take turns on the chip, if `blocks` share each multiprocessor.
struct Waves {
  int64_t fewest_parts, rows_on_chip, count;

  Waves(const Call& call, int blocks)
      : fewest_parts(ceil_div(call.row_packs(), room_in_packs(call, blocks))),
        rows_on_chip(std::max<int64_t>(blocks * call.device.multiprocessors / fewest_parts, 1)),
        count(ceil_div(call.rows.outer, rows_on_chip)) {}

  // In many waves of many rows, all blocks would load at the same time and then all write. Blocks
  // that take their parts by ticket drift apart, which keeps memory busy.
  bool suit_tickets() const { return rows_on_chip > 2 && count > 2; }
};

// If the chip holds only a few rows, the room left over may hold most of another. Returns the
// number of parts that lets that row in, at the price of reading a little twice, or 0. Rows of one
// 16-bit input gain nothing, since instructions limit them.
int64_t squeezed_parts(const Call& call) {
  const Waves waves(call, kQueuedBlocks);
  if (!may_overflow(call.variant, call.op) || call.entry_bytes == 2 || waves.count <= 2 ||
      waves.rows_on_chip > call.limits.few_split_rows) {
    return 0;
  }
  const int64_t parts = kQueuedBlocks * call.device.multiprocessors / (waves.rows_on_chip + 1);
  return waves.fewest_parts * 100 <= parts * (100 + call.limits.split_overflow) ? parts : 0;
}

// Rows that the chip holds all at once get a block on each multiprocessor. More rows queue for it
// in smaller parts, so that a multiprocessor has another block to run while one waits.
int64_t split_parts(const Call& call) {
  const int64_t chip = call.device.multiprocessors, rows = call.rows.outer;
  if (const int64_t fewest = Waves(call, 1).fewest_parts; fewest <= chip / rows) {
    // More parts each read less input, but more summaries.
    const int64_t balanced = std::sqrt(call.row_bytes() / call.limits.bytes_per_summary);
    return std::clamp(balanced, fewest, chip / rows);
  }
  if (const int64_t parts = squeezed_parts(call)) return parts;
  const Waves waves(call, kQueuedBlocks);
  return waves.suit_tickets() ? waves.fewest_parts
                              : kQueuedBlocks * chip / ceil_div(rows, waves.count);
}

}  // namespace

Plan plan_split(const Call& call) {
  if (!call.has_contiguous_rows()) return refusal(kNeedsLastAxis);
  Plan plan = call.start(Schedule::kSplit, "Blocks all over the GPU share a row.");
  plan.parts = call.parts_near(split_parts(call), Schedule::kSplit);
  if (!plan.parts) return refusal(kNeedsSharing);

  // The launch must be sure of room for this many blocks on each multiprocessor.
  const int64_t items = call.rows.outer * plan.parts, chip = call.device.multiprocessors;
  const int blocks = items > chip ? kQueuedBlocks : 1;
  plan.held_packs = std::min(call.part_packs(plan.parts), room_in_packs(call, blocks));
  const bool overflows = plan.held_packs < call.part_packs(plan.parts);
  if (overflows) {
    if (!may_overflow(call.variant, call.op)) return refusal(kTooWide);
    plan.reason = "Blocks all over the GPU share a row, and read twice what they cannot keep.";
  }
  plan.shared_bytes = call.staged_bytes(plan.held_packs);

  const int usual = call.limits.usual_threads;
  const int most = max_split_threads(plan.variant, call.op) / blocks;
  plan.threads = plan.lanes = std::clamp<int64_t>(
      floor_power_of_two(plan.held_packs * call.op.inputs / call.limits.packs_when_alone), usual,
      call.op.inputs > 1 ? std::min(most, 2 * usual) : most);
  plan.slots = ceil_div(plan.held_packs, plan.threads);
  plan.granule = call.granule_for(plan.threads);
  plan.takes_tickets = Waves(call, kQueuedBlocks).suit_tickets() && !squeezed_parts(call);
  // Prefetch half a wave ahead. L2 would drop what was fetched a whole wave early.
  if (!overflows && items > blocks * chip && call.reads_whole_rows())
    plan.ahead = blocks * chip / 2;
  return plan;
}

}  // namespace jax_softmax::cuda
