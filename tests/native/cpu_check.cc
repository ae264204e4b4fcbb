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
#include "reference.h"

namespace jax_softmax::check {
namespace {

constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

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

struct Tally {
  int cases = 0, failures = 0;
  std::set<std::string_view> schedules;

  void record(const std::string& name, const std::string& verdict) {
    ++cases;
    if (verdict.empty()) return;
    ++failures;
    std::printf("FAILED %s: %s\n", name.c_str(), verdict.c_str());
  }
};

bool same_results(const RowsData& a, const RowsData& b) {
  bool same = a.out.bytes == b.out.bytes;
  for (int field = 0; field < 4; ++field) same &= a.summary[field].bytes == b.summary[field].bytes;
  return same;
}

void check_rows(const RowsCase& spec, Tally& tally) {
  RowsData data(spec), threaded = data;
  const Problem problem = data.problem(in_place);
  tally.schedules.insert(cpu::describe(problem).schedule);
  cpu::launch_rows(problem, {});
  cpu::launch_rows(threaded.problem(in_place), Threads().workers());
  tally.record(spec.name(), same_results(data, threaded) ? verdict(data) : "threads changed bits");
}

void draw_options(RowsCase& spec, Random& random) {
  constexpr Extent kExtents[] = {kAbsent, kAbsent, kScalar, kPerRow, kPerColumn, kPerEntry};
  spec.where = kExtents[random.below(6)];
  spec.scale = kExtents[random.below(6)];
  spec.bias = kExtents[random.below(6)];
  spec.lengths = random.below(2);
  spec.softcap = random.below(2) ? 4 : 0;
}

// Every op and phase, with and without options. The rest is drawn.
void check_shape(int64_t outer, int64_t width, int64_t inner, Random& random, Tally& tally) {
  for (const OpKind op : {OpKind::kSoftmax, OpKind::kLogSoftmax, OpKind::kSoftmaxGrad,
                          OpKind::kLogSoftmaxGrad, OpKind::kLoss}) {
    for (const Phase phase : {Phase::kWhole, Phase::kSummarise, Phase::kFinish}) {
      if (op == OpKind::kLoss && phase == Phase::kWhole) continue;
      for (const bool has_options : {false, true}) {
        RowsCase spec{
            op, phase, outer, width, inner, kDTypes[random.below(3)], kDTypes[random.below(3)]};
        if (has_options) draw_options(spec, random);
        spec.special_values = op != OpKind::kSoftmaxGrad && random.below(3) == 0;
        check_rows(spec, tally);
      }
    }
  }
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
  RowsData data(spec);
  for (int64_t row = 1; row < spec.rows(); row += 3) {
    const auto some_entry = [&] { return spec.index(kPerEntry, row, random.below(spec.width)); };
    data.values.set(some_entry(), NAN);
    if (spec.op == OpKind::kSoftmaxGrad) data.cotangent.set(some_entry(), -NAN);
  }
  Problem problem = data.problem(in_place);
  cpu::launch_rows(problem, {});
  bool same = true;
  for (const int past_line : {0, size_of(spec.dtype) * int(1 + random.below(15))}) {
    constexpr int kLine = 64;
    Bytes buffer(data.out.bytes.size() + 2 * kLine, 0xff), expected = buffer;
    const int shift = -reinterpret_cast<uintptr_t>(buffer.data()) % kLine + past_line;
    std::copy(data.out.bytes.begin(), data.out.bytes.end(), &expected[shift]);
    problem.rows.out.data = &buffer[shift];
    cpu::launch_rows(problem, Threads().workers());
    same &= buffer == expected;
  }
  tally.record(spec.name(), same ? verdict(data) : "threads or alignment changed bits");
}

void check_alignments(Tally& tally) {
  Random random;
  for (const DType dtype : kDTypes) {
    const auto check = [&](int64_t outer, int64_t width, int64_t inner,
                           OpKind op = OpKind::kSoftmaxGrad) {
      check_alignments({op, Phase::kWhole, outer, width, inner, dtype, dtype}, random, tally);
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
    check(1, entries / 544 + 1, 544, OpKind::kSoftmax);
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
  RowsData data(spec);
  Strided values(spec, spec.dtype, outer_stride, column_stride);
  Strided out(spec, spec.dtype, -outer_stride, column_stride);
  const Bytes unwritten = out.floats.bytes;
  Problem problem = data.problem(in_place);
  problem.rows.values = values.array();
  problem.rows.out = out.array();
  values.swap_with(data.values);
  cpu::launch_rows(problem, {});
  values.swap_with(data.values);
  out.swap_with(data.out);
  tally.record(spec.name() + " strides " + std::to_string(outer_stride) + " " +
                   std::to_string(column_stride),
               out.floats.bytes == unwritten ? verdict(data) : "a gap was written");
}

void check_strides(Tally& tally) {
  for (const DType dtype : kDTypes) {
    for (const int64_t width : {3, 37, 4100}) {
      const RowsCase spec{OpKind::kSoftmax, Phase::kWhole, 5, width, 1, dtype, dtype};
      check_strides(spec, width + 3, 1, tally);
      check_strides(spec, -width, -1, tally);
      check_strides(spec, 3 * width, 2, tally);
      check_strides(spec, 1, spec.outer, tally);
    }
  }
}

// The input's buffer ends where `lengths` does, so AddressSanitizer would see a read of the rest.
void check_cut_off_entries_are_not_read(Tally& tally) {
  for (const int32_t length : {1, 21, 4096, 4101}) {
    RowsCase spec{OpKind::kSoftmax, Phase::kWhole, 1, 9000};
    spec.lengths = true;
    RowsData data(spec);
    std::memcpy(data.lengths.data(), &length, sizeof length);
    Bytes kept(data.values.bytes.begin(), data.values.bytes.begin() + length * sizeof(float));
    Problem problem = data.problem(in_place);
    problem.rows.values.data = kept.data();
    cpu::launch_rows(problem, {});
    tally.record("length " + std::to_string(length), verdict(data));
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
      const auto [merge, merge_grad] = data.problems(in_place);
      cpu::launch_merge(merge, Threads().workers());
      cpu::launch_merge_grad(merge_grad, Threads().workers());
      tally.record(data.spec.name(), verdict(data));
    }
  }
}

}  // namespace
}  // namespace jax_softmax::check

int main() {
  using namespace jax_softmax;
  check::Tally tally;
  check::check_shapes(tally);
  check::check_alignments(tally);
  check::check_strides(tally);
  check::check_cut_off_entries_are_not_read(tally);
  check::check_merges(tally);
  for (const char* schedule : {"rows", "interleaved", "columns", "narrow"}) {
    tally.record(schedule, tally.schedules.count(schedule) ? "" : "no case reached this schedule");
  }
  std::printf("%s: %d cases, %d failed\n", std::string(cpu::describe({}).instruction_set).c_str(),
              tally.cases, tally.failures);
  return tally.failures != 0;
}
