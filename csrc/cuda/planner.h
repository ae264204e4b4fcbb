// What the planners of rows and of columns both know about a call.
#pragma once

#include "cuda/geometry.h"

namespace jax_softmax::cuda {

inline constexpr int kKB = 1024;
inline constexpr int kWarpThreads = 32;
// Registers allow every kernel that splits rows this many threads on a multiprocessor.
inline constexpr int kSureResidentThreads = 512;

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
  int64_t most_scratch_parts;
  Variant variant;
  bool dense = true;
  bool packable = true;  // Rows are contiguous, and equally aligned in all arrays.

  Call(const Problem& problem, const Request& request, const DeviceFacts& facts);

  Plan start(Schedule schedule, int pack_entries, const char* reason) const;

  // What each block may use if a multiprocessor is to hold that many.
  int shared_bytes_for(int blocks) const;

  // How many blocks may share a row under `plan.schedule`, where a multiprocessor holds `blocks`.
  int64_t most_parts(const Plan& plan, int blocks) const;
};

// Each returns a refusal where its schedule cannot run.
Plan plan_online(const Call& call, int threads, const char* reason);
Plan plan_span(const Call& call);
Plan plan_held(const Call& call, Schedule schedule);
Plan plan_staged(const Call& call, Schedule schedule);
Plan plan_columns(const Call& call, Schedule schedule);

Plan plan_last_axis(const Call& call);
Plan plan_other_axis(const Call& call);

}  // namespace jax_softmax::cuda
