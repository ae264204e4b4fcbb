// For an op that takes no exponentials, on dense arrays of one dtype without options. It has so
// little arithmetic that tiles would cost as much again, so both passes run straight through
// memory.
#include "cpu/instruction_set.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/tables.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

using M = VectorMath;

// The last chunk also takes the columns that are left over.
JS_INLINE Range columns_of(const Plan& plan, int64_t width, Range chunks) {
  return {chunks.begin * plan.chunk_columns,
          chunks.end < plan.chunks ? chunks.end * plan.chunk_columns : width};
}

// A group is one row.
template <class Op, class Format>
class AlongRows {
 public:
  AlongRows(const Rows& rows, const Plan& plan, Workspace& workspace)
      : arrays_(rows), plan_(plan), width_(rows.width), unfolded_(workspace.unfolded) {}

  // Rows follow each other in memory, so a pack may hold the end of one and the start of the next.
  JS_NOINLINE void run(Range rows) const {
    const A arrays = arrays_;
    const int64_t width = width_;
    const bool is_short = plan_.chunks == 1 && width <= kShortRow;
    const int64_t batch = is_short ? clamp<int64_t>(kBatchEntries / width, 4, kLanes) : 1;
    const int64_t ahead = lesser<int64_t>(batch * width, kCachedEntries);
    Finish previous = {};
    for (int64_t first = rows.begin; first < rows.end; first += batch) {
      const int count = lesser(batch, rows.end - first);
      const Finish by_lane =
          is_short ? finish_of_short_rows(first, count) : finish_of(sum_row(first));
      if (first == rows.begin) finish_head(first * width, spread_lane(by_lane, 0));
      const auto finish_rows = [&](bool streams, bool may_be_nan) JS_INLINE_LAMBDA {
        for (int64_t lane = 0, start = first * width; lane < count; ++lane, start += width) {
          const Finish finish = spread_lane(by_lane, lane);
          const int overhang = arrays.misalignment(start);
          if (overhang && start > rows.begin * width) {
            const int64_t at = start - overhang;
            arrays.write(streams, at,
                         arrays.result(at, blend(previous, overhang, finish), may_be_nan));
          }
          finish_aligned(arrays, {start, start + width}, ahead, finish, streams, may_be_nan);
          previous = finish;
        }
      };
      if (!all_lanes((A::is_number(by_lane) | (lane_numbers() >= count)) &
                     A::is_number(previous))) {
        finish_rows(false, true);
      } else {
        plan_.streams ? finish_rows(true, false) : finish_rows(false, false);
      }
    }
    finish_tail(rows.end * width, previous);
  }

  void summarise_branch(const Branch& branch) const {
    const Totals totals = sum_branch(branch.group, branch.index);
    std::memcpy(branch.summaries + branch.index * branch.summary_floats, &totals, sizeof totals);
  }

  void finish_branch(const Branch& branch) const {
    const Finish finish = finish_of(add_up({0, plan_.branches()}, [&](int64_t index) {
      return load<Totals>(branch.summaries + index * branch.summary_floats);
    }));
    const Range entries = entries_of(branch.group, plan_.chunks_of(branch.index));
    finish_head(entries.begin, finish);
    const int64_t ahead = lesser<int64_t>(entries.size(), kCachedEntries);
    finish_aligned(arrays_, entries, ahead, finish, plan_.streams, /*may_be_nan=*/true);
    finish_tail(entries.end, finish);
  }

 private:
  using A = PackedArrays<Op, Format>;
  using P = Pack<Format>;
  using Finish = typename A::Finish;

  // Such rows take turns in batches, which share the folding of their sums.
  static constexpr int kShortRow = 512, kBatchEntries = 1024;

  struct Totals {
    float fields[A::kFields];
  };

  JS_INLINE Range entries_of(int64_t row, Range chunks) const {
    const Range columns = columns_of(plan_, width_, chunks);
    return {row * width_ + columns.begin, row * width_ + columns.end};
  }

