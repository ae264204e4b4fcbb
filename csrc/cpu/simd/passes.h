// An op's two passes over a tile: the summary and the finish.
//
// Along rows with no mask, the loops leave out what only a label's entry needs. That follows in one
// step for all the tile's rows, with a lane each.
#pragma once

#include "core/ops.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/math.h"
#include "cpu/simd/peaks.h"
#include "cpu/simd/tables.h"

namespace jax_softmax::cpu::JS_ISA {

template <class Op, class View>
class Passes {
 public:
  static JS_NOINLINE void summarise(const Tile& tile, float* table) {
    Passes(tile).summarise(table);
  }

  // A resident tile is as `summarise` left it.
  static JS_NOINLINE void finish(const Tile& tile, const float* table) {
    Passes(tile).finish(table);
  }

 private:
  using M = VectorMath;
  using S = Summary<M, Op>;

  // An op with labels mostly runs for its summary alone, which work for outputs would slow down.
  static constexpr bool kStoresWeights = Op::kFinishesFromWeight && !Op::kTakesLabels;
  static constexpr bool kTakesLabelsApart = Op::kTakesLabels && !View::kIsInTile;
  // Longer runs of additions would let rounding errors pile up.
  static constexpr int kAdditionsPerRun = S::kMaxima > 0 ? 16 : 64;
  // With no exponentials the hardware's own prefetcher keeps going, and it is the faster one.
  static constexpr bool kFetchesAhead = Op::kLogitInputs > 0 || View::kIsInTile;

  template <int kOutputs>
  using Ahead = Lookaheads<kFetchesAhead ? kInputCount<Op> + kOutputs : 0, View>;

  template <class Finish>
  struct Finisher {
    Finish finish;
    Floats reference;
  };

  JS_INLINE explicit Passes(const Tile& tile)
      : tile_(tile),
        by_lane_(View::is_by_lane(tile)),
        pitch_(tile.group.padded_places()),
        references_(tile.data + tile.group.plan.layout.reference) {}

  JS_INLINE bool is_resident() const { return kIsTwoStep<Op> && tile_.group.plan.resident; }

  JS_INLINE Given<M, Op> given_of(bool by_lane, int strand) const {
    Given<M, Op> given = {};
    given.any = !Op::kRowDataIsOption || tile_.group.plan.has_given;
    given.skips_dear_results = skips_dear_results<Op>(tile_.group.problem.rows);
    if (!given.any) return given;
    read_table<kRowOperandCount<Op>>(given, tile_.group.workspace.given, pitch_, by_lane, strand);
    return given;
  }

  // A summary with the table's peaks, and no sums yet.
  JS_INLINE S peaks_of(const float* table, bool by_lane, int strand) const {
    S row = S::empty();
    read_table<S::kPeaks>(row, table, pitch_, by_lane, strand);
    return row;
  }

  static JS_INLINE Entry<M> entry_at(const View& view, int64_t at) {
    return view.entry(at, view.input(0, at), kInputCount<Op> > 1 ? view.input(1, at) : splat(0));
  }

  JS_INLINE Ints labels_of(int strand) const {
    return Op::kTakesLabels ? lanes_of(by_lane_, tile_.labels, strand) : Ints{} - 1;
  }

  // Makes an entry neutral outside `lanes`.
  static JS_INLINE void restrict_to(Entry<M>& entry, Ints lanes) {
    entry.value = M::select(lanes, entry.value, splat(neutral_input<Op>(0)));
    entry.second = M::select(lanes, entry.second, splat(neutral_input<Op>(1)));
    entry.keep &= lanes;
    entry.counts &= lanes;
    entry.is_label &= lanes;
  }

  // Calls visit(field) for the sums that the loops take, or for those that they leave to the label.
  template <bool kOfLabel, class Visit>
  static JS_INLINE void for_each_sum(Visit visit) {
    for_each_index<S::kSize - S::kPeaks>([&](int sum) JS_INLINE_LAMBDA {
      const int i = S::kPeaks + sum;
      if ((kTakesLabelsApart && (Op::kLabelFields >> i & 1)) == kOfLabel) visit(i);
    });
  }

  JS_INLINE void find_peaks(float* table) const {
    static_assert(S::kMaxima < 2 || kernels_for(facts_of<Op>(), true) <= Kernels::kFloat32Rows,
                  "find_maxima reads a second input in no other view");
    for (int i = 0; i < S::kMaxima; ++i) find_maxima(tile_, i, table + i * pitch_);
    for (int v = 0; v * kLanes < pitch_; ++v) {
      const int at = v * kLanes;
      if constexpr (Op::kHasRate) store(table + S::kMaxima * pitch_ + at, given_of(true, v).rate);
      if constexpr (kStoresWeights) store(references_ + at, load(table + at));
    }
  }

