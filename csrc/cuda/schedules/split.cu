// The split schedule: blocks all over the GPU keep the parts of a row in shared memory, and meet in
// scratch. Items start in order, and a block takes its next only once its row has met. The blocks
// are at least as many as a row's parts, so the earliest row that has not met is wholly in
// progress.
#include "cuda/schedules/in_shared_memory.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

// Blocks poll scratch, which is safe because a cooperative launch keeps them all resident.
template <class Op>
class ScratchExchange {
 public:
  using S = SummaryOf<Op>;

  // `scratch` is a ticket counter and then [rows, fields, parts + 1]. The last slot is the row's.
  __device__ ScratchExchange(uint32_t* scratch, int parts) : scratch_(scratch), parts_(parts) {}

  // All threads of the grid call this, and then `open` before anything else.
  __device__ __forceinline__ void clear(int64_t rows) const {
    const int64_t words = 1 + rows * kFieldCount * (parts_ + 1), threads = gridDim.x * blockDim.x;
#pragma unroll 1
    for (int64_t word = blockIdx.x * blockDim.x + threadIdx.x; word < words; word += threads) {
      scratch_[word] = word == 0 ? gridDim.x : kNotPosted;
    }
  }
  __device__ __forceinline__ void open() const { cooperative_groups::this_grid().sync(); }

  // The first item that no block has yet.
  __device__ __forceinline__ uint32_t take_ticket() const { return atomicAdd(scratch_, 1); }

  __device__ __forceinline__ void post(int64_t row, int part, S summary) const {
    summary.for_each_field([&](int field, float value) {
      *slot(row, field, part) = min(__float_as_uint(value), kNotPosted - 1);
    });
  }

  // For a whole block. Every thread gets the result.
  __device__ __forceinline__ S merge_parts(int64_t row) const {
    S summary = S::empty();
#pragma unroll 1
    for (int part = threadIdx.x; part < parts_; part += blockDim.x) summary.merge(fetch(row, part));
    return merge_block(summary, threadIdx.x, blockDim.x);
  }

  // Many blocks that each read every part would hold up the loads of queued rows. So the last part
  // merges for all. Only thread 0 gets the result.
  __device__ __forceinline__ S merge_parts_once(int64_t row, int part) const {
    if (part < parts_ - 1) return threadIdx.x == 0 ? fetch(row, parts_) : S::empty();
    const S summary = merge_parts(row);
    if (threadIdx.x == 0) post(row, parts_, summary);
    return summary;
  }

 private:
  static constexpr int kFieldCount = field_count(Op::kFields);
  // A NaN that `post` turns into another. Each word announces itself, so no fence is needed.
  static constexpr uint32_t kNotPosted = ~0u;

  __device__ __forceinline__ volatile uint32_t* slot(int64_t row, int field, int part) const {
    return scratch_ + 1 + (row * kFieldCount + field) * (parts_ + 1) + part;
  }

  __device__ __forceinline__ S fetch(int64_t row, int part) const {
    S summary = S::empty();
    for (bool waiting = true; waiting;) {
      waiting = false;
      summary.for_each_field([&](int field, float& value) {
        const uint32_t bits = *slot(row, field, part);
        waiting |= bits == kNotPosted;
        value = __uint_as_float(bits);
      });
      if (waiting) __nanosleep(100);  // Polling at full speed delays the posts.
    }
    return summary;
  }

  uint32_t* scratch_;
  int parts_;
};

template <class Op, class Format>
__global__ void __launch_bounds__(max_staged_threads(Format::kGeneral), 1)
    split_kernel(const __grid_constant__ typename Format::Params params,
                 const __grid_constant__ Sharing sharing, StagedGeometry geometry, int ahead,
                 bool takes_tickets, uint32_t* scratch) {
  const Rows& rows = Format::rows(params);
  const ScratchExchange<Op> exchange(scratch, sharing.parts);
  const int64_t items = rows.outer * sharing.parts;
  const auto part_of = [&](int64_t item) {
    return RowPart<Op, Format>(params, sharing, geometry, item);
  };
  part_of(blockIdx.x).first_round().start_fill();
  exchange.clear(rows.outer);

  for (int64_t item = blockIdx.x, next = items; item < items; item = next) {
    const auto part = part_of(item);
    auto loose = part.load_loose();
    if (item == blockIdx.x) exchange.open();

    auto summary = part.merge_threads(part.first_round().summarise(), loose);
    if (threadIdx.x == 0) {
      exchange.post(part.row, part.index, summary);
      // This keeps memory busy during the wait. Any sooner, it would delay the row's own loads.
      if (ahead && item + ahead < items) part_of(item + ahead).first_round().prefetch();
    }
    if (items <= gridDim.x) {
      summary = exchange.merge_parts(part.row);
    } else {
      __shared__ SummaryOf<Op> whole_row;
      __shared__ uint32_t ticket;
      summary = exchange.merge_parts_once(part.row, part.index);
      if (threadIdx.x == 0) {
        whole_row = summary;
        ticket = takes_tickets ? exchange.take_ticket() : item + gridDim.x;
      }
      __syncthreads();
      summary = whole_row;
      next = ticket;
    }

    if (rows.phase == Phase::kSummarise) {
      if (threadIdx.x == 0) write_part_summary(rows, sharing, part.row, part.index, summary);
      if (next < items) part_of(next).first_round().start_fill();
      continue;
    }
    const auto finish = make_finish<Op>(rows, part.row, summary, summary.max);
    part.write_loose(loose, finish, summary.max);
    if (next < items) {
      part.first_round().write_and_fill(finish, summary.max, part_of(next).first_round());
    } else {
      part.first_round().write(finish, summary.max);
    }
  }
}

}  // namespace

cudaError_t launch_split(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  if (rows.phase == Phase::kFinish) return launch_staged(launch);  // The parts need not meet.
  const Plan& plan = launch.plan;
  const StagedGeometry geometry(rows, plan);
  const Sharing sharing(rows, plan);
  int64_t resident = kQueuedBlocks * launch.device.multiprocessors;
  if (!plan.takes_tickets) resident -= resident % plan.parts;  // Each wave is of whole rows.
  const Grid grid{std::min(rows.outer * plan.parts, resident), dim3(plan.threads),
                  geometry.shared_bytes, sharing.meeting, plan.parts};
  return visit_packed(launch, [&](auto op, auto format) {
    return enqueue(split_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry, plan.ahead, plan.takes_tickets,
                   static_cast<uint32_t*>(launch.scratch));
  });
}

}  // namespace jax_softmax::cuda