  static JS_INLINE Summary<M, Op> sum_by_lane(const A& arrays, int64_t start, int64_t size) {
    typename A::Sums even = {}, odd = {};
    const int64_t paired = size & -(2 * P::kSize), loose = size & (P::kSize - 1);
    if (size & P::kSize) arrays.add(start + paired, even);
    if (loose) arrays.add(start + size - P::kSize, odd, P::kSize - loose);
    for (int64_t at = start; at != start + paired; at += 2 * P::kSize) {
      arrays.add(at, even);
      arrays.add(at + P::kSize, odd);
    }
    for (int v = 0; v < P::kVectors; ++v) even.vectors[v].add_sums(odd.vectors[v]);
    if constexpr (P::kVectors == 2) even.vectors[0].add_sums(even.vectors[1]);
    return even.vectors[0];
  }

  JS_INLINE Totals sum(Range entries) const {
    const Summary<M, Op> sums = sum_by_lane(arrays_, entries.begin, entries.size());
    Totals totals;
    for_each_index<A::kFields>([&](int i)
                                   JS_INLINE_LAMBDA { totals.fields[i] = sum_of_lanes(sums[i]); });
    return totals;
  }

  // With a lane for each row.
  JS_NOINLINE Finish finish_of_short_rows(int64_t first, int count) const {
    const A arrays = arrays_;
    const int64_t width = width_;
    float* const unfolded = unfolded_;
    for (int64_t lane = 0, start = first * width; lane < count; ++lane, start += width) {
      write_table<A::kFields>(unfolded, kLanes * kLanes, lane, sum_by_lane(arrays, start, width));
    }
    Summary<M, Op> rows;
    for (int i = 0; i < A::kFields; ++i) rows[i] = sum_of_each(unfolded + i * kLanes * kLanes);
    return A::finish_of(rows);
  }

  template <class TotalsOf>
  static JS_INLINE Totals add_up(Range parts, TotalsOf totals_of) {
    double sums[A::kFields] = {};
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      const Totals totals = totals_of(part);
      for (int i = 0; i < A::kFields; ++i) sums[i] += totals.fields[i];
    }
    Totals totals;
    for (int i = 0; i < A::kFields; ++i) totals.fields[i] = sums[i];
    return totals;
  }

  JS_NOINLINE Totals sum_branch(int64_t row, int64_t branch) const {
    return add_up(plan_.chunks_of(branch), [&](int64_t chunk) JS_INLINE_LAMBDA {
      return sum(entries_of(row, {chunk, chunk + 1}));
    });
  }

  JS_INLINE Totals sum_row(int64_t row) const {
    if (plan_.chunks == 1) return sum({row * width_, (row + 1) * width_});
    return add_up({0, plan_.branches()}, [&](int64_t branch) { return sum_branch(row, branch); });
  }

  static JS_INLINE Finish finish_of(Totals totals) {
    Summary<M, Op> row;
    for_each_index<A::kFields>([&](int i) JS_INLINE_LAMBDA { row[i] = splat(totals.fields[i]); });
    return A::finish_of(row);
  }

  // `first` for a pack's first `count` entries, and `rest` for the others.
  static JS_INLINE typename A::Finishes blend(const Finish& first, int count, const Finish& rest) {
    typename A::Finishes finishes;
    for_each_index<P::kVectors>([&](int v) JS_INLINE_LAMBDA {
      for_each_index<sizeof(Finish) / sizeof(Floats)>([&](int i) JS_INLINE_LAMBDA {
        reinterpret_cast<Floats*>(&finishes.vectors[v])[i] =
            M::select(P::positions(v) < count, reinterpret_cast<const Floats*>(&first)[i],
                      reinterpret_cast<const Floats*>(&rest)[i]);
      });
    });
    return finishes;
  }

  // The aligned packs that lie wholly within `entries`.
  static JS_INLINE void finish_aligned(const A arrays, Range entries, int64_t ahead,
                                       const Finish& finish, bool streams, bool may_be_nan) {
    const auto finishes = blend(finish, 0, finish);
    int64_t at = entries.begin + (-arrays.misalignment(entries.begin) & (P::kSize - 1));
    const int64_t last = entries.end - P::kSize;
    const auto finish_pack = [&](int64_t at) JS_INLINE_LAMBDA {
      arrays.write(streams, at, arrays.result(at, finishes, may_be_nan));
      // Otherwise memory would idle meanwhile. A float32 result that is not streamed is too quick.
      if (sizeof(ElementOf<Format>) == 2 || streams) arrays.fetch(at + ahead);
    };
    for (; at <= last - P::kSize; at += 2 * P::kSize) {
      finish_pack(at);
      finish_pack(at + P::kSize);
    }
    if (at <= last) finish_pack(at);
  }

  // The entries before the first aligned pack, and those after the last.
  JS_INLINE void finish_head(int64_t begin, const Finish& finish) const {
    const int count = -arrays_.misalignment(begin) & (P::kSize - 1);
    arrays_.finish_part(begin, {0, count}, blend(finish, 0, finish));
  }
  JS_INLINE void finish_tail(int64_t end, const Finish& finish) const {
    const Span part = {P::kSize - arrays_.misalignment(end), P::kSize};
    arrays_.finish_part(end - P::kSize, part, blend(finish, 0, finish));
  }

  const A arrays_;
  const Plan& plan_;
  const int64_t width_;
  float* const unfolded_;
};

