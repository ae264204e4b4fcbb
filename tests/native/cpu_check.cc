// Runs every path of the CPU kernels on exactly sized buffers and judges it against float64.
// It checks the instruction set that $JAX_SOFTMAX_CPU_ISA allows, so run it once for each.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "cases.h"
#include "cpu/launch.h"
#include "merge_cases.h"
#include "reference.h"
#include "sample_cases.h"
#include "tally.h"

namespace jax_softmax::check {
namespace {

void* in_place(Bytes& bytes) { return bytes.data(); }

class Threads {
 public:
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }

  cpu::Workers workers() {
    return {3, [this](std::function<void()> task) { threads_.emplace_back(std::move(task)); }};
  }

 private:
  std::vector<std::thread> threads_;
};

bool same_results(const RowsData& a, const RowsData& b) {
  const auto same = [](const Floats& x, const Floats& y) { return x.bytes == y.bytes; };
  return std::equal(a.outputs, a.outputs + kMaxArrays, b.outputs, same) &&
         std::equal(a.summary, a.summary + kMaxRowValues, b.summary, same);
}

std::set<std::string_view> schedules_reached;

void check_rows(const RowsCase& spec, Tally& tally) {
  if (!tally.should_run(spec.name())) return;
  RowsData data(spec), threaded = data;
  const Problem problem = data.problem(in_place);
  const std::string_view schedule = cpu::describe(problem).schedule;
  schedules_reached.insert(schedule);
  cpu::launch_rows(problem, {});
  cpu::launch_rows(threaded.problem(in_place), Threads().workers());
  tally.record(std::string(schedule) + " " + spec.title(), spec.name(),
               same_results(data, threaded) ? verdict(data) : "threads changed bits");
}

// Every op and phase. A small shape gets each variant, and a large one gets one of them.
void check_shape(int64_t outer, int64_t width, int64_t inner, Random& random, Tally& tally) {
  for (const Call call : every_call()) {
    const int chosen = random.below(3);
    for (int variant = 0; variant < 3; ++variant) {
      if (outer * width * inner > 20000 && variant != chosen) continue;
      check_rows(draw_case(call, {outer, width, inner}, Variant(variant), random), tally);
    }
  }
}

RowsCase plain_case(int op, Shape shape, DType dtype = DType::kFloat32) {
  return {{op, Phase::kWhole}, shape, dtype};
}

void check_shapes(Tally& tally) {
  Random random;
  // Each size of record that a transposition treats apart, and its neighbours.
  for (const int width : {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 197}) {
    check_shape(37, width, 1, random, tally);
  }
  for (const int inner : {2, 3, 4, 5, 8, 15, 16, 17, 33}) {
    check_shape(19, 3, inner, random, tally);
    check_shape(2, 4200 / inner, inner, random, tally);
  }
  // Around a tile's end. The last ones leave a final chunk of less and of more than a vector.
  for (const int width : {781, 4095, 4096, 4097, 4133}) check_shape(6, width, 1, random, tally);
  check_shape(1, 1, 1, random, tally);
  // Several groups.
  check_shape(1100, 2, 1, random, tally);
  check_shape(2, 1, 1030, random, tally);
  check_shape(1, 41, 300, random, tally);
  // Threads that take a group each, then threads that share one.
  check_shape(140, 999, 1, random, tally);
  check_shape(1, 180001, 1, random, tally);
  check_shape(1, 60001, 3, random, tally);
  check_shape(1, 1400, 130, random, tally);
}

// The kind of store follows the result's alignment, which must change no bit, even of a NaN.
void check_alignments(const RowsCase& spec, Random& random, Tally& tally) {
  if (!tally.should_run(spec.name())) return;
  RowsData data(spec);
  for (int64_t row = 1; row < spec.rows(); row += 3) {
    const auto some_entry = [&] { return spec.index(kPerEntry, row, random.below(spec.width)); };
    data.inputs[0].set(some_entry(), NAN);
    if (spec.declared().facts.inputs > 1) data.inputs[1].set(some_entry(), -NAN);
  }
  Problem problem = data.problem(in_place);
  cpu::launch_rows(problem, {});
  bool same = true;
  for (const int past_line : {0, size_of(spec.dtype) * int(1 + random.below(15))}) {
    constexpr int kLine = 64;
    Bytes buffer(data.outputs[0].bytes.size() + 2 * kLine, 0xff), expected = buffer;
    const int shift = -reinterpret_cast<uintptr_t>(buffer.data()) % kLine + past_line;
    std::copy(data.outputs[0].bytes.begin(), data.outputs[0].bytes.end(), &expected[shift]);
    problem.rows.outputs[0].data = &buffer[shift];
    cpu::launch_rows(problem, Threads().workers());
    same &= buffer == expected;
  }
  // Nor may it matter that the output is written over an input.
  RowsData overwritten = data;
  overwritten.spec.overwritten = spec.declared().facts.inputs - 1;
  overwritten.outputs[0] = data.inputs[overwritten.spec.overwritten];
  cpu::launch_rows(overwritten.problem(in_place), Threads().workers());
  same &= same_results(data, overwritten);
  tally.record("alignment", spec.name(),
               same ? verdict(data) : "threads, alignment or aliasing changed bits");
}

void check_alignments(Tally& tally) {
  Random random;
  for (const DType dtype : kDTypes) {
    const auto check = [&](int64_t outer, int64_t width, int64_t inner,
                           int op = place_of<SoftmaxGrad>()) {
      check_alignments(plain_case(op, {outer, width, inner}, dtype), random, tally);
    };
    for (const int size : {8, 9, 16, 17, 32, 33, 63, 64, 97, 513, 1025, 2049}) {
      check(7, size, 1);
      check(2, 1, size);
      check(2, 70, size);
    }
    // Threads share these groups.
    check(2, 100003, 1);
    check(1, 2100, 100);
    // These results are large enough to be streamed.
    const int64_t entries = (4 << 20) / size_of(dtype);
    check(entries / 197 + 1, 197, 1);
    check(1, entries + 5, 1);
    check(1, entries / 544 + 1, 544);
    check(1, entries / 544 + 1, 544, place_of<Softmax>());
  }
}

// Moves a dense [outer, width] array to or from one with gaps, whose strides may be negative.
struct Strided {
  int64_t outer, width, outer_stride, column_stride;
  Floats floats;

