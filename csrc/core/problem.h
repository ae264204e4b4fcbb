// What a handler asks of the row kernels, on either platform.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/row_map.h"

namespace jax_softmax {

// The arithmetic of each is in ops.h.
enum class OpKind : int32_t { kSoftmax, kLogSoftmax, kSoftmaxGrad, kLogSoftmaxGrad, kLoss };

// An op summarises each row, then finishes each entry. The halves run apart when the summary is
// itself the answer (logsumexp, the loss), or when the row continues on other devices.
enum class Phase : int32_t { kWhole, kSummarise, kFinish };

// Entry (o, column, i) lies at o * outer_stride + column * column_stride + i, in elements.
// When inner > 1 the array is dense. Otherwise the strides are free, negative ones included.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t outer_stride = 0;
  int64_t column_stride = 0;
};

// One float32 a row for each field of the op's Summary. The others stay null.
struct SummaryArrays {
  float* max = nullptr;
  float* exp_sum = nullptr;
  float* total = nullptr;
  float* picked = nullptr;
};

// The cotangents of log(exp_sum), total and picked, one float32 a row.
struct LossCotangentArrays {
  const float* log_sum = nullptr;
  const float* total = nullptr;
  const float* picked = nullptr;
};

// The input is [outer, width, inner], reduced over width. Row (o, i) has number o * inner + i.
struct Rows {
  OpKind op = OpKind::kSoftmax;
  Phase phase = Phase::kWhole;
  int64_t outer = 0;
  int64_t width = 0;
  int64_t inner = 1;
  Array values;                         // The logits; for kSoftmaxGrad, softmax's output.
  Array cotangent;                      // kSoftmaxGrad and kLogSoftmaxGrad.
  Array out;                            // Absent in kSummarise.
  SummaryArrays summary;                // Written by kSummarise, read by kFinish.
  const int32_t* labels = nullptr;      // kLoss, one a row. Any value is safe.
  LossCotangentArrays loss_cotangents;  // kLoss in kFinish.

  JS_INLINE int64_t count() const { return outer * inner; }
};

// An operand that broadcasts against the input, absent when `data` is null.
// Its entry lies at rows.offset(row) + column * column_stride, in elements.
struct Operand {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;  // Of the floating-point operands.
  int64_t column_stride = 0;
  RowMap rows;
};

struct Options {
  float softcap = 0;  // 0 means none.
  Operand where;      // One byte an entry, 0 or 1.
  Operand lengths;    // int32, with column_stride 0. Any value is safe.
  Operand scale;
  Operand bias;    // kSoftmaxGrad ignores it: the output already holds its effect.
  Operand logits;  // kSoftmaxGrad under a softcap, whose slope depends on them.

  bool any() const { return softcap != 0 || where.data || lengths.data || scale.data || bias.data; }
};

struct Problem {
  Rows rows;
  Options options;
};

}  // namespace jax_softmax
