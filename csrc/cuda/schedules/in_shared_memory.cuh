// A block's part of a contiguous row, which it takes through shared memory.
#pragma once

#include "cuda/device/exchange.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/row_cut.cuh"
#include "cuda/device/streams.cuh"

namespace jax_softmax::cuda {

// The packs of a row that are in shared memory at one time.
template <class Op, class Format>
class RowRound {
 public:
  using Params = typename Format::Params;
  static constexpr int N = Format::kPack;

  __device__ __forceinline__ RowRound(const Params& params, const Stage<Op, Format>& stage,
                                      int64_t row, int64_t first_column, int packs)
      : params_(params),
        stage_(stage),
        row_(params, row, first_column),
        streams_(Streams<Op, Format>::at(Format::rows(params), row) + first_column),
        packs_(packs) {}

  // From this thread's pack `first` on.
  __device__ __forceinline__ void start_fill(int first = threadIdx.x) const {
#pragma unroll 4
    for (int i = first; i < packs_; i += blockDim.x) start_fill_of(i);
  }

  __device__ __forceinline__ void prefetch() const { streams_.prefetch(packs_ * N); }

  __device__ __forceinline__ SummaryOf<Op> summarise() const {
    auto summary = SummaryOf<Op>::empty();
    for_each_pack([&](Pack<Op, N> pack, int) { pack.merge_into(summary); });
    return summary;
  }

  __device__ __forceinline__ void write(const FinishOf<Op>& finish, float reference) const {
    for_each_pack([&](Pack<Op, N> pack, int i) { write_pack(pack, i, finish, reference); });
  }

  // Fills each slot for `next` as soon as it is free, so that reads and writes overlap.
  __device__ __forceinline__ void write_and_fill(const FinishOf<Op>& finish, float reference,
                                                 const RowRound& next) const {
    int unfilled = threadIdx.x;
    for_each_pack([&](Pack<Op, N> pack, int i) {
      write_pack(pack, i, finish, reference);
      if (i < next.packs_) next.start_fill_of(i);
      unfilled += blockDim.x;
    });
    next.start_fill(unfilled);
  }

 private:
  __device__ __forceinline__ void start_fill_of(int i) const {
    if (row_.reaches(i * N)) stage_.start_fill(i, streams_ + i * N);
  }

  __device__ __forceinline__ void write_pack(Pack<Op, N>& pack, int i, const FinishOf<Op>& finish,
                                             float reference) const {
    pack.weigh(reference);
    (streams_ + i * N).write(pack, finish);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    constexpr int kUnroll = Format::kGeneral ? 1 : 2;
    const auto mask_of = [&](int i) {
      return i < packs_ ? row_.template load_mask<N>(params_, i * N) : uint2{};
    };
    uint2 next_mask = mask_of(threadIdx.x);
    wait_for_copies();
#pragma unroll kUnroll
    for (int i = threadIdx.x; i < packs_; i += blockDim.x) {
      const uint2 mask = next_mask;
      next_mask = mask_of(i + blockDim.x);  // A step ahead, to hide its latency.
      visit(row_.complete(params_, stage_.read(i, streams_ + i * N), mask, i * N), i);
    }
  }

  const Params& params_;
  const Stage<Op, Format> stage_;
  const Row<Op, Format> row_;
  const Streams<Op, Format> streams_;
  const int packs_;
};

// One item of a launch. `begin` and `end` count packs. Part 0 also has the row's loose entries.
template <class Op, class Format>
struct RowPart {
  using Params = typename Format::Params;
  static constexpr int N = Format::kPack;

  const Params& params;
  const int round_packs;
  const int64_t row;
  const int index;
  const RowCut<N, int64_t> cut;
  const int64_t begin, end;

  __device__ __forceinline__ RowPart(const Params& params, const Sharing& sharing,
                                     const StagedGeometry& geometry, int64_t item)
      : params(params),
        round_packs(geometry.round_packs),
        row(sharing.by_parts.divide(item)),
        index(item - row * sharing.parts),
        cut(row * rows().values.outer_stride, rows().width, geometry.granule),
        begin(index * geometry.part_packs),
        end(min(begin + geometry.part_packs, cut.packs)) {}

  __device__ __forceinline__ RowRound<Op, Format> round(int64_t first) const {
    return {params,
            {dynamic_shared_memory(), round_packs},
            row,
            cut.head + first * N,
            static_cast<int>(max(min(end - first, int64_t{round_packs}), int64_t{0}))};
  }
  __device__ __forceinline__ RowRound<Op, Format> first_round() const { return round(begin); }

  __device__ __forceinline__ Pack<Op, 1> load_loose() const {
    Pack<Op, 1> loose;
    if (has_loose()) {
      const Row<Op, Format> alone(params, row, cut.loose_column(threadIdx.x));
      const InputBits bits = alone.reaches(0) ? loose_place().template load<1>() : InputBits{};
      loose = alone.complete(params, loose_place().template unpack<1>(bits), 0);
    }
    return loose;
  }

  // From this thread's summary of its packs to the part's.
  __device__ __forceinline__ SummaryOf<Op> merge_threads(SummaryOf<Op> own,
                                                         Pack<Op, 1>& loose) const {
    if (has_loose()) loose.merge_into(own);
    return merge_block(own, threadIdx.x, blockDim.x);
  }

  __device__ __forceinline__ void write_loose(Pack<Op, 1>& loose, const FinishOf<Op>& finish,
                                              float reference) const {
    if (!has_loose()) return;
    loose.weigh(reference);
    loose_place().write(loose, finish);
  }

 private:
  __device__ const Rows& rows() const { return Format::rows(params); }
  __device__ bool has_loose() const {
    return index == 0 && cut.loose_column(threadIdx.x) < rows().width;
  }
  __device__ __forceinline__ Streams<Op, Format> loose_place() const {
    return Streams<Op, Format>::at(rows(), row) + cut.loose_column(threadIdx.x);
  }
};

}  // namespace jax_softmax::cuda
