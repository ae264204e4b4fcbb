// Random problems in exactly sized buffers, for running the kernels under sanitizers.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "core/merge.h"
#include "core/ops.h"
#include "core/problem.h"

namespace jax_softmax::check {

using Bytes = std::vector<unsigned char>;

// Gives the address at which a kernel sees a buffer.
using Place = std::function<void*(Bytes&)>;

inline int mantissa_bits(DType dtype) {
  return dtype == DType::kFloat32 ? 23 : dtype == DType::kFloat16 ? 10 : 7;
}

struct Floats {
  DType dtype = DType::kFloat32;
  Bytes bytes;

  Floats() = default;
  // Starts as NaN in every dtype, so an entry that nobody wrote shows.
  Floats(DType dtype, int64_t count) : dtype(dtype), bytes(count * size_of(dtype), 0xff) {}

  double get(int64_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * size_of(dtype)], size_of(dtype));
    if (dtype == DType::kFloat16) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      const double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                          : exponent == 0 ? std::ldexp(fraction, -24)
                                          : std::ldexp(fraction + 1024, exponent - 25);
      return bits >> 15 ? -size : size;
    }
    if (dtype == DType::kBFloat16) bits <<= 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }

  // Truncates: inputs need only be representable.
  void set(int64_t i, float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (dtype == DType::kBFloat16) bits >>= 16;
    if (dtype == DType::kFloat16) {
      const float size = std::abs(value);
      const uint32_t rest = !std::isfinite(value) ? (std::isnan(value) ? 0x7e00 : 0x7c00)
                            : size < 0x1p-14f     ? static_cast<uint32_t>(size * 0x1p24f)
                                                  : ((bits & 0x7fffffff) >> 13) - (112 << 10);
      bits = (bits >> 16 & 0x8000) | rest;
    }
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
};

template <class T>
T element(const Bytes& bytes, int64_t i) {
  T value;
  std::memcpy(&value, &bytes[i * sizeof(T)], sizeof(T));
  return value;
}

class Random {
 public:
  float uniform(float low, float high) { return low + (high - low) * (engine_() >> 40) * 0x1p-24f; }
  int64_t below(int64_t limit) { return engine_() % limit; }

  Floats floats(DType dtype, int64_t count, float low, float high) {
    Floats result(dtype, count);
    for (int64_t i = 0; i < count; ++i) result.set(i, uniform(low, high));
    return result;
  }

  // From -2 to limit + 1: out-of-range lengths and labels must be safe.
  Bytes indices(int64_t count, int64_t limit) {
    Bytes result(count * 4);
    for (int64_t i = 0; i < count; ++i) {
      const int32_t index = below(limit + 4) - 2;
      std::memcpy(&result[i * 4], &index, 4);
    }
    return result;
  }

 private:
  std::mt19937_64 engine_{2718};
};

// Which axes of [outer, width, inner] an operand has. kAbsent leaves it out.
enum Extent : unsigned {
  kAbsent = 0,
  kScalar = 8,
  kPerRow = 8 | 4 | 1,
  kPerColumn = 8 | 2,
  kPerEntry = 8 | 4 | 2 | 1
};

struct RowsCase {
  OpKind op = OpKind::kSoftmax;
  Phase phase = Phase::kWhole;
  int64_t outer = 1, width = 1, inner = 1;
  DType dtype = DType::kFloat32;
  DType other_dtype = DType::kFloat32;  // Of the output and the bias.
  Extent where = kAbsent, scale = kAbsent, bias = kAbsent;
  bool lengths = false;
  float softcap = 0;
  bool special_values = false;  // Some rows get -inf, +inf or NaN.

  int64_t rows() const { return outer * inner; }
  int64_t size(Extent extent) const {
    return extent == kAbsent
               ? 0
               : (extent & 4 ? outer : 1) * (extent & 2 ? width : 1) * (extent & 1 ? inner : 1);
  }
  int64_t index(Extent extent, int64_t row, int64_t column) const {
    const int64_t slab = extent & 4 ? row / inner : 0;
    const int64_t line = extent & 2 ? slab * width + column : slab;
    return extent & 1 ? line * inner + row % inner : line;
  }

