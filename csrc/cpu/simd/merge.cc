// The split-K merge and its gradient: scalars for a row's statistics, vectors along its depth.
#include "core/merge.h"

#include "cpu/instruction_set.h"
#include "cpu/simd/math.h"
#include "cpu/simd/storage.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

// How much of a row's depth is in the works at a time.
constexpr int kPieceFloats = 1024;
// Longer runs of float32 additions would let rounding errors pile up.
constexpr int kPartitionsPerRun = 64;

struct ScalarMath {
  using Float = float;
  using Bool = bool;
  static JS_INLINE float splat(float value) { return value; }
  static JS_INLINE float select(bool condition, float a, float b) { return condition ? a : b; }
  static JS_INLINE float abs(float x) { return fabsf(x); }
  static JS_INLINE float exp(float x) { return expf(x); }
  static JS_INLINE float log(float x) { return logf(x); }
  static JS_INLINE float reciprocal(float x) { return 1 / x; }
};

// Part of one row of a [..., depth] array, as float32, padded with zeros to whole vectors.
struct Piece {
  int64_t start;
  int size;
  alignas(Floats) float data[kPieceFloats];

  Piece(int64_t start, int64_t depth)
      : start(start), size(lesser<int64_t>(kPieceFloats, depth - start)) {}

  void read(const void* array, DType dtype, int64_t row_start) {
    visit_format(dtype, [&](auto format) {
      using Format = decltype(format);
      read_run<Format>(data, static_cast<const ElementOf<Format>*>(array) + row_start + start, 1,
                       {0, size}, 0);
    });
  }

  void write(void* array, DType dtype, int64_t row_start) const {
    visit_format(dtype, [&](auto format) {
      using Format = decltype(format);
      write_run<Format>(static_cast<ElementOf<Format>*>(array) + row_start + start, 1, data, size);
    });
  }

  // Sets each vector to vector_at(its offset).
  template <class VectorAt>
  JS_INLINE void assign(VectorAt vector_at) {
    for (int i = 0; i < size; i += kLanes) store(data + i, vector_at(i));
  }

  void clear() {
    assign([](int) { return splat(0); });
  }

  JS_INLINE Floats at(int offset) const { return load(data + offset); }

  float dot(const Piece& other) const {
    Floats sum = splat(0);
    for (int i = 0; i < size; i += kLanes) sum = VectorMath::fma(at(i), other.at(i), sum);
    return sum_of_lanes(sum);
  }
};

template <class B>
PartitionSummary<B> summarise_row(const Partitions& in, int64_t row) {
  RunningSummary<B, ExpSum> running;
  for (int64_t p = 0; p < in.count; ++p) running.add(read_partition<B>(in, p * in.rows + row));
  return running.result();
}

// The weighted sum of some partitions, as a tree with kPartitionsPerRun branches.
template <class B>
JS_NOINLINE void add_up(const Partitions& in, int64_t row, const PartitionSummary<B>& summary,
                        Range partitions, Piece& sum) {
  Piece term(sum.start, in.depth);
  sum.clear();
  if (partitions.size() > kPartitionsPerRun) {
    const int64_t branches =
        lesser<int64_t>(kPartitionsPerRun, ceil_div<int64_t>(partitions.size(), kPartitionsPerRun));
    for (int64_t branch = 0; branch < branches; ++branch) {
      add_up<B>(in, row, summary, partitions.piece(branch, branches), term);
      sum.assign([&](int i) { return sum.at(i) + term.at(i); });
    }
    return;
  }
  for (int64_t p = partitions.begin; p < partitions.end; ++p) {
    const int64_t state = p * in.rows + row;
    const auto partition = read_partition<B>(in, state);
    if (partition.exp_sum == 0) continue;
    term.read(in.partials, in.dtype, state * in.depth);
    const Floats weight = splat(partial_weight<B>(partition, summary, in.normalized));
    sum.assign([&](int i) { return VectorMath::fma(weight, term.at(i), sum.at(i)); });
  }
}

