// The columns schedules, for an axis other than the last. A pack holds one entry each of
// neighbouring rows, and a block keeps a tile of such rows in shared memory, with no transpose.
// Parts and rounds work as in staged.cu; ColumnsGeometry describes the tile.
#include "cuda/device/exchange.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/streams.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

// What a thread has of one tile: the same pack of every blockDim.y-th line.
template <class Op, class Format>
struct Strip {
  static constexpr int N = Format::kPack;

  Streams<Op, Format> streams;  // At line 0.
  int64_t lines;
  int64_t first_row;  // The tile's.
  int row_count;      // The tile's; the last one across may be short.
  int first_index;    // In the tile, of the row that the pack starts with.

  static __device__ __forceinline__ Strip of(const Rows& rows, const ColumnsGeometry& geometry,
                                             const Divisor& by_tiles_across, int64_t tile) {
    const int64_t outer = by_tiles_across.divide(tile);
    const int64_t tile_start = (tile - outer * geometry.tiles_across) * geometry.tile_rows;
    const int64_t start = tile_start + threadIdx.x * N;
    const bool folded = geometry.pitch > rows.inner;
    return {Streams<Op, Format>::at(rows, outer) + start,
            start < geometry.pitch ? geometry.whole_lines + (start < geometry.last_line_size) : 0,
            outer * rows.inner + tile_start,
            static_cast<int>(min(rows.inner - tile_start, int64_t{geometry.tile_rows})),
            static_cast<int>(folded ? threadIdx.x * N % geometry.tile_rows : threadIdx.x * N)};
  }

  // Calls visit(i, index in the tile) for the pack's rows. An idle thread gets rows that exist.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
    int index = first_index;
    for_each_index<N>([&](int i) {
      if (index >= row_count) index = 0;
      visit(i, index++);
    });
  }
};

// The lines of a strip that are in shared memory at one time.
template <class Op, class Format>
class Round {
 public:
  using Params = typename Format::Params;
  static constexpr int N = Format::kPack;

  __device__ __forceinline__ Round(const Params& params, const Stage<Op, Format>& stage,
                                   const Strip<Op, Format>& strip, int64_t pitch,
                                   int64_t first_line, int lines)
      : params_(params),
        stage_(stage),
        streams_(strip.streams + first_line * pitch),
        pitch_(pitch),
        lines_(lines) {
    if (lines == 0) return;
    strip.for_each_row(
        [&](int i, int index) { rows_[i] = {params, strip.first_row + index, first_line}; });
  }

  __device__ __forceinline__ void start_fill() const {
#pragma unroll 8
    for (int line = threadIdx.y; line < lines_; line += blockDim.y) {
      if (rows_[0].reaches(line)) stage_.start_fill(slot(line), streams_ + line * pitch_);
    }
  }

  __device__ __forceinline__ void prefetch() const {
#pragma unroll 4
    for (int line = threadIdx.y; line < lines_; line += blockDim.y) {
      const auto place = streams_ + line * pitch_;
      prefetch_pack(place.values);
      if (Op::kHasCotangent) prefetch_pack(place.cotangent);
    }
  }

  // The maximum gets its own pass: an online step would cost every entry a second exponential.
  __device__ __forceinline__ void summarise(SummaryOf<Op> (&summaries)[N]) const {
    float peaks[N];
    for_each_index<N>([&](int i) { peaks[i] = -FLT_MAX; });
    if constexpr (Op::kFields & kExponential) {
      for_each_line([&](Pack<Op, 1>(&entries)[N], int) {
        for_each_index<N>([&](int i) { peaks[i] = entries[i].peak(peaks[i]); });
      });
    }
    for_each_index<N>([&](int i) { summaries[i] = SummaryOf<Op>::up_to(peaks[i]); });
    for_each_line([&](Pack<Op, 1>(&entries)[N], int) {
      for_each_index<N>([&](int i) { entries[i].add_to(summaries[i]); });
    });
  }

