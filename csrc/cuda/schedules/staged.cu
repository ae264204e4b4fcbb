// The staged, cluster and split schedules: each block keeps its part of a row in shared memory.
// A part that does not fit goes through in rounds.
#include "cuda/device/exchange.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/row_cut.cuh"
#include "cuda/device/streams.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

// All blocks of a split launch wait together, and L2 has room for only so much of their next parts.
template <class Op>
inline constexpr int kSplitPrefetchPacks = (Op::kHasCotangent ? 32 : 48) * 1024 / kPackBytes;

// The packs of a row that are in shared memory at one time.
template <class Op, class Format>
class Round {
 public:
  using Params = typename Format::Params;
  static constexpr int N = Format::kPack;

  __device__ __forceinline__ Round(const Params& params, const Stage<Op, Format>& stage,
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

  // For one thread to call.
  __device__ __forceinline__ void prefetch(int most_packs) const {
    const int entries = min(packs_, most_packs) * N;
    if (entries < 8) return;
    prefetch_run(streams_.values, entries * streams_.size(streams_.rows.values));
    if (Op::kHasCotangent) {
      prefetch_run(streams_.cotangent, entries * streams_.size(streams_.rows.cotangent));
    }
  }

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
                                                 const Round& next) const {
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

template <class Op, class Format>
__global__ void __launch_bounds__(max_staged_threads(Format::kGeneral), 1)
    staged_kernel(const __grid_constant__ typename Format::Params params,
                  const __grid_constant__ Sharing sharing, StagedGeometry geometry, int granule,
                  int ahead, uint32_t* scratch) {
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const Stage<Op, Format> stage(dynamic_shared_memory(), geometry.round_packs);
  __shared__ float posted[4];
  const ClusterExchange<Op> in_cluster({posted, 1});
  const ScratchExchange<Op> in_scratch(scratch, sharing.parts);
  const int item = first_item(rows.phase);
  const int64_t first_row = sharing.by_parts.divide(item);
  const int part = item - first_row * sharing.parts;
  const int row_step = sharing.by_parts.divide(gridDim.x);
  const int64_t begin = part * geometry.part_packs;
  const auto cut_of = [&](int64_t row) {
    return RowCut<N, int64_t>(row * rows.values.outer_stride, rows.width, granule);
  };
  const auto round_of = [&](int64_t row, int64_t first) {
    const auto cut = cut_of(row);
    const int64_t packs = min(begin + geometry.part_packs, cut.packs) - first;
    return Round<Op, Format>(params, stage, row, cut.head + first * N,
                             max(min(packs, int64_t{geometry.round_packs}), int64_t{0}));
  };

  bool is_open = sharing.meeting != Meeting::kScratch, is_filling = false;
  if (!is_open) {
#pragma unroll 1
    for (int64_t row = first_row + threadIdx.x * row_step; row < rows.outer;
         row += blockDim.x * row_step) {
      in_scratch.clear(row, part);
    }
  }

  for (int64_t row = first_row; row < rows.outer; row += row_step) {
    const auto cut = cut_of(row);
    const int64_t end = min(begin + geometry.part_packs, cut.packs);
    const int64_t loose_column = cut.loose_column(threadIdx.x);
    const bool has_loose = part == 0 && loose_column < rows.width;
    const auto loose_place = Streams<Op, Format>::at(rows, row) + loose_column;

    Pack<Op, 1> loose;
    RunningSummary<Math, Op::kFields> running;
    int64_t first = begin;
    for (;; first += geometry.round_packs) {
      const auto round = round_of(row, first);
      if (!is_filling) round.start_fill();
      is_filling = false;
      if (first == begin && has_loose) {
        const Row<Op, Format> alone(params, row, loose_column);
        const InputBits bits = alone.reaches(0) ? loose_place.template load<1>() : InputBits{};
        loose = alone.complete(params, loose_place.template unpack<1>(bits), 0);
      }
      if (!is_open) in_scratch.open();
      is_open = true;
      // Memory would otherwise idle from here until the writes begin.
      if (ahead && threadIdx.x == 0 && row + ahead < rows.outer) {
        const bool is_split = sharing.meeting == Meeting::kScratch;
        if (is_split) wait_for_copies();
        round_of(row + ahead, first).prefetch(is_split ? kSplitPrefetchPacks<Op> : INT_MAX);
      }
      if (rows.phase != Phase::kFinish) running.add(round.summarise());
      if (first + geometry.round_packs >= end) break;
      wait_for_copies();
    }

    auto summary = running.result();
    if (rows.phase == Phase::kFinish) {
      summary = given_summary<Op>(rows, row);
    } else {
      if (has_loose) loose.merge_into(summary);
      summary = merge_block(summary, threadIdx.x, blockDim.x);
      if (sharing.meeting == Meeting::kCluster) {
        summary = merge_parts(in_cluster, sharing.parts, summary);
      } else if (sharing.meeting == Meeting::kScratch) {
        summary = merge_parts(in_scratch, sharing.parts, row, part, summary);
      }
    }

    if (rows.phase == Phase::kSummarise) {
      if (threadIdx.x == 0) write_part_summary(rows, sharing, row, part, summary);
    } else {
      const auto finish = make_finish<Op>(rows, row, summary, summary.max);
      if (has_loose) {
        loose.weigh(summary.max);
        loose_place.write(loose, finish);
      }
      is_filling = !Format::kHasOptions && first == begin && row + row_step < rows.outer;
      if (is_filling) {
        round_of(row, begin).write_and_fill(finish, summary.max, round_of(row + row_step, begin));
      } else {
        const auto round_at = [&](int64_t pack) { return round_of(row, pack); };
        write_rounds(begin, first, geometry.round_packs, round_at, finish, summary.max);
      }
    }
    if (sharing.meeting == Meeting::kCluster) in_cluster.end_item();
  }
}

}  // namespace

cudaError_t launch_staged(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const StagedGeometry geometry(rows, plan);
  const Sharing sharing(rows, plan);
  const Grid grid{rows.outer * plan.parts, dim3(plan.threads), geometry.shared_bytes,
                  sharing.meeting, plan.parts};
  return visit_packed(launch, [&](auto op, auto format) {
    return enqueue(staged_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry, plan.granule, plan.ahead,
                   static_cast<uint32_t*>(launch.scratch));
  });
}

}  // namespace jax_softmax::cuda
