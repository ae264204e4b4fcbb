// Applies the options to a tile, once for each entry. Nothing here is compiled once per op.
#include "core/entry.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile_io.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

using M = VectorMath;

// Gives an operand's vectors along each strand in turn, or `fallback` for one that is absent.
class Cursor {
 public:
  JS_INLINE Cursor(const Operand& operand, const float* data, float* spare, Floats fallback)
      : data_(data),
        spare_(spare),
        is_per_entry_(operand.data && operand.column_stride != 0),
        is_per_row_(operand.data && !is_per_entry_) {
    store(spare, fallback);
  }

  JS_INLINE void start(bool by_lane, const Strand& strand, int index) {
    at_ = is_per_entry_ ? data_ + strand.offset : spare_;
    step_ = is_per_entry_ ? strand.step : 0;
    if (is_per_row_) store(spare_, lanes_of(by_lane, data_, index));
  }

  JS_INLINE Floats next() { return load((at_ += step_) - step_); }

 private:
  const float* const data_;
  float* const spare_;
  const bool is_per_entry_, is_per_row_;
  const float* at_ = nullptr;
  int64_t step_ = 0;
};

struct Logit {
  Floats value, slope, lever;
};

// How much of a layout the loop over the entries makes. A test for each array would cost more than
// the arithmetic. An absent one has the place of the values, which are stored last.
enum class Arrays {
  kValues,  // Logits, and what is kept.
  kUsual,   // Also a slope, unmasked logits, and a second input that is not logits.
  kAll,
};

template <Arrays kArrays>
void apply(const Tile& tile) {
  constexpr bool kHasUsual = kArrays >= Arrays::kUsual, kHasAll = kArrays == Arrays::kAll;
  const Options& options = tile.group.problem.options;
  const Workspace& workspace = tile.group.workspace;
  const TileLayout layout = tile.group.plan.layout;
  // An input that is not logits stays as it is, and only gets a slope.
  const bool are_logits = !kHasUsual || tile.group.plan.op.logit_inputs > 0;
  const bool has_second_logits = kHasAll && tile.group.plan.op.logit_inputs > 1;
  const bool has_cap = options.softcap != 0, has_fill = kHasAll && options.fill.data;
  const Floats neutral = splat(are_logits ? -INFINITY : 0);
  const Softcap<M> softcap(has_cap ? options.softcap : 1);
  float* const data = tile.data;
  const bool by_lane = tile.is_by_lane();
  const Ints column_step = (by_lane ? 1 : kLanes) + Ints{};

  alignas(Floats) float spare[3][kLanes];
  Cursor wheres(options.where, workspace.where, spare[0], (Floats)(1 + Ints{}));
  Cursor scales(options.scale, workspace.scale, spare[1], splat(1));
  Cursor biases_or_logits(are_logits ? options.bias : options.logits, workspace.bias_or_logits,
                          spare[2], splat(0));
  const auto scale_and_cap = [&](Floats input, Floats scale) JS_INLINE_LAMBDA -> Logit {
    const Floats scaled = input * scale;
    if (!has_cap) return {scaled, scale, input};
    const Capped<M> capped =
        all_lanes(softcap.is_within(scaled)) ? softcap.within(scaled) : softcap.anywhere(scaled);
    return {capped.logit, scale * capped.slope, input * capped.slope};
  };

  for (int s = 0, strands = tile.strand_count(by_lane); s < strands; ++s) {
    const Strand strand = tile.strand(by_lane, s);
    wheres.start(by_lane, strand, s);
    scales.start(by_lane, strand, s);
    biases_or_logits.start(by_lane, strand, s);
    const Ints start = lanes_of(by_lane, tile.starts, s);
    const Bits length = (Bits)(lanes_of(by_lane, tile.ends, s) - start);
    const Floats fill = has_fill ? lanes_of(by_lane, tile.fills, s) : splat(kNoFill);
    const Ints filled_end = fill != kNoFill ? tile.columns - start : INT32_MIN + Ints{};
    Ints past_start = columns_at(by_lane, strand, 0) - start;
    float* at = data + strand.offset;
    for (int v = 0; v < strand.count; ++v, at += strand.step) {
      const Floats input = load(at), scale = scales.next(), bias_or_logit = biases_or_logits.next();
      const Ints where = (Ints)wheres.next();
      const Ints keep = (Bits)past_start < length ? where : Ints{};
      const Ints counts = kHasAll ? (past_start < filled_end ? 1 + Ints{} : keep) : keep;
      past_start += column_step;

      const Logit logit = scale_and_cap(are_logits ? input : bias_or_logit, scale);
      Floats value = are_logits ? logit.value + bias_or_logit : input;
      if (has_second_logits) {
        const Logit second = scale_and_cap(load(at + layout.second), scale);
        store(at + layout.second_slope, second.slope);
        store(at + layout.second, counts ? second.value + bias_or_logit : neutral);
      } else if constexpr (kHasUsual) {
        store(at + layout.second, zero_unless<M>(counts, load(at + layout.second)));
      }
      if constexpr (kHasUsual) {
        store(at + layout.slope, logit.slope);
        store(at + layout.unmasked, value);
      }
      if constexpr (kHasAll) {
        const Floats lever = has_fill ? zero_unless<M>(keep, logit.lever) : logit.lever;
        store(at + layout.lever, finite_or_zero<M>(lever));
        store(at + layout.counts, (Floats)counts);
        if (are_logits) value = keep ? value : fill;
      }
      store(at + layout.keep, (Floats)keep);
      store(at, counts ? value : neutral);
    }
  }
}

void apply(const Tile& tile) {
  const TileLayout& layout = tile.group.plan.layout;
  if (layout.counts != layout.keep || layout.lever || tile.group.plan.op.logit_inputs > 1) {
    return apply<Arrays::kAll>(tile);
  }
  if (layout.second || layout.slope || layout.unmasked) return apply<Arrays::kUsual>(tile);
  apply<Arrays::kValues>(tile);
}

}  // namespace

void apply_options(const Tile& tile) {
  const Options& options = tile.group.problem.options;
  Workspace& workspace = tile.group.workspace;
  const Operand& added = tile.group.plan.op.logit_inputs > 0 ? options.bias : options.logits;
  if (options.where.data) read_booleans(tile, options.where, workspace.where);
  if (options.scale.data) read_floats(tile, options.scale, workspace.scale);
  if (added.data) read_floats(tile, added, workspace.bias_or_logits);
  apply(tile);
}

}  // namespace jax_softmax::cpu::JS_ISA
