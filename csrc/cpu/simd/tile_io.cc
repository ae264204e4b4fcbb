// Moves entries between memory and tiles. Nothing here is compiled once per op.
#include "cpu/simd/tile_io.h"

#include "cpu/simd/storage.h"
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
  float* buffer;

  explicit Records(const Tile& tile) : buffer(tile.group.workspace.records) {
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
                       tile.reach(row), padding);
    }
  } else if (tile.group.plan.schedule == Schedule::kColumns) {
    for (int column = 0; column < tile.columns; ++column) {
      read_run<Format>(to + column * pitch, from + column * window.column_stride, 1, {0, places},
                       padding);
    }
  } else {
    Records records(tile);
    if (records.is_exact()) {
      return records_to_lines<Format>(to, records.pitch, from, records.count, records.size);
    }
    const int count = records.count * records.size, written = round_up(count, kLanes);
    read_run<Format>(records.data(), from, 1, {0, count}, padding);
    fill(records.data() + written, records.padded_count * records.size - written, splat(padding));
    records_to_lines<Float32>(to, records.pitch, records.data(), records.padded_count,
                              records.size);
  }
}

template <class Format>
void write_window(const Tile& tile, void* data, Window window, const float* from) {
  auto* to = static_cast<ElementOf<Format>*>(data) + window.start;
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
      gather<Format>(line, {0, places}, 0, [&](int place) { return entries[offsets[place]]; });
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
      read_run<Format>(to + row * pitch, from + offsets[row], stride, tile.reach(row), 0);
    }
  }
}

template <class T>
JS_INLINE T of_row(const Operand& operand, int64_t row) {
  return static_cast<const T*>(operand.data)[operand.rows.offset(row)];
}

void fill(int32_t* to, int count, int32_t value) {
  for (int i = 0; i < count; i += kLanes) store_bytes<false>(to + i, value + Ints{});
}

void find_kept_columns(Tile& tile) {
  const Options& options = tile.group.problem.options;
  const int places = tile.group.padded_places();
  fill(tile.starts, places, 0);
  fill(tile.ends, places, tile.columns);
  if (options.fill.data) fill(tile.fills, places, splat(kNoFill));
  if (!options.starts.data && !options.lengths.data && !options.fill.data) return;
  tile.group.for_each_row([&](int place, int64_t row) {
    const auto within_tile = [&](const Operand& operand) JS_INLINE_LAMBDA {
      return clamp<int64_t>(of_row<int32_t>(operand, row) - tile.first_column, 0, tile.columns);
    };
    if (options.starts.data) tile.starts[place] = within_tile(options.starts);
    if (options.lengths.data) tile.ends[place] = within_tile(options.lengths);
    if (options.fill.data) tile.fills[place] = of_row<float>(options.fill, row);
    if (tile.starts[place] >= tile.ends[place]) tile.starts[place] = tile.ends[place] = 0;
  });
}

void find_labels(Tile& tile) {
  const int32_t* labels = tile.group.problem.rows.labels;
  fill(tile.labels, tile.group.padded_places(), -1);
  if (!labels) return;
  const bool has_options = tile.has_options();
  const int64_t first_column = tile.first_column;
  const int columns = tile.columns;
  if (!has_options && tile.group.has_rows_in_order() && first_column + columns <= INT32_MAX) {
    copy_line(tile.labels, labels + tile.group.first_row(), tile.group.row_count());
    for (int place = 0, end = tile.group.row_count(); place < end; place += kLanes) {
      const Bits column = load<Bits>(tile.labels + place) - uint32_t(first_column);
      store_bytes<false>(tile.labels + place, column < uint32_t(columns) ? column : ~Bits{});
    }
    return;
  }
  tile.group.for_each_row([&](int place, int64_t row) {
    const int64_t column = labels[row] - first_column;
    const Span kept = has_options ? Span{tile.starts[place], tile.ends[place]} : Span{0, columns};
    if (column >= kept.begin && column < kept.end) tile.labels[place] = column;
  });
}

}  // namespace

void read_floats(const Tile& tile, const Operand& operand, float* to) {
  visit_format(operand.dtype,
               [&](auto format) { read_operand<decltype(format)>(tile, operand, to); });
}

void read_booleans(const Tile& tile, const Operand& operand, float* to) {
  read_operand<Boolean>(tile, operand, to);
}

Group::Group(const Problem& problem, const Plan& plan, Workspace& workspace, int64_t index)
    : problem(problem), plan(plan), workspace(workspace) {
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
  if (has_options()) find_kept_columns(*this);
  if (group.plan.op.takes_labels) find_labels(*this);
}

void Tile::read() const {
  if (is_direct()) return;
  const Plan& plan = group.plan;
  for (int i = 0; i < plan.op.inputs; ++i) {
    read_array(*this, group.problem.rows.inputs[i], data + i * plan.layout.second,
               i < plan.op.logit_inputs ? -INFINITY : 0);
  }
  if (has_options()) apply_options(*this);
}

void Tile::write() const {
  if (is_direct()) return;
  for (int i = 0; i < kMaxArrays; ++i) {
    const Array& output = group.problem.rows.outputs[i];
    if (!output.data) continue;
    visit_format(output.dtype, [&](auto format) {
      write_window<decltype(format)>(*this, output.data, window_of(*this, output),
                                     data + i * group.plan.layout.second);
    });
  }
}

}  // namespace jax_softmax::cpu::JS_ISA
