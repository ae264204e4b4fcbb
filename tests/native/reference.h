// Judges a kernel's results against float64. Each `verdict` is empty when they are right.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <string>
#include <vector>

#include "cases.h"

namespace jax_softmax::check {

// Remembers the first mismatch.
class Judge {
 public:
  // 2e-5 relative for float32, else one unit in the last place. `slack` is absolute: the
  // allowance of the log forms, or 2e-5 of the terms that cancel in a sum.
  void expect(const char* what, const Floats& array, int64_t i, double want, double slack = 0) {
    expect(what, i, array.get(i), array.dtype, want, slack);
  }

  void expect(const char* what, int64_t i, double got, DType dtype, double want, double slack) {
    const double smallest = dtype == DType::kFloat16 ? 0x1p-24 : FLT_MIN;
    if (dtype == DType::kFloat16 && std::isinf(got) && std::abs(want) > 65504) want *= INFINITY;
    bool right = got == want || (std::isnan(got) && std::isnan(want));
    if (std::isfinite(want)) {
      const double rounding = dtype == DType::kFloat32 || want == 0
                                  ? 2e-5 * std::abs(want)
                                  : std::ldexp(1, std::ilogb(want) - mantissa_bits(dtype));
      right = std::abs(got - want) <= std::max(rounding, smallest) + slack;
    }
    if (right || !verdict.empty()) return;
    char text[128];
    std::snprintf(text, sizeof text, "%s[%lld] is %.9g, not %.9g", what, (long long)i, got, want);
    verdict = text;
  }

