// An op's two passes over a tile: the summary and the finish.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/ops.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// Repeats one lane in each vector of a struct of vectors.
template <class Vectors>
JS_INLINE Vectors spread_lane(const Vectors& vectors, int lane) {
  Vectors result = vectors;
  for (size_t i = 0; i < sizeof vectors / sizeof(Floats); ++i) {
    store(reinterpret_cast<float*>(&result) + i * kLanes,
          splat(reinterpret_cast<const float*>(&vectors)[i * kLanes + lane]));
  }
  return result;
}

// Arrays of summaries and cotangents go by place: a lane for each of the group's rows.
template <class Op, bool kRowPerLane, bool kHasOptions>
class Passes {
 public:
  using M = VectorMath;
  using Summaries = Summary<M, Op::kFields>;

  explicit JS_INLINE Passes(const Tile& tile)
      : tile_(tile),
        values_(tile.data),
        cotangents_(tile.data + tile.group.plan.layout.cotangent),
        slopes_(tile.data + tile.group.plan.layout.slope),
        keeps_(tile.data + tile.group.plan.layout.keep),
        references_(tile.data + tile.group.plan.layout.reference) {
    if constexpr (kHasLabels) find_labels();
  }

  JS_INLINE void summarise(Summaries* result) const {
    const int strands = tile_.strand_count<kRowPerLane>();
    if constexpr (kRowPerLane) {
      for (int s = 0; s < strands; ++s) store(references_ + s * kLanes, peak(s));
      for (int s = 0; s < strands; ++s) result[s] = sum(s, load(references_ + s * kLanes));
    } else {
      Floats fields[field_count(Op::kFields)][kLanes];
      if constexpr (kIsExponential) {
        for (int s = 0; s < strands; ++s) fields[0][s] = peak(s);
        store(references_, fold_each(fields[0], strands, M::max));
      }
      for (int s = 0; s < strands; ++s) {
        sum(s, splat(references_[s])).for_each_field([&](int f, Floats v) { fields[f][s] = v; });
      }
      *result = Summaries::up_to(load(references_));
      result->for_each_field([&](int f, Floats& field) {
        if (kIsExponential && f == 0) return;
        field = fold_each(fields[f], strands, [](Floats a, Floats b) { return a + b; });
      });
    }
  }

  // Replaces the values with the results. `summarised` says that the tile is as summarise left it.
  JS_INLINE void finish(const Summaries* rows, const LossCotangents<M>* cotangents,
                        bool summarised) const {
    const bool has_weights = kStoresWeights && summarised;
    const int strands = tile_.strand_count<kRowPerLane>();
    for (int v = 0; v < (kRowPerLane ? strands : 1); ++v) {
      const Floats reference = has_weights ? load(references_ + v * kLanes) : rows[v].max;
      const Finisher finisher = {{rows[v], reference, cotangents[v]}, reference};
      if constexpr (kRowPerLane) {
        finish_strand(v, finisher, has_weights);
      } else {
        for (int s = 0; s < strands; ++s) finish_strand(s, spread_lane(finisher, s), has_weights);
      }
    }
  }

 private:
  static constexpr bool kIsExponential = Op::kFields & kExponential;
  static constexpr bool kHasLabels = Op::kFields & kPicked;
  // These finish from the weight alone, so it can take the value's place.
  static constexpr bool kStoresWeights =
      std::is_same_v<Op, Softmax> || std::is_same_v<Op, LogSoftmaxGrad>;
  // Longer runs of additions would let rounding errors pile up.
  static constexpr int kAdditionsPerRun = 64;

  struct Finisher {
    typename Op::template Finish<M> finish;
    Floats reference;
  };

  JS_INLINE void find_labels() {
    const Group& group = tile_.group;
    for (int place = 0; place < round_up(group.places(), kLanes); ++place) labels_[place] = -1;
    group.for_each_row([&](int place, int64_t row) {
      const int64_t column = group.problem.rows.labels[row] - tile_.first_column;
      if (column >= 0 && column < tile_.kept_columns(place)) labels_[place] = column;
    });
  }

  // Calls visit(offset, entry) for the strand's vectors from `begin` to `end`.
  template <class Visit>
  JS_INLINE void for_each_entry(int s, int begin, int end, Visit visit) const {
    const Strand strand = tile_.strand<kRowPerLane>(s);
    const Ints labels = kHasLabels ? lanes_of<kRowPerLane>(labels_, s) : Ints{};
    const int width = tile_.columns;
    Ints columns = strand.first_columns + begin * strand.column_step;
    for (int64_t n = begin, i = strand.offset + n * strand.step; n < end; ++n, i += strand.step) {
      // Without options, only the loss's total would notice the padding.
      const Ints keep = kHasOptions  ? load<Ints>(keeps_ + i) != 0
                        : kHasLabels ? columns < width
                                     : ~Ints{};
      visit(i, Entry<M>{load(values_ + i), load(cotangents_ + i),
                        kHasOptions ? load(slopes_ + i) : splat(1), keep, columns == labels});
      columns += strand.column_step;
    }
  }

  JS_INLINE Floats peak(int s) const {
    const Strand strand = tile_.strand<kRowPerLane>(s);
    const float* values = values_ + strand.offset;
    Floats even = Summaries::empty().max, odd = even;
    if constexpr (!kIsExponential) return even;
    for (int n = 1; n < strand.count; n += 2, values += 2 * strand.step) {
      even = M::max(even, load(values));
      odd = M::max(odd, load(values + strand.step));
    }
    if (strand.count % 2) even = M::max(even, load(values));
    return Summaries::up_to(M::max(even, odd)).max;
  }

  JS_INLINE Summaries sum(int s, Floats max) const {
    const int count = tile_.strand<kRowPerLane>(s).count;
    const Summaries empty = {max, splat(0), splat(0), splat(0)};
    Summaries total = empty;
    for (int begin = 0; begin < count; begin += kAdditionsPerRun) {
      Summaries run = empty;
      const auto add = [&](int64_t i, const Entry<M>& entry) JS_INLINE_LAMBDA {
        const Floats weight = run.weight_of(entry.value);
        Op::add(run, entry, weight);
        if constexpr (kStoresWeights) store(values_ + i, weight);
      };
      for_each_entry(s, begin, lesser(begin + kAdditionsPerRun, count), add);
      total.add_sums(run);
    }
    return total;
  }

  JS_INLINE void finish_strand(int s, const Finisher finisher, bool has_weights) const {
    const Strand strand = tile_.strand<kRowPerLane>(s);
    if (has_weights) {
      for_each_entry(s, 0, strand.count, [&](int64_t i, const Entry<M>& entry) JS_INLINE_LAMBDA {
        store(values_ + i, finisher.finish(entry, entry.value));
      });
    } else {
      for_each_entry(s, 0, strand.count, [&](int64_t i, const Entry<M>& entry) JS_INLINE_LAMBDA {
        store(values_ + i, finisher.finish(entry, M::exp(entry.value - finisher.reference)));
      });
    }
    if constexpr (kHasOptions && !kRowPerLane) {
      const Floats cut_off = finisher.finish(Entry<M>{}, splat(0));
      const int pitch = tile_.pitch;
      for (int i = strand.count * kLanes; i < pitch; i += kLanes) {
        store(values_ + strand.offset + i, cut_off);
      }
    }
  }

  const Tile& tile_;
  float* const values_;
  const float *const cotangents_, *const slopes_, *const keeps_;
  float* const references_;
  int32_t labels_[kHasLabels ? kMaxGroupRows : 1];  // By place: the column in the tile, or -1.
};

}  // namespace jax_softmax::cpu::JS_ISA
