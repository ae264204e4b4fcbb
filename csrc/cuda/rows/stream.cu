// The stream and stream_cluster schedules, and the passes of two_pass. Contiguous rows go through
// registers a few packs at a time, and nothing is kept. That suits all work that needs one pass.
#include "cuda/device/pack_queue.cuh"
#include "cuda/device/phases.cuh"
#include "cuda/device/row_part.cuh"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {
namespace {

// A thread's packs in one stretch of a row: few enough for float32 sums and 32-bit columns.
constexpr int kStretchPacks = 64;

template <class Op, class Format>
struct StreamReader {
  using S = SummaryOf<Op>;
  static constexpr int N = Format::kPack;
  static constexpr OpFacts kFacts = facts_of<Op>();
  static constexpr int kSlots = stream_slots(Format::kVariant, kFacts, N);

  const RowPart<Op, Format>& part;
  const Sharing& sharing;
  const ClusterExchange<Op>& exchange;
  const bool exists;  // False for threads past the last row, which only keep their warp company.

  template <Pass kPass, class Visit>
  __device__ __forceinline__ S walk(const S& start, Visit visit) const {
    const int stretch = kStretchPacks * blockDim.x;
    Stretches<Op> stretches;
    S own = start;
    if (!exists) return own;
    // The loose entries are steps of the same loop, so that the kernel has one copy of a Row's
    // set-up. They come last, or the lanes that have one would not rejoin their warp.
    int64_t first = part.begin;
    int loose = threadIdx.x;
#pragma unroll 1
    while (first < part.end || part.has_loose(loose)) {
      const bool is_stretch = first < part.end;
      const int64_t column = is_stretch ? part.column_of(first) : part.cut.loose_column(loose);
      const Row<Op, Format> row(part.params, part.row, column);
      if (!is_stretch) {
        take_batch<kPass>(own, row, part.place(column), Batch<1>{0}, visit);
        loose += blockDim.x;
        continue;
      }
      if (takes_sums<Op>(kPass) && first != part.begin) {
        stretches.add(own, first == part.begin + stretch);
        own = start;
      }
      walk_stretch<kPass>(own, row, part.place(column), min(part.end - first, int64_t{stretch}),
                          visit);
      first += stretch;
    }
    return takes_sums<Op>(kPass) && part.end - part.begin > stretch ? stretches.add(own, false)
                                                                    : own;
  }

  // A thread waits in turn for its row's label and operands, its first packs and its loose entry.
  // This overlaps those waits.
  __device__ __forceinline__ void prefetch_start() const {
    if (part.has_loose(threadIdx.x)) part.loose_place(threadIdx.x).prefetch(Batch<1>{0}, 1);
    const int packs = min(part.end - part.begin, int64_t{kSlots * kMaxStreamThreads});
    const auto batch = Batch<N, kSlots>::of(0, threadIdx.x, blockDim.x, packs);
    if (static_cast<int>(threadIdx.x) < packs)
      part.place(part.column_of(part.begin + threadIdx.x)).prefetch(batch, batch.entries());
  }

  __device__ __forceinline__ S merge(S summary) const {
    summary = merge_team(summary);
    if (sharing.meeting != Meeting::kCluster) return summary;
    return merge_parts(exchange, sharing.parts, summary);
  }

  __device__ __forceinline__ void report(const S& summary) const {
    if (exists && threadIdx.x == 0) sharing.report(part.rows(), part.row, part.index, summary);
  }

 private:
  template <Pass kPass, class Visit>
  __device__ __forceinline__ void walk_stretch(S& own, const Row<Op, Format>& row,
                                               const Streams<Op, Format>& start, int packs,
                                               Visit visit) const {
    const int lanes = blockDim.x;
    const auto for_each_turn = [&](auto take) {
#pragma unroll 1
      for (int first = threadIdx.x; first < packs; first += kSlots * lanes) {
        take(first, (start + first * N).template pinned<false>());
      }
    };
    if constexpr (!Format::kIsTyped) {
      for_each_turn([&](int first, const auto& place) {
        // The registers hold too few loads to keep memory busy, so L2 takes a later batch's.
        constexpr int kAhead = kSlots == 1 ? 3 : kSlots;
        if (const int later = first + kAhead * lanes; later < packs) {
          const auto batch = Batch<N, kSlots>::of(0, later, lanes, packs);
          (place + kAhead * lanes * N).prefetch(batch, row.to_read(batch));
          row.prefetch_bias(batch);
        }
        take_batch<kPass>(own, row, place, Batch<N, kSlots>::of(0, first, lanes, packs), visit);
      });
    } else {
      static_assert(!has_masks(Format::kVariant));
      const int lane = threadIdx.x;
      PackQueue<Op, Format, kSlots> queue(start + lane * N, packs - lane);
      for_each_turn([&](int first, const auto& place) {
        InputBits<1> loaded[kSlots];
        queue.take(place, packs - first, loaded);
        take_typed_packs<kPass>(own, row, place, first, packs, loaded, visit);
      });
    }
  }

