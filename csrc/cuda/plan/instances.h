// Which kernel instances are compiled, and their limits. The planner names no other.
#pragma once

#include "core/ops.h"
#include "cuda/plan/plan.h"

namespace jax_softmax::cuda {

// Kernels that are compiled for the same ops and variants.
enum class Family {
  kHolding,    // warp, block, block_cluster, staged and cluster
  kSplit,      // split
  kStreaming,  // stream, stream_cluster and two_pass
  kByEntry,    // span and the columns schedules, where they walk over entries in shared memory
  kBare,       // The same in Phase::kWhole with nothing to read but the inputs, which is faster.
  kAcross,     // The columns schedules, where they stream packs of neighbouring rows.
};

JS_INLINE constexpr bool serves(Family family, const OpFacts& op) {
  if (family == Family::kStreaming || family == Family::kByEntry) return true;
  if (family == Family::kBare) return op.row_data_is_option && op.when_held & kPlainKernels;
  if (family == Family::kAcross) return op.when_streamed & kOtherAxisKernels;
  return op.is_two_step;
}

JS_INLINE constexpr unsigned specialisations_of(Family family, const OpFacts& op) {
  switch (family) {
    case Family::kHolding:
      return op.when_held;
    case Family::kStreaming:
      return op.when_streamed;
    case Family::kSplit:
      return op.when_held & (kEveryPlainKernel | kMaskedKernels | kAnyDtypeKernels);
    case Family::kAcross:
      return kEveryPlainKernel;
    case Family::kByEntry:
      return (op.when_held | op.when_streamed) & kOtherAxisKernels ? kPlainKernels : kGeneralOnly;
    default:
      return op.when_held & kEveryPlainKernel;
  }
}

// The others have none: the streaming kernels serve what they cannot.
JS_INLINE constexpr bool has_general_kernels(Family family) {
  return family == Family::kStreaming || family == Family::kByEntry;
}

// For a variant between plain and general.
JS_INLINE constexpr unsigned kernels_of(Variant variant) {
  switch (variant) {
    case Variant::kScaled:
      return kScaledKernels;
    case Variant::kTypedMasked:
      return kTypedMaskedKernels;
    case Variant::kTypedBiased:
      return kTypedBiasedKernels;
    case Variant::kTypedCapped:
      return kTypedCappedKernels;
    case Variant::kTypedCappedMasked:
      return kTypedCappedMaskedKernels;
    case Variant::kMasked:
      return kMaskedKernels;
    case Variant::kBiased:
      return kBiasedKernels;
    default:
      return kCappedKernels;
  }
}

JS_INLINE constexpr bool has_masks(Variant variant) {
  return variant == Variant::kTypedMasked || variant >= Variant::kTypedCappedMasked;
}
JS_INLINE constexpr bool has_typed_options(Variant variant) {
  return is_typed(variant) && variant != Variant::kPlain;
}
JS_INLINE constexpr bool has_typed_softcap(Variant variant) {
  return variant == Variant::kTypedCapped || variant == Variant::kTypedCappedMasked;
}

// The one phase that a specialised streaming kernel is compiled for.
JS_INLINE constexpr Phase usual_phase(bool is_one_step) {
  return is_one_step ? Phase::kFinish : Phase::kSummarise;
}

JS_INLINE constexpr bool streams_any_phase(Variant variant, bool is_one_step) {
  return variant == Variant::kGeneral || (!is_typed(variant) && is_one_step);
}

inline constexpr int kWarpSize = 32;
inline constexpr int kPackBytes = 16, kLargestPack = 8;  // The second is in entries.
inline constexpr int kLineBytes = 128, kSectorBytes = 32;
// At least what a kernel with dynamic shared memory declares beside it.
inline constexpr int kStaticSharedBytes = 1024;
inline constexpr int kLargestCluster = 16;

// Under options, such an op keeps one number for each entry, and others keep up to four.
JS_INLINE constexpr bool is_light(OpFacts op) { return op.inputs == 1 && !op.takes_labels; }

JS_INLINE constexpr int max_register_threads(Variant variant, OpFacts op, int pack,
                                             bool in_cluster) {
  if (variant == Variant::kPlain) {
    const bool keeps_weights_and_input = op.inputs > 1 && op.maxima > 0;
    return !in_cluster || !op.row_data_is_option ? 512 : keeps_weights_and_input ? 640 : 1024;
  }
  return is_light(op) && variant == Variant::kMasked && pack == 8 ? 512 : 256;
}
inline constexpr int kMaxThreeSlotThreads = 256;  // Plain 16-bit rows have such a kernel.
// The packs that a thread can hold in registers, and the loose entries beside them.
JS_INLINE constexpr int most_slots(Variant variant, OpFacts op, int pack) {
  if (variant == Variant::kPlain) return 4;
  if (is_typed(variant)) {
    const bool is_simple = variant <= Variant::kTypedMasked || pack == 4;
    return is_light(op) ? (is_simple ? 6 : 4) : (is_simple ? 4 : 3);
  }
  return (is_light(op) || variant == Variant::kMasked ? 32 : 16) / pack;
}
// Whether there is also an instance for fewer slots, which takes fewer registers.
JS_INLINE constexpr bool has_smaller_instance(Variant variant, OpFacts op, int pack, int slots) {
  const int most = most_slots(variant, op, pack);
  return has_typed_options(variant) && pack == 8 && !op.takes_labels && slots < most &&
         (most == 3 ? slots == 2 : slots == 3 || slots == 4);
}
JS_INLINE constexpr int most_loose_entries(Variant variant, int pack, int slots) {
  return pack == 8 && (variant != Variant::kPlain || slots > 2) ? 2 : 1;
}

inline constexpr int kMaxSpanThreads = 256;
inline constexpr int kSpanSlots = 16;

JS_INLINE constexpr int max_staged_threads(Variant variant) {
  return is_typed(variant) ? 1024 : 768;
}
JS_INLINE constexpr int staged_slots(Variant variant, OpFacts op, int pack) {
  if (is_typed(variant)) return 1;
  return (is_light(op) || variant == Variant::kMasked ? 16 : 8) / pack;
}
JS_INLINE constexpr int max_split_threads(Variant variant, OpFacts op) {
  return variant == Variant::kPlain || is_light(op) ? max_staged_threads(variant) : 512;
}
// On each multiprocessor, when the rows of a split launch queue for the chip.
inline constexpr int kQueuedBlocks = 2;
// Whether split can take a row that is larger than the shared memory of all its parts.
JS_INLINE constexpr bool may_overflow(Variant variant, OpFacts op) {
  return variant == Variant::kPlain && !op.takes_labels;
}

inline constexpr int kMaxStreamThreads = 256;
// That a multiprocessor has registers for.
JS_INLINE constexpr int stream_blocks(Variant variant) {
  return is_typed(variant) ? 4 : variant == Variant::kCapped ? 2 : 3;
}
// A summary is rescaled once for all its slots, so it gains from a second even with two inputs.
JS_INLINE constexpr int stream_slots(Variant variant, OpFacts op, int pack) {
  if (is_typed(variant)) return op.maxima > 0 ? 2 : 2 / op.inputs;
  return variant == Variant::kGeneral ? 1 : 16 / pack;
}
// In a typed kernel, shared memory has this many fillings of each thread's slots on their way.
inline constexpr int kQueuedTurns = 2;

inline constexpr int kMaxTileThreads = 256;
// Where a tile is streamed by pack: a thread's rows, and the most lines that its float32 sums take.
inline constexpr int kStreamedRows = 4, kMostStreamedLines = 256;
inline constexpr int kMaxMergeThreads = 512;

}  // namespace jax_softmax::cuda
