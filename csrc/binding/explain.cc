// Tells Python which schedule a problem gets, without running it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <type_traits>

#include "binding/bind.h"
#include "cpu/launch.h"
#include "cuda/launch.h"
#include "cuda/sample/plan.h"
#include "ffi/declarations.h"
#include "ffi/rows_call.h"

namespace jax_softmax::binding {
namespace {

using ffi::refuse;
using Text = std::string_view;
using Sizes = std::array<int64_t, 3>;
using OptionNames = std::vector<std::string>;
using Facts = std::map<std::string, int64_t>;

// Stands for every array: a plan reads only a pointer's alignment and nullness.
alignas(256) float present[1];
alignas(256) float elsewhere[1];  // An output that is not written over an input.

DType parse_dtype(Text name) {
  return ffi::parse_name<DType>("dtype", name, ffi::kStorageTypeNames);
}

Options dense_options(const OptionNames& names, const Rows& rows) {
  Operand full{present, rows.inputs[0].dtype, rows.inner, {}};
  Operand per_row{present, rows.inputs[0].dtype, 0, {}};
  // Two axes never reach the limit on jumps.
  (void)(full.rows.add_axis(rows.inner, 1) &&
         full.rows.add_axis(rows.outer, rows.inputs[0].outer_stride) &&
         per_row.rows.add_axis(rows.count(), 1));

  Options options;
  for (const std::string& name : names) {
    if (name == "where") {
      options.where = full;
      options.where.end = present;  // As for any mask that starts on a word.
    } else if (name == "starts") {
      options.starts = per_row;
    } else if (name == "fill") {
      options.fill = per_row;
    } else if (name == "lengths") {
      options.lengths = per_row;
    } else if (name == "scale") {
      options.scale = per_row;
    } else if (name == "bias") {
      options.bias = full;
    } else if (name == "softcap") {
      options.softcap = 1;
      if (facts_of(rows.op).logit_inputs == 0) options.logits = full;
    } else if (name != "row_data") {
      refuse("unknown option '", name,
             "': expected where, starts, lengths, fill, scale, bias, softcap or row_data");
    }
  }
  return options;
}

Problem dense_problem(const Sizes& shape, Text dtype, std::optional<Text> out_dtype,
                      std::optional<Text> second_dtype, Text op, Text phase,
                      const OptionNames& options) {
  int64_t bytes = sizeof(float);
  for (const int64_t size : shape) {
    if (size <= 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      refuse("a plan needs sizes above 0 and under 2**61 elements, not shape ",
             ffi::describe({shape.begin(), shape.end()}));
    }
  }
  Rows rows = ffi::parse_op(op, phase);
  rows.outer = shape[0];
  rows.width = shape[1];
  rows.inner = shape[2];
  const auto array = [&](Text type) { return ffi::dense_array(rows, present, parse_dtype(type)); };
  const OpFacts facts = facts_of(rows.op);
  rows.inputs[0] = array(dtype);
  if (facts.inputs > 1) rows.inputs[1] = array(second_dtype.value_or(dtype));
  if (rows.phase != Phase::kSummarise) {
    rows.outputs[0] = ffi::dense_array(rows, elsewhere, parse_dtype(out_dtype.value_or(dtype)));
  }
  const bool has_row_data = std::count(options.begin(), options.end(), "row_data") > 0;
  if (has_row_data) rows.given.data[0] = present;
  // A two-step op's `whole` has a summary only on request, and a one-step op's `finish` has none.
  const bool has_summary = facts.is_two_step ? rows.phase != Phase::kWhole || has_row_data
                                             : rows.phase != Phase::kFinish;
  if (has_summary) rows.summary.data[0] = present;
  return {rows, dense_options(options, rows)};
}

template <class Visit>
void for_each_fact(cuda::DeviceFacts& facts, Visit visit) {
  visit("multiprocessors", facts.multiprocessors);
  visit("threads_per_multiprocessor", facts.threads_per_multiprocessor);
  visit("shared_bytes_per_multiprocessor", facts.shared_bytes_per_multiprocessor);
  visit("shared_bytes_per_block", facts.shared_bytes_per_block);
  visit("max_cluster_blocks", facts.max_cluster_blocks);
}

cuda::DeviceFacts current_facts() {
  cuda::DeviceFacts facts;
  ffi::throw_if_failed(cuda::current_device_facts(facts));
  return facts;
}

cuda::DeviceFacts parse_facts(Facts given) {
  cuda::DeviceFacts facts;
  for_each_fact(facts, [&](const char* name, int& fact) {
    const auto entry = given.extract(name);
    if (!entry) return;
    if (entry.mapped() <= 0 || entry.mapped() > std::numeric_limits<int>::max()) {
      refuse("the device fact ", name, " is out of range");
    }
    fact = static_cast<int>(entry.mapped());
  });
  if (!given.empty()) refuse("unknown device fact '", given.begin()->first, "'");
  return facts;
}

Facts device_facts() {
  cuda::DeviceFacts facts = current_facts();
  Facts named;
  for_each_fact(facts, [&](const char* name, int64_t fact) { named[name] = fact; });
  return named;
}

nb::dict plan_cuda(const Sizes& shape, Text dtype, std::optional<Text> out_dtype,
                   std::optional<Text> second_dtype, Text op, Text phase,
                   const OptionNames& options, int64_t block_size, Text schedule,
                   int64_t scratch_words, const std::optional<Facts>& device) {
  const Problem problem = dense_problem(shape, dtype, out_dtype, second_dtype, op, phase, options);
  cuda::Request request = ffi::parse_request(block_size, schedule);
  if (scratch_words < 0) refuse("scratch_words must not be negative");
  request.scratch_words_per_row = scratch_words;
  const cuda::Plan plan =
      cuda::plan_rows(problem, request, device ? parse_facts(*device) : current_facts());

  nb::dict fields;
  fields["schedule"] = cuda::kScheduleNames[static_cast<int>(plan.schedule)];
  fields["variant"] = cuda::kVariantNames[static_cast<int>(plan.variant)];
  fields["pack"] = plan.pack;
  fields["threads"] = plan.threads;
  fields["lanes"] = plan.lanes;
  fields["slots"] = plan.slots;
  fields["parts"] = plan.parts;
  fields["slabs"] = plan.slabs;
  fields["tile_rows"] = plan.tile_rows;
  fields["takes_tickets"] = plan.takes_tickets;
  fields["shared_bytes"] = plan.shared_bytes;
  fields["reason"] = plan.reason;
  fields["refusal"] = plan.refusal ? nb::cast(plan.refusal) : nb::none();
  return fields;
}

nb::dict plan_sample_cuda(int64_t rows, int32_t width, Text dtype,
                          const std::optional<Facts>& device) {
  if (rows <= 0 || rows > int64_t{1} << 56 || width <= 0)
    refuse("a plan needs sizes above 0 and under 2**56");
  SampleProblem problem;
  problem.rows = rows;
  problem.width = width;
  problem.logits = present;
  problem.dtype = parse_dtype(dtype);
  const cuda::SamplePlan plan =
      cuda::plan_sample(problem, device ? parse_facts(*device) : current_facts());

  nb::dict fields;
  fields["schedule"] = plan.schedule();
  fields["threads"] = plan.threads;
  fields["parts"] = plan.parts;
  fields["shared_bytes"] = plan.shared_bytes();
  fields["reason"] = plan.reason();
  return fields;
}

nb::dict describe_cpu(const Sizes& shape, Text dtype, std::optional<Text> out_dtype,
                      std::optional<Text> second_dtype, Text op, Text phase,
                      const OptionNames& options) {
  const cpu::Description description =
      cpu::describe(dense_problem(shape, dtype, out_dtype, second_dtype, op, phase, options));
  nb::dict fields;
  fields["instruction_set"] = description.instruction_set;
  fields["schedule"] = description.schedule;
  fields["reason"] = description.reason;
  return fields;
}

}  // namespace

void bind_explain(nb::module_& module) {
  using namespace nb::literals;
  const auto def_for_problem = [&](const char* name, auto function, const auto&... more) {
    module.def(name, function, "shape"_a, "dtype"_a, nb::kw_only(), "out_dtype"_a = nb::none(),
               "second_dtype"_a = nb::none(), "op"_a = "softmax", "phase"_a = "whole",
               "options"_a = nb::tuple(), more...);
  };
  def_for_problem("plan_cuda", &plan_cuda, "block_size"_a = 0, "schedule"_a = "",
                  "scratch_words"_a = 0, "device"_a = nb::none());
  def_for_problem("describe_cpu", &describe_cpu);
  module.def("plan_sample_cuda", &plan_sample_cuda, "rows"_a, "width"_a, "dtype"_a, nb::kw_only(),
             "device"_a = nb::none());
  module.def("device_facts", &device_facts);
  module.attr("cuda_schedules") =
      std::vector<Text>(std::begin(cuda::kScheduleNames), std::end(cuda::kScheduleNames));
}

}  // namespace jax_softmax::binding
