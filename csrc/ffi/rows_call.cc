#include "ffi/rows_call.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/ops.h"
#include "ffi/geometry.h"

namespace jax_softmax::ffi {
namespace {

constexpr std::string_view kOpNames[] = {"softmax", "log_softmax", "softmax_grad",
                                         "log_softmax_grad", "loss"};
constexpr std::string_view kPhaseNames[] = {"whole", "summarise", "finish"};

// Hands out the operands by name, so that whatever is left over is one that the op does not take.
class NamedOperands {
 public:
  NamedOperands(std::string_view names, Buffers buffers) : buffers_(std::move(buffers)) {
    const size_t count = std::count(names.begin(), names.end(), ',') + 1;
    if (count != buffers_.size()) {
      refuse("the attribute operands='", names, "' does not name the call's ",
             std::to_string(buffers_.size()), " operands");
    }
    for (Buffer& buffer : buffers_) {
      buffer.name = names.substr(0, names.find(','));
      names.remove_prefix(std::min(names.size(), buffer.name.size() + 1));
    }
  }

  std::optional<Buffer> take_if_present(std::string_view name) {
    const auto found = std::find_if(buffers_.begin(), buffers_.end(),
                                    [&](const Buffer& buffer) { return buffer.name == name; });
    if (found == buffers_.end()) return std::nullopt;
    Buffer buffer = std::move(*found);
    buffers_.erase(found);
    return buffer;
  }

  Buffer take(std::string_view name) {
    auto buffer = take_if_present(name);
    if (!buffer) refuse("the operand '", name, "' is missing");
    return std::move(*buffer);
  }

  void expect_none_left() const {
    if (!buffers_.empty()) {
      refuse("the operand '", buffers_[0].name, "' is repeated, or not one that this call takes");
    }
  }

