// softmax_grad on dense arrays of one dtype without options. It has so little arithmetic that
// tiles would cost as much again, so both passes run straight through memory.
#include "core/ops.h"
#include "cpu/instruction_set.h"
#include "cpu/simd/math.h"
#include "cpu/simd/pack.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

using M = VectorMath;
using Total = Summary<M, SoftmaxGrad::kFields>;

// The op on the packs of the three arrays, which share their offsets.
template <class Format>
class Arrays {
 public:
  using P = Pack<Format>;

  explicit Arrays(const Rows& rows)
      : values_(static_cast<Element*>(rows.values.data)),
        cotangents_(static_cast<Element*>(rows.cotangent.data)),
        out_(static_cast<Element*>(rows.out.data)) {}

  // Leaves out the pack's first `skipped` entries.
  JS_INLINE void add(int64_t at, P& totals, int skipped = 0) const {
    for_each_entry(at, [&](int v, Entry<M> entry) JS_INLINE_LAMBDA {
      entry.keep = P::positions(v) >= skipped;
      Total total = total_of(totals.vectors[v]);
      SoftmaxGrad::add(total, entry, splat(0));
      totals.vectors[v] = total.total;
    });
  }

  template <bool kStreams>
  JS_INLINE void finish(int64_t at, const P& totals) const {
    P result;
    for_each_entry(at, [&](int v, const Entry<M>& entry) JS_INLINE_LAMBDA {
      const Floats total = totals.vectors[v], zero = splat(0);
      const SoftmaxGrad::Finish<M> finish(total_of(total), zero, {zero, zero, zero});
      // Of two NaNs, each inlined copy of this could pass on a different one.
      result.vectors[v] = M::select(total == total, finish(entry, zero), splat(NAN));
    });
    store_bytes<kStreams>(out_ + at, result.packed());
  }

  // By how many entries the result's pack at `at` is past an aligned one.
  JS_INLINE int misalignment(int64_t at) const {
    return reinterpret_cast<uintptr_t>(out_ + at) / sizeof(Element) % P::kSize;
  }

  // `at` may be past the arrays' end.
  JS_INLINE void fetch(int64_t at) const {
    prefetch(reinterpret_cast<uintptr_t>(values_) + at * sizeof(Element));
    prefetch(reinterpret_cast<uintptr_t>(cotangents_) + at * sizeof(Element));
  }

 private:
  using Element = ElementOf<Format>;

  static JS_INLINE Total total_of(Floats total) { return {splat(0), splat(0), total, splat(0)}; }

  template <class Visit>
  JS_INLINE void for_each_entry(int64_t at, Visit visit) const {
    const P values = P::read(values_ + at), cotangents = P::read(cotangents_ + at);
#pragma GCC unroll 2
    for (int v = 0; v < P::kVectors; ++v) {
      visit(v, Entry<M>{values.vectors[v], cotangents.vectors[v], splat(1), ~Ints{}, Ints{},
                        splat(0)});
    }
  }

  const Element *values_, *cotangents_;
  Element* out_;
};

// The last chunk also takes the columns that are left over.
JS_INLINE Range columns_of(const Plan& plan, int64_t width, Range chunks) {
  return {chunks.begin * plan.chunk_columns,
          chunks.end < plan.chunks ? chunks.end * plan.chunk_columns : width};
}

// A group is one row.
template <class Format, bool kStreams>
class AlongRows {
 public:
  AlongRows(const Rows& rows, const Plan& plan) : arrays_(rows), plan_(plan), width_(rows.width) {}