  Strided(const RowsCase& c, DType dtype, int64_t outer_stride, int64_t column_stride)
      : outer(c.outer), width(c.width), outer_stride(outer_stride), column_stride(column_stride) {
    floats = Floats(
        dtype, (outer - 1) * std::abs(outer_stride) + (width - 1) * std::abs(column_stride) + 1);
  }

  unsigned char* at(int64_t i) {
    const int64_t origin = std::max<int64_t>(0, -outer_stride) * (outer - 1) +
                           std::max<int64_t>(0, -column_stride) * (width - 1);
    return &floats.bytes[(origin + i / width * outer_stride + i % width * column_stride) *
                         size_of(floats.dtype)];
  }

  Array array() { return {at(0), floats.dtype, outer_stride, column_stride}; }

  void swap_with(Floats& dense) {
    const int size = size_of(floats.dtype);
    for (int64_t i = 0; i < outer * width; ++i) {
      std::swap_ranges(at(i), at(i) + size, &dense.bytes[i * size]);
    }
  }
};

void check_strides(const RowsCase& spec, int64_t outer_stride, int64_t column_stride,
                   Tally& tally) {
  if (!tally.should_run(spec.name())) return;
  RowsData data(spec);
  Strided values(spec, spec.dtype, outer_stride, column_stride);
  Strided out(spec, spec.dtype, -outer_stride, column_stride);
  const Bytes unwritten = out.floats.bytes;
  Problem problem = data.problem(in_place);
  problem.rows.inputs[0] = values.array();
  problem.rows.outputs[0] = out.array();
  values.swap_with(data.inputs[0]);
  cpu::launch_rows(problem, {});
  values.swap_with(data.inputs[0]);
  out.swap_with(data.outputs[0]);
  tally.record("strides",
               spec.name() + " strides " + std::to_string(outer_stride) + " " +
                   std::to_string(column_stride),
               out.floats.bytes == unwritten ? verdict(data) : "a gap was written");
}

void check_strides(Tally& tally) {
  for (const DType dtype : kDTypes) {
    for (const int64_t width : {3, 37, 4100}) {
      const RowsCase spec = plain_case(place_of<Softmax>(), {5, width, 1}, dtype);
      check_strides(spec, width + 3, 1, tally);
      check_strides(spec, -width, -1, tally);
      check_strides(spec, 3 * width, 2, tally);
      check_strides(spec, 1, spec.outer, tally);
    }
  }
}

// The input's buffer holds only the kept entries, so AddressSanitizer would see a read of others.
void check_cut_off_entries_are_not_read(Tally& tally) {
  for (const int32_t start : {0, 5, 4100}) {
    for (const int32_t size : {1, 21, 4096, 4101}) {
      RowsCase spec = plain_case(place_of<Softmax>(), {1, 9000, 1});
      spec.starts = spec.lengths = true;
      if (!tally.should_run(spec.name())) continue;
      RowsData data(spec);
      const int32_t length = start + size;
      std::memcpy(data.starts.data(), &start, sizeof start);
      std::memcpy(data.lengths.data(), &length, sizeof length);
      const auto first = data.inputs[0].bytes.begin();
      Bytes kept(first + start * sizeof(float), first + length * sizeof(float));
      Problem problem = data.problem(in_place);
      problem.rows.inputs[0].data =
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(kept.data()) - start * sizeof(float));
      cpu::launch_rows(problem, {});
      tally.record("cut off", spec.name(), verdict(data));
    }
  }
}

