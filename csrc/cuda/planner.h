// What the planners of rows and of columns both know about a call.
#pragma once

#include "cuda/geometry.h"

namespace jax_softmax::cuda {

inline constexpr int kKB = 1024;
// Of input, for each block that shares a row. Five or more blocks then fit a multiprocessor of
// Hopper, and some are loading while others compute.
inline constexpr int kPartBytes = 40 * kKB;
// A cluster whose parts are larger idles memory for longer than other schedules do.
inline constexpr int kLargestClusterPart = 136 * kKB;
// Below this a part saves less time than meeting the others costs.
inline constexpr int kSmallestPart = 8 * kKB;
// For work that streams through shared memory.
inline constexpr int kRoundBytes = 32 * kKB;

inline constexpr char kNeedsSharing[] =
    "this schedule needs clusters, or scratch, that this call does not have";

inline int64_t ceil_power_of_two(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

inline int64_t floor_power_of_two(int64_t n) { return ceil_power_of_two(n / 2 + 1); }

inline Plan refusal(const char* why) {
  Plan plan;
  plan.refusal = why;
  return plan;
}

struct Call {
  const Rows& rows;
  DeviceFacts device;
  int inputs;
  int size;  // Of a value, in bytes.
  int pack;
  int64_t scratch_summaries;  // That fit a row's scratch.
  Variant variant;
  bool has_lengths;
  bool dense = true;
  bool packable = true;  // Rows are contiguous, and equally aligned in all arrays.

  Call(const Problem& problem, const Request& request, const DeviceFacts& facts);

  Plan start(Schedule schedule, int pack_entries, const char* reason) const;

  // What each block may use if a multiprocessor is to hold that many.
  int shared_bytes_for(int blocks) const;

  // How many blocks may share a row under `schedule`.
  int64_t most_parts(Schedule schedule) const;

  // For Plan::ahead, once the rest of the plan is set.
  int prefetch_distance(const Plan& plan) const;
};

// Each returns a refusal where its schedule cannot run.
Plan plan_online(const Call& call, int threads, const char* reason);
Plan plan_span(const Call& call);
Plan plan_held(const Call& call, Schedule schedule);
Plan plan_block_cluster(const Call& call);
Plan plan_staged(const Call& call, Schedule schedule);
Plan plan_columns(const Call& call, Schedule schedule);

Plan plan_last_axis(const Call& call);
Plan plan_other_axis(const Call& call);

}  // namespace jax_softmax::cuda
