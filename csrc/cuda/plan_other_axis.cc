// Plans for rows along an axis other than the last.
#include <numeric>

#include "cuda/planner.h"

namespace jax_softmax::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kOverlappingBlocks = 3;
constexpr int kSmallestPart = 8 * kKB;

// The packs and lanes of a tile.
void choose_tile(const Call& call, Plan& plan) {
  const Rows& rows = call.rows;
  const bool may_pack =
      call.packable && call.variant == Variant::kPlain && rows.width * rows.inner % call.pack == 0;
  // A label names a column, and in a folded line a pack spans several.
  const bool may_fold = rows.inner <= kWarpThreads && rows.op != OpKind::kLoss;
  if (may_pack && rows.inner % call.pack != 0 && may_fold) {
    plan.pack = call.pack;
    plan.lanes = std::lcm<int>(rows.inner, call.pack) / call.pack;
    return;
  }
  plan.pack = may_pack && rows.inner % call.pack == 0 ? call.pack : 1;
  // As many lanes as let a tile stay small, but enough that a line of it is 128 bytes.
  const int64_t lane_bytes = rows.width * (plan.pack > 1 ? kPackBytes : 4) * call.inputs;
  const int lanes = std::clamp<int64_t>(floor_power_of_two(32 * kKB / lane_bytes),
                                        128 / (plan.pack * call.size), 128);
  const int64_t packs_across = rows.inner / plan.pack;
  plan.lanes = packs_across < 2 * lanes && packs_across <= 128 ? packs_across : lanes;
}

}  // namespace

Plan plan_columns(const Call& call, Schedule schedule) {
  const Rows& rows = call.rows;
  if (rows.inner == 1) return refusal("this schedule is not for the last axis");
  Plan plan =
      call.start(schedule, 1,
                 schedule == Schedule::kColumns ? "A block takes a tile of neighbouring rows."
                                                : "Blocks share a tile of neighbouring rows.");
  choose_tile(call, plan);
  plan.threads = plan.lanes;
  plan.slots = 1;
  const ColumnsGeometry tile(rows, plan);
  const int64_t lines = tile.part_lines, tiles = rows.outer * tile.tiles_across;
  const int line_bytes = plan.lanes * (plan.pack > 1 ? kPackBytes : 4) * call.inputs;
  const int table_bytes_per_thread = (plan.pack + 1) * summary_words(rows) * 4;
  const int most_threads =
      kThreads * table_bytes_per_thread * 2 > call.shared_bytes_for(kOverlappingBlocks)
          ? kThreads / 2
          : kThreads;
  const int table_bytes = most_threads * table_bytes_per_thread;
  const int blocks =
      schedule == Schedule::kColumnsSplit ? kSureResidentThreads / kThreads : kOverlappingBlocks;
  const auto lines_for = [&](int blocks) {
    return std::max((call.shared_bytes_for(blocks) - table_bytes) / line_bytes, 1);
  };

  if (schedule != Schedule::kColumns) {
    const int64_t needed = ceil_div<int64_t>(lines, lines_for(blocks));
    const int64_t to_fill_gpu =
        std::min(blocks * call.device.multiprocessors / tiles, lines * line_bytes / kSmallestPart);
    plan.parts =
        std::min(std::max({needed, to_fill_gpu, int64_t{2}}), call.most_parts(plan, blocks));
    if (plan.parts < 2 || tile.tile_rows > most_threads) {
      return refusal("this schedule needs clusters, or scratch, that this call does not have");
    }
  }
  const int64_t part_lines = ceil_div<int64_t>(lines, plan.parts);
  const int64_t fewest_threads = std::max<int64_t>(plan.parts > 1 ? tile.tile_rows : 0, 64);
  const int depth = std::clamp<int64_t>(
      part_lines / 16, ceil_div<int64_t>(fewest_threads, plan.lanes),
      std::max<int64_t>(most_threads / plan.lanes, ceil_div<int64_t>(fewest_threads, plan.lanes)));
  plan.threads = plan.lanes * depth;
  plan.slots = part_lines <= lines_for(2) ? ceil_div<int64_t>(part_lines, depth)
                                          : std::max(lines_for(blocks) / depth, 1);
  plan.shared_bytes = ColumnsGeometry(rows, plan).shared_bytes;
  return plan;
}

Plan plan_other_axis(const Call& call) {
  const Rows& rows = call.rows;
  const Plan alone = plan_columns(call, Schedule::kColumns);
  // A tile of small slabs would leave most of a block idle, and single entries move slowly.
  if (alone.pack == 1 || rows.width * rows.inner * call.size < 4 * kKB) {
    if (const Plan plan = plan_span(call); !plan.refusal) return plan;
  }
  const ColumnsGeometry tile(rows, alone);
  const bool fits_block = tile.part_lines == tile.round_lines &&
                          alone.shared_bytes <= call.shared_bytes_for(kOverlappingBlocks);
  const bool fills_gpu = rows.outer * tile.tiles_across * 2 > call.device.multiprocessors ||
                         alone.shared_bytes < 4 * kSmallestPart;
  if (fits_block && fills_gpu) return alone;

  const Plan cluster = plan_columns(call, Schedule::kColumnsCluster);
  if (!cluster.refusal) {
    const ColumnsGeometry part(rows, cluster);
    if (part.part_lines == part.round_lines) return cluster;
  }
  const Plan split = plan_columns(call, Schedule::kColumnsSplit);
  return !split.refusal && split.parts > cluster.parts ? split : !cluster.refusal ? cluster : alone;
}

}  // namespace jax_softmax::cuda