  // Rows follow each other in memory, so a pack may hold the end of one and the start of the next.
  JS_NOINLINE void run(Range rows) const {
    const Arrays<Format> arrays = arrays_;
    const int64_t width = width_;
    float previous = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t start = row * width;
      const float total = plan_.chunks == 1 ? sum(arrays, {start, start + width}) : sum_row(row);
      if (row == rows.begin) {
        finish_edge(start, total);
      } else if (const int overhang = arrays.misalignment(start)) {
        arrays.template finish<kStreams>(start - overhang, totals_of(previous, overhang, total));
      }
      finish_aligned(arrays, {start, start + width}, total);
      previous = total;
    }
    finish_edge(rows.end * width - P::kSize, previous);
  }

  void summarise_branch(const Branch& branch) const {
    branch.summaries[branch.index * branch.summary_floats] = sum_branch(branch.group, branch.index);
  }

  void finish_branch(const Branch& branch) const {
    double total = 0;
    for (int64_t b = 0; b < plan_.branches(); ++b) {
      total += branch.summaries[b * branch.summary_floats];
    }
    const Range entries = entries_of(branch.group, plan_.chunks_of(branch.index));
    finish_edge(entries.begin, total);
    finish_aligned(arrays_, entries, total);
    finish_edge(entries.end - P::kSize, total);
  }

 private:
  using P = Pack<Format>;

  JS_INLINE Range entries_of(int64_t row, Range chunks) const {
    const Range columns = columns_of(plan_, width_, chunks);
    return {row * width_ + columns.begin, row * width_ + columns.end};
  }

  static JS_INLINE float sum(const Arrays<Format>& arrays, Range entries) {
    P even = {}, odd = {};
    int64_t at = entries.begin;
    for (; at + 2 * P::kSize <= entries.end; at += 2 * P::kSize) {
      arrays.add(at, even);
      arrays.add(at + P::kSize, odd);
    }
    if (at + P::kSize <= entries.end) {
      arrays.add(at, even);
      at += P::kSize;
    }
    const int64_t last = entries.end - P::kSize;
    if (at < entries.end) arrays.add(last, odd, at - last);
    Floats total = even.vectors[0] + odd.vectors[0];
    if constexpr (P::kVectors == 2) total += even.vectors[1] + odd.vectors[1];
    return sum_of_lanes(total);
  }

  JS_NOINLINE float sum_branch(int64_t row, int64_t branch) const {
    const Range chunks = plan_.chunks_of(branch);
    double total = 0;
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      total += sum(arrays_, entries_of(row, {chunk, chunk + 1}));
    }
    return total;
  }

  float sum_row(int64_t row) const {
    double total = 0;
    for (int64_t b = 0, branches = plan_.branches(); b < branches; ++b) total += sum_branch(row, b);
    return total;
  }

  // `first` for a pack's first `count` entries, and `rest` for the others.
  static JS_INLINE P totals_of(float first, int count, float rest) {
    P totals;
#pragma GCC unroll 2
    for (int v = 0; v < P::kVectors; ++v) {
      totals.vectors[v] = M::select(P::positions(v) < count, splat(first), splat(rest));
    }
    return totals;
  }

  // The aligned packs that lie wholly within `entries`.
  static JS_INLINE void finish_aligned(const Arrays<Format> arrays, Range entries, float total) {
    const P totals = totals_of(total, 0, total);
    const int64_t ahead = lesser<int64_t>(entries.size(), kCachedEntries);
    int64_t at = entries.begin + (-arrays.misalignment(entries.begin) & (P::kSize - 1));
    for (; at + P::kSize <= entries.end; at += P::kSize) {
      arrays.template finish<kStreams>(at, totals);
      // 16-bit entries take long enough to leave memory idle meanwhile.
      if constexpr (sizeof(ElementOf<Format>) == 2) arrays.fetch(at + ahead);
    }
  }

  // Writes some entries a second time, with the same bits.
  void finish_edge(int64_t at, float total) const {
    if (arrays_.misalignment(at)) arrays_.template finish<false>(at, totals_of(total, 0, total));
  }

  const Arrays<Format> arrays_;
  const Plan& plan_;
  const int64_t width_;
};

