// A block's part of a contiguous row, which it keeps in shared memory between the two passes.
//
// A thread copies, and later reads, packs threadIdx.x, threadIdx.x + blockDim.x, ... No other
// thread touches their slots, so no barrier is needed.
#pragma once

#include "cuda/device/row_part.cuh"

namespace jax_softmax::cuda {

template <class Op, class Format>
class StagedPart {
 public:
  using S = SummaryOf<Op>;
  static constexpr int N = Format::kPack;
  using Packs = Batch<N, staged_slots(Format::kVariant, kFacts<Op>, N)>;

  __device__ __forceinline__ StagedPart(const RowPart<Op, Format>& part, const SharedArrays& layout)
      : part_(part),
        row_(part.params, part.row, 0, part.cut.head),
        first_column_(part.column_of(part.begin)),
        global_(part.place(part.column_of(part.begin))),
        shared_(Streams<Op, Format>::in_shared_memory(part.rows(), layout)),
        kept_(reinterpret_cast<uint32_t*>(dynamic_shared_memory() + layout.bytes) + threadIdx.x),
        packs_(max(part.end - part.begin, int64_t{0})) {}

  // From this thread's pack `first` on.
  __device__ __forceinline__ void start_fill(int first = threadIdx.x) const {
#pragma unroll 4
    for (int i = first; i < packs_; i += blockDim.x) start_fill_of(i);
  }

  // Reads what is not copied. Its latency hides behind that of the copies.
  __device__ __forceinline__ void read_masks_and_loose() {
    if (const int number = threadIdx.x; part_.has_loose(number)) {
      row_.read(part_.loose_place(number),
                Batch<1>{static_cast<int>(part_.cut.loose_column(number))},
                [&](const Pack<Op, 1>& entry) { loose_ = entry; });
    }
    if constexpr (kHasMasks) {
      using Word = Batch<N, 32 / N>;
      uint32_t* kept = kept_;
#pragma unroll 1
      for (int i = threadIdx.x; i < packs_; i += Word::kSlots * blockDim.x, kept += blockDim.x) {
        const Word word = Word::of(first_column_, i, blockDim.x, packs_);
        if constexpr (!Format::kIsTyped) row_.prefetch_bias(word);
        *kept = row_.kept(word);
      }
    }
  }

  __device__ __forceinline__ void prefetch() const { global_.prefetch(packs_ * N); }

  // This thread's summary.
  __device__ __forceinline__ S summarise(const GivenOf<Op>& given) {
    S summary = S::start(given);
    wait_for_copies();
    // Finding the maximum first spares each pack an exponential.
    constexpr bool kFindsMaxFirst =
        Format::kVariant <= Variant::kScaled && N == 8 && Op::kMaxima == 1;
    if constexpr (kFindsMaxFirst) {
      const DType dtype = Format::dtype({});
      float scale = 1;
      if constexpr (Format::kHasOptions) scale = row_.scale();
      // Under a negative scale, the smallest input is the largest logit.
      const uint32_t signs = scale < 0 ? 0x80008000 : 0;
      uint32_t pair = kNoPair;
#pragma unroll 4
      for (int i = threadIdx.x; i < packs_; i += blockDim.x) {
        const uint4 bits = reinterpret_cast<const uint4*>(shared_.inputs[0])[i];
        pair = largest_pair(pair, {bits.x ^ signs, bits.y ^ signs, bits.z ^ signs, bits.w ^ signs},
                            dtype);
      }
      const float largest = larger_of(pair, dtype);
      summary.cover(Format::kHasOptions ? Math::rounded_product(largest, fabsf(scale)) : largest,
                    0);
      summary.clamp();
    }
    for_each_batch([&](int, const Packs&, auto& pack) {
      if (!kFindsMaxFirst) raise_peaks(summary, pack);
      pack.add_to(summary, given);
    });
    if (part_.has_loose(threadIdx.x)) {
      raise_peaks(summary, loose_);
      loose_.add_to(summary, given);
    }
    return summary;
  }

  // Calls after_batch() each time that a batch's slots are free.
  template <class AfterBatch>
  __device__ __forceinline__ void write(const Finisher<Op>& finisher, AfterBatch after_batch) {
    if (part_.has_loose(threadIdx.x))
      part_.loose_place(threadIdx.x).write(Batch<1>{0}, loose_, finisher);
    for_each_batch([&](int i, const Packs& batch, auto& pack) {
      (global_ + i * N).write(batch, pack, finisher);
      after_batch();
    });
  }

  // Fills each slot for `next` as soon as it is free, so that reads and writes overlap.
  __device__ __forceinline__ void write_and_fill(const Finisher<Op>& finisher,
                                                 const StagedPart& next, bool has_next) {
    int unfilled = threadIdx.x;
    write(finisher, [&] {
      for_each_index<Packs::kSlots>([&](int) {
        if (has_next && unfilled < next.packs_) next.start_fill_of(unfilled);
        unfilled += blockDim.x;
      });
    });
    if (has_next) next.start_fill(unfilled);
  }

 private:
  static constexpr bool kHasMasks = has_masks(Format::kVariant);

  __device__ __forceinline__ void start_fill_of(int i) const {
    if (row_.to_read(Batch<N>{first_column_ + i * N}))
      (shared_ + i * N).start_fill(global_ + i * N);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(Visit visit) const {
    constexpr int kUnroll = Format::kVariant > Variant::kTypedBiased || Op::kTakesLabels ? 1 : 2;
    unsigned done = 0;
#pragma unroll kUnroll
    for (int i = threadIdx.x; i < packs_;
         i += Packs::kSlots * blockDim.x, done += Packs::kEntries) {
      const Packs batch = Packs::of(first_column_, i, blockDim.x, packs_);
      unsigned keep = Packs::kAll;
      if constexpr (kHasMasks) keep &= kept_[done / 32 * blockDim.x] >> done % 32;
      InputBits<Packs::kSlots> bits;
      Pack<Op, Packs::kEntries> pack;
      row_.load_bias(batch, bits);
      (shared_ + i * N).load(batch, batch.entries(), bits);
      shared_.unpack(batch, bits, pack);
      row_.complete(pack, batch, bits, keep);
      visit(i, batch, pack);
    }
  }

  const RowPart<Op, Format> part_;
  const Row<Op, Format> row_;
  const int first_column_;  // Only a row that does not need it can be too long for this.
  const Streams<Op, Format> global_, shared_;
  uint32_t* const kept_;  // For each thread and each 32 of its entries, what the masks keep.
  const int packs_;
  Pack<Op, 1> loose_;
};

}  // namespace jax_softmax::cuda
