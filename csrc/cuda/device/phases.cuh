// Runs any phase of an op on a row that is not held, and so is read once for each pass.
#pragma once

#include "cuda/device/row.cuh"

namespace jax_softmax::cuda {

enum class Pass { kSummarise, kWrite };

// What a kernel instance is compiled to do. Fewer duties take fewer registers.
enum class Duties { kAnyPhase, kUsualPhase };

// Whether a walk's summary is read.
template <class Op>
JS_INLINE constexpr bool takes_sums(Pass pass) {
  return pass == Pass::kSummarise || Op::kIsOneStep;
}

// A thread walks a long row in stretches, each short enough for float32 sums, and adds them up
// here. Most rows have one stretch, so this stays out of the registers and is set up only if used.
template <class Op>
class Stretches {
 public:
  __device__ Stretches() {}

  // Returns the summary of all so far.
  __device__ __noinline__ SummaryOf<Op> add(SummaryOf<Op> stretch, bool is_first) {
    RunningSummary<Math, Op> running;
    if (!is_first) running = running_;
    running.add(stretch);
    running_ = running;
    return running.result();
  }

 private:
  union {
    RunningSummary<Math, Op> running_;
  };
};

// Every thread that has a share of the row calls this. `reader` has:
//
//   walk<Pass>(start, visit)   calls visit(summary, place, batch, pack) for this thread's packs,
//                              and returns their summary. In Pass::kSummarise it first raises the
//                              summary's peaks to cover the pack.
//   merge(summary)             turns this thread's summary into the row's
//   report(summary)            writes the row's summary, from one thread
template <class Op, class Format, Duties kDuties, class Reader>
__device__ __forceinline__ void run_phase(const Rows& rows, int64_t row, Reader& reader) {
  using S = SummaryOf<Op>;
  const Phase phase = kDuties == Duties::kUsualPhase ? usual_phase(Op::kIsOneStep) : rows.phase;
  // A two-step op's operands are for its outputs alone.
  const GivenOf<Op> given = kIsTwoStep<Op> && phase == Phase::kSummarise
                                ? without_operands<Math, Op>(rows)
                                : given_for<Op, Format>(rows, row);
  const S start = S::start(given);

  if constexpr (Op::kIsOneStep) {
    const Finisher<Op> finisher(start, given);
    const S sums = reader.template walk<Pass::kWrite>(
        start, [&](S& own, const auto& place, const auto& batch, auto& pack) {
          place.write(batch, pack, finisher);
          if (phase != Phase::kFinish) pack.add_to(own, given);
        });
    if (phase != Phase::kFinish) reader.report(reader.merge(sums));
  } else {
    S summary;
    if (kIsTwoStep<Op> && phase == Phase::kFinish) {
      summary = read_summary<Math, Op>(rows.summary, row);
    } else {
      summary = reader.merge(reader.template walk<Pass::kSummarise>(
          start, [&](S& own, const auto&, const auto&, auto& pack) { pack.add_to(own, given); }));
      reader.report(summary);
    }
    if constexpr (kIsTwoStep<Op>) {
      if (phase == Phase::kSummarise) return;
      const Finisher<Op> finisher(summary, given);
      reader.template walk<Pass::kWrite>(start,
                                         [&](S&, const auto& place, const auto& batch, auto& pack) {
                                           place.write(batch, pack, finisher);
                                         });
    }
  }
}

// One step of a walk.
template <Pass kPass, class Op, class Format, class Place, class B, class Visit>
__device__ __forceinline__ void take_batch(SummaryOf<Op>& own, const Row<Op, Format>& row,
                                           const Place& place, const B& batch, Visit visit) {
  row.read(place, batch, [&](Pack<Op, B::kEntries>& pack) {
    if constexpr (kPass == Pass::kSummarise) raise_peaks(own, pack);
    visit(own, place, batch, pack);
  });
}

}  // namespace jax_softmax::cuda
