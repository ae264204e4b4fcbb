// The span schedule, for rows too narrow to align. A block copies the memory of many whole rows,
// works on them in shared memory an entry at a time, and copies it back.
#include "cuda/device/spaced_entries.cuh"
#include "cuda/plan/span_geometry.h"
#include "cuda/rows/in_registers.cuh"
#include "cuda/rows/launch.cuh"
#include "cuda/rows/tile_copy.cuh"

namespace jax_softmax::cuda {
namespace {

constexpr int kTinyWidth = 7;

// A thread takes several rows in turn, and would wait for memory at the start of each.
template <class Op>
__device__ __forceinline__ void prefetch_row_data(const Rows& rows, int64_t first_row, int count) {
  constexpr int kRowsInSector = 8;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
#pragma unroll 1
  for (int row = thread * kRowsInSector; row < count; row += threads * kRowsInSector) {
    const auto prefetch = [&](const auto* values) {
      if (values) prefetch_pack(reinterpret_cast<const char*>(values + first_row + row));
    };
    if (Op::kTakesLabels) prefetch(rows.labels);
    for_each_index<kRowOperandCount<Op>>([&](int i) { prefetch(rows.given.data[i]); });
  }
}

// A block's rows in shared memory. Threads along x share a row, and along y take different ones.
template <class Op, class Format>
struct SpanRows {
  const SpanGeometry& geometry;
  Streams<Op, Format> shared;
  int64_t first_row;
  int count, spread;

  __device__ __forceinline__ Streams<Op, Format> start_of(unsigned row) const {
    return shared +
           (row * geometry.row_step + __umulhi(row, geometry.slabs_per_row) * geometry.slab_gap);
  }

  // Calls visit(row's number, its first entry, exists). A row past the last repeats the last, so
  // that its threads can keep their warp company.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const int place_in_warp = threadIdx.y & (kWarpSize / blockDim.x - 1);
    const int step = spread > 1 ? 1 : blockDim.y;
    int wanted = threadIdx.y * spread;
#pragma unroll 1
    for (int done = threadIdx.y - place_in_warp; done < count; done += blockDim.y, wanted += step) {
      const unsigned row = min(wanted, count - 1);
      visit(first_row + row, start_of(row), wanted < count);
    }
  }
};

// Holds each row in the first of the kSlots that is enough. Only the slots past kFewer then need a
// bounds check.
template <int kFewer, int kSlots, int... kMore, class Op, class Format>
__device__ __forceinline__ void hold_rows(const SpanRows<Op, Format>& span, int slots) {
  if constexpr (sizeof...(kMore) > 0) {
    if (slots > kSlots) return hold_rows<kSlots, kMore...>(span, slots);
  }
  const Rows& rows = span.shared.rows;
  span.for_each([&](int64_t row, const Streams<Op, Format>& start, bool exists) {
    RowShare share{static_cast<unsigned>(span.geometry.pitch), 0, static_cast<int>(rows.width)};
    share.writes = exists;
    run_in_registers<kFewer, kSlots, 0, Team::kFromShared>(rows, row, start, share);
  });
}

// On the narrowest rows, deciding anything at run time would cost more than the arithmetic.
template <int kWidth, class Op, class Format>
__device__ __forceinline__ bool hold_tiny_rows(const SpanRows<Op, Format>& span) {
  if constexpr (kWidth > kTinyWidth) {
    return false;
  } else {
    const Rows& rows = span.shared.rows;
    if (rows.width != kWidth) return hold_tiny_rows<kWidth + 1>(span);
    const auto hold = [&](const Streams<Op, Format>& start, unsigned step) {
      run_in_registers<kWidth, kWidth, 0, Team::kOneThread>(rows, 0, start, {step, 0, kWidth});
    };
    if (rows.inner == 1) {
#pragma unroll 2
      for (int row = threadIdx.y; row < span.count; row += blockDim.y)
        hold(span.shared + row * kWidth, 1);
    } else {
#pragma unroll 1
      for (int row = threadIdx.y; row < span.count; row += blockDim.y)
        hold(span.start_of(row), span.geometry.pitch);
    }
    return true;
  }
}

// For any op and phase. It reads a row from shared memory once for each pass.
template <class Op, class Format>
struct SpanReader {
  using S = SummaryOf<Op>;

  const Row<Op, Format> options;
  const SpacedEntries<Op, Format> entries;
  const int64_t row;
  const bool exists;

  template <Pass kPass, class Visit>
  __device__ __forceinline__ S walk(S own, Visit visit) const {
    const int width = exists ? entries.first.rows.width : 0;
    walk_entries<kPass>(own, options, entries, width, threadIdx.x, blockDim.x, visit);
    return own;
  }
  __device__ __forceinline__ S merge(const S& own) const { return merge_lanes(own, blockDim.x); }
  __device__ __forceinline__ void report(const S& summary) const {
    if (exists && threadIdx.x == 0) write_results(entries.first.rows.summary, row, summary);
  }
};

template <class Op, class Format>
__global__ void __launch_bounds__(kMaxSpanThreads, 4)
    span_kernel(const __grid_constant__ typename Format::Params params,
                const __grid_constant__ SpanGeometry span, int slots) {
  const Rows& rows = Format::rows(params);
  const SpanPlace place = span.place_of(rows, blockIdx.x);
  const bool is_tile = span.tiles_across > 1;
  const int width = rows.width;
  const TileCopy<Op, Format> copy(rows, span.layout, span.pitch, place.first_entry,
                                  is_tile ? width : 1, is_tile ? place.rows : place.rows * width);

  copy.start_fill();
  if constexpr (Format::kPack > 1) prefetch_row_data<Op>(rows, place.first_row, place.rows);
  wait_for_copies();
  __syncthreads();

  const SpanRows<Op, Format> own_rows{span, copy.shared(), place.first_row, place.rows,
                                      place.rows == span.slabs ? span.spread : 1};
  if constexpr (Format::kPack > 1) {
    own_rows.for_each([&](int64_t row, const Streams<Op, Format>& start, bool exists) {
      SpanReader<Op, Format> reader{{params, row}, {start, span.pitch}, row, exists};
      run_phase<Op, Format, Duties::kAnyPhase>(rows, row, reader);
    });
    if (rows.phase == Phase::kSummarise) return;
  } else if (blockDim.x > 1 || !hold_tiny_rows<2>(own_rows)) {
    hold_rows<0, 4, 8, 12, kSpanSlots>(own_rows, slots);
  }

  __syncthreads();
  copy.write_back();
}

}  // namespace

cudaError_t launch_span(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const SpanGeometry span(rows, plan);
  const Grid grid{ceil_div<int64_t>(rows.outer, plan.slabs) * span.tiles_across,
                  dim3(plan.lanes, plan.threads / plan.lanes), plan.shared_bytes};
  const auto start = [&](auto op, auto format) {
    return enqueue(span_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), span, plan.slots);
  };
  return plan.pack == 1 ? visit_instance<Family::kBare, 1>(launch, start)
                        : visit_instance<Family::kByEntry, 4>(launch, start);
}

}  // namespace jax_softmax::cuda