  std::string name() const {
    std::string text =
        "op phase outer width inner dtypes where scale bias lengths softcap special:";
    for (const int64_t n : std::initializer_list<int64_t>{
             int(op), int(phase), outer, width, inner, int(dtype), int(other_dtype), where, scale,
             bias, lengths, int(softcap), special_values}) {
      text += " " + std::to_string(n);
    }
    return text;
  }
};

struct RowsData {
  RowsCase spec;
  Floats values, cotangent, logits, scale, bias, out;
  Floats summary[4];          // max, exp_sum, total, picked
  Floats loss_cotangents[3];  // log_sum, total, picked
  Bytes where, lengths, labels;

  explicit RowsData(const RowsCase& c) : spec(c) {
    Random random;
    const int64_t size = c.size(kPerEntry), rows = c.rows();
    const bool from_output = c.op == OpKind::kSoftmaxGrad;
    values = from_output ? random.floats(c.dtype, size, 0, 2.f / c.width)
                         : random.floats(c.dtype, size, -6, 6);
    if (from_output || c.op == OpKind::kLogSoftmaxGrad) {
      cotangent = random.floats(c.dtype, size, -100, 150);
    }
    if (from_output && c.softcap != 0) logits = random.floats(c.dtype, size, -6, 6);
    scale = random.floats(DType::kFloat32, c.size(c.scale), 0.5, 1.5);
    bias = random.floats(c.other_dtype, c.size(c.bias), -2, 2);
    where.resize(c.size(c.where));
    for (auto& keep : where) keep = random.below(4) != 0;
    if (c.lengths) lengths = random.indices(rows, c.width);
    if (c.op == OpKind::kLoss) labels = random.indices(rows, c.width);
    if (c.phase != Phase::kSummarise) out = Floats(c.other_dtype, size);
    if (c.phase != Phase::kWhole) make_summary(random);
    if (c.special_values) add_special_values(random);
  }

  Problem problem(const Place& place) {
    const auto at = [&](Bytes& bytes) { return bytes.empty() ? nullptr : place(bytes); };
    const auto floats = [&](Floats& array) { return static_cast<float*>(at(array.bytes)); };
    const auto dense = [&](Floats& array) {
      return Array{at(array.bytes), array.dtype, spec.width * spec.inner, spec.inner};
    };
    const auto operand = [&](Bytes& bytes, DType dtype, Extent extent) {
      Operand result{at(bytes), dtype, spec.index(extent, 0, 1), {}};
      (void)result.rows.add_axis(spec.inner, extent & 1);
      (void)result.rows.add_axis(spec.outer, spec.index(extent, spec.inner, 0));
      return result;
    };
    return {
        {spec.op,
         spec.phase,
         spec.outer,
         spec.width,
         spec.inner,
         dense(values),
         dense(cotangent),
         dense(out),
         {floats(summary[0]), floats(summary[1]), floats(summary[2]), floats(summary[3])},
         static_cast<int32_t*>(at(labels)),
         {floats(loss_cotangents[0]), floats(loss_cotangents[1]), floats(loss_cotangents[2])}},
        {spec.softcap, operand(where, {}, spec.where), operand(lengths, {}, kPerRow),
         operand(scale.bytes, scale.dtype, spec.scale), operand(bias.bytes, bias.dtype, spec.bias),
         operand(logits.bytes, logits.dtype, kPerEntry)}};
  }

