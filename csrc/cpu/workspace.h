// A thread's working memory. It lies on the heap, because a caller's stack may be small.
#pragma once

#include "cpu/plan.h"

namespace jax_softmax::cpu {

// Only the pages that a call touches take up memory.
struct alignas(64) Workspace {
  static constexpr int kTableFloats = kMaxRowValues * kMaxGroupRows;
  static constexpr int kMaxTreeDepth = 64;
  static constexpr int kMaxLanes = 16;

  // Tables of a group's rows: see Group::line.
  float given[kTableFloats], summary[kTableFloats], results[kTableFloats];
  float unfolded[kMaxRowValues * kMaxLanes * kMaxLanes];  // A vector for each field of each row.
  // One tile's part of each option.
  float where[kTileFloats], scale[kTileFloats], bias_or_logits[kTileFloats];
  float records[kTileFloats + 2 * kMaxLanes];  // For a transposition.
  float pool[kPoolFloats];                     // Tiles.
  float subtrees[kMaxTreeDepth][kMaxRowValues * kMaxChunkedRows];
};

}  // namespace jax_softmax::cpu
