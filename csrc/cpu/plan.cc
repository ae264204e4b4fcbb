#include "cpu/plan.h"

#include <algorithm>

namespace jax_softmax::cpu {
namespace {

constexpr int kMaxBranches = 32;
// Wider rows fill enough vectors to do without a transposition.
constexpr int kMaxNarrowWidth = 32;
// For each untiled float32 sum. Longer runs would let rounding errors pile up.
constexpr int kAdditionsPerChunk = 32;
// A smaller result is left in cache for whatever reads it next.
constexpr int64_t kMinStreamedBytes = 4 << 20;
constexpr int kCacheLine = 64;

template <class Predicate>
bool all_arrays(const Rows& rows, Predicate holds) {
  const auto if_present = [&](const Array& array) { return !array.data || holds(array); };
  return std::all_of(rows.inputs, rows.inputs + kMaxArrays, if_present) &&
         std::all_of(rows.outputs, rows.outputs + kMaxArrays, if_present);
}

Schedule choose_schedule(const Rows& rows, int lanes) {
  if (rows.inner == 1) {
    const bool dense = all_arrays(rows, [&](const Array& array) { return is_dense(array, rows); });
    return dense && rows.width <= std::min(4 * lanes - 1, kMaxNarrowWidth) ? Schedule::kNarrow
                                                                           : Schedule::kRows;
  }
  if (rows.width * rows.inner * lanes <= kTileFloats && rows.inner * lanes <= kMaxGroupRows) {
    return Schedule::kNarrow;
  }
  return rows.inner < lanes ? Schedule::kInterleaved : Schedule::kColumns;
}

// How many entries to gather from several short rows. Memory sets the pace of an op that takes no
// exponentials, and is fastest when reads and writes alternate quickly.
// Two steps keep a tile's weights and outputs in the L1 cache too.
int batch_entries(const Plan& plan) {
  if (plan.op.logit_inputs == 0) return 512;
  const bool is_light = plan.op.inputs == 1 && !(plan.summarises && plan.finishes_last);
  return is_light && !plan.has_options && plan.schedule == Schedule::kRows ? kTileFloats : 2048;
}

// The whole vectors, at least one, that make up `entries` with a tile's other side.
int64_t tile_side(int entries, int64_t other_side, int lanes) {
  return std::max<int64_t>(entries / other_side / lanes, 1) * lanes;
}

int64_t chunks_per_branch(int64_t chunks) {
  int64_t count = 1;
  while (count * kMaxBranches < chunks) count *= 2;
  return count;
}

void cut_into_tiles(const Rows& rows, int lanes, Plan& plan) {
  const int batch = batch_entries(plan);
  const int64_t padded_width = round_up<int64_t>(rows.width, lanes);
  // Options add arrays to a tile, which would then overflow the L1 cache.
  const int along_rows = plan.has_options ? kTileFloats / 4 : kTileFloats;
  switch (plan.schedule) {
    case Schedule::kRows:
      plan.chunk_columns = std::min<int64_t>(padded_width, along_rows);
      plan.group_rows = std::clamp(batch / plan.chunk_columns, 1, kMaxGroupRows);
      if (plan.group_rows > lanes) plan.group_rows -= plan.group_rows % lanes;
      plan.groups = ceil_div<int64_t>(rows.outer, plan.group_rows);
      break;
    case Schedule::kInterleaved:
      plan.chunk_columns = std::min(padded_width, tile_side(kTileFloats, rows.inner, lanes));
      plan.group_rows = rows.inner;
      plan.groups = rows.outer;
      break;
    case Schedule::kColumns:
      // Fewer rows side by side would waste cache lines and defeat the hardware's prefetcher.
      plan.group_rows = std::min(std::clamp<int64_t>(tile_side(kTileFloats, rows.width, lanes),
                                                     kMaxChunkedRows, kMaxGroupRows),
                                 round_up<int64_t>(rows.inner, lanes));
      plan.chunk_columns = std::min<int64_t>(rows.width, kTileFloats / plan.group_rows);
      plan.groups = rows.outer * ceil_div<int64_t>(rows.inner, plan.group_rows);
      break;
    case Schedule::kNarrow:
      const int64_t slabs = std::min(tile_side(batch, rows.width * rows.inner, lanes),
                                     tile_side(kMaxGroupRows, rows.inner, lanes));
      plan.chunk_columns = rows.width;
      plan.group_rows = slabs * rows.inner;
      plan.groups = ceil_div(rows.outer, slabs);
  }
  plan.chunks = ceil_div<int64_t>(rows.width, plan.chunk_columns);
  plan.branch_chunks = chunks_per_branch(plan.chunks);
}

bool needs_general_kernels(const Plan& plan) {
  const Kernels needed =
      has_row_per_lane(plan.schedule) ? Kernels::kFloat32 : Kernels::kFloat32Rows;
  return kernels_for(plan.op, plan.summarises) < needed;
}

TileLayout lay_out_tile(const Problem& problem, const Plan& plan, int lanes) {
  const OpFacts& op = plan.op;
  const Options& options = problem.options;
  const int floats = plan.group_rows * plan.chunk_columns;
  TileLayout layout;
  layout.size = floats;
  const auto append = [&](int size) { return (layout.size += size) - size; };
  if (op.inputs > 1) layout.second = append(floats);
  if (plan.has_options) {
    const bool has_slopes = op.uses_slope && problem.rows.phase != Phase::kSummarise;
    if (has_slopes) layout.slope = append(floats);
    if (has_slopes && op.logit_inputs > 1) layout.second_slope = append(floats);
    if (op.uses_lever && plan.reports) layout.lever = append(floats);
    if (op.takes_labels && options.where.data) layout.unmasked = append(floats);
    if (layout.slope || layout.lever || options.masks() || options.fill.data ||
        needs_general_kernels(plan)) {
      layout.counts = layout.keep = append(floats);
    }
    if (options.fill.data) layout.counts = append(floats);
  }
  layout.reference = append(round_up(plan.group_rows, lanes));
  return layout;
}

// Streamed stores must be aligned, and are fast only when they fill cache lines. Along rows the
// kernel finds the aligned places itself. An output over an input has its lines in cache anyway.
bool should_stream(const Rows& rows, const Plan& plan) {
  const auto suits = [&](const Array& output) {
    const int64_t size = size_of(output.dtype);
    const uintptr_t address = reinterpret_cast<uintptr_t>(output.data);
    if (!output.data) return true;
    if (output.data == rows.inputs[0].data || output.data == rows.inputs[1].data) return false;
    if (rows.count() * rows.width * size < kMinStreamedBytes) return false;
    if (plan.schedule != Schedule::kColumns) return plan.untiled && address % size == 0;
    return (address | rows.inner * size | plan.group_rows * size) % kCacheLine == 0;
  };
  return rows.phase != Phase::kSummarise &&
         std::all_of(rows.outputs, rows.outputs + kMaxArrays, suits);
}

// A pack, which is two vectors in bfloat16, must fit in each run of neighbouring entries.
bool is_untiled(const Problem& problem, const Plan& plan, int lanes) {
  const Rows& rows = problem.rows;
  const DType dtype = rows.inputs[0].dtype;
  const int pack = dtype == DType::kBFloat16 ? 2 * lanes : lanes;
  return can_be_untiled(plan.op) && rows.phase == Phase::kWhole && !problem.options.any() &&
         !plan.has_given && !plan.reports && (rows.inner == 1 ? rows.width : rows.inner) >= pack &&
         all_arrays(rows, [&](const Array& array) {
           return is_dense(array, rows) && array.dtype == dtype;
         });
}

Plan plan_untiled(const Rows& rows, Plan plan, int lanes) {
  plan.untiled = true;
  if (rows.inner == 1) {
    plan.group_rows = 1;
    plan.groups = rows.outer;
    plan.chunk_columns = 2 * kAdditionsPerChunk * lanes;
  } else {
    plan.schedule = Schedule::kColumns;
    plan.group_rows = std::min<int64_t>(round_up<int64_t>(rows.inner, 2 * lanes), kMaxGroupRows);
    plan.groups = rows.outer * ceil_div<int64_t>(rows.inner, plan.group_rows);
    plan.chunk_columns = kAdditionsPerChunk;
  }
  plan.chunks = std::max<int64_t>(rows.width / plan.chunk_columns, 1);
  plan.branch_chunks = chunks_per_branch(plan.chunks);
  plan.resident = rows.width * plan.group_rows <= kCachedEntries;
  plan.streams = should_stream(rows, plan);
  return plan;
}

bool can_be_direct(const Rows& rows, const Plan& plan) {
  const DType dtype = rows.inputs[0].dtype;
  return plan.schedule == Schedule::kRows && !plan.has_options &&
         (dtype == DType::kFloat32 || kernels_for(plan.op, plan.summarises) == Kernels::kAll) &&
         all_arrays(rows, [&](const Array& array) {
           return array.column_stride == 1 && array.dtype == dtype;
         });
}

}  // namespace

Plan plan_rows(const Problem& problem, int lanes) {
  const Rows& rows = problem.rows;
  Plan plan;
  plan.op = facts_of(rows.op);
  plan.has_given = !plan.op.row_data_is_option || rows.given.any();
  plan.reports = rows.phase != Phase::kFinish && rows.summary.any();
  plan.summarises = plan.reports || (rows.phase == Phase::kWhole && plan.op.is_two_step);
  plan.finishes_last = rows.phase != Phase::kSummarise && (plan.op.is_two_step || !plan.summarises);
  if (is_untiled(problem, plan, lanes)) return plan_untiled(rows, plan, lanes);

  plan.schedule = choose_schedule(rows, lanes);
  plan.has_options =
      problem.options.any() || problem.options.fill.data || needs_general_kernels(plan);
  cut_into_tiles(rows, lanes, plan);
  plan.layout = lay_out_tile(problem, plan, lanes);
  plan.resident =
      plan.summarises && plan.finishes_last && plan.chunks <= kPoolFloats / plan.layout.size;
  plan.direct = can_be_direct(rows, plan);
  plan.streams = should_stream(rows, plan);
  return plan;
}

}  // namespace jax_softmax::cpu
