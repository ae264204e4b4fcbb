// A row that its threads keep in registers in Phase::kWhole: one read and one exponential for each
// entry.
#pragma once

#include "cuda/device/reduce.cuh"
#include "cuda/device/typed_row.cuh"

namespace jax_softmax::cuda {

// What a team of threads has of a row. Thread t takes packs t, t + lanes, ..., and so too the loose
// entries: first the `head` that lie before the packs, and then those from column `tail` on.
struct RowShare {
  unsigned step;  // Entries from one column to the next.
  int first;      // The column of the first pack.
  int packs;
  int head = 0, tail = 0, loose = 0;
  bool writes = true;   // False for threads that only keep their warp company.
  bool reports = true;  // False for a team that leaves the row's summary to another.
};

// Who holds a row, and where it comes from.
enum class Team {
  kFromGlobal,  // The blockDim.x threads of `merge_team`.
  kFromShared,  // The same, up to a warp.
  kOneThread,   // From shared memory.
};

template <class Op, class B>
struct Held {
  InputBits<B::kSlots> bits;
  Pack<Op, B::kEntries> pack;
};

template <class Op, class Format>
__device__ __forceinline__ InputBits<1> neutral_bits() {
  InputBits<1> bits;
  for_each_index<kInputCount<Op>>([&](int input) {
    float entries[Format::kPack];
    for_each_index<Format::kPack>([&](int i) { entries[i] = neutral_input<Op>(input); });
    bits.of[input][0] = encode<Format::kPack>(entries, Format::dtype({}));
  });
  return bits;
}

struct RowIsWhole {
  template <class S>
  __device__ S operator()(const S& summary) const {
    return summary;
  }
};

// A thread has from kSureSlots to kSlots packs, and up to kLoose loose entries. Where the team has
// only a part of the row, `merge_parts` turns its summary into the row's.
template <int kSureSlots, int kSlots, int kLoose, Team kTeam, class Op, class Format,
          class MergeParts = RowIsWhole>
__device__ __forceinline__ void run_in_registers(const typename Format::Params& params,
                                                 int64_t row_number,
                                                 const Streams<Op, Format>& streams,
                                                 const RowShare& share,
                                                 MergeParts merge_parts = {}) {
  constexpr int N = Format::kPack;
  constexpr bool kAlone = kTeam == Team::kOneThread, kInSharedMemory = kTeam != Team::kFromGlobal;
  const Rows& rows = Format::rows(params);
  const Row<Op, Format> row(params, row_number, 0, share.first);
  const GivenOf<Op> given = given_for<Op, Format>(rows, row_number);
  const int lane = kAlone ? 0 : threadIdx.x, lanes = kAlone ? 1 : blockDim.x;

  // In a typed kernel each pack is its own batch, so that an empty slot costs little. In the
  // others, all of a thread's packs are one.
  using Packs = Batch<N, Format::kIsTyped ? 1 : kSlots>;
  constexpr int kBatches = kSlots / Packs::kSlots;
  const auto first =
      (streams + (share.first + lane * N) * share.step).template pinned<kInSharedMemory>();
  Held<Op, Packs> held[kBatches];
  Held<Op, Batch<1>> loose[kLoose > 0 ? kLoose : 1];
  // An empty slot works on entries that count for nothing, where the op has such. If it were
  // skipped, the compiler would keep each step's values in registers of their own.
  // Without a maximum to wait for, though, entries under options are added as they are decoded.
  constexpr bool kAddsAtOnce = Format::kIsTyped && Format::kHasOptions && Op::kMaxima == 0;
  constexpr bool kPadsSlots = !kHasRowData<Op, Format> && !kInSharedMemory && !kAddsAtOnce;
  const auto for_each_batch = [&](bool with_empty_slots, auto visit) {
    for_each_index<kBatches>([&](int i) {
      const int index = lane + i * lanes;
      if (Packs::kSlots == 1 && !with_empty_slots && i >= kSureSlots && index >= share.packs)
        return;
      visit(held[i], first + i * (lanes * N * share.step),
            Packs::of(share.first, index, lanes, share.packs));
    });
    if constexpr (kLoose > 0) {
      for_each_index<kLoose>([&](int i) {
        const int index = lane + i * lanes;
        if (index >= share.loose) return;
        const int column = index < share.head ? index : index - share.head + share.tail;
        visit(loose[i], streams + static_cast<unsigned>(column), Batch<1>{column});
      });
    }
  };

  if constexpr (kPadsSlots && !has_masks(Format::kVariant)) {
    for_each_index<kBatches>([&](int i) { held[i].bits = neutral_bits<Op, Format>(); });
  }
  for_each_batch(false, [&](auto& own, const auto& place, const auto& batch) {
    row.load(place, batch, own.bits);
  });
  auto own_summary = SummaryOf<Op>::start(given);
  for_each_batch(kPadsSlots, [&](auto& own, const auto& place, const auto& batch) {
    const bool is_empty = kPadsSlots && decltype(own.pack)::kSize > 1 &&
                          batch.column >= share.first + share.packs * N;
    row.decode(place, batch, own.bits, own.pack, is_empty);
    own.pack.cover(own_summary);
    if constexpr (kAddsAtOnce) own.pack.add_to(own_summary, given);
  });
  own_summary.clamp();
  if constexpr (!kAddsAtOnce) {
    for_each_batch(kPadsSlots, [&](auto& own, const auto&, const auto&) {
      own.pack.add_to(own_summary, given);
    });
  }

  const auto summary =
      merge_parts(kInSharedMemory ? merge_lanes(own_summary, lanes) : merge_team(own_summary));
  if (kHasRowData<Op, Format> && lane == 0 && share.reports) {
    write_results(rows.summary, row_number, summary);
  }
  // The outputs replace what idle threads were reading.
  if (kTeam == Team::kFromShared) __syncwarp();
  if (!share.writes) return;
  const Finisher<Op> finisher(summary, own_summary, given);
  for_each_batch(false, [&](auto& own, const auto& place, const auto& batch) {
    // Two 16-bit inputs take half the registers if they wait as bits, and are decoded again.
    if constexpr ((Format::kHasPlainPairs || (kAddsAtOnce && N == 8)) && kInputCount<Op> > 1 &&
                  kSlots > 2) {
      for_each_index<kInputCount<Op>>([&](int i) { forget_origin(own.bits.of[i][0]); });
      place.unpack(batch, own.bits, own.pack);
      // The masks have been applied to the sums, and the op applies them to its outputs.
      if (!Format::kHasOptions) row.complete(own.pack, batch, own.bits, own.pack.keep);
    }
    place.write_weighed(batch, own.pack, finisher);
  });
}

}  // namespace jax_softmax::cuda
