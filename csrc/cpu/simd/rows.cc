// Takes groups of rows through any op, tile by tile.
#include <cstring>

#include "cpu/instruction_set.h"
#include "cpu/simd/op_kernels.h"
#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

class GroupRun {
 public:
  GroupRun(const Group& group, const OpKernels& kernels)
      : group_(group),
        kernels_(kernels),
        rows_(group.problem.rows),
        plan_(group.plan),
        summary_(group.workspace.summary) {
    if (plan_.has_given) read_table(group.workspace.given, rows_.given, plan_.op.row_operands);
  }

  void run() {
    if (plan_.chunks == 1) return run_one_tile();
    const Range chunks = {0, plan_.chunks};
    if (plan_.summarises) summarise(chunks);
    if (plan_.reports) write_results();
    if (plan_.finishes_last) finish(chunks);
  }

  void summarise_branch(const Branch& branch) {
    summarise(plan_.chunks_of(branch.index));
    std::memcpy(branch.summaries + branch.index * branch.summary_floats, summary_, bytes());
  }

  void finish_branch(const Branch& branch) {
    if (!plan_.finishes_last && branch.index > 0) return;
    if (plan_.summarises) {
      merge_tree({0, plan_.branches()}, summary_, 0, [&](int64_t index, float* summary) {
        std::memcpy(summary, branch.summaries + index * branch.summary_floats, bytes());
      });
    }
    if (plan_.reports && branch.index == 0) write_results();
    if (plan_.finishes_last) finish(plan_.chunks_of(branch.index));
  }

 private:
  size_t bytes() const { return plan_.op.fields * group_.padded_places() * sizeof(float); }

  Tile tile_of(int64_t chunk) const {
    return Tile(group_, chunk,
                group_.workspace.pool + (plan_.resident ? chunk * plan_.layout.size : 0));
  }

  // Such groups are small and many, so making the tile only once counts.
  void run_one_tile() {
    const Tile tile = tile_of(0);
    tile.read();
    plan_.summarises ? kernels_.summarise(tile, summary_) : read_summary();
    if (plan_.reports) write_results();
    if (rows_.phase == Phase::kSummarise) return;
    kernels_.finish(tile, summary_);
    tile.write();
  }

  // Merges by pairs, so that rounding grows only with the logarithm of the width. Splitting at
  // powers of two makes a tree of branches equal to the tree of their chunks.
  template <class SummariseLeaf>
  JS_NOINLINE void merge_tree(Range leaves, float* summary, int depth, SummariseLeaf leaf) {
    if (leaves.size() == 1) return leaf(leaves.begin, summary);
    int64_t half = 1;
    while (2 * half < leaves.size()) half *= 2;
    float* const second = group_.workspace.subtrees[depth];
    merge_tree({leaves.begin, leaves.begin + half}, summary, depth, leaf);
    merge_tree({leaves.begin + half, leaves.end}, second, depth + 1, leaf);
    kernels_.merge(group_, summary, second);
  }

  void summarise(Range chunks) {
    merge_tree(chunks, summary_, 0,
               [&](int64_t chunk, float* summary) { summarise_chunk(chunk, summary); });
  }

  JS_NOINLINE void summarise_chunk(int64_t chunk, float* summary) {
    const Tile tile = tile_of(chunk);
    tile.read();
    kernels_.summarise(tile, summary);
    if (rows_.phase != Phase::kWhole || plan_.finishes_last) return;
    kernels_.finish(tile, summary);
    tile.write();
  }

  void finish(Range chunks) {
    if (!plan_.summarises) read_summary();
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      const Tile tile = tile_of(chunk);
      if (!plan_.resident) tile.read();
      kernels_.finish(tile, summary_);
      tile.write();
    }
  }

  void read_summary() { read_table(summary_, rows_.summary, plan_.op.finish_fields); }

  void read_table(float* table, const RowValues& values, int count) const {
    const int pitch = group_.padded_places();
    for (int i = 0; i < count; ++i) {
      float* const line = group_.line(table, i);
      const float* const from = values.data[i];
      for (int place = 0; place < pitch; place += kLanes) {
        store(line + place, splat(values.fallback[i]));
      }
      if (!from) continue;
      if (group_.has_rows_in_order()) {
        copy_line(line, from + group_.first_row(), group_.row_count());
      } else {
        group_.for_each_row([&](int place, int64_t row) { line[place] = from[row]; });
      }
    }
  }

  void write_results() const {
    float* const results = group_.workspace.results;
    kernels_.report(group_, summary_, results);
    for (int i = 0; i < plan_.op.results; ++i) {
      const float* const line = group_.line(results, i);
      float* const to = rows_.summary.data[i];
      if (!to) continue;
      if (group_.has_rows_in_order()) {
        copy_line(to + group_.first_row(), line, group_.row_count());
      } else {
        group_.for_each_row([&](int place, int64_t row) { to[row] = line[place]; });
      }
    }
  }

  const Group& group_;
  const OpKernels& kernels_;
  const Rows& rows_;
  const Plan& plan_;
  float* const summary_;
};

template <class Visit>
void for_each_group(const Problem& problem, const Plan& plan, Workspace& workspace, Range groups,
                    Visit visit) {
  const OpKernels kernels = kernels_of(problem.rows.op);
  for (int64_t index = groups.begin; index < groups.end; ++index) {
    visit(GroupRun(Group(problem, plan, workspace, index), kernels));
  }
  if (plan.streams) finish_streaming();
}

void run_groups(const Problem& problem, const Plan& plan, Workspace& workspace, Range groups) {
  for_each_group(problem, plan, workspace, groups, [](GroupRun&& group) { group.run(); });
}

void summarise_branch(const Problem& problem, const Plan& plan, Workspace& workspace,
                      const Branch& branch) {
  for_each_group(problem, plan, workspace, {branch.group, branch.group + 1},
                 [&](GroupRun&& group) { group.summarise_branch(branch); });
}

void finish_branch(const Problem& problem, const Plan& plan, Workspace& workspace,
                   const Branch& branch) {
  for_each_group(problem, plan, workspace, {branch.group, branch.group + 1},
                 [&](GroupRun&& group) { group.finish_branch(branch); });
}

}  // namespace

extern const RowKernels kRowKernels = {kLanes, run_groups, summarise_branch, finish_branch};

}  // namespace jax_softmax::cpu::JS_ISA
