// The span schedule, for rows too narrow to align. A block copies one run of memory that holds many
// whole rows, works on them in shared memory an entry at a time, and copies the run back.
#include "cuda/device/spaced_entries.cuh"
#include "cuda/rows/in_registers.cuh"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {
namespace {

constexpr int kTinyWidth = 7;

// Calls whole(to, from) for the 16-byte pieces of a run. Only the array's last run has a rest.
template <class Whole>
__device__ __forceinline__ void copy_run(char* to, const char* from, int bytes, Whole whole) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const int whole_bytes = bytes & -kPackBytes;
#pragma unroll 2
  for (int i = thread * kPackBytes; i < whole_bytes; i += threads * kPackBytes) {
    whole(to + i, from + i);
  }
  if (const int i = whole_bytes + thread; i < bytes) to[i] = from[i];
}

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
  Streams<Op, Format> shared;
  int64_t first_row;
  int count, spread;
  Divisor by_inner;

  // Calls visit(row's number, its first entry, exists). A row past the last repeats the last, so
  // that its threads can keep their warp company.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const unsigned width = shared.rows.width, inner = shared.rows.inner;
    const int place_in_warp = threadIdx.y & (kWarpSize / blockDim.x - 1);
    const int step = spread > 1 ? 1 : blockDim.y;
    int wanted = threadIdx.y * spread;
#pragma unroll 1
    for (int done = threadIdx.y - place_in_warp; done < count; done += blockDim.y, wanted += step) {
      const unsigned row = min(wanted, count - 1);
      unsigned start = row * width;
      if (inner > 1)
        start = static_cast<unsigned>(by_inner.divide(row)) * (width - 1) * inner + row;
      visit(first_row + row, shared + start, wanted < count);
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
    RowShare share{static_cast<unsigned>(rows.inner), 0, static_cast<int>(rows.width)};
    share.writes = exists;
    run_in_registers<kFewer, kSlots, 0, Team::kFromShared>(rows, row, start, share);
  });
}

// On the narrowest rows, deciding anything at run time would cost more than the arithmetic.
template <int kWidth, class Op, class Format>
__device__ __forceinline__ bool hold_tiny_rows(const Rows& rows, const Streams<Op, Format>& shared,
                                               int count) {
  if constexpr (kWidth > kTinyWidth) {
    return false;
  } else {
    if (rows.width != kWidth) return hold_tiny_rows<kWidth + 1>(rows, shared, count);
#pragma unroll 2
    for (int row = threadIdx.y; row < count; row += blockDim.y) {
      run_in_registers<kWidth, kWidth, 0, Team::kOneThread>(rows, 0, shared + row * kWidth,
                                                            {1, 0, kWidth});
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
    span_kernel(const __grid_constant__ typename Format::Params params, SpanGeometry span,
                Divisor by_inner, int slots) {
  const Rows& rows = Format::rows(params);
  const int64_t first_slab = int64_t{blockIdx.x} * span.slabs;
  const int slabs = min(rows.outer - first_slab, int64_t{span.slabs});
  const int entries = slabs * span.slab_size;
  const auto global = Streams<Op, Format>::at(rows, first_slab);
  const auto shared = Streams<Op, Format>::in_shared_memory(rows, span.layout);

  for_each_index<kInputCount<Op>>([&](int i) {
    copy_run(shared.inputs[i], global.inputs[i], entries * global.size(rows.inputs[i]),
             [](char* to, const char* from) { start_copy(to, from); });
  });
  if constexpr (Format::kPack > 1) {
    prefetch_row_data<Op>(rows, first_slab * rows.inner, slabs * rows.inner);
  }
  wait_for_copies();
  __syncthreads();

  const SpanRows<Op, Format> own_rows{shared, first_slab * rows.inner,
                                      slabs * static_cast<int>(rows.inner),
                                      slabs == span.slabs ? span.spread : 1, by_inner};
  if constexpr (Format::kPack > 1) {
    own_rows.for_each([&](int64_t row, const Streams<Op, Format>& start, bool exists) {
      SpanReader<Op, Format> reader{
          {params, row}, {start, static_cast<int>(rows.inner)}, row, exists};
      run_phase<Op, Format, Duties::kAnyPhase>(rows, row, reader);
    });
    if (rows.phase == Phase::kSummarise) return;
  } else if (blockDim.x > 1 || rows.inner > 1 || !hold_tiny_rows<2>(rows, shared, own_rows.count)) {
    hold_rows<0, 4, 8, 12, kSpanSlots>(own_rows, slots);
  }

  __syncthreads();
  for_each_index<kOutputCount<Op>>([&](int i) {
    if (!global.has_output(i)) return;
    copy_run(global.outputs[i], shared.outputs[i], entries * global.size(rows.outputs[i]),
             [](char* to, const char* from) {
               *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
             });
  });
}

}  // namespace

cudaError_t launch_span(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const SpanGeometry span(rows, plan);
  const Grid grid{ceil_div<int64_t>(rows.outer, plan.slabs),
                  dim3(plan.lanes, plan.threads / plan.lanes), plan.shared_bytes};
  const auto start = [&](auto op, auto format) {
    return enqueue(span_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), span, Divisor(rows.inner), plan.slots);
  };
  return plan.pack == 1 ? visit_instance<Family::kBare, 1>(launch, start)
                        : visit_instance<Family::kByEntry, 4>(launch, start);
}

}  // namespace jax_softmax::cuda
