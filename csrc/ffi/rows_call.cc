#include "ffi/rows_call.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ffi/declarations.h"
#include "ffi/geometry.h"
#include "ffi/named_buffers.h"
#include "ffi/released_call.h"

namespace jax_softmax::ffi {
namespace {

NamedCall name_buffers(const RowsAttributes& attributes, Buffers operands, Buffers results) {
  const std::string_view names = attributes.operands;
  if (names.find("->") == names.npos) {
    return translate_released_call(attributes, std::move(operands), std::move(results));
  }
  const Rows rows = parse_op(attributes.op, attributes.phase);
  auto [named_operands, named_results] = name_both(names, std::move(operands), std::move(results));
  return {rows, std::move(named_operands), std::move(named_results), {}};
}

class Decoder {
 public:
  Decoder(NamedCall& named, const Buffer& first_input, int64_t axis, RowsCall& call)
      : named_(named),
        op_(declarations()[named.rows.op]),
        geometry_(first_input, axis),
        call_(call),
        rows_(call.problem.rows = named.rows) {
    rows_.width = geometry_.width();
    if (!geometry_.empty()) {  // Otherwise there stay no rows.
      rows_.outer = geometry_.outer();
      rows_.inner = geometry_.inner();
    }
    rows_.inputs[0] = full_array(first_input);
  }

  void decode_operands() {
    if (op_.inputs.size() > 1) rows_.inputs[1] = full_array(named_.operands.take(op_.inputs[1]));
    if (op_.facts.takes_labels) {
      if (const auto labels = named_.operands.take_if_present("labels")) {
        labels->expect_type(ElementType::kInt32);
        labels->expect_shape(geometry_.per_row());
        rows_.labels = static_cast<const int32_t*>(labels->data);
      }
    }
    for (int i = 0; i < op_.facts.row_operands; ++i) {
      take_row_values(op_.row_operands[i].name, op_.row_operands[i].is_optional, rows_.given, i);
    }
    if (rows_.phase != Phase::kFinish) return;
    for (int i = 0; i < op_.facts.finish_fields; ++i) {
      take_row_values(op_.results[i], /*is_optional=*/false, rows_.summary, i);
    }
  }

  void decode_options(float softcap) {
    if (softcap != 0 && !(std::isnormal(softcap) && softcap > 0)) {
      refuse("softcap must be 0, or positive and finite, not ", std::to_string(softcap));
    }
    Options& options = call_.problem.options;
    options.softcap = softcap;
    options.where = typed_option("where", ElementType::kBool, geometry_.shape());
    options.starts = typed_option("starts", ElementType::kInt32, geometry_.per_row());
    options.lengths = typed_option("lengths", ElementType::kInt32, geometry_.per_row());
    if (op_.facts.takes_fill) {
      const Operand fill = typed_option("fill", ElementType::kFloat32, geometry_.per_row());
      if (options.masks()) options.fill = fill;  // Otherwise no entry takes it.
    }
    if (const auto scale = named_.operands.take_if_present("scale"))
      options.scale = floating(*scale);
    if (const auto bias = named_.operands.take_if_present("bias")) options.bias = floating(*bias);
    if (op_.facts.logit_inputs == 0 && softcap != 0) {
      const Buffer logits = named_.operands.take("logits");
      logits.expect_shape(geometry_.shape());
      options.logits = floating(logits);
    }
  }

  void decode_results() {
    bool has_outputs = false, has_summary = false;
    for (int i = 0; i < op_.facts.outputs && rows_.phase != Phase::kSummarise; ++i) {
      if (const auto output = named_.results.take_if_present(op_.outputs[i])) {
        rows_.outputs[i] = full_array(*output);
        has_outputs = true;
      }
    }
    for (int i = 0; i < op_.facts.results && rows_.phase != Phase::kFinish; ++i) {
      if (const auto result = named_.results.take_if_present(op_.results[i])) {
        if (rows_.width == 0) refuse("a summary needs a width above 0");
        rows_.summary.data[i] = result->floats(geometry_.per_row());
        has_summary = true;
      }
    }
    if (const auto scratch = named_.results.take_if_present("scratch")) {
      scratch->expect_rank_at_least(1);
      call_.request.scratch_words_per_row = scratch->shape.back();
      call_.scratch = scratch->floats(geometry_.per_row(scratch->shape.back()));
    }
    named_.results.expect_none_left();
    if (!has_outputs && !has_summary) refuse("a call needs a result other than the scratch");
    // The kernels get the least phase that gives these results.
    if (!has_outputs) rows_.phase = Phase::kSummarise;
    if (!has_summary && !op_.facts.is_two_step) rows_.phase = Phase::kFinish;
  }

 private:
  Array full_array(const Buffer& buffer) const {
    buffer.expect_shape(geometry_.shape());
    return dense_array(rows_, buffer.data, buffer.storage_type());
  }

  void take_row_values(std::string_view name, bool is_optional, RowValues& values, int index) {
    for (const auto& [constant_name, constant] : named_.constants) {
      if (constant_name == name) return void(values.fallback[index] = constant);
    }
    const auto buffer =
        is_optional ? named_.operands.take_if_present(name) : named_.operands.take(name);
    if (buffer) values.data[index] = buffer->floats(geometry_.per_row());
  }

  Operand typed_option(std::string_view name, ElementType type, const Shape& full) {
    const auto buffer = named_.operands.take_if_present(name);
    if (!buffer) return {};
    buffer->expect_type(type);
    return geometry_.locate(*buffer, full);
  }

  Operand floating(const Buffer& buffer) const {
    return geometry_.locate(buffer, geometry_.shape(), buffer.storage_type());
  }

  NamedCall& named_;
  const Declaration& op_;
  const Geometry geometry_;
  RowsCall& call_;
  Rows& rows_;
};

// Other threads may still be reading an option or a row's operands when a result is written.
void refuse_other_aliases(const RowsCall& call, const std::vector<void*>& shared) {
  const Rows& rows = call.problem.rows;
  if (rows.count() == 0) return;
  for (const void* data : shared) {
    const auto is_it = [&](const Array& array) { return array.data == data; };
    if (std::none_of(rows.inputs, rows.inputs + kMaxArrays, is_it) ||
        std::none_of(rows.outputs, rows.outputs + kMaxArrays, is_it)) {
      refuse("only a full-size output may alias an operand, and only one of the op's inputs");
    }
  }
}

std::vector<void*> shared_memory_of(const Buffers& operands, const Buffers& results) {
  const auto has_entries = [](const Buffer& buffer) {
    return count_elements(buffer.shape, 0, buffer.shape.size()) != 0;
  };
  std::vector<void*> shared;
  for (const Buffer& result : results) {
    for (const Buffer& operand : operands) {
      if (operand.data == result.data && has_entries(operand) && has_entries(result)) {
        shared.push_back(result.data);
      }
    }
  }
  return shared;
}

}  // namespace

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

RowsCall decode_rows(const RowsAttributes& attributes, Buffers operands, Buffers results) {
  RowsCall call;
  call.request = parse_request(attributes.block_size, attributes.schedule);
  const std::vector<void*> shared = shared_memory_of(operands, results);
  NamedCall named = name_buffers(attributes, std::move(operands), std::move(results));
  const Buffer first_input = named.operands.take(declarations()[named.rows.op].inputs[0]);
  Decoder decoder(named, first_input, attributes.axis, call);
  decoder.decode_operands();
  decoder.decode_options(attributes.softcap);
  named.operands.expect_none_left();
  decoder.decode_results();
  refuse_other_aliases(call, shared);
  return call;
}

}  // namespace jax_softmax::ffi
