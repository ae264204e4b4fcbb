// Chooses a schedule and its launch shape from the problem and the device's facts.
// Pure C++: it needs no CUDA, so `explain` and the tests can ask about any GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/merge.h"
#include "core/problem.h"

namespace jax_softmax::cuda {

// The defaults describe an H100.
struct DeviceFacts {
  int multiprocessors = 132;
  int threads_per_multiprocessor = 2048;
  int shared_bytes_per_multiprocessor = 228 * 1024;
  int shared_bytes_per_block = 227 * 1024;
  int max_cluster_blocks = 16;  // 1 on a GPU without clusters.
  int architecture = 90;
  int built_architecture = 90;  // Of the code that this GPU runs.
};

enum class Schedule : int32_t {
  kOnline,  // The plain blockwise online kernel: a row a block, any strides.
  kSpan,    // A block copies many narrow rows through shared memory.

  // These hold a contiguous row between its summary and its outputs.
  kWarp,          // One or several rows a warp, in registers.
  kBlock,         // A row a block, in registers.
  kBlockCluster,  // A row a cluster of blocks, in registers.
  kStaged,        // A row a block, in shared memory.
  kCluster,       // A row a cluster, in shared memory.
  kSplit,         // A row over many blocks, which keep what fits and meet in scratch memory.

  // These pass over a contiguous row, and keep nothing.
  kStream,         // A row for part of a warp, up to a block,
  kStreamCluster,  // a cluster,
  kTwoPass,        // or many blocks, whose summaries a later launch merges.

  // These are for an axis other than the last.
  kColumns,         // A tile of neighbouring rows a block,
  kColumnsCluster,  // a cluster,
  kColumnsTwoPass,  // or many blocks, as in kTwoPass.
};

inline constexpr std::string_view kScheduleNames[] = {"online",
                                                      "span",
                                                      "warp",
                                                      "block",
                                                      "block_cluster",
                                                      "staged",
                                                      "cluster",
                                                      "split",
                                                      "stream",
                                                      "stream_cluster",
                                                      "two_pass",
                                                      "columns",
                                                      "columns_cluster",
                                                      "columns_two_pass"};

// How much a kernel's instance decides at run time, which costs it instructions and registers.
enum class Variant : int32_t {
  // These are typed: compiled for their dtypes. Their options are TypedOptions.
  kPlain,   // No options.
  kScaled,  // A scale for each row. The next four have that too.
  kTypedMasked,
  kTypedBiased,
  kTypedCapped,
  kTypedCappedMasked,

  // These read their dtypes at run time. Each can do all that those before it in this group can.
  kMasked,   // Any dtypes, masks, row operands, and a scale for each row.
  kBiased,   // A bias that is contiguous along rows.
  kCapped,   // A softcap.
  kGeneral,  // A bias with any stride, and a scale for each entry.
};

inline constexpr std::string_view kVariantNames[] = {
    "plain",  "scaled", "typed_masked", "typed_biased", "typed_capped", "typed_capped_masked",
    "masked", "biased", "capped",       "general"};

JS_INLINE constexpr bool is_typed(Variant variant) { return variant < Variant::kMasked; }

// What the caller adds to the problem.
struct Request {
  int64_t scratch_words_per_row = 0;  // Of 4 bytes. kSplit and the two-pass schedules need some.
  int block_size = 0;                 // If set, kOnline with that many threads.
  std::optional<Schedule> schedule;   // Forces one, for tests.
  bool without_clusters = false;      // Plans as for sm_75 to sm_89, for tests.
  int planned_multiprocessors = 0;    // If set, plans as if there were that many, for tests.
};

struct Plan {
  Schedule schedule = Schedule::kOnline;
  Variant variant = Variant::kPlain;
  int pack = 1;                // Entries that a thread moves at once.
  int threads = 0;             // A block's.
  int lanes = 0;               // Threads side by side: along a row, or across a tile's rows.
  int slots = 0;               // Packs that a thread holds at a time.
  int parts = 1;               // Blocks that share a row.
  int slabs = 0;               // kSpan: how many [width, inner] slabs a block takes.
  int tile_rows = 0;           // kSpan: if set, a block takes only that many rows of one slab.
  int held_packs = 0;          // kSplit: what each part keeps in shared memory.
  bool overlaps = false;       // The columns schedules: tiles overlap, so each writes whole packs.
  int granule = 1;             // A row's packs start at a multiple of this many entries.
  int ahead = 0;               // If set, a block fetches the work this many places on into L2.
  bool fetches_start = false;  // The streaming schedules: the same for a thread's first packs.
  bool takes_tickets = false;  // kSplit: a free block takes the next part, not a fixed one.
  int shared_bytes = 0;
  const char* reason = "";        // One sentence for `explain`.
  const char* refusal = nullptr;  // Set when the forced schedule cannot run this problem.
};

// For a problem with no empty dimension. It compares its pointers, and never follows them.
Plan plan_rows(const Problem& problem, const Request& request, const DeviceFacts& device);

// For the merge. A cell is one pack of the output.
struct MergePlan {
  int pack = 1;
  int cells = 0;    // A block's.
  int groups = 1;   // Threads that share a cell's partitions.
  int slots = 0;    // Partitions that a thread loads at a time.
  int sharers = 1;  // Neighbouring threads, all in one row, that share the weighing of those.
};

MergePlan plan_merge(const MergeProblem& problem, const DeviceFacts& device);
MergePlan plan_merge(const MergeGradProblem& problem, const DeviceFacts& device);

}  // namespace jax_softmax::cuda
