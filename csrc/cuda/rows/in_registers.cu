// The warp, block and block_cluster schedules: rows go straight from memory to registers. Unlike
// the staged kernel, this applies the options and takes the exponential only once for each entry.
#include "cuda/device/exchange.cuh"
#include "cuda/device/row_cut.cuh"
#include "cuda/rows/in_registers.cuh"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {
namespace {

// Who may share a row. A plain kernel is so short that it pays to know this at compile time.
enum class Scope { kBlock, kCluster, kEither };

#if __CUDA_ARCH__ >= 800
constexpr int kThreeSlotBlocks = 5;
#else
constexpr int kThreeSlotBlocks = 4;  // These GPUs have threads for no more.
#endif

// About the registers that a kernel with typed options needs, to spill little or nothing. A spilled
// load must arrive before the next can start.
template <class Op, class Format>
constexpr int typed_registers(int slots) {
  constexpr int N = Format::kPack;
  constexpr bool kIsCapped = has_typed_softcap(Format::kVariant),
                 kIsMasked = has_masks(Format::kVariant);
  if (is_light(kFacts<Op>)) {
    const int for_bias = Format::kVariant == Variant::kTypedBiased ? 4 : 0;
    return slots * (N + for_bias) + 24 + 8 * (kIsCapped + kIsMasked);
  }
  // Without a maximum, the two inputs wait as bits.
  if (Op::kMaxima == 0) return slots * (kIsMasked ? 14 : 8) + 32;
  return slots * N * (kInputCount<Op> + kIsCapped) + 32 + 8 * kIsCapped +
         16 * (Op::kTakesLabels && !kIsCapped);
}

// Blocks of the largest size that a multiprocessor must have registers for, or 0 to leave them to
// the compiler. Three plain slots get 48 registers, where the compiler would take as many as for
// four. Untyped kernels get 64 for masked 16-bit entries, 80 with either a bias or wider entries,
// and 128 with both or for an op that is not light. With fewer, they spill.
template <class Op, class Format, int kSlots>
constexpr int resident_blocks() {
  if (!Format::kHasOptions) return kSlots == 3 ? kThreeSlotBlocks : 0;
  if (Format::kIsTyped)
    return std::clamp(256 / typed_registers<Op, Format>(kSlots), 2, int{kThreeSlotBlocks});
  return is_light(kFacts<Op>) && Format::kHasBias == (Format::kPack == 8) ? 3 : 2;
}

// Threads along x share a row, and along y take different ones.
template <class Op, class Format, int kSlots, Scope kScope>
__global__ void __launch_bounds__(kSlots == 3 ? kMaxThreeSlotThreads
                                              : max_register_threads(Format::kVariant, kFacts<Op>,
                                                                     Format::kPack,
                                                                     kScope == Scope::kCluster),
                                  resident_blocks<Op, Format, kSlots>())
    in_registers_kernel(const __grid_constant__ typename Format::Params params, int granule,
                        Sharing sharing, int part_packs, int rows_ahead) {
  constexpr int N = Format::kPack;
  const Rows& rows = Format::rows(params);
  const bool in_cluster = kScope == Scope::kEither ? sharing.parts > 1 : kScope == Scope::kCluster;
  // With options, 32 bits make a row cheaper to find in each operand.
  using Index = std::conditional_t<Format::kHasOptions, uint32_t, int64_t>;
  const Index row = in_cluster ? sharing.by_parts.divide(blockIdx.x)
                               : int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= rows.outer) return;
  const int part = in_cluster ? blockIdx.x - static_cast<unsigned>(row) * sharing.parts : 0;

  const int width = rows.width;
  const RowCut<N, int> cut(row * rows.inputs[0].outer_stride, width, granule);
  const int begin = part * part_packs, packed = cut.packs * N;
  const int packs = in_cluster ? min(cut.packs - begin, part_packs) : cut.packs;
  if (Format::kHasOptions && in_cluster && rows_ahead && threadIdx.x == 0 &&
      row + rows_ahead < rows.outer) {
    (Streams<Op, Format>::at(rows, row + rows_ahead) + begin * N).prefetch(packs * N);
  }

  __shared__ float posted[kFieldCount<Op>];
  const ClusterExchange<Op> exchange({posted, 1});
  RowShare share{1, cut.head + begin * N, packs, cut.head, cut.head + packed};
  share.loose = part == 0 ? width - packed : 0;
  share.reports = part == 0;
  run_in_registers<0, kSlots, most_loose_entries(Format::kVariant, N, kSlots), Team::kFromGlobal>(
      params, row, Streams<Op, Format>::at(rows, row), share, [&](const SummaryOf<Op>& own) {
        return in_cluster ? merge_parts(exchange, sharing.parts, own) : own;
      });
  if (in_cluster) exchange.end_item();
}

template <class Op, class Format>
auto instance_for(const Plan& plan) {
  constexpr int kMostSlots = most_slots(Format::kVariant, kFacts<Op>, Format::kPack);
  if constexpr (Format::kHasOptions || !Op::kRowDataIsOption) {
    constexpr int kFew = kMostSlots == 3 ? 2 : 3;
    if constexpr (has_smaller_instance(Format::kVariant, kFacts<Op>, Format::kPack, kFew)) {
      if (plan.parts == 1 && plan.slots <= kFew)
        return in_registers_kernel<Op, Format, kFew, Scope::kBlock>;
    }
    if constexpr (has_smaller_instance(Format::kVariant, kFacts<Op>, Format::kPack, 4)) {
      if (plan.slots <= 4) return in_registers_kernel<Op, Format, 4, Scope::kEither>;
    }
    return in_registers_kernel<Op, Format, kMostSlots, Scope::kEither>;
  } else {
    // Fewer slots take fewer registers.
    if constexpr (Format::kPack == 8 && is_light(kFacts<Op>)) {
      if (plan.parts == 1 && plan.slots == 3 && plan.threads <= kMaxThreeSlotThreads)
        return in_registers_kernel<Op, Format, 3, Scope::kBlock>;
    }
    return plan.parts > 1    ? in_registers_kernel<Op, Format, kMostSlots, Scope::kCluster>
           : plan.slots == 1 ? in_registers_kernel<Op, Format, 1, Scope::kBlock>
           : plan.slots == 2 ? in_registers_kernel<Op, Format, 2, Scope::kBlock>
                             : in_registers_kernel<Op, Format, kMostSlots, Scope::kBlock>;
  }
}

}  // namespace

cudaError_t launch_in_registers(const Launch& launch) {
  const Rows& rows = launch.problem.rows;
  const Plan& plan = launch.plan;
  const Sharing sharing(rows, plan);
  const int rows_per_block = plan.threads / plan.lanes;
  const Grid grid{ceil_div<int64_t>(rows.outer, rows_per_block) * plan.parts,
                  dim3(plan.lanes, rows_per_block), 0, sharing.meeting, plan.parts};
  const int part_packs = PartGeometry(rows, plan).part_packs;
  return visit_instance<Family::kHolding>(launch, [&](auto op, auto format) {
    return enqueue(instance_for<decltype(op), decltype(format)>(plan), grid, launch.stream,
                   format.params(launch.problem), plan.granule, sharing, part_packs,
                   plan.ahead / plan.parts);
  });
}

}  // namespace jax_softmax::cuda