  // Each pack is its own batch, so that an empty slot costs nothing.
  template <Pass kPass, class Visit>
  static __device__ __forceinline__ void take_typed_packs(S& own, const Row<Op, Format>& row,
                                                          const Streams<Op, Format>& first_place,
                                                          int first, int packs,
                                                          const InputBits<1> (&loaded)[kSlots],
                                                          Visit visit) {
    const auto for_each_slot = [&](auto use) {
      for_each_index<kSlots>([&](int slot) {
        const int offset = slot * blockDim.x;
        if (slot > 0 && first + offset >= packs) return;
        use(loaded[slot], first_place + offset * N, Batch<N>{(first + offset) * N});
      });
    };

    // One rescaling for them all, from maxima that are found without decoding.
    constexpr bool kCoversAll = kPass == Pass::kSummarise && Format::kHasPlainPairs;
    if constexpr (kCoversAll) {
      const DType dtype = Format::dtype({});
      uint32_t pairs[] = {kNoPair, kNoPair};
      for_each_slot([&](const InputBits<1>& bits, const auto&, const auto&) {
        for_each_index<Op::kMaxima>(
            [&](int i) { pairs[i] = largest_pair(pairs[i], bits.of[i][0], dtype); });
      });
      raise_peaks(own, [&](S& target) {
        target.cover(larger_of(pairs[0], dtype), larger_of(pairs[1], dtype));
      });
    }
    for_each_slot([&](const InputBits<1>& bits, const auto& place, const auto& batch) {
      Pack<Op, N> pack;
      place.unpack(batch, bits, pack);
      row.complete(pack, batch, bits, batch.kAll);
      if constexpr (kPass == Pass::kSummarise && !kCoversAll) raise_peaks(own, pack);
      visit(own, place, batch, pack);
    });
  }
};

// Threads along x share a row, and along y take different ones.
template <class Op, class Format>
__global__ void __launch_bounds__(kMaxStreamThreads, stream_blocks(Format::kVariant))
    stream_kernel(const __grid_constant__ typename Format::Params params,
                  const __grid_constant__ Sharing sharing, PartGeometry geometry,
                  bool fetches_start) {
  const Rows& rows = Format::rows(params);
  __shared__ float posted[kFieldCount<Op>];
  const ClusterExchange<Op> exchange({posted, 1});
  const int64_t item = int64_t{own_item(rows.phase)} * blockDim.y + threadIdx.y;
  const int64_t last_item = rows.outer * sharing.parts - 1;
  const auto part = RowPart<Op, Format>::of_item(params, geometry, sharing, min(item, last_item));
  StreamReader<Op, Format> reader{part, sharing, exchange, item <= last_item};
  if (fetches_start) reader.prefetch_start();
  constexpr Duties kDuties =
      streams_any_phase(Format::kVariant, Op::kIsOneStep) ? Duties::kAnyPhase : Duties::kUsualPhase;
  run_phase<Op, Format, kDuties>(rows, part.row, reader);
  if (sharing.meeting == Meeting::kCluster) exchange.end_item();
}

}  // namespace

cudaError_t launch_stream(const Launch& launch, float* table) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const Sharing sharing(rows, plan, table);

  const int rows_per_block = plan.threads / plan.lanes;
  const Grid grid{ceil_div<int64_t>(rows.outer * plan.parts, rows_per_block),
                  dim3(plan.lanes, rows_per_block), plan.shared_bytes, sharing.meeting, plan.parts};
  return visit_instance<Family::kStreaming>(launch, [&](auto op, auto format) {
    return enqueue(stream_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, PartGeometry(rows, plan),
                   plan.fetches_start);
  });
}

}  // namespace jax_softmax::cuda
