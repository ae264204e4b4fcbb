// The sizes that follow from a plan. The planner weighs them and the kernels use them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cuda/plan/instances.h"

namespace jax_softmax::cuda {

// Where the parts of a row merge their summaries within a launch.
enum class Meeting : int32_t { kNone, kCluster, kScratch };

inline bool is_clustered(Schedule schedule) {
  return schedule == Schedule::kBlockCluster || schedule == Schedule::kCluster ||
         schedule == Schedule::kStreamCluster || schedule == Schedule::kColumnsCluster;
}

inline Meeting meeting_of(const Rows& rows, const Plan& plan) {
  if (rows.phase == Phase::kFinish) return Meeting::kNone;
  if (plan.schedule == Schedule::kSplit) return Meeting::kScratch;
  return is_clustered(plan.schedule) ? Meeting::kCluster : Meeting::kNone;
}

// Where a block's copy of each array starts in its shared memory, in bytes. An output takes the
// place of the input of the same number if their entries are of one size.
struct SharedArrays {
  int inputs[kMaxArrays] = {}, outputs[kMaxArrays] = {};
  int bytes = 0;

  SharedArrays() = default;
  SharedArrays(const Rows& rows, int entries, bool has_outputs) {
    const auto allot = [&](const Array& array) {
      return std::exchange(bytes, bytes + round_up(entries * size_of(array.dtype), kPackBytes));
    };
    for (int i = 0; i < kMaxArrays; ++i) {
      if (rows.inputs[i].data) inputs[i] = outputs[i] = allot(rows.inputs[i]);
    }
    for (int i = 0; has_outputs && i < kMaxArrays; ++i) {
      const Array &input = rows.inputs[i], &output = rows.outputs[i];
      const bool fits = input.data && size_of(input.dtype) == size_of(output.dtype);
      if (output.data && !fits) outputs[i] = allot(output);
    }
  }
};

// The parts of a contiguous row start on 128-byte lines.
inline int64_t packs_in_part(int64_t packs, int64_t parts) {
  return round_up<int64_t>(ceil_div(packs, parts), kLineBytes / kPackBytes);
}

// How a contiguous row is cut into parts.
struct PartGeometry {
  int64_t part_packs;
  int granule;

  // A split part is what its block holds, and the row may go on after the last.
  PartGeometry(const Rows& rows, const Plan& plan)
      : part_packs(plan.held_packs
                       ? plan.held_packs
                       : packs_in_part(std::max<int64_t>(rows.width / plan.pack, 1), plan.parts)),
        granule(plan.granule) {}
};

}  // namespace jax_softmax::cuda