  JS_INLINE void summarise(float* table) const {
    find_peaks(table);
    Lookahead ahead[2 * kMaxArrays];
    find_lookaheads(tile_, /*will_write=*/is_resident(), ahead);
    const View first(tile_);
    const bool skips = skips_dear_results<Op>(tile_.group.problem.rows);
    for (int v = 0; v * kLanes < pitch_; ++v) {
      const Span strands = tile_.strands_of(by_lane_, v);
      float* const lines = table + v * kLanes;
      // Along rows each sum has a vector for each row, which then folds into one lane.
      float* const sums = by_lane_ ? lines : tile_.group.workspace.unfolded;
      const int sums_pitch = by_lane_ ? pitch_ : kLanes * kLanes;
      const auto sum_strands = [&](bool skips_dear_results) JS_INLINE_LAMBDA {
        float* to = sums;
        for (int s = strands.begin; s < strands.end; ++s, to += kLanes) {
          Given<M, Op> given = given_of(by_lane_, s);
          given.skips_dear_results = skips_dear_results;
          const S row = sum(first.strand(s), peaks_of(table, by_lane_, s), given, s, {ahead, s});
          for_each_sum<false>([&](int i) JS_INLINE_LAMBDA { store(to + i * sums_pitch, row[i]); });
        }
      };
      if constexpr (Op::kDearResults != 0 && !View::kHasMask) {
        skips ? sum_strands(true) : sum_strands(false);
      } else {
        sum_strands(skips);
      }
      if (by_lane_) continue;
      for_each_sum<false>([&](int i) JS_INLINE_LAMBDA {
        store(lines + i * pitch_, sum_of_each(sums + i * sums_pitch));
      });
      if constexpr (kTakesLabelsApart) {
        S rows = peaks_of(table, true, v);
        const Entry<M> labelled = first.labelled_entries(tile_, strands);
        Op::add(rows, labelled, rows.weight_of(labelled.value), given_of(true, v));
        for_each_sum<true>([&](int i) JS_INLINE_LAMBDA { store(lines + i * pitch_, rows[i]); });
      }
    }
  }

  JS_INLINE S sum(const View& view, const S empty, const Given<M, Op>& given, int s,
                  Ahead<Op::kTakesLabels ? 0 : kOutputCount<Op>> ahead) const {
    const Ints label = labels_of(s);
    S run = empty, total = empty, lost = empty;
    if constexpr (!View::kIsInTile) {
      if (view.has_tail()) {
        const Ints is_new = view.new_lanes_of_tail();
        Entry<M> entry = entry_at(view, view.last);
        if constexpr (Op::kTakesLabels) entry.is_label = lane_numbers() + view.last == label;
        const Floats weight = run.weight_of(entry.value);
        if constexpr (kStoresWeights) store(view.weights + view.end(), weight);
        restrict_to(entry, is_new);
        Op::add(run, entry, zero_unless<M>(is_new, weight), given);
        ahead.fetch(view.end());
      }
    }
    const int64_t end = view.end(), run_size = kAdditionsPerRun * view.step;
    Ints columns = columns_at(by_lane_, view, 0);
    for (int64_t at = 0, run_end = lesser(run_size, end);; run_end = lesser(at + run_size, end)) {
      const auto add = [&](int64_t at) JS_INLINE_LAMBDA {
        ahead.fetch(at);
        Entry<M> entry = entry_at(view, at);
        if constexpr (Op::kTakesLabels) entry.is_label = columns == label;
        columns += by_lane_ ? 1 : kLanes;
        const Floats weight = run.weight_of(entry.value);
        if constexpr (kStoresWeights) store(view.weights + at, weight);
        Op::add(run, entry, weight, given);
      };
      if constexpr (View::kIsInTile) {
        for (; at < run_end; at += view.step) add(at);
      } else {
#pragma GCC unroll 2
        for (; at != run_end; at += kLanes) add(at);
      }
      if (end <= run_size) return run;
      // Beside one dominant weight a whole run can round away, so keep what each addition loses.
      // The first sums are those of the weights, one for each maximum.
      const S before = total;
      total.add_sums(run);
      for (int i = S::kPeaks; i < S::kPeaks + S::kMaxima; ++i) {
        lost[i] += run[i] - (total[i] - before[i]);
      }
      if (at == end) break;
      run = empty;
    }
    for (int i = S::kPeaks; i < S::kPeaks + S::kMaxima; ++i) total[i] += finite_or_zero<M>(lost[i]);
    return total;
  }