template <class B>
void merge_row(const MergeProblem& problem, int64_t row) {
  const Partitions& in = problem.in;
  const auto summary = summarise_row<B>(in, row);
  problem.lse[row] = merged_lse<B>(summary);
  const float inverse = inverse_sum<B>(summary);
  for (int64_t start = 0; start < in.depth; start += kPieceFloats) {
    Piece sum(start, in.depth);
    add_up<B>(in, row, summary, {0, in.count}, sum);
    sum.assign([&](int i) { return sum.at(i) * inverse; });
    sum.write(problem.out, problem.out_dtype, row * in.depth);
  }
}

// Writes one partial's gradient, and returns its dot product with the output's cotangent.
// `first_cotangent` is the row's first piece, which for most depths is its only one.
float pull_back_partial(const MergeGradProblem& problem, int64_t row, int64_t state, bool is_empty,
                        float share, const Piece& first_cotangent) {
  const Partitions& in = problem.in;
  double dot = 0;
  for (int64_t start = 0; start < in.depth; start += kPieceFloats) {
    Piece partial(start, in.depth), later_cotangent(start, in.depth);
    if (is_empty) {
      partial.clear();
    } else {
      if (start > 0) later_cotangent.read(problem.out_cotangent, problem.out_dtype, row * in.depth);
      const Piece& cotangent = start > 0 ? later_cotangent : first_cotangent;
      partial.read(in.partials, in.dtype, state * in.depth);
      dot += partial.dot(cotangent);
      partial.assign([&](int i) { return cotangent.at(i) * share; });
    }
    partial.write(problem.partials_grad, in.dtype, state * in.depth);
  }
  return dot;
}

template <class B>
void merge_grad_row(const MergeGradProblem& problem, int64_t row) {
  const Partitions& in = problem.in;
  const auto summary = summarise_row<B>(in, row);
  const float inverse = inverse_sum<B>(summary);
  Piece cotangent(0, in.depth);
  cotangent.read(problem.out_cotangent, problem.out_dtype, row * in.depth);
  // Each dot product waits in qk_max_grad until their weighted sum is known.
  float* const dots = problem.qk_max_grad;
  double out_dot = 0;
  for (int64_t state = row; state < in.count * in.rows; state += in.rows) {
    const auto partition = read_partition<B>(in, state);
    const bool is_empty = partition.exp_sum == 0;
    const float share =
        is_empty ? 0 : partial_weight<B>(partition, summary, in.normalized) * inverse;
    dots[state] = pull_back_partial(problem, row, state, is_empty, share, cotangent);
    out_dot += double{share} * dots[state];
  }
  for (int64_t state = row; state < in.count * in.rows; state += in.rows) {
    const StatisticGrads grads =
        statistic_grads<B>(read_partition<B>(in, state), summary, in.normalized, dots[state],
                           out_dot, problem.lse_cotangent[row]);
    problem.qk_max_grad[state] = grads.qk_max;
    if (problem.exp_sum_grad) problem.exp_sum_grad[state] = grads.exp_sum;
  }
}

void merge(const MergeProblem& problem, Range rows) {
  const auto run = problem.in.base2 ? merge_row<Base2<ScalarMath>> : merge_row<BaseE<ScalarMath>>;
  for (int64_t row = rows.begin; row < rows.end; ++row) run(problem, row);
}

void merge_grad(const MergeGradProblem& problem, Range rows) {
  const auto run =
      problem.in.base2 ? merge_grad_row<Base2<ScalarMath>> : merge_grad_row<BaseE<ScalarMath>>;
  for (int64_t row = rows.begin; row < rows.end; ++row) run(problem, row);
}

}  // namespace

extern const MergeKernels kMergeKernels = {merge, merge_grad};

}  // namespace jax_softmax::cpu::JS_ISA
