#include "cuda/plan/call.h"

#include "cuda/plan/typed_options.h"

namespace jax_softmax::cuda {
namespace {

bool has_row_data(const Rows& rows, const OpFacts& op) {
  return op.row_data_is_option &&
         (rows.given.any() || (rows.phase == Phase::kWhole && rows.summary.any()));
}

Variant variant_for(const Rows& rows, const Options& options, const OpFacts& op) {
  const bool has_entry_scales = options.scale.data && options.scale.column_stride != 0;
  const bool has_strided_bias = options.bias.data && options.bias.column_stride != 1;
  if (has_entry_scales || has_strided_bias || options.logits.data) return Variant::kGeneral;
  if (options.softcap != 0) return Variant::kCapped;
  if (options.bias.data) return Variant::kBiased;
  return options.any() || has_row_data(rows, op) ? Variant::kMasked : Variant::kPlain;
}

std::optional<Call::Instance> typed_instance_for(const Problem& problem, const OpFacts& op) {
  const auto& [rows, options] = problem;
  if (has_row_data(rows, op) || !TypedOptions::of(problem)) return {};
  const bool has_bias = options.bias.data, has_softcap = options.softcap != 0;
  if (has_bias && (has_softcap || options.masks())) return {};
  const Variant variant = has_bias ? Variant::kTypedBiased
                          : options.masks()
                              ? (has_softcap ? Variant::kTypedCappedMasked : Variant::kTypedMasked)
                              : (has_softcap ? Variant::kTypedCapped : Variant::kScaled);

  const DType dtype = rows.inputs[0].dtype;
  const DType output = rows.outputs[0].data ? rows.outputs[0].dtype : dtype;
  // With half as many entries in its bytes, float32 does as well when a thread masks all at once.
  if (has_masks(variant) && dtype == DType::kFloat32) return {};
  if (op.inputs > 1 && rows.inputs[1].dtype != dtype) return {};
  if (has_bias && options.bias.dtype != dtype && options.bias.dtype != DType::kFloat32) return {};
  if (output != dtype && (variant != Variant::kScaled || output != DType::kFloat32)) return {};
  return Call::Instance{variant, kPackBytes / size_of(output)};
}

}  // namespace

Call::Call(const Problem& problem, const Request& request, const DeviceFacts& facts)
    : rows(problem.rows),
      options(problem.options),
      device(facts),
      op(facts_of(rows.op)),
      size(size_of(rows.inputs[0].dtype)),
      scratch_words(request.scratch_words_per_row),
      variant(variant_for(rows, options, op)) {
  if (request.without_clusters) device.max_cluster_blocks = 1;
  const auto for_each_array = [&](auto visit) {
    for (const Array* array : {rows.inputs, rows.inputs + 1, rows.outputs, rows.outputs + 1}) {
      if (array->data) visit(*array);
    }
  };
  for (int i = 0; i < op.inputs; ++i) entry_bytes += size_of(rows.inputs[i].dtype);

  int widest = size;
  for_each_array([&](const Array& array) { widest = std::max(widest, size_of(array.dtype)); });
  if (options.bias.data) widest = std::max(widest, size_of(options.bias.dtype));
  pack = kPackBytes / widest;

  for_each_array([&](const Array& array) {
    if (array.dtype != rows.inputs[0].dtype) variant = std::max(variant, Variant::kMasked);
    is_packable &= reinterpret_cast<uintptr_t>(array.data) % kPackBytes == 0;
    is_packable &= rows.width == 1 || array.column_stride == rows.inner;
    if (rows.outer == 1) return;
    is_packable &= (array.outer_stride - rows.inputs[0].outer_stride) % pack == 0;
    is_dense &= array.outer_stride == rows.width * rows.inner;
  });
  otherwise = {variant, pack};
  if (variant != Variant::kPlain && is_dense) typed = typed_instance_for(problem, op);
}

Call Call::in(Family family) const {
  const unsigned compiled = specialisations_of(family, op);
  const bool is_float16 = rows.inputs[0].dtype == DType::kFloat16;
  if (variant == Variant::kPlain && compiled & (is_float16 ? kFloat16Kernels : kPlainKernels))
    return *this;
  Call call = *this;
  const bool widens = typed && typed->pack * size < kPackBytes;
  if (typed && compiled & kernels_of(typed->variant) && (!widens || compiled & kWideningKernels)) {
    call.variant = typed->variant;
    call.pack = typed->pack;
    return call;
  }
  call.pack = otherwise.pack;
  for (const Variant able : {Variant::kMasked, Variant::kBiased, Variant::kCapped}) {
    call.variant = able;
    if (able >= otherwise.variant && compiled & kernels_of(able) &&
        (call.pack == 8 || compiled & kAnyDtypeKernels))
      return call;
  }
  return as_general();
}

Call Call::as_untyped() const {
  Call call = *this;
  call.typed.reset();
  call.variant = call.otherwise.variant = std::max(otherwise.variant, Variant::kMasked);
  call.pack = otherwise.pack;
  return call;
}

Call Call::as_general() const {
  Call call = *this;
  call.otherwise = {Variant::kGeneral, 4};
  return call.as_untyped();
}

Plan Call::start(Schedule schedule, const char* reason) const {
  Plan plan;
  plan.schedule = schedule;
  plan.variant = variant;
  plan.pack = pack;
  plan.reason = reason;
  return plan;
}

int Call::shared_bytes_for(int blocks) const {
  constexpr int kReservedByDriver = kKB;
  return std::min(device.shared_bytes_per_multiprocessor / blocks - kReservedByDriver,
                  device.shared_bytes_per_block) -
         kStaticSharedBytes;
}

// The scratch memory holds a summary for each part, and one more for the whole row.
int64_t Call::most_parts(Schedule schedule) const {
  if (rows.phase == Phase::kFinish) return int64_t{1} << 30;  // The parts need not meet.
  if (is_clustered(schedule)) return std::min(device.max_cluster_blocks, kLargestCluster);
  switch (schedule) {
    case Schedule::kSplit:
      // Its summaries are padded to 8 bytes, and another makes room for the ticket counter.
      return std::min<int64_t>(scratch_words / round_up(op.fields, 2) - 2,
                               kQueuedBlocks * device.multiprocessors);
    case Schedule::kTwoPass:
    case Schedule::kColumnsTwoPass:
      // A SummaryTable's indices have 32 bits.
      return std::min(scratch_words / op.fields, INT32_MAX / op.fields / rows.count()) - 1;
    default:
      return 1;
  }
}

int Call::parts_near(int64_t wanted, Schedule schedule) const {
  const bool may_be_alone = schedule == Schedule::kStaged || schedule == Schedule::kStream ||
                            schedule == Schedule::kColumns;
  const int64_t fewest = may_be_alone ? 1 : 2;
  return most_parts(schedule) < fewest ? 0 : std::clamp(wanted, fewest, most_parts(schedule));
}

int Call::prefetch_distance(const Plan& plan, int blocks) const {
  if (blocks == 0 || !reads_whole_rows()) return 0;
  return std::max(blocks / plan.parts, 1) * plan.parts;
}

int Call::staged_prefetch_distance(const Plan& plan) const {
  // A second block on a multiprocessor keeps memory busy better than a prefetch does.
  if (plan.shared_bytes <= shared_bytes_for(2)) return 0;
  // Prefetch half a wave ahead. L2 would drop what was fetched a whole wave early.
  return prefetch_distance(plan, device.multiprocessors / 2);
}

}  // namespace jax_softmax::cuda
