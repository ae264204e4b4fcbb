// Cuts a problem into tiles: pieces of a few rows that fit in the L1 cache as float32.
//
// A group of rows is the unit of work. Its columns are cut into chunks, and each chunk is a tile.
#pragma once

#include <cstdint>

#include "core/ops.h"
#include "core/problem.h"

namespace jax_softmax::cpu {

inline constexpr int kTileFloats = 4096;
inline constexpr int kMaxGroupRows = 512;
// A thread's room for tiles: 163840 entries, a large vocabulary, and their chunks' maxima.
inline constexpr int kPoolFloats = 166 * 1024;
// So many entries of each untiled input stay in L2 between the passes.
inline constexpr int kCachedEntries = 64 * 1024;
// A group with more rows than this has only one chunk.
inline constexpr int kMaxChunkedRows = 128;

enum class Schedule : int32_t {
  kRows,         // Vectors run along a row,
  kInterleaved,  // also after a transposition that pulls a few interleaved rows apart.
  kColumns,      // Each lane has its own row, as neighbours on the inner axis lie in memory,
  kNarrow,       // or after a transposition of many short rows.
};

JS_INLINE constexpr bool has_row_per_lane(Schedule schedule) {
  return schedule == Schedule::kColumns || schedule == Schedule::kNarrow;
}

// Where each of a tile's arrays starts, in floats. The values come first. 0 means absent.
struct TileLayout {
  int second = 0;
  int keep = 0, counts = 0;  // The same array, unless there is a fill.
  // A tile with any of these also says what is kept.
  int slope = 0, second_slope = 0, lever = 0, unmasked = 0;
  int reference = 0;  // One for each row: the maximum that its weights are relative to.
  int size = 0;
};

struct Range {
  int64_t begin, end;

  JS_INLINE int64_t size() const { return end - begin; }
  // One of `count` nearly equal pieces.
  JS_INLINE Range piece(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

struct Plan {
  OpFacts op;
  Schedule schedule = Schedule::kRows;
  int group_rows = 0;
  int chunk_columns = 0;
  int64_t groups = 0;
  int64_t chunks = 0;
  // Chunks' summaries merge in a binary tree. A branch is a subtree that a thread can take.
  int64_t branch_chunks = 1;
  TileLayout layout;
  // Tiles go through simd/options.cc, as they must in any call that has only general kernels.
  bool has_options = false;
  bool has_given = false;  // The op reads its row operands.
  // A group's steps. A one-step op that takes sums finishes each tile right after its summary.
  bool summarises = false, reports = false, finishes_last = false;
  // A group stays in the pool, or in cache, so each entry is read and exponentiated once.
  bool resident = false;
  // Rows are contiguous, of one dtype and without options, so they need no float32 copy.
  bool direct = false;
  // For simd/untiled.cc. Its last chunk also takes the columns left over.
  bool untiled = false;
  // The result is written past the caches.
  bool streams = false;

  JS_INLINE int64_t branches() const { return ceil_div(chunks, branch_chunks); }
  JS_INLINE Range chunks_of(int64_t branch) const {
    const int64_t end = (branch + 1) * branch_chunks;
    return {branch * branch_chunks, end < chunks ? end : chunks};
  }
};

JS_INLINE bool is_dense(const Array& array, const Rows& rows) {
  return array.column_stride == rows.inner && array.outer_stride == rows.width * rows.inner;
}

// Every op has general kernels, for tiles with a mask. The others cost build time, so go by need.
enum class Kernels {
  kGeneral,
  kFloat32Rows,  // Also for float32 rows with no mask, in memory or in a tile.
  kFloat32,      // Also for a row per lane with no mask.
  kAll,          // Also for 16-bit rows in memory.
};

JS_INLINE constexpr bool can_be_untiled(const OpFacts& op) {
  return op.is_two_step && op.logit_inputs == 0 && op.inputs == 2 && op.outputs == 1;
}

// Only the gradient of an option needs the lever of a two-step op, or the sums of a one-step op.
// Ops that weigh two rows against each other have so much arithmetic that a copy adds little.
JS_INLINE constexpr Kernels kernels_for(const OpFacts& op, bool summarises) {
  if (can_be_untiled(op)) return Kernels::kFloat32;
  if (op.is_two_step) return op.uses_lever ? Kernels::kGeneral : Kernels::kAll;
  if (op.outputs > 0 && summarises) return Kernels::kGeneral;
  return op.outputs > 0 && op.inputs == 1 ? Kernels::kAll : Kernels::kFloat32Rows;
}

// For a problem with no empty dimension, and vectors of `lanes` floats.
Plan plan_rows(const Problem& problem, int lanes);

}  // namespace jax_softmax::cpu
