// Moves entries between memory and tiles. Nothing here is compiled once per op.
#include "core/ops.h"
#include "cpu/simd/math.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/transpose.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

// Where a tile's entries lie in an array, in elements.
struct Window {
  int64_t start, outer_stride, column_stride;
};

Window window_of(const Tile& tile, const Array& array) {
  const Group& group = tile.group;
  return {group.first_slab * array.outer_stride + tile.first_column * array.column_stride +
              group.first_inner,
          array.outer_stride, array.column_stride};
}

// The schedules that transpose see a tile's memory as one run of records.
struct Records {
  int count, padded_count, size, pitch;
  alignas(Floats) float buffer[kTileFloats + 2 * kLanes];

  explicit Records(const Tile& tile) {
    const bool narrow = tile.group.plan.schedule == Schedule::kNarrow;
    count = narrow ? tile.group.slabs : tile.columns;
    padded_count = round_up(count, kLanes);
    size = tile.group.inner * (narrow ? tile.columns : 1);
    pitch = narrow ? padded_count : tile.pitch;
  }

  // Otherwise the run goes through `buffer`, where there is room for padding.
  bool is_exact() const { return count == padded_count && is_exact_record_size(size); }
  float* data() { return buffer + kLanes; }
};

void fill(float* to, int count, Floats value) {
  for (int i = 0; i < count; i += kLanes) store(to + i, value);
}

template <class Format>
void read_window(const Tile& tile, const void* data, Window window, float* to, float padding) {
  const auto* from = static_cast<const ElementOf<Format>*>(data) + window.start;
  const int places = tile.group.places(), pitch = tile.pitch;
  if (tile.group.plan.schedule == Schedule::kRows) {
    for (int row = 0; row < places; ++row) {
      read_run<Format>(to + row * pitch, from + row * window.outer_stride, window.column_stride,
                       tile.kept_columns(row), padding);
    }
  } else if (tile.group.plan.schedule == Schedule::kColumns) {
    for (int column = 0; column < tile.columns; ++column) {
      read_run<Format>(to + column * pitch, from + column * window.column_stride, 1, places,
                       padding);
    }
  } else {
    Records records(tile);
    if (records.is_exact()) {
      return records_to_lines<Format>(to, records.pitch, from, records.count, records.size);
    }
    const int count = records.count * records.size, written = round_up(count, kLanes);
    read_run<Format>(records.data(), from, 1, count, padding);
    fill(records.data() + written, records.padded_count * records.size - written, splat(padding));
    records_to_lines<Float32>(to, records.pitch, records.data(), records.padded_count,
                              records.size);
  }
}

template <class Format>
void write_window(const Tile& tile, void* data, Window window) {
  auto* to = static_cast<ElementOf<Format>*>(data) + window.start;
  const float* from = tile.data;
  const int places = tile.group.places(), pitch = tile.pitch, columns = tile.columns;
  if (tile.group.plan.schedule == Schedule::kRows) {
    for (int row = 0; row < places; ++row) {
      write_run<Format>(to + row * window.outer_stride, window.column_stride, from + row * pitch,
                        columns);
    }
  } else if (tile.group.plan.schedule == Schedule::kColumns) {
    for (int column = 0; column < columns; ++column) {
      auto* line = to + column * window.column_stride;
      tile.group.plan.streams ? stream_run<Format>(line, from + column * pitch, places)
                              : write_run<Format>(line, 1, from + column * pitch, places);
    }
  } else {
    Records records(tile);
    if (records.is_exact()) {
      return lines_to_records<Format>(to, from, records.pitch, records.count, records.size);
    }
    lines_to_records<Float32>(records.data(), from, records.pitch, records.padded_count,
                              records.size);
    write_run<Format>(to, 1, records.data(), records.count * records.size);
  }
}

void read_array(const Tile& tile, const Array& array, float* to, float padding) {
  visit_format(array.dtype, [&](auto format) {
    read_window<decltype(format)>(tile, array.data, window_of(tile, array), to, padding);
  });
}