  JS_INLINE void finish(const float* table) const {
    Lookahead ahead[2 * kMaxArrays] = {};
    if (!is_resident()) find_lookaheads(tile_, /*will_write=*/true, ahead);
    const View first(tile_);
    for (int v = 0; v * kLanes < pitch_; ++v) {
      S row = S::empty();
      read_table<Op::kFinishFields>(row, table, pitch_, true, v);
      Floats reference = splat(0);
      if constexpr (S::kMaxima > 0) {
        reference = kStoresWeights && is_resident() ? load(references_ + v * kLanes) : row.max;
      }
      const Finisher<typename Op::template Finish<M>> finisher = {
          {row, reference, given_of(true, v)}, reference};
      const Span strands = tile_.strands_of(by_lane_, v);
      const auto finish_strands = [&](bool is_fresh) JS_INLINE_LAMBDA {
        for (int s = strands.begin; s < strands.end; ++s) {
          finish_strand(first.strand(s), s,
                        by_lane_ ? finisher : spread_lane(finisher, s - strands.begin), is_fresh,
                        {ahead, s});
        }
      };
      if constexpr (kTakesLabelsApart) {
        static_assert(kInputCount<Op> == 1 && kOutputCount<Op> == 1);
        const Entry<M> labelled = first.labelled_entries(tile_, strands);
        const Floats results = finisher.finish(labelled, M::exp(labelled.value - reference));
        finish_strands(!is_resident());
        first.put_at_labels(tile_, strands, results);
      } else if constexpr (View::kHasMask || Op::kTakesLabels || !kIsTwoStep<Op>) {
        finish_strands(!is_resident());
      } else {  // These loops are so short that a test in them would show.
        is_resident() ? finish_strands(false) : finish_strands(true);
      }
    }
  }

  template <class Finish>
  JS_INLINE void finish_strand(const View& view, int s, const Finisher<Finish> finisher,
                               bool is_fresh, Ahead<kOutputCount<Op>> ahead) const {
    const Array* outputs = tile_.group.problem.rows.outputs;
    const bool wants_first = kOutputCount<Op> == 1 || outputs[0].data;
    const bool wants_second = outputs[1].data;
    const auto put = [&](int64_t at, const Entry<M>& entry, int64_t weight_at) JS_INLINE_LAMBDA {
      Floats weight = splat(0);
      if constexpr (Op::kFinishesFromWeight) {
        weight = kStoresWeights && !is_fresh ? load(view.weights + weight_at)
                                             : M::exp(entry.value - finisher.reference);
      }
      if (wants_first) view.put(0, at, finisher.finish(entry, weight));
      if constexpr (kOutputCount<Op> > 1) {
        if (wants_second) view.put(1, at, finisher.finish.second(entry));
      }
    };
    const int64_t end = view.end();
    if constexpr (View::kIsInTile) {
      const Ints label = labels_of(s);
      Ints columns = columns_at(by_lane_, view, 0);
      for (int64_t at = 0; at < end; at += view.step, columns += by_lane_ ? 1 : kLanes) {
        if (is_fresh) ahead.fetch(at);
        Entry<M> entry = entry_at(view, at);
        if constexpr (Op::kTakesLabels) entry.is_label = columns == label;
        put(at, entry, at);
      }
      if constexpr (View::kHasMask) {
        if (!by_lane_ && end < tile_.pitch) fill_beyond_reach(view, finisher.finish);
      }
    } else {
      // Read now, because an output may be the same memory as what it overlaps.
      const Entry<M> tail = entry_at(view, view.last);
#pragma GCC unroll 2
      for (int64_t at = 0; at != end; at += kLanes) {
        if (is_fresh) ahead.fetch(at);
        put(at, entry_at(view, at), at);
      }
      if (!view.has_tail()) return;
      if (is_fresh) ahead.fetch(end);
      put(view.last, tail, end);
    }
  }

  template <class Finish>
  JS_INLINE void fill_beyond_reach(const View& view, const Finish& finish) const {
    Entry<M> cut_off = {};
    restrict_to(cut_off, Ints{});
    const auto fill = [&](int index, Floats result) JS_INLINE_LAMBDA {
      const int end = tile_.pitch - view.first_column;
      for (int at = -view.first_column; at < 0; at += kLanes) view.put(index, at, result);
      for (int at = view.end(); at < end; at += kLanes) view.put(index, at, result);
    };
    fill(0, finish(cut_off, splat(0)));
    if constexpr (kOutputCount<Op> > 1) fill(1, finish.second(cut_off));
  }

  const Tile& tile_;
  const bool by_lane_;
  const int pitch_;  // Of the tables.
  float* const references_;
};

}  // namespace jax_softmax::cpu::JS_ISA
