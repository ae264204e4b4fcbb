// The split schedule: blocks all over the GPU keep the parts of a row in shared memory, and meet in
// scratch. Items start in order, and a block takes its next only once its row has met. The blocks
// are at least as many as a row's parts, so the earliest row that has not met is wholly in
// progress.
#include "cuda/device/scratch_exchange.cuh"
#include "cuda/rows/in_shared_memory.cuh"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {
namespace {

// The packs of a row that follow those in shared memory. They go through registers in both passes,
// and the parts take turns along them. The second pass goes backwards, from what L2 still holds.
template <class Op, class Format>
class Overflow {
 public:
  using S = SummaryOf<Op>;
  using Packs = Batch<Format::kPack>;

  __device__ __forceinline__ Overflow(const RowPart<Op, Format>& part, int parts, int part_packs)
      : part_(part),
        step_(parts * kSlots * blockDim.x),
        begin_(parts * part_packs + part.index * kSlots * blockDim.x + threadIdx.x),
        next_(begin_) {}

  // Keeps memory busy while the block summarises what it holds.
  __device__ __forceinline__ void prefetch() const {
    if (threadIdx.x != 0 || !has_more()) return;
    next_place().prefetch(min(packs_left(), kSlots * blockDim.x) * Packs::kPack);
  }

  __device__ __forceinline__ void add_to(S& summary, const GivenOf<Op>& given) {
    if (!has_more()) return;
    RunningSummary<Math, Op> running;
    running.add(summary);
    for (; has_more(); next_ += step_) {
      S own = S::start(given);
      for_each_pack([&](Pack<Op, Packs::kPack>& pack, const auto&) {
        raise_peaks(own, pack);
        pack.add_to(own, given);
      });
      running.add(own);
    }
    summary = running.result();
  }

  // After `add_to`.
  __device__ __forceinline__ void write(const Finisher<Op>& finisher) {
    while ((next_ -= step_) >= begin_) {
      for_each_pack([&](Pack<Op, Packs::kPack>& pack, const auto& place) {
        place.write(Packs{0}, pack, finisher);
      });
    }
  }

 private:
  static constexpr int kSlots = 4 / kInputCount<Op>;

  __device__ bool has_more() const { return next_ < part_.cut.packs; }
  __device__ unsigned packs_left() const { return min(part_.cut.packs - next_, int64_t{step_}); }
  __device__ __forceinline__ Streams<Op, Format> next_place() const {
    return part_.place(part_.column_of(next_));
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    const auto first = next_place();
    const unsigned packs = packs_left();
    const auto for_each_slot = [&](auto use) {
      for_each_index<kSlots>([&](int slot) {
        if (slot == 0 || slot * blockDim.x < packs)
          use(slot, first + slot * blockDim.x * Packs::kPack);
      });
    };
    InputBits<1> bits[kSlots];
    for_each_slot([&](int slot, const auto& place) { place.load_through_l2(bits[slot]); });
    const Row<Op, Format> row(part_.params, part_.row);
    for_each_slot([&](int slot, const auto& place) {
      Pack<Op, Packs::kPack> pack;
      place.unpack(Packs{0}, bits[slot], pack);
      row.complete(pack, Packs{0}, bits[slot], pack.kAll);
      visit(pack, place);
    });
  }

  const RowPart<Op, Format>& part_;
  const int step_, begin_;
  int64_t next_;
};

template <class Op, class Format>
__global__ void __launch_bounds__(max_split_threads(Format::kVariant, kFacts<Op>), 1)
    split_kernel(const __grid_constant__ typename Format::Params params,
                 const __grid_constant__ Sharing sharing, PartGeometry geometry,
                 SharedArrays layout, int ahead, bool takes_tickets, uint32_t* scratch) {
  const Rows& rows = Format::rows(params);
  const ScratchExchange<Op> exchange(scratch, sharing.parts);
  const int64_t items = rows.outer * sharing.parts;
  const auto part_of = [&](int64_t item) {
    return RowPart<Op, Format>::of_item(params, geometry, sharing, item);
  };
  const auto staged_of = [&](int64_t item) {
    return StagedPart<Op, Format>(part_of(item), layout);
  };
  staged_of(blockIdx.x).start_fill();
  exchange.clear(rows.outer);

  for (int64_t item = blockIdx.x, next = items; item < items; item = next) {
    const auto part = part_of(item);
    StagedPart<Op, Format> staged(part, layout);
    const GivenOf<Op> given = given_for<Op, Format>(rows, part.row);
    staged.read_masks_and_loose();
    if (item == blockIdx.x) exchange.open();

    constexpr bool kMayOverflow = may_overflow(Format::kVariant, kFacts<Op>);
    Overflow<Op, Format> overflow(part, sharing.parts, geometry.part_packs);
    if constexpr (kMayOverflow) overflow.prefetch();
    auto summary = staged.summarise(given);
    if constexpr (kMayOverflow) overflow.add_to(summary, given);
    summary = merge_block(summary, threadIdx.x, blockDim.x);
    if (threadIdx.x == 0) {
      exchange.post(part.row, part.index, summary);
      // This keeps memory busy during the wait. Any sooner, it would delay the row's own loads.
      if (ahead && item + ahead < items) staged_of(item + ahead).prefetch();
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

    if (kHasRowData<Op, Format> && threadIdx.x == 0 && part.index == 0) {
      write_results(rows.summary, part.row, summary);
    }
    const Finisher<Op> finisher(summary, given);
    if constexpr (kMayOverflow) overflow.write(finisher);
    staged.write_and_fill(finisher, staged_of(next < items ? next : item), next < items);
  }
}

}  // namespace

cudaError_t launch_split(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const PartGeometry geometry(rows, plan);
  const SharedArrays layout(rows, geometry.part_packs * plan.pack, false);
  const Sharing sharing(rows, plan);
  const Grid grid{rows.outer * plan.parts, dim3(plan.threads), plan.shared_bytes,
                  sharing.meeting,         plan.parts,         !plan.takes_tickets};
  return visit_instance<Family::kSplit>(launch, [&](auto op, auto format) {
    return enqueue(split_kernel<decltype(op), decltype(format)>, grid, launch.stream,
                   format.params(launch.problem), sharing, geometry, layout, plan.ahead,
                   plan.takes_tickets, static_cast<uint32_t*>(launch.scratch));
  });
}

}  // namespace jax_softmax::cuda