  __device__ __forceinline__ void write(const FinishOf<Op> (&finishes)[N],
                                        const SummaryOf<Op> (&summaries)[N]) const {
    for_each_line([&](Pack<Op, 1>(&entries)[N], int line) {
      float results[N];
      for_each_index<N>([&](int i) {
        entries[i].weigh(summaries[i].max);
        entries[i].finish_into(finishes[i], results + i);
      });
      (streams_ + line * pitch_).template write<N>(results);
    });
  }

 private:
  static __device__ int slot(int line) { return line * blockDim.x + threadIdx.x; }

  template <class Visit>
  __device__ __forceinline__ void for_each_line(Visit visit) const {
    constexpr int kUnroll = Format::kGeneral || N == 8 ? 1 : N == 4 ? 2 : 4;
    wait_for_copies();
#pragma unroll kUnroll
    for (int line = threadIdx.y; line < lines_; line += blockDim.y) {
      const auto inputs = stage_.read(slot(line), streams_ + line * pitch_);
      Pack<Op, 1> entries[N];
      for_each_index<N>([&](int i) {
        const Pack<Op, 1> entry{{inputs.value[i]}, {inputs.cotangent[i]}};
        entries[i] = rows_[i].complete(params_, entry, line);
      });
      visit(entries, line);
    }
  }

  const Params& params_;
  const Stage<Op, Format> stage_;
  const Streams<Op, Format> streams_;
  const int64_t pitch_;
  const int lines_;
  Row<Op, Format> rows_[N];
};

// The table starts with this part's summaries of the tile's rows, and ends with the whole rows'.
template <class Op>
__device__ __forceinline__ void merge_parts(const Sharing& sharing,
                                            const ClusterExchange<Op>& exchange,
                                            const SummaryTable<SummaryOf<Op>>& table, int row_count,
                                            int thread, int threads) {
  if (thread < row_count) exchange.post(thread, table.get(thread));
  exchange.begin_fetching();
  const int copies = min(threads / row_count, sharing.parts);
  const int copy = thread / row_count, index = thread % row_count;
  if (copy < copies) {
    auto summary = SummaryOf<Op>::empty();
#pragma unroll 4
    for (int other = copy; other < sharing.parts; other += copies) {
      summary.merge(exchange.fetch(index, other));
    }
    table.put(thread, summary);
  }
  merge_table(table, row_count, copies, thread, threads);
  exchange.end_fetching();
}

// Two blocks' registers fit a multiprocessor, unless a thread's summaries would spill.
template <class Op, class Format>
inline constexpr int kResidentBlocks = field_count(Op::kFields) * Format::kPack <= 16 ? 2 : 1;

