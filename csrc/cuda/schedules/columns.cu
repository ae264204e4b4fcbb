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
  // What a copy reads. A single entry's word may hold the next.
  static constexpr int kCopied = N > 1 ? N : 2;
  static constexpr bool kMayHaveEdges = N == 1 || may_fold_lines(Op::kFields);

  Streams<Op, Format> streams;  // At line 0.
  int64_t lines;
  int64_t first_row;  // The tile's.
  int row_count;      // The tile's; the last one across may be short.
  int first_index;    // In the tile, of the row that the pack starts with.
  int turn;           // Which of the tile's rows has index 0.
  int lead;           // Entries of the first pack that lie before the slab.
  int reach;          // Entries from the start of the last pack to the slab's end, up to kCopied.

  static __device__ __forceinline__ Strip of(const Rows& rows, const ColumnsGeometry& geometry,
                                             const Divisor& by_tiles_across, int64_t tile) {
    const int64_t outer = by_tiles_across.divide(tile);
    const int64_t tile_start = (tile - outer * geometry.tiles_across) * geometry.tile_rows;
    const int skew = kMayHaveEdges ? outer * rows.values.outer_stride & (N - 1) : 0;
    const int64_t start = tile_start + threadIdx.x * N - skew;
    int64_t lines = geometry.whole_lines, reach = geometry.last_line_size + geometry.pitch - start;
    for (; reach > geometry.pitch; reach -= geometry.pitch) ++lines;
    const bool folded = geometry.pitch > rows.inner;
    return {Streams<Op, Format>::at(rows, outer) + start,
            start < geometry.pitch ? lines : 0,
            outer * rows.inner + tile_start,
            static_cast<int>(min(rows.inner - tile_start, int64_t{geometry.tile_rows})),
            static_cast<int>(folded ? threadIdx.x * N % geometry.tile_rows : threadIdx.x * N),
            skew ? (geometry.tile_rows * N - skew) % geometry.tile_rows : 0,
            threadIdx.x == 0 ? skew : 0,
            kMayHaveEdges ? static_cast<int>(min(reach, int64_t{kCopied})) : kCopied};
  }

  __device__ __forceinline__ int64_t row(int index) const {
    return first_row + index + (index + turn < row_count ? turn : turn - row_count);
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
        lines_(lines),
        lead_(first_line == 0 ? strip.lead : 0),
        reach_(first_line + lines == strip.lines ? strip.reach : kCopied) {
    if (lines == 0) return;
    strip.for_each_row(
        [&](int i, int index) { rows_[i] = {params, strip.row(index), first_line}; });
  }

  __device__ __forceinline__ void start_fill() const {
    for_each_line<Op::kHasCotangent ? 4 : 8>(
        [&](int line) {
          if (rows_[0].reaches(line)) stage_.start_fill(slot(line), place(line));
        },
        [&](int line, unsigned in_slab) {
          if (rows_[0].reaches(line)) stage_.fill_partly(slot(line), place(line), in_slab);
        });
  }

  __device__ __forceinline__ void prefetch() const {
    for_each_line<4>([&](int line) {
      prefetch_pack(place(line).values);
      if (Op::kHasCotangent) prefetch_pack(place(line).cotangent);
    });
  }

  // The maximum gets its own pass: an online step would cost every entry a second exponential.
  __device__ __forceinline__ void summarise(SummaryOf<Op> (&summaries)[N]) const {
    float peaks[N] = {};
    wait_for_copies();
    if constexpr (Op::kFields & kExponential) find_peaks(peaks);
    for_each_index<N>([&](int i) { summaries[i] = SummaryOf<Op>::up_to(peaks[i]); });
    for_each_line<kUnroll>([&](int line) {
      for_each_entry(line, [&](int i, Pack<Op, 1> entry) { entry.add_to(summaries[i]); });
    });
  }

  __device__ __forceinline__ void write(const FinishOf<Op> (&finishes)[N],
                                        const SummaryOf<Op> (&summaries)[N]) const {
    float results[N];
    const auto finish = [&](int line) {
      for_each_entry(line, [&](int i, Pack<Op, 1> entry) {
        entry.weigh(summaries[i].max);
        entry.finish_into(finishes[i], results + i);
      });
    };
    const auto whole = [&](int line) {
      finish(line);
      place(line).template write<N>(results);
    };
    wait_for_copies();
    if constexpr (N == 1) return for_each_line<kUnroll>(whole);
    for_each_line<kUnroll>(whole, [&](int line, unsigned in_slab) {
      finish(line);
      for_each_index<N>([&](int i) {
        if (in_slab >> i & 1) (place(line) + i).template write<1>(results + i);
      });
    });
  }

 private:
  static constexpr int kCopied = Strip<Op, Format>::kCopied;
  static constexpr int kUnroll = Format::kGeneral || N == 8 ? 1 : N == 4 ? 2 : 4;

  static __device__ int slot(int line) { return line * blockDim.x + threadIdx.x; }
  __device__ __forceinline__ Streams<Op, Format> place(int line) const {
    return streams_ + line * pitch_;
  }

  __device__ __forceinline__ void find_peaks(float (&peaks)[N]) const {
    if constexpr (N == 8) {
      const DType dtype = streams_.dtype(streams_.rows.values);
      uint4 bits{~0u, ~0u, ~0u, ~0u};  // NaN, which loses to any number.
      for_each_line<4>(
          [&](int line) { bits = larger_entries(bits, stage_.value_bits(slot(line)), dtype); });
      decode<N>(bits, dtype, peaks);
      for_each_index<N>([&](int i) { peaks[i] = Math::max(peaks[i], -FLT_MAX); });
    } else {
      for_each_index<N>([&](int i) { peaks[i] = -FLT_MAX; });
      for_each_line<kUnroll>([&](int line) {
        for_each_entry(line, [&](int i, Pack<Op, 1> entry) { peaks[i] = entry.peak(peaks[i]); });
      });
    }
  }

  template <int kTimes, class Visit>
  __device__ __forceinline__ void for_each_line(Visit visit) const {
#pragma unroll kTimes
    for (int line = threadIdx.y; line < lines_; line += blockDim.y) visit(line);
  }

  // A pack at an edge of the slab goes to `edge`, with a bit for each entry that lies inside.
  template <int kTimes, class Inner, class Edge>
  __device__ __forceinline__ void for_each_line(Inner inner, Edge edge) const {
    if constexpr (!Strip<Op, Format>::kMayHaveEdges) return for_each_line<kTimes>(inner);
    const bool starts_at_edge = lead_ && threadIdx.y == 0;
    int line = starts_at_edge ? blockDim.y : threadIdx.y;
#pragma unroll kTimes
    for (; line < lines_ - (reach_ < kCopied); line += blockDim.y) inner(line);
#pragma unroll 1
    for (int left = starts_at_edge ? 0 : line; left < lines_; left = left < line ? line : lines_) {
      edge(left, (left == 0 ? ~0u << lead_ : ~0u) & (left == lines_ - 1 ? ~(~0u << reach_) : ~0u));
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_entry(int line, Visit visit) const {
    const auto inputs = stage_.read(slot(line), place(line));
    for_each_index<N>([&](int i) {
      const Pack<Op, 1> entry{{inputs.value[i]}, {inputs.cotangent[i]}};
      visit(i, rows_[i].complete(params_, entry, line));
    });
  }

  const Params& params_;
  const Stage<Op, Format> stage_;
  const Streams<Op, Format> streams_;
  const int64_t pitch_;
  const int lines_, lead_, reach_;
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

// As many blocks as leave a thread registers for its summaries.
template <class Op, class Format>
constexpr int resident_blocks() {
  if (Format::kPack == 1) return kColumnsBlocks + 1;
  return field_count(Op::kFields) * Format::kPack <= 16 ? kColumnsBlocks : kColumnsBlocks - 1;
}

template <class Op, class Format>
__global__ void __launch_bounds__(kMaxColumnsThreads, resident_blocks<Op, Format>())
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
  const unsigned item = own_item(rows.phase);
  const int64_t tile = sharing.by_parts.divide(item);
  const int part = item - tile * sharing.parts;
  const int64_t begin = part * geometry.part_lines;
  const auto strip_of = [&](int64_t tile) {
    return Strip<Op, Format>::of(rows, geometry, by_tiles_across, tile);
  };
  const auto round_of = [&](const Strip<Op, Format>& strip, int64_t first) {
    const int64_t lines = min(begin + geometry.part_lines, strip.lines) - first;
    return Round<Op, Format>(params, stage, strip, geometry.pitch, first,
                             max(min(lines, int64_t{geometry.round_lines}), int64_t{0}));
  };

  const auto strip = strip_of(tile);
  const int64_t end = min(begin + geometry.part_lines, strip.lines);
  S summaries[N];
  int64_t first = begin;
  // The usual case is apart, so that it needs no registers for running summaries.
  if (geometry.part_lines <= geometry.round_lines) {
    const auto round = round_of(strip, first);
    round.start_fill();
    if (N > 1 && ahead && item + ahead < gridDim.x) {
      wait_for_copies();
      round_of(strip_of(sharing.by_parts.divide(item + ahead)), first).prefetch();
    }
    if (rows.phase != Phase::kFinish) round.summarise(summaries);
  } else {
    RunningSummary<Math, Op::kFields> running[N];
    for (;; first += geometry.round_lines) {
      const auto round = round_of(strip, first);
      round.start_fill();
      round.summarise(summaries);
      for_each_index<N>([&](int i) { running[i].add(summaries[i]); });
      if (first + geometry.round_lines >= end) break;
    }
    for_each_index<N>([&](int i) { summaries[i] = running[i].result(); });
  }

  if (rows.phase == Phase::kFinish) {
    strip.for_each_row(
        [&](int i, int index) { summaries[i] = given_summary<Op>(rows, strip.row(index)); });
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
  }

  if (rows.phase == Phase::kSummarise) {
    strip.for_each_row([&](int i, int index) {
      if (thread * N + i < strip.row_count) {
        write_part_summary(rows, sharing, strip.row(index), part, summaries[i]);
      }
    });
  } else {
    FinishOf<Op> finishes[N];
    strip.for_each_row([&](int i, int index) {
      finishes[i] = make_finish<Op>(rows, strip.row(index), summaries[i], summaries[i].max);
    });
    const auto round_at = [&](int64_t line) { return round_of(strip, line); };
    write_rounds(begin, first, geometry.round_lines, round_at, finishes, summaries);
  }
  if (sharing.meeting == Meeting::kCluster) exchange.end_item();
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
