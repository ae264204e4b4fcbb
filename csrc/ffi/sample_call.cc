#include "ffi/sample_call.h"

namespace jax_softmax::ffi {
namespace {

// The logits' shape, with `size` entries a row.
Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// An operand has `size` entries for each row, or once for all rows.
template <class T>
PerRow<T> per_row(const Buffer& operand, ElementType type, const Shape& logits, int64_t size = 1) {
  operand.expect_type(type);
  const Shape own = with_last(logits, size), shared = with_last(Shape(logits.size(), 1), size);
  if (operand.shape != own && operand.shape != shared) {
    refuse(operand.name, " must have shape ", describe(own), " or ", describe(shared), ", not ",
           describe(operand.shape));
  }
  return {static_cast<const T*>(operand.data), operand.shape == own ? size : 0};
}

// What both calls have: the first five operands, and `where` after the `required` ones.
SampleProblem decode_filters(float softcap, Buffers& operands, size_t required) {
  const bool has_where = has_optional_last(operands, required, "operands");
  name_buffers(operands, {"logits", "temperature", "top_k", "top_p", "min_p", "random_bits", ""});
  const Buffer& logits = operands[0];
  logits.expect_rank_at_least(1);
  const Shape& shape = logits.shape;
  if (shape.back() > INT32_MAX) refuse("a row of logits must have under 2**31 entries");

  SampleProblem problem;
  problem.rows = count_elements(shape, 0, shape.size() - 1);
  problem.width = shape.back();
  problem.logits = logits.data;
  problem.dtype = logits.storage_type();
  problem.softcap = checked_softcap(softcap);
  problem.temperature = per_row<float>(operands[1], ElementType::kFloat32, shape);
  problem.top_k = per_row<int32_t>(operands[2], ElementType::kInt32, shape);
  problem.top_p = per_row<float>(operands[3], ElementType::kFloat32, shape);
  problem.min_p = per_row<float>(operands[4], ElementType::kFloat32, shape);
  if (has_where) {
    operands.back().name = "where";
    problem.where = per_row<uint8_t>(operands.back(), ElementType::kBool, shape, shape.back());
  }
  return problem;
}

}  // namespace

SampleProblem decode_sample(float softcap, Buffers operands, Buffers results) {
  SampleProblem problem = decode_filters(softcap, operands, 6);
  const Shape& shape = operands[0].shape;
  problem.random_bits = per_row<uint32_t>(operands[5], ElementType::kInt32, shape);
  expect_result_count(results, 2);
  name_buffers(results, {"the tokens", "the log-probabilities"});
  results[0].expect_type(ElementType::kInt32);
  results[0].expect_shape(with_last(shape, 1));
  problem.tokens = static_cast<int32_t*>(results[0].data);
  problem.log_probs = results[1].floats(with_last(shape, 1));
  return problem;
}

SampleProblem decode_filter_logits(float softcap, Buffers operands, Buffers results) {
  SampleProblem problem = decode_filters(softcap, operands, 5);
  expect_result_count(results, 1);
  name_buffers(results, {"the filtered logits"});
  problem.filtered = results[0].floats(operands[0].shape);
  if (problem.width == 0) problem.rows = 0;  // Nothing to write, and perhaps no buffer.
  return problem;
}

}  // namespace jax_softmax::ffi
