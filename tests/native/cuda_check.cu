// Runs every CUDA schedule against float64, for every op and phase. kUsage has the arguments.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "cuda/launch.h"
#include "cuda/plan/instances.h"
#include "cuda/sample/launch.h"
#include "device_copies.h"
#include "merge_cases.h"
#include "reference.h"
#include "sample_cases.h"
#include "tally.h"

namespace jax_softmax::check {
namespace {

constexpr char kUsage[] = R"(cuda_check [options]
  --share I/N   run every N-th case from the I-th, counting from 0, so that N processes run them all
  --only TEXT   run the cases whose names contain this, such as "staged " or "loss/whole"
  --skip TEXT   leave out the cases whose names contain this
  --rounds N    draws of each op and phase on each forced shape, taking the variants in turn (3)
  --planned N   drawn shapes, which get the planner's schedule (600)
  --exact       give each array an allocation of its own size, for compute-sanitizer. XLA's pooled
                allocator hides an overrun from it. Otherwise the arrays lie between guard bytes.
)";

Tally tally;
std::map<std::string, int> planned_schedules, planned_variants, refusals;
cuda::DeviceFacts device;
bool is_exact = false;
std::string current_case;

cuda::Schedule schedule_named(std::string_view name) {
  const auto names = std::begin(cuda::kScheduleNames), end = std::end(cuda::kScheduleNames);
  if (const auto found = std::find(names, end, name); found != end) {
    return cuda::Schedule(found - names);
  }
  std::printf("There is no schedule '%s'.\n", name.data());
  std::exit(2);
}

bool same_operands(const RowsData& a, const RowsData& b) {
  const auto same = [](const Floats& x, const Floats& y) { return x.bytes == y.bytes; };
  return std::equal(a.inputs, a.inputs + kMaxArrays, b.inputs, same) &&
         std::equal(a.given, a.given + kMaxRowValues, b.given, same);
}

// `forced` is a schedule's name, "planned" or "without_clusters".
void run(const RowsCase& spec, const std::string& forced, int64_t scratch_words,
         int planned_multiprocessors = 0) {
  current_case = forced + " " + spec.name();
  if (!tally.should_run(current_case)) return;
  cuda::Request request;
  request.scratch_words_per_row = scratch_words;
  request.planned_multiprocessors = planned_multiprocessors;
  request.without_clusters = forced == "without_clusters";
  if (forced != "planned" && !request.without_clusters) request.schedule = schedule_named(forced);

  RowsData data(spec);
  const RowsData before = data;
  DeviceCopies copies(is_exact);
  const Problem problem = data.problem(std::ref(copies));
  const cuda::Plan plan = cuda::plan_rows(problem, request, device);
  if (plan.refusal && request.schedule) return void(++refusals[forced]);
  const std::string schedule(cuda::kScheduleNames[int(plan.schedule)]);
  ++planned_schedules[schedule];
  ++planned_variants[std::string(cuda::kVariantNames[int(plan.variant)])];

  Bytes scratch_bytes(spec.rows() * scratch_words * 4, 0xff);
  void* scratch = scratch_bytes.empty() ? nullptr : copies(scratch_bytes);
  copies.upload();
  std::string fault = cuda::launch_rows(problem, request, scratch, nullptr);
  fault += copies.download(scratch);
  if (fault.empty() && !same_operands(data, before)) fault = "an operand was written";
  tally.record(schedule + " " + spec.title(), current_case, fault.empty() ? verdict(data) : fault);
}

void run(const MergeCase& spec) {
  current_case = spec.name();
  if (!tally.should_run(current_case)) return;
  MergeData data(spec);
  DeviceCopies copies(is_exact);
  const auto [merge, gradient] = data.problems(std::ref(copies));
  copies.upload();
  std::string fault = cuda::launch_merge(merge, nullptr);
  fault += cuda::launch_merge_grad(gradient, nullptr);
  fault += copies.download();
  tally.record("merge", current_case, fault.empty() ? verdict(data) : fault);
}

struct Forced {
  std::string_view schedule;
  Shape shape;
};

constexpr Forced kForced[] = {{"online", {7, 9001, 1}},
                              {"online", {3, 5, 3}},
                              {"span", {1501, 3, 1}},
                              {"span", {67, 61, 1}},
                              {"span", {41, 10, 7}},
                              {"span", {17001, 65, 1}},
                              {"span", {3, 5, 3301}},
                              {"span", {2, 19, 904}},
                              {"span", {5, 47, 101}},
                              {"warp", {133, 8, 1}},
                              {"warp", {9, 5, 1}},
                              {"warp", {19, 197, 1}},
                              {"block", {7, 1024, 1}},
                              {"block", {9, 2001, 1}},
                              {"block_cluster", {7, 9, 1}},
                              {"block_cluster", {7, 30001, 1}},
                              {"staged", {7, 3, 1}},
                              {"staged", {7, 70001, 1}},
                              {"cluster", {7, 9, 1}},
                              {"cluster", {7, 50257, 1}},
                              {"stream", {7, 3, 1}},
                              {"stream", {133, 197, 1}},
                              {"stream", {7, 70001, 1}},
                              {"stream", {7, 32768, 1}},
                              {"stream_cluster", {7, 9, 1}},
                              {"stream_cluster", {7, 50257, 1}},
                              {"split", {7, 50257, 1}},
                              {"split", {301, 67, 1}},
                              {"split", {1201, 67, 1}},
                              {"two_pass", {3, 70001, 1}},
                              {"two_pass", {301, 67, 1}},
                              {"columns", {2, 21, 1096}},
                              {"columns", {3, 1501, 35}},
                              {"columns", {3, 4008, 3}},
                              {"columns", {9, 17, 3}},
                              {"columns", {3, 5, 301}},
                              {"columns", {3, 45, 1001}},
                              {"columns", {2, 37, 1030}},
                              {"columns", {5, 333, 2}},
                              {"columns", {3, 99, 44}},
                              {"columns_cluster", {1, 301, 1003}},
                              {"columns_cluster", {3, 33, 7}},
                              {"columns_cluster", {5, 101, 49}},
                              {"columns_cluster", {2, 700, 72}},
                              {"columns_cluster", {3, 2001, 3}},
                              {"columns_two_pass", {2, 700, 72}},
                              {"columns_two_pass", {3, 8009, 5}},
                              {"columns_two_pass", {700, 9, 8}}};

void run_forced(int rounds) {
  Random random;
  for (const auto& [schedule, shape] : kForced) {
    if (schedule.find("cluster") != schedule.npos && device.max_cluster_blocks == 1) continue;
    int turn = 0;
    for (const Call call : every_call()) {
      for (int round = 0; round < rounds; ++round) {
        const RowsCase spec = draw_case(call, shape, Variant((turn + round) % 3), random);
        run(spec, std::string(schedule), 16 * call.declared().facts.fields + 16);
      }
      turn += 1 + random.below(2);
    }
  }
}

// A call that gets this variant, if its dtype has one.
RowsCase draw_typed(Call call, Shape shape, cuda::Variant variant, DType dtype, Random& random) {
  const OpFacts& facts = call.declared().facts;
  RowsCase c = draw_case(call, shape, Variant::kPlain, random);
  c.dtype = c.second_dtype = c.output_dtypes[0] = dtype;
  c.offset = 0;
  c.option_dtype = random.among({dtype, DType::kFloat32});
  if (variant == cuda::Variant::kScaled || random.one_in(2))
    c.scale = random.among({kScalar, kPerRow});
  if (variant == cuda::Variant::kTypedBiased) c.bias = random.among({kPerColumn, kPerEntry});
  if (cuda::has_typed_softcap(variant)) c.softcap = random.among({4.f, 30.f});
  if (cuda::has_masks(variant)) {
    c.where = random.among({kAbsent, kPerColumn, kPerEntry});
    c.starts = random.one_in(3);
    c.lengths = !c.where || random.one_in(3);
    c.fill = random.one_in(2);
  }
  if (facts.when_held & kWideningKernels && variant == cuda::Variant::kScaled &&
      c.overwritten < 0 && random.one_in(2)) {
    c.output_dtypes[0] = DType::kFloat32;
  }
  return c;
}

// The typed kernels with options, which the other draws seldom reach. The widths take each count of
// slots that is compiled.
void run_typed(int rounds) {
  constexpr Forced kShapes[] = {{"warp", {9, 5, 1}},
                                {"warp", {19, 197, 1}},
                                {"warp", {19, 128, 1}},
                                {"warp", {19, 577, 1}},
                                {"block", {9, 1001, 1}},
                                {"block", {9, 2047, 1}},
                                {"block", {7, 3002, 1}},
                                {"block_cluster", {7, 9, 1}},
                                {"block_cluster", {7, 12001, 1}},
                                {"block_cluster", {2, 140001, 1}},
                                {"staged", {7, 3, 1}},
                                {"staged", {7, 9001, 1}},
                                {"cluster", {7, 20002, 1}},
                                {"stream", {19, 197, 1}},
                                {"two_pass", {7, 20001, 1}}};
  Random random;
  for (const auto& [schedule, shape] : kShapes) {
    if (schedule.find("cluster") != schedule.npos && device.max_cluster_blocks == 1) continue;
    for (const Call call : every_call()) {
      const OpFacts& facts = call.declared().facts;
      const unsigned compiled = call.phase == Phase::kWhole ? facts.when_held : facts.when_streamed;
      for (int i = int(cuda::Variant::kScaled); cuda::is_typed(cuda::Variant(i)); ++i) {
        if (!(compiled & cuda::kernels_of(cuda::Variant(i)))) continue;
        const int first = random.below(3);
        for (int round = 0; round < rounds; ++round) {
          run(draw_typed(call, shape, cuda::Variant(i), kDTypes[(first + round) % 3], random),
              std::string(schedule), 16 * facts.fields + 16);
        }
      }
    }
  }
}

// Scratch for only two parts makes a row of this width overflow their shared memory.
void run_overflowing() {
  Random random;
  for (const Call call : every_call()) {
    const OpFacts& facts = call.declared().facts;
    if (call.phase != Phase::kWhole || !facts.is_two_step) continue;
    run(draw_case(call, {7, 250001, 1}, Variant::kPlain, random), "split", 4 * facts.fields);
  }
}

// Tiles with skewed lines read their neighbours' entries, even if the output replaces an input.
void run_skewed() {
  for (const Shape shape :
       {Shape{3, 45, 1001}, Shape{1, 701, 518}, Shape{3, 1001, 3}, Shape{3, 21, 1003}}) {
    for (const Call call : {Call{place_of<Softmax>(), Phase::kWhole},
                            Call{place_of<LogSoftmaxGrad>(), Phase::kWhole}}) {
      for (const DType dtype : kDTypes) {
        for (int input = -1; input < call.declared().facts.inputs; ++input) {
          RowsCase spec{call, shape};
          spec.dtype = spec.second_dtype = spec.output_dtypes[0] = dtype;
          spec.overwritten = input;
          run(spec, "planned", 0);
        }
      }
    }
  }
}

// A plan for a far larger GPU has more blocks than can be resident, so the launch must fall back.
void run_crowded() {
  const Call call = {place_of<Softmax>(), Phase::kWhole};
  run(RowsCase{call, {1, 1 << 23, 1}}, "split", 16384, /*planned_multiprocessors=*/1000);
}

void run_planned(int cases) {
  Random random;
  const std::vector<Call> calls = every_call();
  for (int i = 0; i < cases; ++i) {
    float bits_left = 19;
    const auto size = [&](float most_bits) {
      const float bits = random.uniform(0, std::min(most_bits, bits_left));
      bits_left -= bits;
      const int64_t drawn = std::exp2(bits);
      return drawn > 8 && random.below(2) ? drawn / 8 * 8 : drawn;
    };
    const int64_t inner = random.below(2) ? 1 : size(10), width = size(19), outer = size(17);
    const RowsCase spec =
        draw_case(calls[i % calls.size()], {outer, width, inner}, Variant(random.below(3)), random);
    // As docs/custom-calls.md says that the library gives.
    const int64_t row_bytes = width * size_of(spec.dtype);
    run(spec, random.one_in(4) ? "without_clusters" : "planned",
        row_bytes < 4096 ? 0 : row_bytes / 512);
  }
}

void run_merges() {
  Random random;
  for (const int64_t count : {1, 2, 7, 64, 1025}) {
    for (const int64_t depth : {0, 1, 7, 8, 128, 520}) {
      for (const int64_t rows : {3, count < 64 ? 300 : 5}) {
        const bool has_exp_sum = random.below(3);
        run({count, rows, depth, kDTypes[random.below(3)], kDTypes[random.below(3)], has_exp_sum,
             random.below(2) == 0, !has_exp_sum || random.below(2)});
      }
    }
  }
}

void run_samples() {
  struct Launch {
    int rows, width;
    int parts, threads;  // 0 leaves them to the planner.
    int most_held_packs = INT32_MAX;
  };
  constexpr Launch kLaunches[] = {{60, 1, 0, 0},
                                  {60, 7, 0, 0},
                                  {60, 1000, 0, 0},
                                  {20, 4099, 0, 0},
                                  {8, 151936, 0, 0},
                                  {8, 151937, 1, 512},
                                  {2, 2000003, 0, 0},
                                  {8, 9, 16, 256},
                                  {12, 9001, 1, 256, 100},
                                  {12, 20001, 2, 1024},
                                  {12, 20001, 4, 512, 100},
                                  {12, 40000, 16, 256}};
  int seed = 0;
  for (const DType dtype : kDTypes) {
    for (const auto& [rows, width, parts, threads, most_held_packs] : kLaunches) {
      const SampleCase spec{rows, width, dtype, ++seed};
      current_case = spec.name();
      if (parts > device.max_cluster_blocks || !tally.should_run(current_case)) continue;
      SampleData data(spec);
      DeviceCopies copies(is_exact);
      const auto [draws, filters] = data.problems(std::ref(copies));
      cuda::SamplePlan plan = parts ? cuda::plan_sample(draws, device, parts, threads)
                                    : cuda::plan_sample(draws, device);
      plan.held_packs = std::min(plan.held_packs, most_held_packs);
      copies.upload();
      std::string fault = cuda::launch_sample(draws, plan, nullptr);
      fault += cuda::launch_sample(filters, plan, nullptr);
      fault += copies.download();
      tally.record(std::string("sample ") + plan.schedule(), current_case,
                   fault.empty() ? data.verdict() : fault);
    }
  }
}

void print_counts(const char* title, const std::map<std::string, int>& counts) {
  if (counts.empty()) return;
  std::printf("%s:", title);
  for (const auto& [schedule, count] : counts) std::printf(" %s %d", schedule.c_str(), count);
  std::printf("\n");
}

int run_all(int count, char** arguments) {
  int rounds = 3, planned = 600;
  bool is_all = true;
  for (int i = 1; i < count; ++i) {
    const std::string_view option = arguments[i];
    const bool has_value = i + 1 < count;
    if (option == "--exact") {
      is_exact = true;
    } else if (option == "--share" && has_value && tally.set_share(arguments[++i])) {
      is_all = false;
    } else if (option == "--only" && has_value) {
      tally.set_filter(arguments[++i]);
      is_all = false;
    } else if (option == "--skip" && has_value) {
      tally.set_exclusion(arguments[++i]);
      is_all = false;
    } else if ((option == "--rounds" || option == "--planned") && has_value) {
      (option == "--rounds" ? rounds : planned) = std::atoi(arguments[++i]);
    } else {
      std::printf("%s", kUsage);
      return 2;
    }
  }
  if (const std::string error = cuda::current_device_facts(device); !error.empty()) {
    std::printf("No GPU to check: %s\n", error.c_str());
    return 2;
  }
  run_forced(rounds);
  run_typed(rounds);
  run_overflowing();
  run_crowded();
  run_skewed();
  run_planned(planned);
  run_merges();
  run_samples();
  for (const std::string_view name : cuda::kScheduleNames) {
    const bool is_expected = name.find("cluster") == name.npos || device.max_cluster_blocks > 1;
    if (is_all && is_expected && !planned_schedules.count(std::string(name))) {
      tally.record(std::string(name), "coverage", "no case reached this schedule");
    }
  }
  for (const std::string_view name : cuda::kVariantNames) {
    if (is_all && !planned_variants.count(std::string(name))) {
      tally.record(std::string(name), "coverage", "no case reached this variant");
    }
  }
  print_counts("ran", planned_schedules);
  print_counts("variants", planned_variants);
  print_counts("did not fit", refusals);
  return tally.report("cuda");
}

}  // namespace

// A fault in a kernel ends the process's use of the GPU.
void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  tally.record("CUDA error", current_case, cudaGetErrorString(error));
  tally.report("stopped");
  std::exit(2);
}

}  // namespace jax_softmax::check

int main(int count, char** arguments) { return jax_softmax::check::run_all(count, arguments); }