// A group is a strip of neighbouring rows with a lane each, which is walked a column at a time.
template <class Format, bool kStreams>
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
    std::memcpy(branch.summaries + branch.index * branch.summary_floats, totals_, bytes());
  }

  void finish_branch(const Branch& branch) {
    move_to(branch.group);
    add_up({0, plan_.branches()}, [&](int64_t index) {
      std::memcpy(totals_, branch.summaries + index * branch.summary_floats, bytes());
    });
    finish(plan_.chunks_of(branch.index));
  }

 private:
  using P = Pack<Format>;
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  static constexpr int kMaxPacks = kMaxGroupRows / P::kSize;
  // The hardware's prefetcher loses track at the end of each column.
  static constexpr int kColumnsAhead = 4;

  size_t bytes() const { return packs_ * sizeof(P); }

  void move_to(int64_t group) {
    const int64_t strips = plan_.groups / rows_.outer;
    const Range all_packs = {0, ceil_div<int64_t>(rows_.inner, P::kSize)};
    const Range packs = all_packs.piece(group % strips, strips);
    const int64_t first_inner = packs.begin * P::kSize;
    start_ = group / strips * rows_.width * rows_.inner + first_inner;
    packs_ = packs.size();
    last_ = lesser(packs.end * P::kSize, rows_.inner) - P::kSize - first_inner;
  }

  // Calls visit(arrays, offset, the totals of the pack's rows). A column's last pack may move back.
  template <class Visit>
  JS_INLINE void for_each_pack(Range chunks, Visit visit) {
    const Arrays<Format> arrays = arrays_;
    const Range columns = columns_of(plan_, rows_.width, chunks);
    const int64_t inner = rows_.inner, last = last_, packs = packs_;
    const int64_t end = start_ + columns.end * inner;
    for (int64_t line = start_ + columns.begin * inner; line < end; line += inner) {
      for (int p = 0; p < packs; ++p) {
        const int64_t at = line + lesser<int64_t>(p * P::kSize, last);
        arrays.fetch(at + kColumnsAhead * inner);
        visit(arrays, at, totals_[p]);
      }
    }
  }

  // Sets totals_ to the sum of what set_totals(part) leaves there.
  template <class SetTotals>
  void add_up(Range parts, SetTotals set_totals) {
    if (parts.size() == 1) return set_totals(parts.begin);
    Doubles sums[kMaxPacks * P::kVectors];
    const int count = packs_ * P::kVectors;
    const auto total = [&](int i) -> Floats& {
      return totals_[i / P::kVectors].vectors[i % P::kVectors];
    };
    std::memset(sums, 0, count * sizeof(Doubles));
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      set_totals(part);
      for (int i = 0; i < count; ++i) sums[i] += __builtin_convertvector(total(i), Doubles);
    }
    for (int i = 0; i < count; ++i) total(i) = __builtin_convertvector(sums[i], Floats);
  }

  JS_NOINLINE void sum_branch(int64_t branch) {
    add_up(plan_.chunks_of(branch), [&](int64_t chunk) {
      std::memset(totals_, 0, bytes());
      for_each_pack({chunk, chunk + 1}, [](const auto& arrays, int64_t at, P& totals)
                                            JS_INLINE_LAMBDA { arrays.add(at, totals); });
    });
  }

  JS_NOINLINE void finish(Range chunks) {
    for_each_pack(chunks, [](const auto& arrays, int64_t at, const P& totals)
                              JS_INLINE_LAMBDA { arrays.template finish<kStreams>(at, totals); });
  }

  const Arrays<Format> arrays_;
  const Rows& rows_;
  const Plan& plan_;
  int64_t start_ = 0;
  int packs_ = 0, last_ = 0;  // How many the strip has in a column, and where the last one starts.
  P totals_[kMaxPacks];
};

template <class Visit>
void visit_walk(const Rows& rows, const Plan& plan, Visit visit) {
  visit_format(rows.values.dtype, [&](auto format) {
    using Format = decltype(format);
    if (plan.schedule == Schedule::kRows) {
      if (plan.streams) return visit(AlongRows<Format, true>(rows, plan));
      return visit(AlongRows<Format, false>(rows, plan));
    }
    if (plan.streams) return visit(AcrossRows<Format, true>(rows, plan));
    return visit(AcrossRows<Format, false>(rows, plan));
  });
  if (plan.streams) finish_streaming();
}

void run_groups(const Problem& problem, const Plan& plan, Range groups) {
  visit_walk(problem.rows, plan, [&](auto&& walk) { walk.run(groups); });
}

void summarise_branch(const Problem& problem, const Plan& plan, const Branch& branch) {
  visit_walk(problem.rows, plan, [&](auto&& walk) { walk.summarise_branch(branch); });
}

void finish_branch(const Problem& problem, const Plan& plan, const Branch& branch) {
  visit_walk(problem.rows, plan, [&](auto&& walk) { walk.finish_branch(branch); });
}

}  // namespace

extern const RowKernels kPlainGradKernels = {kLanes, 1, run_groups, summarise_branch,
                                             finish_branch};

}  // namespace jax_softmax::cpu::JS_ISA
