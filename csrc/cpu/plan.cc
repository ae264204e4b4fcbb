#include "cpu/plan.h"

#include <algorithm>

#include "core/ops.h"

namespace jax_softmax::cpu {
namespace {

constexpr int kMaxBranches = 32;
// Wider rows fill enough vectors to do without a transposition.
constexpr int kMaxNarrowWidth = 32;
// For each float32 sum of the plain gradient. Longer runs would let rounding errors pile up.
constexpr int kAdditionsPerChunk = 32;
// A smaller result is left in cache for whatever reads it next.
constexpr int64_t kMinStreamedBytes = 4 << 20;
constexpr int kCacheLine = 64;

template <class Predicate>
bool all_arrays(const Rows& rows, Predicate holds) {
  return holds(rows.values) && (!rows.cotangent.data || holds(rows.cotangent)) &&
         (!rows.out.data || holds(rows.out));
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

// How many entries to gather from several short rows. Memory sets softmax_grad's pace, and is
// fastest when reads and writes alternate quickly.
int batch_entries(OpKind op) { return op == OpKind::kSoftmaxGrad ? 512 : 2048; }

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
  const int batch = batch_entries(rows.op);
  const int64_t padded_width = round_up<int64_t>(rows.width, lanes);
  switch (plan.schedule) {
    case Schedule::kRows:
      plan.chunk_columns = std::min<int64_t>(padded_width, kTileFloats);
      plan.group_rows = std::clamp(batch / plan.chunk_columns, 1, lanes);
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

TileLayout lay_out_tile(const Problem& problem, const Plan& plan, int lanes) {
  const OpKind op = problem.rows.op;
  const int floats = plan.group_rows * plan.chunk_columns;
  TileLayout layout;
  layout.size = floats;
  const auto append = [&](int size) { return (layout.size += size) - size; };
  if (visit_op(op, [](auto op) { return op.kHasCotangent; })) layout.cotangent = append(floats);
  const bool has_slope = plan.has_options && problem.rows.phase != Phase::kSummarise &&
                         op != OpKind::kSoftmax && op != OpKind::kLogSoftmax;
  if (has_slope) layout.slope = append(floats);
  if (has_slope || problem.options.where.data || problem.options.lengths.data) {
    layout.keep = append(floats);
  }
  layout.reference = append(round_up(plan.group_rows, lanes));
  return layout;
}

// Streamed stores must be aligned, and are fast only when they fill cache lines. Along rows the
// kernel finds the aligned places itself.
bool should_stream(const Rows& rows, const Plan& plan) {
  const int64_t size = size_of(rows.out.dtype);
  if (!rows.out.data || rows.count() * rows.width * size < kMinStreamedBytes) return false;
  const uintptr_t address = reinterpret_cast<uintptr_t>(rows.out.data);
  if (plan.schedule != Schedule::kColumns) return plan.plain_grad && address % size == 0;
  return (address | rows.inner * size | plan.group_rows * size) % kCacheLine == 0;
}

// A pack, which is two vectors in bfloat16, must fit in each run of neighbouring entries.
bool is_plain_grad(const Problem& problem, int lanes) {
  const Rows& rows = problem.rows;
  const int pack = rows.values.dtype == DType::kBFloat16 ? 2 * lanes : lanes;
  return rows.op == OpKind::kSoftmaxGrad && rows.phase == Phase::kWhole && !problem.options.any() &&
         (rows.inner == 1 ? rows.width : rows.inner) >= pack &&
         all_arrays(rows, [&](const Array& array) {
           return is_dense(array, rows) && array.dtype == rows.values.dtype;
         });
}

Plan plan_plain_grad(const Rows& rows, int lanes) {
  Plan plan;
  plan.plain_grad = true;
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

}  // namespace

Plan plan_rows(const Problem& problem, int lanes) {
  if (is_plain_grad(problem, lanes)) return plan_plain_grad(problem.rows, lanes);
  Plan plan;
  plan.schedule = choose_schedule(problem.rows, lanes);
  cut_into_tiles(problem.rows, lanes, plan);
  plan.has_options = problem.options.any();
  plan.layout = lay_out_tile(problem, plan, lanes);
  plan.resident =
      problem.rows.phase == Phase::kWhole && plan.chunks <= kPoolFloats / plan.layout.size;
  plan.direct = plan.schedule == Schedule::kRows && !plan.has_options &&
                all_arrays(problem.rows, [&](const Array& array) {
                  return array.column_stride == 1 && array.dtype == problem.rows.values.dtype;
                });
  plan.streams = should_stream(problem.rows, plan);
  return plan;
}

}  // namespace jax_softmax::cpu
