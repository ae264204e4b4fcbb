// Plans for rows along an axis other than the last. TileGeometry explains the terms.
#include <numeric>

#include "cuda/plan/call.h"
#include "cuda/plan/tile_geometry.h"

namespace jax_softmax::cuda {
namespace {

// The tiles of a plan whose pack and lanes are set.
struct Tiles {
  int64_t count, lines;
  int rows, line_bytes;  // The bytes are of shared memory.
  int folded_lines;

  Tiles(const Call& call, Plan plan) : lines(call.rows.width) {
    plan.threads = plan.lanes;
    plan.parts = plan.slots = 1;
    const TileGeometry geometry(call.rows, plan);
    count = call.rows.outer * geometry.tiles_across;
    rows = geometry.tile_rows;
    folded_lines = geometry.folded_lines;
    line_bytes = SharedArrays(call.rows, 8 * geometry.pitch, true).bytes / 8;
  }

  int64_t bytes() const { return lines * line_bytes; }
};

// The period of the skew: the fewest lines that make a whole number of packs.
int aligned_lines(const Call& call) {
  return call.pack / std::gcd<int64_t>(call.rows.inner, call.pack);
}

HeldTileSizes held_sizes(const Call& call, bool is_one_run = false) {
  const Thresholds& limits = call.limits;
  const bool is_skewed = aligned_lines(call) > 1;
  HeldTileSizes sizes = call.pack < 8 ? (is_skewed ? limits.skewed_32_bit : limits.aligned_32_bit)
                        : is_one_run  ? limits.one_run_16_bit
                        : is_skewed   ? limits.skewed_16_bit
                                      : limits.aligned_16_bit;
  for (int* size : {&sizes.grown_tile, &sizes.part, &sizes.wide_part, &sizes.thread_bytes}) {
    *size += *size * sizes.second_input / 100 * (call.op.inputs - 1);
  }
  return sizes;
}

bool has_lone_strips(const Call& call) {
  return call.pack == 8 && aligned_lines(call) == 1 &&
         call.bytes_of(call.rows.width) <= call.limits.largest_lone_strip;
}

// The largest part, in bytes, of which a multiprocessor can hold two.
int64_t largest_paired_part(const Call& call) {
  return call.shared_bytes_for(2) -
         kMaxTileThreads * (call.pack + 2) * call.op.fields * sizeof(float);
}

struct TileRows {
  int usual, fewest, most;
  int largest_part;  // In bytes. Up to this, a tile keeps its usual rows.
  int grown_tile;    // In bytes. A smaller tile takes more rows.
};

// The rows of a tile: the usual number, more if the tile would be small, and fewer if a cluster
// could not hold it.
int wanted_tile_rows(const Call& call, const TileRows& choice) {
  const int64_t row_bytes = call.rows.width * call.entry_bytes;
  const int64_t blocks = call.device.max_cluster_blocks;
  int rows = std::min(choice.usual, choice.most);
  // Fewer rows mean shorter lines, which cost less than a second read or a very large part.
  if (call.wants_holding() &&
      choice.fewest * row_bytes <= blocks * call.limits.largest_cluster_part) {
    while (rows > choice.fewest && rows * row_bytes > blocks * choice.largest_part) rows /= 2;
  }
  return std::clamp<int64_t>(floor_power_of_two(choice.grown_tile / row_bytes), rows, choice.most);
}

bool writes_over_input(const Rows& rows) {
  return rows.outputs[0].data == rows.inputs[0].data || rows.outputs[0].data == rows.inputs[1].data;
}

Plan start_by_pack(const Call& call, Schedule schedule, const char* reason) {
  const Thresholds& limits = call.limits;
  const int64_t inner = call.rows.inner;
  const int period = aligned_lines(call);
  const int most_lanes = std::min(limits.widest_tile_lanes, kMaxTileThreads / period);
  const HeldTileSizes sizes = held_sizes(call);
  const int most_rows = most_lanes * call.pack;
  const int usual_rows = has_lone_strips(call)              ? most_rows
                         : inner * call.size % kSectorBytes ? limits.ragged_tile_rows
                                                            : limits.held_tile_rows;
  const int fewest_rows = (period > 1 ? kLineBytes : kLineBytes / 2) / call.size;
  const int largest_part = std::min<int64_t>(sizes.wide_part, largest_paired_part(call));
  const int rows =
      wanted_tile_rows(call, {usual_rows, fewest_rows, most_rows, largest_part, sizes.grown_tile});

  Plan plan = call.start(schedule, reason);
  plan.lanes = rows / call.pack;
  const int64_t packs_in_period = inner * period / call.pack;
  const int64_t slab_bytes = call.rows.width * inner * call.entry_bytes;
  const int64_t room = call.device.max_cluster_blocks * largest_paired_part(call);
  const bool has_room = slab_bytes <= room;
  const bool is_narrow = inner <= rows || (inner < 2 * rows && has_room);
  if (is_narrow && packs_in_period <= (period > 1 ? kMaxTileThreads : most_lanes)) {
    plan.lanes = packs_in_period;  // One tile takes the whole slab.
    return plan;
  }
  // Overlapping tiles each read some of the entries whose outputs a neighbour writes.
  plan.overlaps = period > 1 && !writes_over_input(call.rows);
  if (plan.overlaps) {  // The tiles share the slab evenly, so that the last is not nearly empty.
    const int64_t packs = ceil_div<int64_t>(inner, call.pack) - 1;
    const int64_t lanes_with_room = room / call.bytes_of(call.rows.width);
    if (lanes_with_room >= limits.fewest_skewed_lanes)
      plan.lanes = std::min<int64_t>(plan.lanes, lanes_with_room);
    plan.lanes = ceil_div(packs, ceil_div<int64_t>(packs, plan.lanes - 2)) + 2;
  }
  return plan;
}

Plan start_by_entry(const Call& call, Schedule schedule, const char* reason) {
  Plan plan = call.in(Family::kByEntry).start(schedule, reason);
  plan.pack = 1;
  const int64_t inner = call.rows.inner;
  const Thresholds& limits = call.limits;
  const int wanted =
      wanted_tile_rows(call, {limits.line_bytes_by_entry / call.size, kLineBytes / 2 / call.size,
                              kMaxTileThreads, limits.largest_cluster_part / 2, limits.part_bytes});
  if (inner <= std::min(wanted * 3 / 2, kMaxTileThreads)) {
    plan.lanes = inner;
    return plan;
  }
  // A few tiles share the slab evenly, so that the last is not nearly empty.
  const int64_t tiles = ceil_div<int64_t>(inner, wanted);
  plan.lanes = tiles > 4 ? wanted : round_up<int64_t>(ceil_div(inner, tiles), 8);
  return plan;
}

int64_t wanted_parts(const Call& call, const Plan& plan) {
  const Thresholds& limits = call.limits;
  const Tiles tiles(call, plan);
  const int64_t worth_meeting = tiles.bytes() / limits.smallest_part;
  const int64_t to_fill_gpu = std::min(call.device.multiprocessors / tiles.count, worth_meeting);
  // Each part merges all the other parts' summaries of each row, so a tile of many rows has larger
  // parts.
  const HeldTileSizes sizes = held_sizes(call, tiles.folded_lines > 1);
  const int part = tiles.rows > kMaxTileThreads / 2 ? 2 * limits.part_bytes
                   : plan.pack > 1                  ? sizes.part
                                                    : limits.part_bytes;
  int64_t parts = ceil_div<int64_t>(tiles.bytes(), part);
  if (plan.pack > 1 && tiles.bytes() <= limits.portable_cluster * sizes.portable_part) {
    parts = std::min<int64_t>(parts, limits.portable_cluster);
  }
  if (!call.wants_holding() && call.rows.phase != Phase::kFinish) {
    parts = std::min(
        parts, ceil_div<int64_t>(limits.tile_blocks * call.device.multiprocessors, tiles.count));
  }
  return ceil_power_of_two(std::max(parts, to_fill_gpu));
}

// Sets the threads and the rounds, once the parts are set.
void fill_in(const Call& call, Plan& plan) {
  const Thresholds& limits = call.limits;
  const Tiles tiles(call, plan);
  const int most_table_bytes = kMaxTileThreads * (plan.pack + 4) * call.op.fields * sizeof(float);
  const bool keeps_part = call.wants_holding() && plan.schedule != Schedule::kColumnsTwoPass;
  const int room = std::min(call.shared_bytes_for(1) - most_table_bytes - 2 * kLineBytes,
                            keeps_part ? limits.largest_cluster_part : 2 * limits.round_bytes);
  const int64_t part_lines =
      round_up<int64_t>(ceil_div<int64_t>(tiles.lines, plan.parts), tiles.folded_lines);
  const bool has_one_round = part_lines * tiles.line_bytes <= room;
  const int round_lines = has_one_round
                              ? part_lines
                              : std::max(std::min(room, limits.round_bytes) / tiles.line_bytes, 1);

  const int thread_bytes = plan.pack > 1 ? held_sizes(call, tiles.folded_lines > 1).thread_bytes
                                         : limits.tile_bytes_by_entry;
  const int threads = std::clamp<int64_t>(
      floor_power_of_two(round_lines * tiles.line_bytes / thread_bytes),
      plan.pack > 1 && tiles.folded_lines == 1 ? 2 * kWarpSize : kWarpSize, kMaxTileThreads);
  // A cluster's merge needs a thread for each row.
  const int fewest = plan.schedule == Schedule::kColumnsCluster ? tiles.rows : 1;
  // By pack, a thread's lines must all start at the same place in a pack.
  const int multiple = plan.pack > 1 ? aligned_lines(call) / tiles.folded_lines : 1;
  const int depth = std::max(threads / plan.lanes / multiple * multiple,
                             round_up(ceil_div(fewest, plan.lanes), multiple));
  const bool is_lone =
      plan.pack > 1 && has_lone_strips(call) && plan.lanes >= kWarpSize && fewest == 1;
  plan.threads = plan.lanes * (is_lone ? 1 : depth);
  const int lines_at_once = plan.threads / plan.lanes * tiles.folded_lines;
  plan.slots = has_one_round ? ceil_div(round_lines, lines_at_once)
                             : std::max(round_lines / lines_at_once, 1);
  plan.shared_bytes = TileGeometry(call.rows, plan).shared_bytes;
}

bool holds_tiles(const Call& call, const Plan& plan) {
  return !plan.refusal && TileGeometry(call.rows, plan).rounds == 1;
}

Plan finish_plan(const Call& call, Plan plan) {
  const int tile_rows = Tiles(call, plan).rows;
  if (plan.schedule == Schedule::kColumnsCluster && tile_rows > kMaxTileThreads) {
    return refusal("the tile has more rows than a block has threads to merge them");
  }
  plan.parts = call.parts_near(wanted_parts(call, plan), plan.schedule);
  if (!plan.parts) return refusal(kNeedsSharing);
  fill_in(call, plan);
  // Tiles that share 128-byte lines already fetch them for each other.
  const bool owns_lines = tile_rows >= call.rows.inner || plan.lanes * kPackBytes >= kLineBytes;
  if (plan.pack > 1 && owns_lines) plan.ahead = call.staged_prefetch_distance(plan);
  return plan;
}

bool may_hold_packs(const Call& call, Schedule schedule) {
  // Skewed lines of one row go to different threads, which must then merge their summaries. That
  // pays only if each thread gets enough of the row.
  const int period = aligned_lines(call);
  return call.is_bare() &&
         (period == 1 || call.rows.width * call.size >= period * call.limits.fewest_skewed_bytes) &&
         schedule != Schedule::kColumnsTwoPass;
}

bool may_stream_packs(const Call& call) {
  const bool is_one_step = call.op.outputs > 0 && !call.op.is_two_step;
  return serves(Family::kAcross, call.op) && call.variant == Variant::kPlain &&
         call.rows.phase == usual_phase(is_one_step) && call.rows.inner % kStreamedRows == 0;
}

// The parts that give each thread its share of lines, or that fill the GPU with such threads.
int64_t streamed_parts(const Call& call, const Plan& plan) {
  const int depth = plan.threads / plan.lanes;
  const int64_t tiles =
      call.rows.outer * ceil_div<int64_t>(call.rows.inner, plan.lanes * plan.pack);
  const int64_t parts = ceil_div<int64_t>(call.rows.width, depth * call.limits.streamed_lines);
  if (call.rows.phase == Phase::kFinish) return parts;
  const int64_t for_many_waves =
      ceil_div<int64_t>(call.limits.tile_blocks * call.device.multiprocessors, tiles);
  return std::max(std::min(parts, for_many_waves),
                  ceil_div<int64_t>(call.rows.width, depth * kMostStreamedLines));
}

Plan plan_streamed_packs(const Call& call, Schedule schedule, const char* reason) {
  const Thresholds& limits = call.limits;
  Plan plan = call.start(schedule, reason);
  plan.pack = kStreamedRows;
  // Threads share a row only if it is long, or if there are too few rows to keep memory busy.
  const int64_t packs_across = call.rows.inner / plan.pack;
  const int64_t to_keep_busy = ceil_div<int64_t>(
      limits.streamed_threads * call.device.multiprocessors, call.rows.outer * packs_across);
  const int64_t sharers = std::max(std::min(to_keep_busy, call.rows.width / limits.streamed_lines),
                                   ceil_div<int64_t>(call.rows.width, kMostStreamedLines));
  const int most_depth = kMaxTileThreads / std::min<int64_t>(packs_across, kWarpSize);
  const int depth = floor_power_of_two(std::clamp<int64_t>(sharers, 1, most_depth));
  const int most_lanes = schedule == Schedule::kColumnsCluster
                             ? kWarpSize
                             : std::max(limits.narrow_threads / depth, kWarpSize);
  plan.lanes = ceil_div(packs_across, ceil_div<int64_t>(packs_across, most_lanes));
  // A cluster's merge needs a thread for each row, and a block should have a few warps.
  const int fewest_depth = schedule == Schedule::kColumnsCluster
                               ? plan.pack
                               : std::min<int64_t>(2 * kWarpSize / plan.lanes, call.rows.width);
  plan.threads = plan.lanes * std::max(depth, fewest_depth);
  plan.parts = call.parts_near(streamed_parts(call, plan), schedule);
  if (!plan.parts) return refusal(kNeedsSharing);
  const int64_t lines =
      ceil_div<int64_t>(call.rows.width, int64_t{plan.parts} * (plan.threads / plan.lanes));
  if (lines > kMostStreamedLines) return refusal(kTooWide);
  plan.slots = lines;
  plan.shared_bytes = TileGeometry(call.rows, plan).shared_bytes;
  return plan;
}

// Takes the simplest schedule that can have as many parts as `streamed_parts` asks for.
Plan choose_streamed_packs(const Call& call) {
  const Plan alone = plan_columns(call, Schedule::kColumns);
  for (const Plan& plan : {alone, plan_columns(call, Schedule::kColumnsCluster)}) {
    if (!plan.refusal && plan.pack > 1 && plan.parts >= streamed_parts(call, plan) &&
        plan.parts <= call.limits.portable_cluster)
      return plan;
  }
  for (const Schedule schedule : {Schedule::kColumnsTwoPass, Schedule::kColumnsCluster}) {
    if (const Plan plan = plan_columns(call, schedule); !plan.refusal) return plan;
  }
  return alone;
}

// Slabs with aligned lines suit `columns`, unless they are tiny. Any other suits `span` if it is
// small or its rows are short.
bool suits_span(const Call& call) {
  const Rows& rows = call.rows;
  const Thresholds& limits = call.limits;
  const int64_t slab_size = rows.width * rows.inner;
  const bool is_aligned = call.is_bare() ? aligned_lines(call) == 1 : may_stream_packs(call);
  if (is_aligned) return slab_size * call.size < limits.smallest_slab;
  const int longest_tile = !call.is_bare()  ? limits.longest_walked_tile
                           : call.pack == 8 ? limits.longest_span_tile_16_bit
                                            : limits.longest_span_tile_32_bit;
  return slab_size * call.entry_bytes <= limits.span_tile_bytes || rows.width <= longest_tile;
}

}  // namespace

Plan plan_columns(const Call& call, Schedule schedule) {
  if (call.rows.inner == 1 || !call.is_packable) {
    return refusal("this schedule needs aligned arrays, and is not for the last axis");
  }
  const char* reason = schedule == Schedule::kColumns ? "A block takes a tile of neighbouring rows."
                                                      : "Blocks share a tile of neighbouring rows.";
  if (may_stream_packs(call)) {
    if (const Plan plan = plan_streamed_packs(call, schedule, reason); !plan.refusal) return plan;
  }
  if (may_hold_packs(call, schedule)) {
    const Plan plan = finish_plan(call, start_by_pack(call, schedule, reason));
    if (holds_tiles(call, plan)) return plan;
  }
  return finish_plan(call, start_by_entry(call, schedule, reason));
}

Plan choose_for_other_axis(const Call& call) {
  const Rows& rows = call.rows;
  if (suits_span(call)) {
    if (const Plan plan = plan_span(call); !plan.refusal) return plan;
  }
  if (may_stream_packs(call)) return choose_streamed_packs(call);
  const Plan alone = plan_columns(call, Schedule::kColumns);
  if (rows.phase == Phase::kFinish || wanted_parts(call, alone) < 2) return alone;

  const Plan cluster = plan_columns(call, Schedule::kColumnsCluster);
  if (call.wants_holding()) {
    if (holds_tiles(call, cluster)) return cluster;
    if (holds_tiles(call, alone)) return alone;
  } else if (!cluster.refusal && cluster.parts >= wanted_parts(call, cluster)) {
    return cluster;
  }
  const Plan two_pass = plan_columns(call, Schedule::kColumnsTwoPass);
  return !two_pass.refusal ? two_pass : !cluster.refusal ? cluster : alone;
}

}  // namespace jax_softmax::cuda