// A group is a strip of neighbouring rows with a lane each, which is walked a column at a time.
template <class Op, class Format>
class AcrossRows {
 public:
  AcrossRows(const Rows& rows, const Plan& plan) : arrays_(rows), rows_(rows), plan_(plan) {}

  void run(Range groups) {
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      move_to(group);
      add_up({0, plan_.branches()}, [&](int64_t branch) { sum_branch(branch); });
      finish({0, plan_.chunks});
    }
  }

  void summarise_branch(const Branch& branch) {
    move_to(branch.group);
    sum_branch(branch.index);
    std::memcpy(branch.summaries + branch.index * branch.summary_floats, sums_, bytes());
  }

  void finish_branch(const Branch& branch) {
    move_to(branch.group);
    add_up({0, plan_.branches()}, [&](int64_t index) {
      std::memcpy(static_cast<void*>(sums_), branch.summaries + index * branch.summary_floats,
                  bytes());
    });
    finish(plan_.chunks_of(branch.index));
  }

 private:
  using A = PackedArrays<Op, Format>;
  using P = Pack<Format>;
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  static constexpr int kMaxPacks = kMaxGroupRows / P::kSize;
  // The hardware's prefetcher loses track at the end of each column.
  static constexpr int kColumnsAhead = 4;

  size_t bytes() const { return packs_ * sizeof(typename A::Sums); }

  void move_to(int64_t group) {
    const int64_t strips = plan_.groups / rows_.outer;
    const Range all_packs = {0, ceil_div<int64_t>(rows_.inner, P::kSize)};
    const Range packs = all_packs.piece(group % strips, strips);
    const int64_t first_inner = packs.begin * P::kSize;
    start_ = group / strips * rows_.width * rows_.inner + first_inner;
    packs_ = packs.size();
    last_ = lesser(packs.end * P::kSize, rows_.inner) - P::kSize - first_inner;
  }

  // Calls visit(arrays, the offset of the strip in a column).
  template <class Visit>
  JS_INLINE void for_each_line(Range chunks, Visit visit) {
    const A arrays = arrays_;
    const Range columns = columns_of(plan_, rows_.width, chunks);
    const int64_t inner = rows_.inner, end = start_ + columns.end * inner;
    for (int64_t line = start_ + columns.begin * inner; line < end; line += inner) {
      visit(arrays, line);
    }
  }

  // Sets sums_ to the sum of what set_sums(part) leaves there.
  template <class SetSums>
  void add_up(Range parts, SetSums set_sums) {
    if (parts.size() == 1) return set_sums(parts.begin);
    Doubles totals[kMaxPacks * P::kVectors * A::kFields];
    Floats* const sums = reinterpret_cast<Floats*>(sums_);
    const int count = bytes() / sizeof(Floats);
    std::memset(totals, 0, count * sizeof(Doubles));
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      set_sums(part);
      for (int i = 0; i < count; ++i) totals[i] += __builtin_convertvector(sums[i], Doubles);
    }
    for (int i = 0; i < count; ++i) sums[i] = __builtin_convertvector(totals[i], Floats);
  }

  JS_NOINLINE void sum_branch(int64_t branch) {
    const int64_t ahead = kColumnsAhead * rows_.inner, last = last_, packs = packs_;
    add_up(plan_.chunks_of(branch), [&](int64_t chunk) {
      std::memset(static_cast<void*>(sums_), 0, bytes());
      for_each_line({chunk, chunk + 1}, [&](const A& arrays, int64_t line) JS_INLINE_LAMBDA {
        for (int p = 0; p < packs; ++p) {
          const int64_t at = line + lesser<int64_t>(p * P::kSize, last);
          arrays.fetch(at + ahead);
          arrays.add(at, sums_[p]);
        }
      });
    });
  }

  JS_NOINLINE void finish(Range chunks) {
    const int64_t ahead = kColumnsAhead * rows_.inner, last = last_, packs = packs_;
    const bool streams = plan_.streams;
    typename A::Finishes finishes[kMaxPacks];
    for (int p = 0; p < packs; ++p) {
      for (int v = 0; v < P::kVectors; ++v)
        finishes[p].vectors[v] = A::finish_of(sums_[p].vectors[v]);
    }
    for_each_line(chunks, [&](const A& arrays, int64_t line) JS_INLINE_LAMBDA {
      // First, because the pack before may overlap it and be written over its inputs.
      const auto last_results = arrays.result(line + last, finishes[packs - 1]);
      for (int p = 0; p < packs - 1; ++p) {
        const int64_t at = line + p * P::kSize;
        arrays.fetch(at + ahead);
        arrays.write(streams, at, arrays.result(at, finishes[p]));
      }
      arrays.fetch(line + last + ahead);
      arrays.write(streams, line + last, last_results);
    });
  }

  const A arrays_;
  const Rows& rows_;
  const Plan& plan_;
  int64_t start_ = 0;
  // How many the strip has in a column, and where the last starts. It may move back.
  int packs_ = 0, last_ = 0;
  typename A::Sums sums_[kMaxPacks];
};