// Whether the operand lies as a dense input does, as far as this tile goes.
bool is_dense(const Tile& tile, const Operand& operand, const int64_t* offsets) {
  const Rows& rows = tile.group.problem.rows;
  const Group& group = tile.group;
  bool dense = operand.column_stride == rows.inner;
  for (int i = 0; i < group.inner && dense; ++i) {
    for (int s = 0; s < group.slabs; ++s) {
      dense &= offsets[i * group.slab_places + s] == offsets[0] + s * rows.width * rows.inner + i;
    }
  }
  return dense;
}

// An operand that is the same along each row gives one float for each place, not a whole tile.
template <class Format>
void read_operand(const Tile& tile, const Operand& operand, float* to) {
  const int places = tile.group.places(), pitch = tile.pitch;
  const int64_t stride = operand.column_stride, start = tile.first_column * stride;
  int64_t offsets[kMaxGroupRows];
  const int64_t first_offset = operand.rows.offset(tile.group.first_row());
  // Places that hold no row repeat the first one.
  for (int place = 0; place < places; ++place) offsets[place] = first_offset;
  bool same_for_all_rows = true;
  tile.group.for_each_row([&](int place, int64_t row) {
    offsets[place] = operand.rows.offset(row);
    same_for_all_rows &= offsets[place] == first_offset;
  });

  const auto* from = static_cast<const ElementOf<Format>*>(operand.data) + start;
  const auto read_column = [&](int column) {
    const auto* entries = from + column * stride;
    float* line = to + column * pitch;
    if (same_for_all_rows) {
      fill(line, places, Format::widen(entries[first_offset] - typename Format::Packed{}));
    } else {
      gather<Format>(line, places, 0, [&](int place) { return entries[offsets[place]]; });
    }
  };
  if (stride == 0) {
    read_column(0);
  } else if (is_dense(tile, operand, offsets)) {
    const Window window = {first_offset + start, tile.group.problem.rows.width * stride, stride};
    read_window<Format>(tile, operand.data, window, to, 0);
  } else if (has_row_per_lane(tile.group.plan.schedule)) {
    for (int column = 0; column < tile.columns; ++column) read_column(column);
  } else {
    for (int row = 0; row < places; ++row) {
      read_run<Format>(to + row * pitch, from + offsets[row], stride, tile.kept[row], 0);
    }
  }
}

// An operand's entries for one tile.
class OperandTile {
 public:
  // Gives a strand's vectors in turn.
  struct Cursor {
    const float* at;
    int step;

    JS_INLINE Floats next() { return load((at += step) - step); }
  };

  template <class Format>
  void read_as(const Tile& tile, const Operand& operand) {
    read_operand<Format>(tile, operand, data_);
    is_per_row_ = operand.column_stride == 0;
  }

  void read(const Tile& tile, const Operand& operand) {
    visit_format(operand.dtype, [&](auto format) { read_as<decltype(format)>(tile, operand); });
  }

  template <bool kRowPerLane>
  JS_INLINE Cursor cursor(const Strand& strand, int index) {
    if (!is_per_row_) return {data_ + strand.offset, strand.step};
    store(repeated_, kRowPerLane ? load(data_ + strand.offset) : splat(data_[index]));
    return {repeated_, 0};
  }

 private:
  bool is_per_row_ = false;
  alignas(Floats) float repeated_[kLanes], data_[kTileFloats];
};

