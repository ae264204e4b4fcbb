// One load's worth of neighbouring entries, for passes that can take them in any order.
#pragma once

#include "core/ops.h"
#include "cpu/simd/math.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/vector.h"

namespace jax_softmax::cpu::JS_ISA {

// kSize entries as kVectors vectors. `positions` says which entry each lane of a vector holds.
template <class Format>
struct Pack {
  static constexpr int kVectors = 1, kSize = kLanes;
  Floats vectors[kVectors];

  static JS_INLINE Ints positions(int) { return lane_numbers(); }
  static JS_INLINE Pack read(const ElementOf<Format>* from) { return {read_vector<Format>(from)}; }
  JS_INLINE auto packed() const { return Format::narrow(vectors[0]); }
};

// The even entries, then the odd ones, which takes no shuffle in either direction.
template <>
struct Pack<BFloat16> {
  static constexpr int kVectors = 2, kSize = 2 * kLanes;
  Floats vectors[kVectors];

  static JS_INLINE Ints positions(int vector) { return 2 * lane_numbers() + vector; }

  static JS_INLINE Pack read(const uint16_t* from) {
    const Bits pairs = load<Bits>(from);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
  }

  // A NaN must end in 16 zeros, or rounding could change it. Those from bfloat16 inputs do.
  JS_INLINE Bits packed() const {
    return BFloat16::round(vectors[0]) >> 16 | (BFloat16::round(vectors[1]) & 0xffff0000);
  }
};

// The op on the packs of its three arrays, which share their offsets.
template <class Op, class Format>
class PackedArrays {
 public:
  using M = VectorMath;
  using P = Pack<Format>;
  using Finish = typename Op::template Finish<M>;
  static constexpr int kFields = kFieldCount<Op>;

  // These have a lane for each entry of a pack.
  struct Sums {
    Summary<M, Op> vectors[P::kVectors];
  };
  struct Finishes {
    Finish vectors[P::kVectors];
  };

  explicit PackedArrays(const Rows& rows)
      : values_(static_cast<Element*>(rows.inputs[0].data)),
        seconds_(static_cast<Element*>(rows.inputs[1].data)),
        out_(static_cast<Element*>(rows.outputs[0].data)) {}

  // Leaves out the pack's first `skipped` entries.
  JS_INLINE void add(int64_t at, Sums& sums, int skipped = 0) const {
    for_each_entry(at, [&](int v, Floats value, Floats second) JS_INLINE_LAMBDA {
      const Ints is_new = P::positions(v) >= skipped;
      Op::add(sums.vectors[v],
              plain_entry(zero_unless<M>(is_new, value), zero_unless<M>(is_new, second)), splat(0),
              Given<M, Op>{});
    });
  }

  static JS_INLINE Finish finish_of(const Summary<M, Op>& row) {
    return Finish(row, splat(0), Given<M, Op>{});
  }

  // An input's NaN shows in its row's Finish.
  static JS_INLINE Ints is_number(const Finish& finish) {
    static_assert(sizeof finish == sizeof(Floats));
    const Floats of_row = reinterpret_cast<const Floats&>(finish);
    return of_row == of_row;
  }

  JS_INLINE auto result(int64_t at, const Finishes& finishes, bool may_be_nan = true) const {
    P results;
    for_each_entry(at, [&](int v, Floats value, Floats second) JS_INLINE_LAMBDA {
      const Finish& finish = finishes.vectors[v];
      const Floats result = finish(plain_entry(value, second), splat(0));
      // Of two NaNs, each inlined copy of this could pass on a different one.
      results.vectors[v] = may_be_nan ? M::select(is_number(finish), result, splat(NAN)) : result;
    });
    return results.packed();
  }

  template <class Packed>
  JS_INLINE void write(bool streams, int64_t at, Packed results) const {
    streams ? store_bytes<true>(out_ + at, results) : store_bytes<false>(out_ + at, results);
  }

  // Writes only some of the pack. The rest may be done, and may have been written over its inputs.
  JS_NOINLINE void finish_part(int64_t at, Span part, const Finishes& finishes) const {
    const auto results = result(at, finishes);
    std::memcpy(out_ + at + part.begin,
                reinterpret_cast<const char*>(&results) + part.begin * sizeof(Element),
                (part.end - part.begin) * sizeof(Element));
  }

  // By how many entries the result's pack at `at` is past an aligned one.
  JS_INLINE int misalignment(int64_t at) const {
    return reinterpret_cast<uintptr_t>(out_ + at) / sizeof(Element) % P::kSize;
  }

  // `at` may be past the arrays' end.
  JS_INLINE void fetch(int64_t at) const {
    prefetch(reinterpret_cast<uintptr_t>(values_) + at * sizeof(Element));
    prefetch(reinterpret_cast<uintptr_t>(seconds_) + at * sizeof(Element));
  }

 private:
  using Element = ElementOf<Format>;

  template <class Visit>
  JS_INLINE void for_each_entry(int64_t at, Visit visit) const {
    const P values = P::read(values_ + at), seconds = P::read(seconds_ + at);
    for_each_index<P::kVectors>(
        [&](int v) JS_INLINE_LAMBDA { visit(v, values.vectors[v], seconds.vectors[v]); });
  }

  const Element *values_, *seconds_;
  Element* out_;
};

}  // namespace jax_softmax::cpu::JS_ISA
