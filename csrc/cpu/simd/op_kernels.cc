#include "cpu/simd/op_kernels.h"

#include "cpu/simd/passes.h"
#include "cpu/simd/views.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

template <class Op>
void summarise(const Tile& tile, float* summary) {
  visit_view<kernels_for(facts_of<Op>(), true)>(tile, [&](auto view) JS_INLINE_LAMBDA {
    Passes<Op, typename decltype(view)::Type>::summarise(tile, summary);
  });
}

template <class Op>
void finish([[maybe_unused]] const Tile& tile, [[maybe_unused]] const float* summary) {
  if constexpr (kOutputCount<Op> > 0) {
    visit_view<kernels_for(facts_of<Op>(), false)>(tile, [&](auto view) JS_INLINE_LAMBDA {
      Passes<Op, typename decltype(view)::Type>::finish(tile, summary);
    });
  }
}

template <class Op>
JS_INLINE Summary<VectorMath, Op> summary_at(const float* table, int pitch, int vector) {
  Summary<VectorMath, Op> summary;
  read_table<kFieldCount<Op>>(summary, table, pitch, true, vector);
  return summary;
}

template <class Op>
void merge(const Group& group, float* summary, const float* other) {
  const int pitch = group.padded_places();
  for (int v = 0; v < pitch / kLanes; ++v) {
    auto joint = summary_at<Op>(summary, pitch, v);
    joint.merge(summary_at<Op>(other, pitch, v));
    write_table<kFieldCount<Op>>(summary, pitch, v, joint);
  }
}

template <class Op>
void report(const Group& group, const float* summary, float* results) {
  const int pitch = group.padded_places();
  for (int v = 0; v < pitch / kLanes; ++v) {
    Floats reported[kResultCount<Op>];
    Op::report(summary_at<Op>(summary, pitch, v), reported);
    write_table<kResultCount<Op>>(results, pitch, v, reported);
  }
}

}  // namespace

OpKernels kernels_of(int op) {
  return visit_op(op, [](auto known) {
    using Op = decltype(known);
    return OpKernels{summarise<Op>, finish<Op>, merge<Op>, report<Op>};
  });
}

}  // namespace jax_softmax::cpu::JS_ISA