template <bool kRowPerLane>
void apply_options(const Tile& tile) {
  using M = VectorMath;
  const Options& options = tile.group.problem.options;
  const TileLayout layout = tile.group.plan.layout;
  // softmax_grad's values are probabilities. Its options only give the slope and the mask.
  const bool are_logits = tile.group.problem.rows.op != OpKind::kSoftmaxGrad;
  // The loss needs its label's logit even where that is masked, so its passes apply the mask.
  const bool is_loss = tile.group.problem.rows.op == OpKind::kLoss;
  const float softcap = options.softcap, inverse_softcap = softcap != 0 ? 1 / softcap : 0;
  const bool has_where = options.where.data, has_scale = options.scale.data;
  const bool has_bias = are_logits && options.bias.data, has_logits = !are_logits && softcap != 0;
  OperandTile wheres, scales, biases_or_logits;
  if (has_where) wheres.read_as<Boolean>(tile, options.where);
  if (has_scale) scales.read(tile, options.scale);
  if (has_bias) biases_or_logits.read(tile, options.bias);
  if (has_logits) biases_or_logits.read(tile, options.logits);

  for (int s = 0; s < tile.strand_count<kRowPerLane>(); ++s) {
    const Strand strand = tile.strand<kRowPerLane>(s);
    auto where = wheres.cursor<kRowPerLane>(strand, s);
    auto scale = scales.cursor<kRowPerLane>(strand, s);
    auto bias_or_logit = biases_or_logits.cursor<kRowPerLane>(strand, s);
    Ints remaining = lanes_of<kRowPerLane>(tile.kept, s) - strand.first_columns;
    float* value = tile.data + strand.offset;
    for (int n = 0; n < strand.count; ++n, value += strand.step, remaining -= strand.column_step) {
      Floats logit = has_logits ? bias_or_logit.next() : load(value), slope = splat(1);
      if (has_scale) apply_scale<M>(logit, slope, scale.next());
      if (softcap != 0) apply_softcap<M>(logit, slope, softcap, inverse_softcap);
      if (has_bias) logit += bias_or_logit.next();
      const Ints keep = remaining > 0 ? (has_where ? (Ints)where.next() : 1 + Ints{}) : Ints{};
      if (are_logits) store(value, is_loss ? logit : M::select(keep, logit, splat(-INFINITY)));
      if (layout.keep) store(value + layout.keep, (Floats)keep);
      if (layout.slope) store(value + layout.slope, slope);
    }
  }
}

}  // namespace

Group::Group(const Problem& problem, const Plan& plan, int64_t index)
    : problem(problem), plan(plan) {
  const Rows& rows = problem.rows;
  if (plan.schedule == Schedule::kColumns) {
    const int64_t strips = ceil_div<int64_t>(rows.inner, plan.group_rows);
    first_slab = index / strips;
    first_inner = index % strips * plan.group_rows;
    inner = lesser<int64_t>(plan.group_rows, rows.inner - first_inner);
    return;
  }
  inner = rows.inner;
  const int group_slabs = plan.group_rows / inner;
  first_slab = index * group_slabs;
  slabs = lesser<int64_t>(group_slabs, rows.outer - first_slab);
  slab_places = plan.schedule == Schedule::kNarrow ? round_up(slabs, kLanes) : slabs;
}

Tile::Tile(const Group& group, int64_t chunk, float* data)
    : group(group),
      data(data),
      first_column(chunk * group.plan.chunk_columns),
      columns(lesser<int64_t>(group.plan.chunk_columns, group.problem.rows.width - first_column)),
      pitch(round_up(has_row_per_lane(group.plan.schedule) ? group.places() : columns, kLanes)) {
  if (!has_options()) return;
  for (int place = 0; place < round_up(group.places(), kLanes); ++place) kept[place] = columns;
  if (!group.problem.options.lengths.data) return;
  group.for_each_row([&](int place, int64_t row) {
    kept[place] = clamp<int64_t>(kept_width(group.problem, row) - first_column, 0, columns);
  });
}

void Tile::read() const {
  if (is_direct()) return;
  const Rows& rows = group.problem.rows;
  const TileLayout& layout = group.plan.layout;
  read_array(*this, rows.values, data, rows.op == OpKind::kSoftmaxGrad ? 0 : -INFINITY);
  if (layout.cotangent) read_array(*this, rows.cotangent, data + layout.cotangent, 0);
  if (!has_options()) return;
  has_row_per_lane(group.plan.schedule) ? apply_options<true>(*this) : apply_options<false>(*this);
}

void Tile::write() const {
  if (is_direct()) return;
  const Array& out = group.problem.rows.out;
  visit_format(out.dtype, [&](auto format) {
    write_window<decltype(format)>(*this, out.data, window_of(*this, out));
  });
}

}  // namespace jax_softmax::cpu::JS_ISA
