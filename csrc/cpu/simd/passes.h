// An op's two passes over a tile: the summary and the finish.
#pragma once

#include <type_traits>

#include "core/ops.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// Repeats one lane in each vector of a struct of vectors.
template <class Vectors>
JS_INLINE Vectors spread_lane(const Vectors& vectors, int lane) {
  Vectors result;
#pragma GCC unroll 8
  for (size_t i = 0; i < sizeof vectors / sizeof(Floats); ++i) {
    store(reinterpret_cast<float*>(&result) + i * kLanes,
          splat(reinterpret_cast<const float*>(&vectors)[i * kLanes + lane]));
  }
  return result;
}

// Arrays of summaries and cotangents go by place: a lane for each of the group's rows.
template <class Op, class View>
class Passes {
 public:
  using M = VectorMath;
  using Summaries = Summary<M, Op::kFields>;

  JS_INLINE Passes(const Tile& tile, bool will_write)
      : tile_(tile),
        strands_(tile.strand_count<kRowPerLane>()),
        references_(tile.data + tile.group.plan.layout.reference),
        ahead_{
            lookahead(tile, tile.group.problem.rows.values, true),
            lookahead(tile, tile.group.problem.rows.cotangent, Op::kHasCotangent),
            lookahead(tile, tile.group.problem.rows.out, will_write && !tile.group.plan.streams)} {
    if constexpr (kHasLabels) find_labels();
  }

  JS_NOINLINE void summarise(Summaries* result) const {
    const View first(tile_);
    if constexpr (kRowPerLane) {
      for (int s = 0; s < strands_; ++s) store(references_ + s * kLanes, peak(first.strand(s)));
      for (int s = 0; s < strands_; ++s)
        result[s] = sum(first.strand(s), s, load(references_ + s * kLanes));
    } else {
      Floats fields[field_count(Op::kFields)][kLanes];
      for (int s = 0; s < strands_; ++s) fields[0][s] = peak(first.strand(s));
      store(references_, kIsExponential ? fold_each(fields[0], strands_, M::max) : splat(0));
      for (int s = 0; s < strands_; ++s) {
        sum(first.strand(s), s, splat(references_[s])).for_each_field([&](int f, Floats v) {
          fields[f][s] = v;
        });
      }
      *result = Summaries::up_to(load(references_));
      result->for_each_field([&](int f, Floats& field) {
        if (kIsExponential && f == 0) return;
        field = fold_each(fields[f], strands_, [](Floats a, Floats b) { return a + b; });
      });
    }
  }

  // kSummarised says that the tile is as `summarise` left it.
  template <bool kSummarised>
  JS_NOINLINE void finish(const Summaries* rows, const LossCotangents<M>* cotangents) const {
    const View first(tile_);
    for (int v = 0; v < (kRowPerLane ? strands_ : 1); ++v) {
      const Floats reference = kSummarised ? load(references_ + v * kLanes) : rows[v].max;
      const Finisher finisher = {{rows[v], reference, cotangents[v]}, reference};
      if constexpr (kRowPerLane) {
        finish_strand<kSummarised>(first.strand(v), v, finisher);
      } else {
        for (int s = 0; s < strands_; ++s)
          finish_strand<kSummarised>(first.strand(s), s, spread_lane(finisher, s));
      }
    }
  }

 private:
  static constexpr bool kRowPerLane = View::kRowPerLane;
  static constexpr bool kIsExponential = Op::kFields & kExponential;
  static constexpr bool kHasLabels = Op::kFields & kPicked;
  // These finish from the weight alone, so in the tile it can take the value's place.
  static constexpr bool kStoresWeights =
      std::is_same_v<Op, Softmax> || std::is_same_v<Op, LogSoftmaxGrad>;
  // Longer runs of additions would let rounding errors pile up.
  static constexpr int kAdditionsPerRun = kIsExponential ? 16 : 64;
  // With less work than this the hardware's own prefetcher keeps going, and it is the faster one.
  static constexpr bool kFetchesAhead = kIsExponential || !View::kIsDirect;

  struct Finisher {
    typename Op::template Finish<M> finish;
    Floats reference;
  };

  struct Lookaheads {
    Lookahead values, cotangent, out;

    JS_INLINE Lookaheads for_strand(int s) const {
      return {values.for_strand(s), cotangent.for_strand(s), out.for_strand(s)};
    }
    JS_INLINE void fetch_next() {
      if constexpr (!kFetchesAhead) return;
      values.fetch_next();
      if constexpr (Op::kHasCotangent) cotangent.fetch_next();
      out.fetch_next();
    }
  };

  // One of a strand's vectors.
  struct Step {
    int64_t position;  // In the view.
    float* weight;     // In the tile.
    Entry<M> entry;
    Ints is_new;  // False for padding, and where a tail overlaps.
  };

  static JS_INLINE Lookahead lookahead(const Tile& tile, const Array& array, bool is_used) {
    return kFetchesAhead && is_used ? Lookahead(tile, array) : Lookahead(tile, {});
  }

  static JS_INLINE Floats value_of(const View& view, int64_t at) {
    if constexpr (kHasLabels && View::kHasMask) {
      return M::select(view.keep(at), view.value(at), splat(-INFINITY));
    }
    return view.value(at);
  }

