// The split schedule: blocks all over the GPU keep the parts of a row in shared memory, and meet in
// scratch. Items start in order, and a block takes its next only once its row has met. The blocks
// are at least as many as a row's parts, so the earliest row that has not met is wholly in
// progress.
#include "cuda/device/scratch_exchange.cuh"
#include "cuda/schedules/in_shared_memory.cuh"
#include "cuda/schedules/schedules.cuh"

namespace jax_softmax::cuda {
namespace {

// The packs of a row that follow those in shared memory. They go through registers in both passes,
// and the parts take turns along them. The second pass goes backwards, from what L2 still holds.
template <class Op, class Format>
class Overflow {
 public:
  static constexpr int N = Format::kPack;

  __device__ __forceinline__ Overflow(const RowPart<Op, Format>& part, int parts)
      : part_(part),
        step_(parts * kSlots * blockDim.x),
        begin_(parts * part.round_packs + part.index * kSlots * blockDim.x + threadIdx.x),
        next_(begin_) {}

  // Keeps memory busy while the block summarises what it holds.
  __device__ __forceinline__ void prefetch() const {
    if (threadIdx.x != 0 || !has_more()) return;
    next_place().prefetch(min(packs_left(), kSlots * blockDim.x) * N);
  }

  __device__ __forceinline__ void add_to(SummaryOf<Op>& summary) {
    if (!has_more()) return;
    RunningSummary<Math, Op::kFields> running;
    running.add(summary);
    for (; has_more(); next_ += step_) {
      auto own = SummaryOf<Op>::empty();
      for_each_pack([&](Pack<Op, N> pack, const auto&) { pack.merge_into(own); });
      running.add(own);
    }
    summary = running.result();
  }

  // After `add_to`.
  __device__ __forceinline__ void write(const FinishOf<Op>& finish, float reference) {
    while (kExists && (next_ -= step_) >= begin_) {
      for_each_pack([&](Pack<Op, N> pack, const auto& place) {
        pack.weigh(reference);
        place.write(pack, finish);
      });
    }
  }

 private:
  static constexpr bool kExists = may_overflow(Format::kVariant, Op::kFields);
  static constexpr int kSlots = Op::kHasCotangent ? 2 : 4;

  __device__ bool has_more() const { return kExists && next_ < part_.cut.packs; }
  __device__ unsigned packs_left() const { return min(part_.cut.packs - next_, int64_t{step_}); }
  __device__ __forceinline__ Streams<Op, Format> next_place() const {
    return Streams<Op, Format>::at(Format::rows(part_.params), part_.row) + part_.cut.head +
           next_ * N;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    const auto first = next_place();
    const unsigned packs = packs_left();
    const auto for_each_slot = [&](auto use) {
      for_each_index<kSlots>([&](int slot) {
        if (slot == 0 || slot * blockDim.x < packs) use(slot, first + slot * blockDim.x * N);
      });
    };
    InputBits bits[kSlots];
    for_each_slot([&](int slot, const auto& place) { bits[slot] = place.load_through_l2(); });
    const Row<Op, Format> row(part_.params, part_.row);
    for_each_slot([&](int slot, const auto& place) {
      visit(row.complete(part_.params, place.template unpack<N>(bits[slot]), 0), place);
    });
  }

  const RowPart<Op, Format>& part_;
  const int step_, begin_;
  int64_t next_;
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

    Overflow<Op, Format> overflow(part, sharing.parts);
    overflow.prefetch();
    auto summary = part.first_round().summarise();
    overflow.add_to(summary);
    summary = part.merge_threads(summary, loose);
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
    overflow.write(finish, summary.max);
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