void check_merges(Tally& tally) {
  constexpr int64_t kShapes[][3] = {{1, 1, 1},   {3, 5, 0},    {4, 7, 3},    {8, 5, 128},
                                    {65, 3, 17}, {4200, 3, 2}, {3, 3, 2100}, {9, 200, 80}};
  Random random;
  for (const auto& [count, rows, depth] : kShapes) {
    for (int flags = 0; flags < 8; ++flags) {
      MergeData data({count, rows, depth, kDTypes[random.below(3)], kDTypes[random.below(3)],
                      bool(flags & 1), bool(flags & 2), bool(flags & 4)});
      if (!tally.should_run(data.spec.name())) continue;
      const auto [merge, merge_grad] = data.problems(in_place);
      cpu::launch_merge(merge, Threads().workers());
      cpu::launch_merge_grad(merge_grad, Threads().workers());
      tally.record("merge", data.spec.name(), verdict(data));
    }
  }
}

void check_samples(Tally& tally) {
  int seed = 0;
  for (const DType dtype : kDTypes) {
    for (const int32_t width : {1, 7, 33, 512, 4099, 140001}) {
      const SampleCase spec{width < 1000 ? 200 : width < 10000 ? 50 : 3, width, dtype, ++seed};
      if (!tally.should_run(spec.name())) continue;
      SampleData data(spec), threaded = data;
      const auto run = [](SampleData& data, const cpu::Workers& workers) {
        const auto [draws, filters] = data.problems(in_place);
        cpu::launch_sample(draws, workers);
        cpu::launch_sample(filters, workers);
      };
      run(data, {});
      run(threaded, Threads().workers());
      tally.record("sample", spec.name(),
                   data.has_results_of(threaded) ? data.verdict() : "threads changed bits");
    }
  }
}

// The CUDA kernels' short form of a row map, which needs no GPU to check.
void check_short_row_maps(Tally& tally) {
  if (!tally.should_run("short row maps")) return;
  Random random;
  for (int round = 0; round < 2000; ++round) {
    RowMap map;
    int64_t rows = 1, dense_stride = 1 + random.below(3);
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size =
          1 + random.below(std::min(INT32_MAX / rows, int64_t{1} << random.below(20)));
      const bool is_broadcast = random.one_in(2);
      (void)map.add_axis(size, is_broadcast ? 0 : dense_stride);
      rows *= size;
      if (!is_broadcast) dense_stride *= size;
    }
    const std::optional<ShortRowMap> shortened = map.shortened(2);
    bool is_right = shortened || rows > 1 << 24;
    for (const int64_t row : {int64_t{0}, random.below(rows), rows - 1}) {
      // No array is this large, so the place is only compared.
      const char* first = reinterpret_cast<const char*>(uintptr_t{1} << 40);
      if (shortened) is_right &= shortened->moved(first, row) - first == 2 * map.offset(row);
    }
    tally.record("short row maps", "round " + std::to_string(round), is_right ? "" : "wrong place");
  }
}

}  // namespace
}  // namespace jax_softmax::check

// The optional argument runs only the cases whose names contain it, such as "kl_grad/whole".
int main(int count, char** arguments) {
  using namespace jax_softmax;
  check::Tally tally;
  if (count > 1) tally.set_filter(arguments[1]);
  check::check_shapes(tally);
  check::check_alignments(tally);
  check::check_strides(tally);
  check::check_cut_off_entries_are_not_read(tally);
  check::check_merges(tally);
  check::check_samples(tally);
  check::check_short_row_maps(tally);
  for (const char* schedule : {"rows", "interleaved", "columns", "narrow"}) {
    if (tally.has_filter() || check::schedules_reached.count(schedule)) continue;
    tally.record(schedule, "coverage", "no case reached this schedule");
  }
  return tally.report(std::string(cpu::describe({}).instruction_set));
}