 private:
  void make_summary(Random& random) {
    const unsigned fields = visit_op(spec.op, [](auto op) { return op.kFields; });
    const bool given = spec.phase == Phase::kFinish, loss = spec.op == OpKind::kLoss;
    const auto field = [&](float low, float high) {
      return given ? random.floats(DType::kFloat32, spec.rows(), low, high)
                   : Floats(DType::kFloat32, spec.rows());
    };
    if (fields & kExponential) {
      summary[0] = field(11, 12);
      summary[1] = field(1, 9);
    }
    if ((fields & kTotal) && !(loss && given)) summary[2] = field(-3, 3);
    if (loss && !given) summary[3] = field(0, 0);
    if (loss && given) {
      for (Floats& weights : loss_cotangents) weights = field(-1, 1);
    }
  }

  void add_special_values(Random& random) {
    for (int64_t row = 0; row < spec.rows(); ++row) {
      const auto put = [&](int64_t column, float value) {
        values.set(spec.index(kPerEntry, row, column), value);
      };
      if (row % 6 == 1) put(random.below(spec.width), NAN);
      if (row % 6 == 2) put(random.below(spec.width), INFINITY);
      const int64_t vanishing = row % 6 == 3 ? spec.width : row % 6 == 4 ? spec.width - 1 : 0;
      for (int64_t column = 0; column < vanishing; ++column) put(column, -INFINITY);
    }
  }
};

struct MergeCase {
  int64_t count = 1, rows = 1, depth = 1;
  DType dtype = DType::kFloat32, out_dtype = DType::kFloat32;
  bool has_exp_sum = true, base2 = false, normalized = true;

  std::string name() const {
    std::string text = "count rows depth dtypes exp_sum base2 normalized:";
    for (const int64_t n : std::initializer_list<int64_t>{
             count, rows, depth, int(dtype), int(out_dtype), has_exp_sum, base2, normalized}) {
      text += " " + std::to_string(n);
    }
    return text;
  }
};

// A fifth of the partitions, and all of row 1's, are empty and hold NaN.
struct MergeData {
  MergeCase spec;
  Floats partials, qk_max, exp_sum, out_cotangent, lse_cotangent;
  Floats out, lse, partials_grad, qk_max_grad, exp_sum_grad;

  explicit MergeData(const MergeCase& c) : spec(c) {
    Random random;
    const int64_t states = c.count * c.rows;
    partials = random.floats(c.dtype, states * c.depth, -1, 3);
    qk_max = random.floats(DType::kFloat32, states, 996, 1000);
    exp_sum = random.floats(DType::kFloat32, c.has_exp_sum ? states : 0, 1, 9);
    out_cotangent = random.floats(c.out_dtype, c.rows * c.depth, -1, 1);
    lse_cotangent = random.floats(DType::kFloat32, c.rows, -1, 1);
    for (int64_t state = 0; state < states; ++state) {
      if (state % c.rows != 1 && random.below(5) != 0) continue;
      const bool other_marker = random.below(2);
      qk_max.set(state, !other_marker ? -INFINITY : c.has_exp_sum ? NAN : INFINITY);
      if (other_marker && c.has_exp_sum) exp_sum.set(state, 0);
      for (int64_t d = 0; d < c.depth; ++d) partials.set(state * c.depth + d, NAN);
    }
    out = Floats(c.out_dtype, c.rows * c.depth);
    lse = Floats(DType::kFloat32, c.rows);
    partials_grad = Floats(c.dtype, states * c.depth);
    qk_max_grad = Floats(DType::kFloat32, states);
    exp_sum_grad = Floats(DType::kFloat32, c.has_exp_sum ? states : 0);
  }

  std::pair<MergeProblem, MergeGradProblem> problems(const Place& place) {
    const auto at = [&](Floats& array) {
      return static_cast<float*>(array.bytes.empty() ? nullptr : place(array.bytes));
    };
    const Partitions in{spec.count, spec.rows,   spec.depth, at(partials),   spec.dtype,
                        at(qk_max), at(exp_sum), spec.base2, spec.normalized};
    return {{in, at(out), spec.out_dtype, at(lse)},
            {in, at(out_cotangent), spec.out_dtype, at(lse_cotangent), at(partials_grad),
             at(qk_max_grad), at(exp_sum_grad)}};
  }
};

}  // namespace jax_softmax::check
