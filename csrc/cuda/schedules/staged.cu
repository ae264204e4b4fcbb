// The staged, cluster and split schedules: each block keeps its part of a row in shared memory.
//
// A part that does not fit goes through in rounds. The second pass walks them backwards, so the
// last round is still on the chip and the ones before it are the likeliest to be in L2.
#include "cuda/device/exchange.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/row_cut.cuh"
#include "cuda/device/streams.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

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

  __device__ __forceinline__ void start_fill() const {
#pragma unroll 4
    for (int i = threadIdx.x; i < packs_; i += blockDim.x) {
      if (row_.reaches(i * N)) stage_.start_fill(i, streams_ + i * N);
    }
  }

  __device__ __forceinline__ SummaryOf<Op> summarise() const {
    auto summary = SummaryOf<Op>::empty();
    for_each_pack([&](Pack<Op, N> pack, int) { pack.merge_into(summary); });
    return summary;
  }

  __device__ __forceinline__ void write(const FinishOf<Op>& finish, float reference) const {
    for_each_pack([&](Pack<Op, N> pack, int column) {
      pack.weigh(reference);
      (streams_ + column).write(pack, finish);
    });
  }

 private:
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
      visit(row_.complete(params_, streams_.template unpack<N>(stage_.read(i)), mask, i * N),
            i * N);
    }
  }

  const Params& params_;
  const Stage<Op, Format> stage_;
  const Row<Op, Format> row_;
  const Streams<Op, Format> streams_;
  const int packs_;
};

// Every thread of every part gets the row's summary.
template <class Op>
__device__ __forceinline__ SummaryOf<Op> merge_parts(const Sharing& sharing,
                                                     const Exchange<Op>& exchange, int64_t row,
                                                     int part, SummaryOf<Op> summary) {
  if (sharing.meeting == Meeting::kNone) return summary;
  if (threadIdx.x == 0) exchange.post(row, 0, part, summary);
  exchange.begin_fetching();
  const bool each_warp_alone = sharing.meeting == Meeting::kCluster;
  summary = SummaryOf<Op>::empty();
#pragma unroll 1
  for (int other = each_warp_alone ? threadIdx.x % kWarpSize : threadIdx.x; other < sharing.parts;
       other += blockDim.x) {
    summary.merge(exchange.fetch(row, 0, other));
  }
  summary = merge_block(summary, threadIdx.x, each_warp_alone ? kWarpSize : blockDim.x);
  exchange.end_fetching();
  return summary;
}

template <class Op, class Format>
__global__ void __launch_bounds__(max_staged_threads(Format::kGeneral))
    staged_kernel(const __grid_constant__ typename Format::Params params,
                  const __grid_constant__ Sharing sharing, StagedGeometry geometry, int granule,
                  int ahead) {
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const Stage<Op, Format> stage(dynamic_shared_memory(), geometry.round_packs);
  __shared__ float posted[4];
  const Exchange<Op> exchange(sharing, {posted, 1});
  const int64_t first_row = sharing.by_parts.divide(blockIdx.x);
  const int part = blockIdx.x - first_row * sharing.parts;
  const int row_step = sharing.by_parts.divide(gridDim.x);

  bool is_open = sharing.meeting != Meeting::kScratch;
  if (!is_open) {
#pragma unroll 1
    for (int64_t row = first_row + threadIdx.x * row_step; row < rows.outer;
         row += blockDim.x * row_step) {
      exchange.clear(row, part);
    }
  }

  for (int64_t row = first_row; row < rows.outer; row += row_step) {
    const RowCut<N, int64_t> cut(row * rows.values.outer_stride, rows.width, granule);
    const int64_t begin = part * geometry.part_packs;
    const int64_t end = min(begin + geometry.part_packs, cut.packs);
    const auto round_at = [&](int64_t first) {
      return Round<Op, Format>(params, stage, row, cut.head + first * N,
                               max(min(end - first, int64_t{geometry.round_packs}), int64_t{0}));
    };
    const int64_t loose_column = cut.loose_column(threadIdx.x);
    const bool has_loose = part == 0 && loose_column < rows.width;
    const auto loose_place = Streams<Op, Format>::at(rows, row) + loose_column;

    Pack<Op, 1> loose;
    RunningSummary<Math, Op::kFields> running;
    int64_t first = begin;
    for (;; first += geometry.round_packs) {
      const auto round = round_at(first);
      round.start_fill();
      if (first == begin && has_loose) {
        const Row<Op, Format> alone(params, row, loose_column);
        const InputBits bits = alone.reaches(0) ? loose_place.template load<1>() : InputBits{};
        loose = alone.complete(params, loose_place.template unpack<1>(bits), 0);
      }
      if (!is_open) exchange.open();
      is_open = true;
      if (rows.phase != Phase::kFinish) running.add(round.summarise());
      if (first + geometry.round_packs >= end) break;
      wait_for_copies();
    }
    if (ahead && threadIdx.x == 0 && row + ahead < rows.outer && end > begin) {
      const RowCut<N, int64_t> next_cut((row + ahead) * rows.values.outer_stride, rows.width,
                                        granule);
      const auto next = Streams<Op, Format>::at(rows, row + ahead) + (next_cut.head + begin * N);
      const int packs = min(next_cut.packs - begin, int64_t{geometry.round_packs});
      if (packs > 0) {
        prefetch_to_l2(next.values, packs * kPackBytes);
        if (Op::kHasCotangent) prefetch_to_l2(next.cotangent, packs * kPackBytes);
      }
    }

    auto summary = running.result();
    if (rows.phase == Phase::kFinish) {
      summary = given_summary<Op>(rows, row);
    } else {
      if (has_loose) loose.merge_into(summary);
      summary =
          merge_parts(sharing, exchange, row, part, merge_block(summary, threadIdx.x, blockDim.x));
    }

    if (rows.phase == Phase::kSummarise) {
      if (part == 0 && threadIdx.x == 0) write_summary(rows.summary, row, summary);
    } else {
      const auto finish = make_finish<Op>(rows, row, summary, summary.max);
      if (has_loose) {
        loose.weigh(summary.max);
        loose_place.write(loose, finish);
      }
      for (bool is_staged = true; first >= begin; first -= geometry.round_packs) {
        const auto round = round_at(first);
        if (!is_staged) round.start_fill();
        is_staged = false;
        round.write(finish, summary.max);
      }
    }
    exchange.end_item();
  }
}

}  // namespace

cudaError_t launch_staged(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const StagedGeometry geometry(rows, plan);
  const Sharing sharing{meeting_of(rows, plan), plan.parts, Divisor(plan.parts),
                        static_cast<uint32_t*>(launch.scratch)};
  const Grid grid{rows.outer * plan.parts, dim3(plan.threads), geometry.shared_bytes,
                  sharing.meeting, plan.parts};
  return visit_packed(launch, [&](auto op, auto format) {
    return enqueue(staged_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry, plan.granule, plan.ahead);
  });
}

}  // namespace jax_softmax::cuda
