// What all the planners know about a call. Sizes in bytes count every input.
#pragma once

#include "cuda/plan/geometry.h"
#include "cuda/plan/thresholds.h"

namespace jax_softmax::cuda {

inline constexpr char kNeedsLastAxis[] =
    "this schedule needs the last axis, contiguous and aligned";

inline constexpr char kTooWide[] = "the rows are too wide for this schedule";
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
  static constexpr Thresholds limits{};

  const Rows& rows;
  const Options& options;
  DeviceFacts device;
  OpFacts op;
  int size;               // Of an entry of the first input, in bytes.
  int entry_bytes = 0;    // Of an entry of every input.
  int pack;               // 8 entries if all are 16-bit and an instance can take them, or else 4.
  int64_t scratch_words;  // For each row.
  Variant variant;        // The simplest that can run it.
  bool is_dense = true;
  bool is_packable = true;  // Rows are contiguous, and equally aligned in all arrays.

  // What `in` chooses between: the simplest typed variant that can run it, if any, and the simplest
  // that is plain or not typed.
  struct Instance {
    Variant variant;
    int pack;
  };
  std::optional<Instance> typed;
  Instance otherwise;

  Call(const Problem& problem, const Request& request, const DeviceFacts& facts);

  // The same call, with the variant and pack of the best instance that is compiled.
  Call in(Family family) const;
  Call as_untyped() const;
  Call as_general() const;
  bool is_bare() const {
    return serves(Family::kBare, op) && wants_holding() &&
           in(Family::kBare).variant == Variant::kPlain;
  }
  Plan start(Schedule schedule, const char* reason) const;

  // Its outputs wait for its summary, so only a schedule that holds a row reads it once.
  bool wants_holding() const { return op.is_two_step && rows.phase == Phase::kWhole; }
  bool can_hold() const { return wants_holding() && variant != Variant::kGeneral; }
  bool reads_whole_rows() const { return !options.lengths.data && !options.starts.data; }
  bool has_contiguous_rows() const { return is_packable && rows.inner == 1; }

  // Of rows along the last axis.
  int64_t row_packs() const { return std::max<int64_t>(rows.width / pack, 1); }
  int64_t bytes_of(int64_t packs) const { return packs * pack * entry_bytes; }
  int64_t row_bytes() const { return bytes_of(row_packs()); }
  int64_t part_packs(int64_t parts) const { return packs_in_part(row_packs(), parts); }
  // Some rows start or end within a pack.
  bool is_ragged() const {
    return rows.width % pack || (rows.outer > 1 && rows.inputs[0].outer_stride % pack);
  }
  // Even the largest clusters would leave half the GPU idle.
  bool has_very_few_rows() const {
    return rows.outer * kLargestCluster * 2 <= device.multiprocessors;
  }

  // The granule: as near to a 128-byte line as leaves each lane at most one loose entry, and at
  // least one pack.
  int granule_for(int lanes) const {
    return std::clamp<int>(floor_power_of_two(lanes / 2), pack, kLineBytes / size);
  }

  // The shared memory that a block needs to hold that many packs. With masks, each has a byte for
  // its mask, and each thread up to a word more.
  int64_t staged_bytes(int64_t packs) const {
    const int64_t masks = packs + max_staged_threads(variant) * 4;
    return bytes_of(packs) + (has_masks(variant) ? masks : 0);
  }
  // What each block may use if a multiprocessor is to hold that many.
  int shared_bytes_for(int blocks) const;

  // How many blocks may share a row under `schedule`.
  int64_t most_parts(Schedule schedule) const;

  // The number of parts nearest to `wanted` that `schedule` can run, or 0 if it cannot share a row.
  int parts_near(int64_t wanted, Schedule schedule) const;

  // For Plan::ahead: that many blocks, in whole rows. 0 if the rows are not read whole.
  int prefetch_distance(const Plan& plan, int blocks) const;
  // The same for blocks that keep their parts in shared memory.
  int staged_prefetch_distance(const Plan& plan) const;
};

// Each returns a refusal where its schedule cannot run. Those that hold a row take the call in
// their own family.
Plan plan_span(const Call& call);
Plan plan_warp(const Call& call);
Plan plan_block(const Call& call);
Plan plan_block_cluster(const Call& call);
Plan plan_staged(const Call& call, Schedule schedule);
Plan plan_split(const Call& call);
Plan plan_stream(const Call& call, Schedule schedule);
Plan plan_columns(const Call& call, Schedule schedule);

// Each chooses among its schedules. The first three refuse rows that suit none.
Plan choose_span(const Call& call);
Plan choose_in_registers(const Call& call);
Plan choose_in_shared_memory(const Call& call);
Plan choose_streaming(const Call& call);
Plan choose_for_other_axis(const Call& call);

}  // namespace jax_softmax::cuda
