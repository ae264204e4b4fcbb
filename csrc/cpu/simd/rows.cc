// Takes groups of rows through an op, tile by tile.
#include <cstring>

#include "core/ops.h"
#include "cpu/instruction_set.h"
#include "cpu/simd/passes.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/views.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

constexpr int kMaxGroupVectors = kMaxGroupRows / kLanes;

// Lets core/ops.h read and write one row's summary.
struct OneLane {
  using Float = float;
  static JS_INLINE float splat(float value) { return value; }
};

template <class Op>
class GroupRun {
 public:
  GroupRun(const Problem& problem, const Plan& plan, int64_t group, float* pool)
      : rows_(problem.rows),
        plan_(plan),
        group_(problem, plan, group),
        vectors_(ceil_div(group_.places(), kLanes)),
        pool_(pool) {}

  void run() {
    const Range chunks = {0, plan_.chunks};
    if (rows_.phase != Phase::kFinish) summarise(chunks);
    conclude(chunks);
  }

  void summarise_branch(const Branch& branch) {
    summarise(plan_.chunks_of(branch.index));
    std::memcpy(branch.summaries + branch.index * branch.summary_floats, summaries_, bytes());
  }

  void finish_branch(const Branch& branch) {
    if (rows_.phase == Phase::kSummarise && branch.index > 0) return;
    if (rows_.phase != Phase::kFinish) {
      merge_tree({0, plan_.branches()}, summaries_, [&](int64_t index, Summaries* result) {
        std::memcpy(result, branch.summaries + index * branch.summary_floats, bytes());
      });
    }
    conclude(plan_.chunks_of(branch.index));
  }

 private:
  using M = VectorMath;
  using Summaries = Summary<M, Op::kFields>;

  size_t bytes() const { return vectors_ * sizeof(Summaries); }

  Tile tile_of(int64_t chunk) const {
    return Tile(group_, chunk, pool_ + (plan_.resident ? chunk * plan_.layout.size : 0));
  }

  template <class Visit>
  static void visit_passes(const Tile& tile, bool will_write, Visit visit) {
    visit_view(tile, [&](auto view) {
      visit(Passes<Op, typename decltype(view)::Type>(tile, will_write));
    });
  }

  // Merges by pairs, so that rounding grows only with the logarithm of the width. Splitting at
  // powers of two makes a tree of branches equal to the tree of their chunks.
  template <class SummariseLeaf>
  JS_NOINLINE void merge_tree(Range leaves, Summaries* result, SummariseLeaf leaf) {
    if (leaves.size() == 1) return leaf(leaves.begin, result);
    int64_t half = 1;
    while (2 * half < leaves.size()) half *= 2;
    Summaries second[kMaxChunkedRows / kLanes];
    merge_tree({leaves.begin, leaves.begin + half}, result, leaf);
    merge_tree({leaves.begin + half, leaves.end}, second, leaf);
    for (int v = 0; v < vectors_; ++v) result[v].merge(second[v]);
  }

  void summarise(Range chunks) {
    merge_tree(chunks, summaries_,
               [&](int64_t chunk, Summaries* result) { summarise_chunk(chunk, result); });
  }

  JS_NOINLINE void summarise_chunk(int64_t chunk, Summaries* result) {
    const Tile tile = tile_of(chunk);
    tile.read();
    visit_passes(tile, plan_.resident, [&](const auto& passes) { passes.summarise(result); });
  }

  void conclude(Range chunks) {
    if (rows_.phase == Phase::kSummarise) return write_summaries();
    if (rows_.phase == Phase::kFinish) read_summaries();
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      const Tile tile = tile_of(chunk);
      if (!plan_.resident) tile.read();
      visit_passes(tile, true, [&](const auto& passes) {
        if (plan_.resident) return passes.template finish<true>(summaries_, loss_cotangents_);
        passes.template finish<false>(summaries_, loss_cotangents_);
      });
      tile.write();
    }
  }

  void write_summaries() const {
    group_.for_each_row([&](int place, int64_t row) {
      const Summaries& all = summaries_[place / kLanes];
      const int lane = place % kLanes;
      const Summary<OneLane, Op::kFields> one = {all.max[lane], all.exp_sum[lane], all.total[lane],
                                                 all.picked[lane]};
      write_summary(rows_.summary, row, one);
    });
  }

  void read_summaries() {
    for (int v = 0; v < vectors_; ++v) {
      summaries_[v] = Summaries::empty();
      loss_cotangents_[v] = {splat(0), splat(0), splat(0)};
    }
    group_.for_each_row([&](int place, int64_t row) {
      const int v = place / kLanes, lane = place % kLanes;
      const auto summary = read_summary<OneLane, Op::kFields>(rows_.summary, row);
      summaries_[v].max[lane] = summary.max;
      summaries_[v].exp_sum[lane] = summary.exp_sum;
      summaries_[v].total[lane] = summary.total;
      const auto cotangents =
          read_loss_cotangents<OneLane, Op::kFields>(rows_.loss_cotangents, row);
      loss_cotangents_[v].log_sum[lane] = cotangents.log_sum;
      loss_cotangents_[v].total[lane] = cotangents.total;
      loss_cotangents_[v].picked[lane] = cotangents.picked;
    });
  }

  const Rows& rows_;
  const Plan& plan_;
  const Group group_;
  const int vectors_;
  float* const pool_;
  Summaries summaries_[kMaxGroupVectors];
  LossCotangents<M> loss_cotangents_[kMaxGroupVectors];
};

template <class Visit>
void for_each_group(const Problem& problem, const Plan& plan, Range groups, Visit visit) {
  alignas(Floats) float pool[kPoolFloats];
  visit_op(problem.rows.op, [&](auto op) {
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      visit(GroupRun<decltype(op)>(problem, plan, group, pool));
    }
  });
  if (plan.streams) finish_streaming();
}

void run_groups(const Problem& problem, const Plan& plan, Range groups) {
  for_each_group(problem, plan, groups, [](auto&& group) { group.run(); });
}

void summarise_branch(const Problem& problem, const Plan& plan, const Branch& branch) {
  for_each_group(problem, plan, {branch.group, branch.group + 1},
                 [&](auto&& group) { group.summarise_branch(branch); });
}

void finish_branch(const Problem& problem, const Plan& plan, const Branch& branch) {
  for_each_group(problem, plan, {branch.group, branch.group + 1},
                 [&](auto&& group) { group.finish_branch(branch); });
}

}  // namespace

extern const RowKernels kRowKernels = {kLanes, sizeof(Summary<OneLane, 0>) / sizeof(float),
                                       run_groups, summarise_branch, finish_branch};

}  // namespace jax_softmax::cpu::JS_ISA
