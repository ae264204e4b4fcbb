// What an op declares, and the parts that several share.
//
// An op says what is computed, for CUDA and the CPU alike. Who holds which entries is a schedule's
// job: it turns inputs into Entries, adds them to a Summary, merges a row's summaries, and passes
// each entry to the op's Finish. Beside the members of OpDefaults, an op has:
//
//   kName, kInputs        its name, and those of its one or two full-size inputs
//   Fields<F>, kResults   its summary, and the names of what `report` makes of it
//   add(summary, entry, weight, given)   A two-step op may not read its row operands here.
//   rescale(summary, shift...)   with a Shift for each maximum
//   Finish<M>             if it has outputs. It is made from (row's summary, reference, given), and
//                         called with (entry, weight). `second(entry)` gives a second output.
//
// In `add` an entry's weight is summary.weight_of(value). In Finish it is exp(value - reference)
// for a reference of the schedule's choice, so one that has room takes each exponential once.
#pragma once

#include <array>

#include "core/summary.h"

namespace jax_softmax {

// One float32 a row. A call must pass it unless it is optional.
struct RowOperand {
  const char* name;
  bool is_optional = false;
  float fallback = 0;
};

constexpr RowOperand optional_operand(const char* name, float fallback = 0) {
  return {name, true, fallback};
}

// The CUDA kernels that are compiled for an op, beside the slow general ones that serve every call.
// Each costs build time, so an op lists only what models need. See Variant in cuda/plan/plan.h.
enum Specialisations : unsigned {
  kGeneralOnly = 0,
  kPlainKernels = 1,    // In float32 and in bfloat16,
  kFloat16Kernels = 2,  // and in float16.
  kEveryPlainKernel = kPlainKernels | kFloat16Kernels,
  kMaskedKernels = 4,  // These three are for 16-bit arrays,
  kBiasedKernels = 8,
  kCappedKernels = 16,
  kAnyDtypeKernels = 32,   // and with this for any others too.
  kOtherAxisKernels = 64,  // Plain ones for other axes, and for rows narrower than a few packs.
  kScaledKernels = 128,    // The rest are typed. These three are for each dtype,
  kTypedBiasedKernels = 256,
  kTypedCappedKernels = 512,
  kTypedMaskedKernels = 1024,  // and these two for each 16-bit one.
  kTypedCappedMaskedKernels = 2048,
  kWideningKernels = 4096,  // Scaled ones that write float32 from 16 bits.
};

struct OpDefaults {
  static constexpr int kLogitInputs = 1;  // The options apply to this many of the first inputs.
  static constexpr std::array<const char*, 0> kOutputs{};

  static constexpr std::array<RowOperand, 0> kRowOperands{};
  template <class F>
  struct RowOperands {};  // A member for each, in that order.
  static constexpr bool kTakesLabels = false;
  static constexpr bool kTakesFill = false;
  static constexpr bool kUsesSlope = true;  // Its outputs are gradients of its inputs.
  static constexpr bool kUsesLever = false;

  static constexpr int kMaxima = 1;        // The summary starts with `max`, and maybe `other_max`,
  static constexpr bool kHasRate = false;  // and then with a copy of the row operand `rate`.
  static constexpr int kFinishFields = 0;  // Finish reads this many. They start kResults too.

  // Its Finish needs only the row operands, so one pass can write the outputs and take the sums.
  static constexpr bool kIsOneStep = false;
  // Its Finish needs an entry's weight and not its value, so one may be stored over the other.
  static constexpr bool kFinishesFromWeight = false;
  // Its output is weight * Finish::share, so a masked entry's is 0 unless that is not finite.
  static constexpr bool kSharesByWeight = false;
  // A bit for each result that costs every entry instructions, and that few calls ask for.
  static constexpr unsigned kDearResults = 0;
  // A bit for each field that only the label's entry sets, and that `add` does not read.
  static constexpr unsigned kLabelFields = 0;
  // Row operands, and summary results in Phase::kWhole, are rare. Plain kernels do without them.
  static constexpr bool kRowDataIsOption = false;
  // For the schedules that hold a row in Phase::kWhole, and for those that pass over it once.
  static constexpr unsigned kWhenHeld = kGeneralOnly, kWhenStreamed = kEveryPlainKernel;

  template <class M, class Op>
  static JS_INLINE void report(const Summary<M, Op>& row, typename M::Float* results) {
    for_each_index<Summary<M, Op>::kSize>([&](int i) JS_INLINE_LAMBDA { results[i] = row[i]; });
  }
};

// A row's operands.
template <class M, class Op>
struct Given : Op::template RowOperands<typename M::Float> {
  bool any;  // False lets an op with kRowDataIsOption skip them, and then they hold anything.
  bool skips_dear_results;  // The call asks for none of them, so their sums may hold anything.

  JS_INLINE typename M::Float& operator[](int index) {
    return reinterpret_cast<typename M::Float*>(this)[index];
  }
};

// For a `report` that is not the fields in their own order.
template <class Float, class... Values>
JS_INLINE void report_as(Float* results, Values... values) {
  ((*results++ = values), ...);
}

// The reciprocal of a sum of weights. A +inf makes the whole row NaN, as it does in jax.nn.
template <class M>
JS_INLINE typename M::Float normaliser(typename M::Float exp_sum) {
  return M::reciprocal(exp_sum + (exp_sum - exp_sum));
}

// For a product with its own exponential, which is 0 well before this floor: 0 * -inf is NaN.
template <class M>
JS_INLINE typename M::Float floored(typename M::Float exponent) {
  return M::max(M::splat(-200), exponent);
}

// A sum that may have overflowed among entries which turn out to have no weight.
template <class M>
JS_INLINE typename M::Float rescaled_or_zero(typename M::Float sum, const Shift<M>& shift) {
  return zero_unless<M>(shift.factor != M::splat(0), sum * shift.factor);
}

// Keeps a sum of up to 2**32 finite numbers finite. As a power of two, it rounds nothing.
inline constexpr float kSumScale = 0x1p-32f;

}  // namespace jax_softmax