template <class Op, class Visit>
void visit_walk_of(Op, const Rows& rows, const Plan& plan, [[maybe_unused]] Workspace& workspace,
                   [[maybe_unused]] Visit visit) {
  if constexpr (can_be_untiled(facts_of<Op>())) {
    visit_format(rows.inputs[0].dtype, [&](auto format) {
      using Format = decltype(format);
      if (plan.schedule == Schedule::kRows)
        return visit(AlongRows<Op, Format>(rows, plan, workspace));
      return visit(AcrossRows<Op, Format>(rows, plan));
    });
  }
}

template <class Visit>
void visit_walk(const Rows& rows, const Plan& plan, Workspace& workspace, Visit visit) {
  visit_op(rows.op, [&](auto op) { visit_walk_of(op, rows, plan, workspace, visit); });
  if (plan.streams) finish_streaming();
}

void walk_groups(const Problem& problem, const Plan& plan, Workspace& workspace, Range groups) {
  visit_walk(problem.rows, plan, workspace, [&](auto&& walk) { walk.run(groups); });
}

void walk_to_summary(const Problem& problem, const Plan& plan, Workspace& workspace,
                     const Branch& branch) {
  visit_walk(problem.rows, plan, workspace, [&](auto&& walk) { walk.summarise_branch(branch); });
}

void walk_to_outputs(const Problem& problem, const Plan& plan, Workspace& workspace,
                     const Branch& branch) {
  visit_walk(problem.rows, plan, workspace, [&](auto&& walk) { walk.finish_branch(branch); });
}

}  // namespace

extern const RowKernels kUntiledKernels = {kLanes, walk_groups, walk_to_summary, walk_to_outputs};

}  // namespace jax_softmax::cpu::JS_ISA