template <class Op, class Format>
__global__ void __launch_bounds__(kMaxColumnsThreads, kResidentBlocks<Op, Format>)
    columns_kernel(const __grid_constant__ typename Format::Params params,
                   const __grid_constant__ Sharing sharing,
                   const __grid_constant__ ColumnsGeometry geometry, Divisor by_tiles_across,
                   int ahead) {
  using S = SummaryOf<Op>;
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const Stage<Op, Format> stage(dynamic_shared_memory(), geometry.slots);
  const SummaryTable<S> table{static_cast<float*>(stage.end()), geometry.table_size};
  const ClusterExchange<Op> exchange(
      {table.words + table.size * field_count(Op::kFields), geometry.tile_rows});
  const int64_t tiles = rows.outer * geometry.tiles_across;
  const int item = first_item(rows.phase);
  const int64_t first_tile = sharing.by_parts.divide(item);
  const int part = item - first_tile * sharing.parts;
  const int tile_step = sharing.by_parts.divide(gridDim.x);
  const int64_t begin = part * geometry.part_lines;
  const auto strip_of = [&](int64_t tile) {
    return Strip<Op, Format>::of(rows, geometry, by_tiles_across, tile);
  };
  const auto round_of = [&](const Strip<Op, Format>& strip, int64_t first) {
    const int64_t lines = min(begin + geometry.part_lines, strip.lines) - first;
    return Round<Op, Format>(params, stage, strip, geometry.pitch, first,
                             max(min(lines, int64_t{geometry.round_lines}), int64_t{0}));
  };

  for (int64_t tile = first_tile; tile < tiles; tile += tile_step) {
    const auto strip = strip_of(tile);
    const int64_t end = min(begin + geometry.part_lines, strip.lines);
    S summaries[N];
    RunningSummary<Math, Op::kFields> running[N];
    int64_t first = begin;
    for (;; first += geometry.round_lines) {
      const auto round = round_of(strip, first);
      round.start_fill();
      if (N > 1 && ahead && tile + ahead < tiles) {
        wait_for_copies();
        round_of(strip_of(tile + ahead), first).prefetch();
      }
      if (rows.phase != Phase::kFinish) round.summarise(summaries);
      if (geometry.part_lines <= geometry.round_lines) break;
      for_each_index<N>([&](int i) {
        running[i].add(summaries[i]);
        summaries[i] = running[i].result();
      });
      if (first + geometry.round_lines >= end) break;
      wait_for_copies();
    }

    if (rows.phase == Phase::kFinish) {
      strip.for_each_row([&](int i, int index) {
        summaries[i] = given_summary<Op>(rows, strip.first_row + index);
      });
    } else {
      merge_lanes_of_each(summaries, geometry.shuffled_lines * blockDim.x, blockDim.x);
    }
    if (rows.phase != Phase::kFinish && table.size > 0) {
      const int shift = __ffs(geometry.shuffled_lines) - 1, copy = threadIdx.y >> shift;
      if (copy << shift == threadIdx.y) {
        const int first_place = (copy * blockDim.x + threadIdx.x) * N;
        for_each_index<N>([&](int i) { table.put(first_place + i, summaries[i]); });
      }
      merge_table(table, geometry.tile_rows, geometry.copies, thread, threads);
      if (sharing.meeting == Meeting::kCluster) {
        merge_parts(sharing, exchange, table, strip.row_count, thread, threads);
      }
      strip.for_each_row([&](int i, int index) { summaries[i] = table.get(index); });
      __syncthreads();
    }

    if (rows.phase == Phase::kSummarise) {
      strip.for_each_row([&](int i, int index) {
        if (thread * N + i < strip.row_count) {
          write_part_summary(rows, sharing, strip.first_row + index, part, summaries[i]);
        }
      });
    } else {
      FinishOf<Op> finishes[N];
      strip.for_each_row([&](int i, int index) {
        finishes[i] =
            make_finish<Op>(rows, strip.first_row + index, summaries[i], summaries[i].max);
      });
      const auto round_at = [&](int64_t line) { return round_of(strip, line); };
      write_rounds(begin, first, geometry.round_lines, round_at, finishes, summaries);
    }
    if (sharing.meeting == Meeting::kCluster) exchange.end_item();
  }
}

}  // namespace

cudaError_t launch_columns(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const ColumnsGeometry geometry(rows, plan);
  const Sharing sharing(rows, plan);
  const Grid grid{rows.outer * geometry.tiles_across * plan.parts,
                  dim3(plan.lanes, plan.threads / plan.lanes), geometry.shared_bytes,
                  sharing.meeting, plan.parts};
  const auto start = [&](auto op, auto format) {
    return enqueue(columns_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry, Divisor(geometry.tiles_across),
                   plan.ahead);
  };
  if (plan.pack == 1) return visit_single(launch, start);
  return visit_op(rows.op, [&](auto op) {
    return visit_typed<Variant::kPlain>(rows.values.dtype,
                                        [&](auto format) { return start(op, format); });
  });
}

}  // namespace jax_softmax::cuda
