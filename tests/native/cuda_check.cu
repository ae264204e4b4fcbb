// Runs every CUDA schedule against float64, with each array in an allocation of exactly its size.
// XLA's pooled allocator hides an overrun from compute-sanitizer; these allocations do not.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "cuda/launch.h"
#include "reference.h"

namespace jax_softmax::check {
namespace {

using cuda::Schedule;

void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::printf("CUDA error: %s\n", cudaGetErrorString(error));
  std::exit(2);
}

class DeviceCopies {
 public:
  ~DeviceCopies() {
    for (const auto& copy : copies_) cudaFree(copy.second);
  }

  // An output starts as all ones and is left unwritten here, so that initcheck sees stray reads.
  void* operator()(Bytes& bytes) {
    void* address;
    require(cudaMalloc(&address, bytes.size()));
    if (std::any_of(bytes.begin(), bytes.end(), [](unsigned char byte) { return byte != 0xff; }) ||
        bytes.size() <= 8) {
      require(cudaMemcpy(address, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
    }
    copies_.emplace_back(&bytes, address);
    return address;
  }

  void copy_back(const void* except = nullptr) const {
    require(cudaDeviceSynchronize());
    for (const auto& [bytes, address] : copies_) {
      if (address == except) continue;
      require(cudaMemcpy(bytes->data(), address, bytes->size(), cudaMemcpyDeviceToHost));
    }
  }

 private:
  std::vector<std::pair<Bytes*, void*>> copies_;
};

int passed = 0, failed = 0;

void record(std::string_view kernel, const std::string& name, const std::string& fault) {
  if (fault.empty()) return void(++passed);
  if (++failed <= 40) std::printf("%s, %s: %s\n", kernel.data(), name.c_str(), fault.c_str());
}

void run(const RowsCase& spec, std::optional<Schedule> schedule, int64_t scratch_words) {
  const cuda::Request request{scratch_words, 0, schedule};
  RowsData data(spec);
  DeviceCopies copies;
  const Problem problem = data.problem(std::ref(copies));
  Bytes scratch_bytes(spec.rows() * request.scratch_words_per_row * 4, 0xff);
  void* scratch = scratch_bytes.empty() ? nullptr : copies(scratch_bytes);
  const std::string error = cuda::launch_rows(problem, request, scratch, nullptr);
  copies.copy_back(scratch);
  record(schedule ? cuda::kScheduleNames[int(*schedule)] : "planned", spec.name(),
         error.empty() ? verdict(data) : error);
}

void run(const MergeCase& spec) {
  MergeData data(spec);
  DeviceCopies copies;
  const auto [merge, gradient] = data.problems(std::ref(copies));
  const std::string error =
      cuda::launch_merge(merge, nullptr) + cuda::launch_merge_grad(gradient, nullptr);
  copies.copy_back();
  record("merge", spec.name(), error.empty() ? verdict(data) : error);
}

struct Shape {
  Schedule schedule;
  int64_t outer, width, inner;
};

constexpr Shape kShapes[] = {{Schedule::kOnline, 7, 9001, 1},
                             {Schedule::kOnline, 3, 5, 3},
                             {Schedule::kSpan, 1501, 3, 1},
                             {Schedule::kSpan, 67, 61, 1},
                             {Schedule::kSpan, 41, 10, 7},
                             {Schedule::kSpan, 17001, 65, 1},
                             {Schedule::kWarp, 133, 8, 1},
                             {Schedule::kWarp, 9, 5, 1},
                             {Schedule::kWarp, 19, 197, 1},
                             {Schedule::kBlock, 7, 1024, 1},
                             {Schedule::kBlock, 9, 2001, 1},
                             {Schedule::kBlockCluster, 7, 9, 1},
                             {Schedule::kBlockCluster, 7, 30001, 1},
                             {Schedule::kStaged, 7, 3, 1},
                             {Schedule::kStaged, 7, 70001, 1},
                             {Schedule::kCluster, 7, 9, 1},
                             {Schedule::kCluster, 7, 50257, 1},
                             {Schedule::kSplit, 7, 50257, 1},
                             {Schedule::kSplit, 301, 67, 1},
                             {Schedule::kSplit, 1201, 67, 1},
                             {Schedule::kTwoPass, 3, 70001, 1},
                             {Schedule::kTwoPass, 301, 67, 1},
                             {Schedule::kColumns, 2, 21, 1096},
                             {Schedule::kColumns, 3, 1501, 35},
                             {Schedule::kColumns, 3, 4008, 3},
                             {Schedule::kColumns, 9, 17, 3},
                             {Schedule::kColumns, 3, 5, 301},
                             {Schedule::kColumnsCluster, 5, 101, 49},
                             {Schedule::kColumnsCluster, 2, 700, 72},
                             {Schedule::kColumnsCluster, 3, 2001, 3},
                             {Schedule::kColumnsTwoPass, 2, 700, 72},
                             {Schedule::kColumnsTwoPass, 3, 8009, 5},
                             {Schedule::kColumnsTwoPass, 700, 9, 8}};

constexpr std::pair<OpKind, Phase> kCalls[] = {
    {OpKind::kSoftmax, Phase::kWhole},         {OpKind::kLogSoftmax, Phase::kWhole},
    {OpKind::kSoftmaxGrad, Phase::kWhole},     {OpKind::kLogSoftmaxGrad, Phase::kWhole},
    {OpKind::kLoss, Phase::kSummarise},        {OpKind::kLoss, Phase::kFinish},
    {OpKind::kSoftmax, Phase::kSummarise},     {OpKind::kLogSoftmaxGrad, Phase::kFinish},
    {OpKind::kSoftmaxGrad, Phase::kSummarise}, {OpKind::kSoftmax, Phase::kFinish}};

constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

void add_options(RowsCase& spec, Random& random) {
  const auto extent = [&] {
    constexpr Extent kExtents[] = {kAbsent, kAbsent, kScalar, kPerRow, kPerColumn, kPerEntry};
    return kExtents[random.below(6)];
  };
  spec.where = extent();
  spec.scale = extent();
  spec.bias = extent();
  spec.lengths = random.below(2);
  spec.softcap = random.below(3) ? 0 : 5;
  spec.other_dtype = kDTypes[random.below(3)];
}

// The options that have instances of their own.
void add_masks(RowsCase& spec, Random& random) {
  spec.where = random.below(2) ? kPerColumn : kPerEntry;
  spec.scale = random.below(2) ? kScalar : kPerRow;
  spec.lengths = random.below(2);
}

// Variants 0, 1 and 2 reach the three kinds of instance.
RowsCase make_case(std::pair<OpKind, Phase> call, const Shape& shape, int variant, Random& random) {
  const auto [op, phase] = call;
  const DType dtype = kDTypes[random.below(3)];
  RowsCase spec{op, phase, shape.outer, shape.width, shape.inner, dtype, dtype};
  if (variant % 3 == 1) add_masks(spec, random);
  if (variant % 3 == 2) add_options(spec, random);
  // The reference has no rule for what an infinite output or a given summary makes of them.
  spec.special_values = op != OpKind::kSoftmaxGrad && phase != Phase::kFinish;
  return spec;
}

void run_forced(const cuda::DeviceFacts& device, int variants) {
  Random random;
  for (const Shape& shape : kShapes) {
    const bool needs_clusters =
        cuda::kScheduleNames[int(shape.schedule)].find("cluster") != std::string_view::npos;
    if (needs_clusters && device.max_cluster_blocks == 1) continue;
    for (const auto& call : kCalls) {
      for (int variant = 0; variant < variants; ++variant) {
        run(make_case(call, shape, variant, random), shape.schedule, 64);
      }
    }
  }
}

// Scratch for only two parts makes a row of this width overflow their shared memory.
void run_overflowing() {
  Random random;
  for (const auto& call : kCalls) {
    if (call.second != Phase::kWhole) continue;
    const int words = visit_op(call.first, [](auto op) { return field_count(op.kFields); });
    run(make_case(call, {{}, 7, 250001, 1}, 0, random), Schedule::kSplit, 4 * words);
  }
}

void run_planned(int cases) {
  Random random;
  for (int i = 0; i < cases; ++i) {
    float bits_left = 18;
    const auto size = [&](float most_bits) {
      const float bits = random.uniform(0, std::min(most_bits, bits_left));
      bits_left -= bits;
      const int64_t drawn = std::exp2(bits);
      return drawn > 8 && random.below(2) ? drawn / 8 * 8 : drawn;
    };
    const int64_t inner = random.below(2) ? 1 : size(10), width = size(18), outer = size(18);
    const auto call = kCalls[random.below(std::size(kCalls))];
    run(make_case(call, {{}, outer, width, inner}, random.below(4), random), std::nullopt,
        width / 256);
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

}  // namespace
}  // namespace jax_softmax::check

// Optional arguments: the variants of each op on each forced shape, and the number of drawn shapes.
int main(int count, char** arguments) {
  using namespace jax_softmax;
  cuda::DeviceFacts device;
  if (const std::string error = cuda::current_device_facts(device); !error.empty()) {
    std::printf("No GPU to check: %s\n", error.c_str());
    return 2;
  }
  const int variants = count > 1 ? std::atoi(arguments[1]) : 3;
  check::run_forced(device, variants);
  check::run_overflowing();
  check::run_planned(count > 2 ? std::atoi(arguments[2]) : 200);
  check::run_merges();
  std::printf("%d passed, %d failed\n", check::passed, check::failed);
  return check::failed != 0;
}
