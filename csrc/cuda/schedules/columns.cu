// The columns schedules, for an axis other than the last. A pack holds one entry each of
// neighbouring rows, and a block keeps a tile of such rows in shared memory, with no transpose.
// Parts and rounds work as in staged.cu; ColumnsGeometry describes the tile.
#include "cuda/device/exchange.cuh"
#include "cuda/device/row.cuh"
#include "cuda/device/streams.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

template <int N, class Visit>
__device__ __forceinline__ void for_each_index(Visit visit) {
#pragma unroll
  for (int i = 0; i < N; ++i) visit(i);
}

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
      const auto inputs = streams_.template unpack<N>(stage_.read(slot(line)));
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
__device__ __forceinline__ void merge_parts(const Sharing& sharing, const Exchange<Op>& exchange,
                                            const SummaryTable<SummaryOf<Op>>& table,
                                            int64_t first_row, int row_count, int part, int thread,
                                            int threads) {
  if (thread < row_count) exchange.post(first_row + thread, thread, part, table.get(thread));
  exchange.begin_fetching();
  const int copies = min(threads / row_count, sharing.parts);
  const int copy = thread / row_count, index = thread % row_count;
  if (copy < copies) {
    RunningSummary<Math, Op::kFields> running;
#pragma unroll 1
    for (int other = copy; other < sharing.parts; other += copies) {
      running.add(exchange.fetch(first_row + index, index, other));
    }
    table.put(thread, running.result());
  }
  merge_table(table, row_count, copies, thread, threads);
  exchange.end_fetching();
}

template <class Op, class Format>
__global__ void __launch_bounds__(kMaxColumnsThreads)
    columns_kernel(const __grid_constant__ typename Format::Params params,
                   const __grid_constant__ Sharing sharing,
                   const __grid_constant__ ColumnsGeometry geometry, Divisor by_tiles_across) {
  using S = SummaryOf<Op>;
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const Stage<Op, Format> stage(dynamic_shared_memory(), geometry.slots);
  const SummaryTable<S> table{static_cast<float*>(stage.end()), geometry.table_size};
  const Exchange<Op> exchange(
      sharing, {table.words + table.size * field_count(Op::kFields), geometry.tile_rows});
  const int64_t tiles = rows.outer * geometry.tiles_across;
  const int64_t first_tile = sharing.by_parts.divide(blockIdx.x);
  const int part = blockIdx.x - first_tile * sharing.parts;
  const int tile_step = sharing.by_parts.divide(gridDim.x);

  if (sharing.meeting == Meeting::kScratch) {
#pragma unroll 1
    for (int64_t tile = first_tile; tile < tiles; tile += tile_step) {
      const auto strip = Strip<Op, Format>::of(rows, geometry, by_tiles_across, tile);
      if (thread < strip.row_count) exchange.clear(strip.first_row + thread, part);
    }
    exchange.open();
  }

  for (int64_t tile = first_tile; tile < tiles; tile += tile_step) {
    const auto strip = Strip<Op, Format>::of(rows, geometry, by_tiles_across, tile);
    const int64_t begin = part * geometry.part_lines;
    const int64_t end = min(begin + geometry.part_lines, strip.lines);
    const auto round_at = [&](int64_t first) {
      return Round<Op, Format>(params, stage, strip, geometry.pitch, first,
                               max(min(end - first, int64_t{geometry.round_lines}), int64_t{0}));
    };

    S summaries[N];
    RunningSummary<Math, Op::kFields> running[N];
    int64_t first = begin;
    for (;; first += geometry.round_lines) {
      const auto round = round_at(first);
      round.start_fill();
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
    } else if (table.size > 0) {
      for_each_index<N>([&](int i) { table.put(thread * N + i, summaries[i]); });
      merge_table(table, geometry.tile_rows, geometry.copies, thread, threads);
      if (sharing.meeting != Meeting::kNone) {
        merge_parts(sharing, exchange, table, strip.first_row, strip.row_count, part, thread,
                    threads);
      }
      strip.for_each_row([&](int i, int index) { summaries[i] = table.get(index); });
      __syncthreads();
    }

    if (rows.phase == Phase::kSummarise) {
      strip.for_each_row([&](int i, int index) {
        if (part == 0 && thread * N + i < strip.row_count) {
          write_summary(rows.summary, strip.first_row + index, summaries[i]);
        }
      });
    } else {
      FinishOf<Op> finishes[N];
      strip.for_each_row([&](int i, int index) {
        finishes[i] =
            make_finish<Op>(rows, strip.first_row + index, summaries[i], summaries[i].max);
      });
      for (bool is_staged = true; first >= begin; first -= geometry.round_lines) {
        const auto round = round_at(first);
        if (!is_staged) round.start_fill();
        is_staged = false;
        round.write(finishes, summaries);
      }
    }
    exchange.end_item();
  }
}

}  // namespace

cudaError_t launch_columns(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const ColumnsGeometry geometry(rows, plan);
  const Sharing sharing{meeting_of(rows, plan), plan.parts, Divisor(plan.parts),
                        static_cast<uint32_t*>(launch.scratch)};
  const Grid grid{rows.outer * geometry.tiles_across * plan.parts,
                  dim3(plan.lanes, plan.threads / plan.lanes), geometry.shared_bytes,
                  sharing.meeting, plan.parts};
  const auto start = [&](auto op, auto format) {
    return enqueue(columns_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry,
                   Divisor(geometry.tiles_across));
  };
  if (plan.pack == 1) return visit_single(launch, start);
  return visit_op(rows.op, [&](auto op) {
    return visit_typed<Variant::kPlain>(rows.values.dtype,
                                        [&](auto format) { return start(op, format); });
  });
}

}  // namespace jax_softmax::cuda