 private:
  Buffers buffers_;
};

Array decode_array(const Buffer& buffer, const Geometry& geometry, const Rows& rows) {
  buffer.expect_shape(geometry.shape());
  return dense_array(rows, buffer.data, buffer.storage_type());
}

Options decode_options(NamedOperands& operands, const Geometry& geometry, OpKind op,
                       float softcap) {
  if (softcap != 0 && !(std::isnormal(softcap) && softcap > 0)) {
    refuse("softcap must be 0, or positive and finite, not ", std::to_string(softcap));
  }
  const auto floating = [&](const Buffer& buffer) {
    return geometry.locate(buffer, geometry.shape(), buffer.storage_type());
  };
  Options options;
  options.softcap = softcap;
  if (const auto where = operands.take_if_present("where")) {
    where->expect_type(ElementType::kBool);
    options.where = geometry.locate(*where, geometry.shape());
  }
  if (const auto lengths = operands.take_if_present("lengths")) {
    lengths->expect_type(ElementType::kInt32);
    options.lengths = geometry.locate(*lengths, geometry.per_row());
  }
  if (const auto scale = operands.take_if_present("scale")) options.scale = floating(*scale);
  if (const auto bias = operands.take_if_present("bias")) options.bias = floating(*bias);
  if (op == OpKind::kSoftmaxGrad && softcap != 0) {
    const Buffer logits = operands.take("logits");
    logits.expect_shape(geometry.shape());
    options.logits = floating(logits);
  }
  return options;
}

// `next(name)` gives the array of each field in turn.
template <class Next>
SummaryArrays decode_summary(unsigned fields, Next next) {
  SummaryArrays summary;
  if (fields & kExponential) {
    summary.max = next("max");
    summary.exp_sum = next("exp_sum");
  }
  if (fields & kTotal) summary.total = next("total");
  if (fields & kPicked) summary.picked = next("picked");
  return summary;
}

unsigned fields_of(OpKind kind) {
  return visit_op(kind, [](auto op) { return decltype(op)::kFields; });
}

void decode_inputs(NamedOperands& operands, const Geometry& geometry, Rows& rows) {
  if (has_cotangent(rows.op)) {
    rows.cotangent = decode_array(operands.take("cotangent"), geometry, rows);
  }
  const bool is_loss = rows.op == OpKind::kLoss;
  if (is_loss) {
    const Buffer labels = operands.take("labels");
    labels.expect_type(ElementType::kInt32);
    labels.expect_shape(geometry.per_row());
    rows.labels = static_cast<const int32_t*>(labels.data);
  }
  if (rows.phase != Phase::kFinish) return;
  const auto take = [&](const char* name) {
    return operands.take(name).floats(geometry.per_row());
  };
  rows.summary = decode_summary(is_loss ? kExponential : fields_of(rows.op), take);
  if (is_loss) rows.loss_cotangents = {take("d_log_sum"), take("d_total"), take("d_picked")};
}

void decode_results(Buffers& results, const Geometry& geometry, RowsCall& call) {
  Rows& rows = call.problem.rows;
  const bool summarises = rows.phase == Phase::kSummarise;
  const unsigned fields = fields_of(rows.op);
  const bool has_scratch =
      has_optional_last(results, summarises ? field_count(fields) : 1, "results");

  auto result = results.begin();
  const auto next = [&](const char* name) -> const Buffer& {
    result->name = name;
    return *result++;
  };
  if (summarises) {
    if (rows.width == 0) refuse("the summarise phase needs a width above 0");
    rows.summary = decode_summary(
        fields, [&](const char* name) { return next(name).floats(geometry.per_row()); });
  } else {
    rows.out = decode_array(next("the result"), geometry, rows);
  }
  if (has_scratch) {
    const Buffer& scratch = next("the scratch");
    scratch.expect_rank_at_least(1);
    call.request.scratch_words_per_row = scratch.shape.back();
    call.scratch = scratch.floats(geometry.per_row(scratch.shape.back()));
  }
}

}  // namespace

Rows parse_op(std::string_view op, std::string_view phase) {
  Rows rows;
  rows.op = parse_name<OpKind>("op", op, kOpNames);
  rows.phase = parse_name<Phase>("phase", phase, kPhaseNames);
  if (rows.op == OpKind::kLoss && rows.phase == Phase::kWhole) {
    refuse("the loss op has no whole phase: use summarise or finish");
  }
  return rows;
}

bool has_cotangent(OpKind kind) {
  return visit_op(kind, [](auto op) { return decltype(op)::kHasCotangent; });
}

cuda::Request parse_request(int64_t block_size, std::string_view schedule) {
  if (block_size != 0 &&
      (block_size < 32 || block_size > 1024 || (block_size & (block_size - 1)))) {
    refuse("block_size must be a power of two from 32 to 1024, not ", std::to_string(block_size));
  }
  cuda::Request request;
  request.block_size = static_cast<int>(block_size);
  if (schedule == "without_clusters") {
    request.without_clusters = true;
  } else if (!schedule.empty()) {
    request.schedule = parse_name<cuda::Schedule>("schedule", schedule, cuda::kScheduleNames);
  }
  return request;
}

Array dense_array(const Rows& rows, void* data, DType dtype) {
  return {data, dtype, rows.width * rows.inner, rows.inner};
}

RowsCall decode_rows(const RowsAttributes& attributes, Buffers buffers, Buffers results) {
  RowsCall call;
  call.request = parse_request(attributes.block_size, attributes.schedule);
  Rows& rows = call.problem.rows = parse_op(attributes.op, attributes.phase);

  NamedOperands operands(attributes.operands, std::move(buffers));
  const Buffer values = operands.take("values");
  const Geometry geometry(values, attributes.axis);
  rows.width = geometry.width();
  if (!geometry.empty()) {  // Otherwise there stay no rows.
    rows.outer = geometry.outer();
    rows.inner = geometry.inner();
  }
  rows.values = decode_array(values, geometry, rows);
  decode_inputs(operands, geometry, rows);
  call.problem.options = decode_options(operands, geometry, rows.op, attributes.softcap);
  operands.expect_none_left();
  decode_results(results, geometry, call);
  return call;
}

}  // namespace jax_softmax::ffi