  std::string verdict;
};

struct ReferenceEntry {
  double value, cotangent, slope;
  bool keep, is_label;
  double unmasked = 0;
};

inline ReferenceEntry reference_entry(const RowsData& data, int64_t row, int64_t column) {
  const RowsCase& c = data.spec;
  const int64_t i = c.index(kPerEntry, row, column);
  const bool from_output = c.op == OpKind::kSoftmaxGrad;
  const double slope = c.scale ? data.scale.get(c.index(c.scale, row, column)) : 1;
  const bool reached = !c.lengths || column < element<int32_t>(data.lengths, row);
  ReferenceEntry entry{
      (from_output && c.softcap != 0 ? data.logits : data.values).get(i) * slope,
      data.cotangent.bytes.empty() ? 0 : data.cotangent.get(i), slope,
      reached && (!c.where || data.where[c.index(c.where, row, column)]),
      reached && c.op == OpKind::kLoss && column == element<int32_t>(data.labels, row)};
  if (c.softcap != 0) {
    const double tanh = std::tanh(entry.value / c.softcap);
    entry.value = c.softcap * tanh;
    entry.slope *= 1 - tanh * tanh;
  }
  if (c.bias) entry.value += data.bias.get(c.index(c.bias, row, column));
  if (from_output) entry.value = data.values.get(i);
  entry.unmasked = entry.value;
  if (!entry.keep) entry.value = -INFINITY;
  return entry;
}

struct ReferenceSummary {
  double max = -FLT_MAX, exp_sum = 0, total = 0, total_size = 0, picked = 0;
};

inline ReferenceSummary reference_summary(OpKind op, const std::vector<ReferenceEntry>& entries) {
  ReferenceSummary row;
  for (const auto& entry : entries) row.max = std::fmin(std::fmax(row.max, entry.value), FLT_MAX);
  for (const auto& entry : entries) {
    row.exp_sum += std::exp(entry.value - row.max);
    if (entry.is_label) row.picked = entry.unmasked;
    if (!entry.keep) continue;
    const double term = op == OpKind::kSoftmaxGrad ? entry.value * entry.cotangent
                        : op == OpKind::kLoss      ? entry.value
                                                   : entry.cotangent;
    row.total += term;
    row.total_size += std::abs(term);
  }
  return row;
}

inline void judge_summary(const RowsData& data, int64_t r, const ReferenceSummary& row,
                          Judge& judge) {
  const auto& [max, exp_sum, total, picked] = data.summary;
  if (!max.bytes.empty()) {
    judge.expect("lse", r, max.get(r) + std::log(exp_sum.get(r)), DType::kFloat32,
                 row.max + std::log(row.exp_sum), 2e-6);
  }
  if (!total.bytes.empty()) judge.expect("total", total, r, row.total, 2e-5 * row.total_size);
  if (!picked.bytes.empty()) judge.expect("picked", picked, r, row.picked, 2e-6);
}

inline void judge_entry(const RowsData& data, int64_t r, int64_t column,
                        const ReferenceEntry& entry, const ReferenceSummary& row, Judge& judge) {
  const auto expect = [&](double want, double slack) {
    judge.expect("out", data.out, data.spec.index(kPerEntry, r, column), want, slack);
  };
  const auto expect_gradient = [&](double want, double term_sizes) {
    expect(want * entry.slope, 2e-5 * term_sizes);
  };
  if (!entry.keep && entry.is_label) return expect_gradient(data.loss_cotangents[2].get(r), 1);
  if (!entry.keep) return expect(data.spec.op == OpKind::kLogSoftmax ? -INFINITY : 0, 0);
  const double log_p =
      entry.value - row.max - std::log(std::isinf(row.exp_sum) ? NAN : row.exp_sum);
  const double p = std::exp(log_p);
  switch (data.spec.op) {
    case OpKind::kSoftmax:
      return expect(p, 0);
    case OpKind::kLogSoftmax:
      return expect(log_p, 2e-6);
    case OpKind::kSoftmaxGrad:
      return expect_gradient(entry.value * (entry.cotangent - row.total),
                             entry.value * (std::abs(entry.cotangent) + row.total_size));
    case OpKind::kLogSoftmaxGrad:
      return expect_gradient(entry.cotangent - p * row.total,
                             std::abs(entry.cotangent) + p * row.total_size);
    case OpKind::kLoss:
      const auto& [log_sum, total, picked] = data.loss_cotangents;
      const double at_label = entry.is_label ? picked.get(r) : 0;
      return expect_gradient(p * log_sum.get(r) + total.get(r) + at_label,
                             p + std::abs(total.get(r)) + std::abs(at_label));
  }
}

inline std::string verdict(const RowsData& data) {
  const RowsCase& c = data.spec;
  Judge judge;
  std::vector<ReferenceEntry> entries(c.width);
  for (int64_t r = 0; r < c.rows(); ++r) {
    for (int64_t column = 0; column < c.width; ++column) {
      entries[column] = reference_entry(data, r, column);
    }
    ReferenceSummary row = reference_summary(c.op, entries);
    if (c.phase == Phase::kSummarise) {
      judge_summary(data, r, row, judge);
      continue;
    }
    if (c.phase == Phase::kFinish) {
      const auto given = [&](int i) {
        return data.summary[i].bytes.empty() ? 0 : data.summary[i].get(r);
      };
      row = {given(0), given(1), given(2), std::abs(given(2)), 0};
    }
    for (int64_t column = 0; column < c.width; ++column) {
      judge_entry(data, r, column, entries[column], row, judge);
    }
  }
  return judge.verdict;
}

// For the results of both the merge and its gradient.
inline std::string verdict(const MergeData& data) {
  const MergeCase& c = data.spec;
  const double log_base = c.base2 ? std::log(2.) : 1;
  Judge judge;
  for (int64_t r = 0; r < c.rows; ++r) {
    const auto state = [&](int64_t p) { return p * c.rows + r; };
    const auto exp_sum = [&](int64_t p) { return c.has_exp_sum ? data.exp_sum.get(state(p)) : 1; };
    // The cases' maxima lie just under 1000, and only empty partitions' are not finite.
    std::vector<double> units(c.count), dots(c.count);
    double sum = 0, out_dot = 0, dot_size = 0;
    for (int64_t p = 0; p < c.count; ++p) {
      const double max = data.qk_max.get(state(p));
      units[p] = std::isfinite(max) ? std::exp((max - 1000) * log_base) : 0;
      sum += units[p] * exp_sum(p);
    }
    judge.expect("lse", data.lse, r, 1000 + std::log(sum) / log_base);
    for (int64_t d = 0; d < c.depth; ++d) {
      const double cotangent = data.out_cotangent.get(r * c.depth + d);
      double out = 0, size = 0;
      for (int64_t p = 0; p < c.count; ++p) {
        const int64_t i = state(p) * c.depth + d;
        const double partial = units[p] ? data.partials.get(i) : 0;
        const double weight = units[p] ? units[p] * (c.normalized ? exp_sum(p) : 1) / sum : 0;
        out += weight * partial;
        size += weight * std::abs(partial);
        dots[p] += partial * cotangent;
        judge.expect("partials_grad", data.partials_grad, i, weight * cotangent);
      }
      judge.expect("out", data.out, r * c.depth + d, out, 2e-5 * size);
      out_dot += out * cotangent;
      dot_size += 3 * std::abs(cotangent);
    }
    const double lse_cotangent = data.lse_cotangent.get(r);
    for (int64_t p = 0; p < c.count; ++p) {
      const double unit = units[p] ? units[p] / sum : 0, share = unit * exp_sum(p);
      const double own = c.normalized ? share * dots[p] : unit * dots[p];
      const double slack = 2e-5 * std::max(unit, share) * (dot_size + 1);
      judge.expect("qk_max_grad", data.qk_max_grad, state(p),
                   log_base * (own - share * out_dot) + share * lse_cotangent, slack);
      if (!c.has_exp_sum) continue;
      judge.expect("exp_sum_grad", data.exp_sum_grad, state(p),
                   unit * ((c.normalized ? dots[p] : 0) - out_dot + lse_cotangent / log_base),
                   slack);
    }
  }
  return judge.verdict;
}

}  // namespace jax_softmax::check
