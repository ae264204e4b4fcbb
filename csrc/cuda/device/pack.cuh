// The N entries of a pack or a batch in a thread's registers, and the op applied to them.
#pragma once

#include "cuda/device/math.cuh"

namespace jax_softmax::cuda {

// What turns a row's entries into its outputs.
template <class Op>
struct Finisher {
  SummaryOf<Op> reference;  // Its maximum is the one that weights are relative to.
  typename Op::template Finish<Math> finish;

  Finisher() = default;
  __device__ __forceinline__ Finisher(const SummaryOf<Op>& row, const SummaryOf<Op>& reference,
                                      const GivenOf<Op>& given)
      : reference(reference), finish(row, Op::kMaxima > 0 ? reference[0] : 0, given) {}
  __device__ __forceinline__ Finisher(const SummaryOf<Op>& row, const GivenOf<Op>& given)
      : Finisher(row, row, given) {}
};

// Only the members that the op reads take registers. Entry describes them.
template <class Op, int N>
struct Pack {
  using S = SummaryOf<Op>;
  static constexpr int kSize = N;
  static constexpr unsigned kAll = ~0u >> (32 - N);

  float value[N], second[N], slope[N], second_slope[N], lever[N], unmasked[N], weight[N];
  unsigned keep, counts;  // A bit an entry.
  int label;              // Its place in this pack, if it is here.

  __device__ __forceinline__ void cover(S& summary) const {
    for_each_index<N>([&](int i) { summary.cover(value[i], second[i]); });
  }

  __device__ __forceinline__ void weigh(const S& reference) {
    for_each_index<N>([&](int i) { weight[i] = reference.weight_of(value[i]); });
  }

  // For a summary that covers these entries. Summing them apart keeps chains of roundings short.
  __device__ __forceinline__ void add_to(S& summary, const GivenOf<Op>& given) {
    weigh(summary);
    if constexpr (N == 1) {
      return Op::add(summary, entry(0, keep & 1, counts & 1, label == 0), weight[0], given);
    }
    S own = summary.without_sums();
    // Adding to -0 costs no instruction, while adding to +0 does.
    for_each_index<S::kSize - S::kPeaks>([&](int sum) { own[S::kPeaks + sum] = -0.0f; });
    GivenOf<Op> known = given;
    const auto add = [&](int i, const Entry<Math>& entry) {
      Op::add(own, entry, weight[i], known);
    };
    // Each branch below has the flag as a constant, so that it is not tested for each entry.
    const auto add_all = [&](bool skips_dear_results) {
      known.skips_dear_results = skips_dear_results;
      if constexpr (Op::kTakesLabels) {
        for_each_regular_entry(add);
      } else {
        for_each_entry(add);
      }
    };
    if constexpr (Op::kTakesLabels) {
      if (!warp_is_regular()) {
        for_each_entry(add);
        return summary.add_sums(own);
      }
    }
    if constexpr (Op::kDearResults != 0) {
      given.skips_dear_results ? add_all(true) : add_all(false);
    } else {
      add_all(false);
    }
    summary.add_sums(own);
  }

  // After `weigh`, with the finisher's reference.
  template <int kOutput, bool kMayBeMasked = false>
  __device__ __forceinline__ void finish_into(const Finisher<Op>& finisher, float* results) const {
    const auto finish = [&](int i, const Entry<Math>& entry) {
      if constexpr (kOutput == 0) {
        results[i] = finisher.finish(entry, weight[i]);
      } else {
        results[i] = finisher.finish.second(entry);
      }
    };
    if constexpr (kMayBeMasked && Op::kSharesByWeight && N > 1) {
      if (finisher.finish.share <= FLT_MAX) return for_each_regular_entry(finish);
    } else if constexpr ((kMayBeMasked && N >= 8) || (Op::kTakesLabels && N > 1)) {
      if (warp_is_regular()) return for_each_regular_entry(finish);
    }
    for_each_entry(finish);
  }

 private:
  // Most packs have no label and nothing masked, and then take far fewer instructions. Both ways
  // give the same bits, so a warp may choose by what its lanes hold.
  __device__ __forceinline__ bool warp_is_regular() const {
    const bool has_label = Op::kTakesLabels && static_cast<unsigned>(label) < N;
    return __all_sync(__activemask(), !has_label && keep == kAll);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_regular_entry(Visit visit) const {
    for_each_index<N>([&](int i) { visit(i, entry(i, true, true, false)); });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_entry(Visit visit) const {
    for_each_index<N>([&](int i) {
      visit(i, entry(i, keep >> i & 1, counts >> i & 1, Op::kTakesLabels && label == i));
    });
  }

  __device__ __forceinline__ Entry<Math> entry(int i, bool is_kept, bool does_count,
                                               bool is_label) const {
    const float own_lever = is_kept || !Op::kTakesFill ? finite_or_zero<Math>(lever[i]) : 0;
    return {value[i],    second[i], slope[i],   second_slope[i], own_lever,
            unmasked[i], is_kept,   does_count, is_label};
  }
};

// The online step: moves a summary to the peaks that cover(S&) raises.
template <class S, class Cover>
__device__ __forceinline__ void raise_peaks(S& summary, Cover cover) {
  S target = summary.without_sums();
  cover(target);
  target.clamp();
  summary.move_to(target);
}

template <class Op, int N>
__device__ __forceinline__ void raise_peaks(SummaryOf<Op>& summary, const Pack<Op, N>& pack) {
  raise_peaks(summary, [&](SummaryOf<Op>& target) { pack.cover(target); });
}

}  // namespace jax_softmax::cuda