  JS_INLINE void find_labels() {
    const Group& group = tile_.group;
    for (int place = 0; place < round_up(group.places(), kLanes); ++place) labels_[place] = -1;
    group.for_each_row([&](int place, int64_t row) {
      const int64_t column = group.problem.rows.labels[row] - tile_.first_column;
      if (column >= 0 && column < tile_.kept_columns(place)) labels_[place] = column;
    });
  }

  // Calls visit(step) for the strand's vectors from `begin` to `end`.
  template <class Visit>
  JS_INLINE void for_each_step(const View& view, int s, int begin, int end, Visit visit) const {
    const Ints labels = kHasLabels ? lanes_of<kRowPerLane>(labels_, s) : Ints{};
    const int width = view.columns;
    float* const weights = view.tile_data + view.offset;
    const auto step = [&](int64_t slot, int64_t at, Ints columns, Ints is_new) JS_INLINE_LAMBDA {
      Entry<M> entry = {value_of(view, at), splat(0),      splat(1), ~Ints{},
                        columns == labels,  view.value(at)};
      if constexpr (Op::kHasCotangent) entry.cotangent = view.cotangent(at);
      if constexpr (View::kHasMask) {
        entry.slope = view.slope(at);
        entry.keep = view.keep(at);
      }
      visit(Step{at, weights + slot, entry, is_new});
    };

    const int whole = View::kIsDirect ? lesser(end, width / kLanes) : end;
    Ints columns = view.first_columns + begin * view.column_step;
    int64_t at = begin * view.step;
    for (; at < whole * view.step; at += view.step, columns += view.column_step) {
      // A tile's padding adds nothing to any sum but the loss's total.
      const bool shows_padding = kHasLabels && !View::kIsDirect && !View::kHasMask;
      step(at, at, columns, shows_padding ? columns < width : ~Ints{});
    }
    if (View::kIsDirect && whole < end) {
      columns = lane_numbers() + (width - kLanes);
      step(at, width - kLanes, columns, columns >= whole * kLanes);
    }
  }

  JS_INLINE Floats peak(const View& view) const {
    Floats even = Summaries::empty().max, odd = even;
    if constexpr (!kIsExponential) return even;
    if (view.count == 0) return even;
    const int64_t last = View::kIsDirect ? view.columns - kLanes : (view.count - 1) * view.step;
    int64_t at = 0;
    for (; at + view.step < last; at += 2 * view.step) {
      even = M::max(even, value_of(view, at));
      odd = M::max(odd, value_of(view, at + view.step));
    }
    even = M::max(even, value_of(view, lesser(at, last)));
    odd = M::max(odd, value_of(view, last));
    return Summaries::up_to(M::max(even, odd)).max;
  }

  JS_INLINE Summaries sum(const View& view, int s, Floats max) const {
    Lookaheads ahead = ahead_.for_strand(s);
    const Summaries empty = {max, splat(0), splat(0), splat(0)};
    Summaries total = empty;
    Floats carry = splat(0);
    for (int begin = 0; begin < view.count; begin += kAdditionsPerRun) {
      Summaries run = empty;
      const auto add = [&](Step step) JS_INLINE_LAMBDA {
        ahead.fetch_next();
        const Floats weight = run.weight_of(step.entry.value);
        if constexpr (kStoresWeights) store(step.weight, weight);
        step.entry.keep &= step.is_new;
        step.entry.is_label &= step.is_new;
        Op::add(run, step.entry, M::select(step.is_new, weight, splat(0)));
      };
      for_each_step(view, s, begin, lesser(begin + kAdditionsPerRun, view.count), add);
      if (view.count <= kAdditionsPerRun) return run;
      // Kahan's summation: beside one dominant weight, a whole run can round away.
      const Floats before = total.exp_sum;
      run.exp_sum += carry;
      total.add_sums(run);
      carry = M::select(total.exp_sum <= FLT_MAX, run.exp_sum - (total.exp_sum - before), splat(0));
    }
    return total;
  }

  template <bool kSummarised>
  JS_INLINE void finish_strand(const View& view, int s, const Finisher finisher) const {
    Lookaheads ahead = ahead_.for_strand(s);
    for_each_step(view, s, 0, view.count, [&](const Step& step) JS_INLINE_LAMBDA {
      if constexpr (!kSummarised) ahead.fetch_next();
      const Floats weight = kSummarised && kStoresWeights
                                ? load(step.weight)
                                : M::exp(step.entry.value - finisher.reference);
      view.put(step.position, finisher.finish(step.entry, weight));
    });
    if constexpr (View::kHasMask && !kRowPerLane) {
      const Floats cut_off = finisher.finish(Entry<M>{}, splat(0));
      for (int at = view.count * kLanes; at < tile_.pitch; at += kLanes) view.put(at, cut_off);
    }
  }

  const Tile& tile_;
  const int strands_;
  float* const references_;
  const Lookaheads ahead_;
  int32_t labels_[kHasLabels ? kMaxGroupRows : 1];  // By place: the column in the tile, or -1.
};

}  // namespace jax_softmax::cpu::JS_ISA
