#include "ffi/handlers.h"

#include <algorithm>
#include <exception>

#include "cpu/launch.h"
#include "cuda/attention/launch.h"
#include "cuda/launch.h"
#include "cuda/sample/launch.h"
#include "ffi/attention_call.h"
#include "ffi/merge_call.h"
#include "ffi/rows_call.h"
#include "ffi/sample_call.h"
#include "xla/ffi/api/ffi.h"

namespace jax_softmax::ffi {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;
using xla::ffi::Error;
using xla::ffi::RemainingArgs;
using xla::ffi::RemainingRets;

ElementType element_type(DataType type) {
  switch (type) {
    case DataType::F32:
      return ElementType::kFloat32;
    case DataType::F16:
      return ElementType::kFloat16;
    case DataType::BF16:
      return ElementType::kBFloat16;
    case DataType::PRED:
      return ElementType::kBool;
    case DataType::S32:
      return ElementType::kInt32;
    default:
      return ElementType::kOther;
  }
}

Buffer to_buffer(const AnyBuffer& buffer) {
  const auto sizes = buffer.dimensions();
  return {"", buffer.untyped_data(), element_type(buffer.element_type()),
          Shape(sizes.begin(), sizes.end())};
}

Buffer to_buffer(xla::ffi::Result<AnyBuffer> result) { return to_buffer(*result); }

template <class Remaining>
Buffers to_buffers(const Remaining& remaining) {
  Buffers buffers;
  buffers.reserve(remaining.size());
  for (size_t i = 0; i < remaining.size(); ++i) {
    auto buffer = remaining.template get<AnyBuffer>(i);
    if (buffer.has_error()) refuse(buffer.error().message());
    buffers.push_back(to_buffer(buffer.value()));
  }
  return buffers;
}

// A platform says what it takes from XLA's context, and how it launches each decoded call.
struct Cpu {
  using Context = xla::ffi::ThreadPool;
  using Resource = xla::ffi::ThreadPool;

  static cpu::Workers workers(Resource& pool) {
    return {std::max<int64_t>(pool.num_threads(), 1),
            [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  }
  static void launch(const RowsCall& call, Resource& pool) {
    cpu::launch_rows(call.problem, workers(pool));
  }
  static void launch(const MergeProblem& problem, Resource& pool) {
    cpu::launch_merge(problem, workers(pool));
  }
  static void launch(const MergeGradProblem& problem, Resource& pool) {
    cpu::launch_merge_grad(problem, workers(pool));
  }
  static void launch(const SampleProblem& problem, Resource& pool) {
    cpu::launch_sample(problem, workers(pool));
  }
  template <class Binding, class Function>
  static auto* finish(Binding binding, Function function) {
    return binding.To(function).release();
  }
};

struct Cuda {
  using Context = xla::ffi::PlatformStream<void*>;
  using Resource = void*;

  static void launch(const RowsCall& call, Resource stream) {
    throw_if_failed(cuda::launch_rows(call.problem, call.request, call.scratch, stream));
  }
  static void launch(const MergeProblem& problem, Resource stream) {
    throw_if_failed(cuda::launch_merge(problem, stream));
  }
  static void launch(const MergeGradProblem& problem, Resource stream) {
    throw_if_failed(cuda::launch_merge_grad(problem, stream));
  }
  static void launch(const SampleProblem& problem, Resource stream) {
    cuda::DeviceFacts device;
    throw_if_failed(cuda::current_device_facts(device));
    throw_if_failed(cuda::launch_sample(problem, cuda::plan_sample(problem, device), stream));
  }
  static void launch(const cuda::attention::Forward& problem, Resource stream) {
    throw_if_failed(cuda::attention::launch_forward(problem, stream));
  }
  static void launch(const cuda::attention::Backward& problem, Resource stream) {
    throw_if_failed(cuda::attention::launch_backward(problem, stream));
  }
  static void launch(const cuda::attention::MaskPacking& problem, Resource stream) {
    throw_if_failed(cuda::attention::launch_pack_mask(problem, stream));
  }
  template <class Binding, class Function>
  static auto* finish(Binding binding, Function function) {
    return binding.To(function, {xla::ffi::Traits::kCmdBufferCompatible}).release();
  }
};

// No exception may unwind into XLA.
template <class Platform, class Decode, class Attributes>
Error run(Decode decode, const Attributes& attributes, typename Platform::Resource& resource,
          RemainingArgs operands, RemainingRets results) {
  try {
    Platform::launch(decode(attributes, to_buffers(operands), to_buffers(results)), resource);
    return Error::Success();
  } catch (const std::invalid_argument& error) {
    return Error::InvalidArgument(std::string("jax_softmax: ") + error.what());
  } catch (const std::exception& error) {
    return Error::Internal(std::string("jax_softmax: ") + error.what());
  }
}

template <class Platform>
auto bind_buffers() {
  return xla::ffi::Ffi::Bind().Ctx<typename Platform::Context>().RemainingArgs().RemainingRets();
}

template <class Platform>
XLA_FFI_Error* rows_handler(XLA_FFI_CallFrame* frame) {
  using Text = std::string_view;
  static const auto* const handler = Platform::finish(
      bind_buffers<Platform>()
          .template Attr<Text>("op")
          .template Attr<Text>("phase")
          .template Attr<Text>("operands")
          .template Attr<int64_t>("axis")
          .template Attr<float>("softcap")
          .template Attr<int64_t>("block_size")
          .template Attr<Text>("schedule"),
      [](typename Platform::Resource resource, RemainingArgs operands, RemainingRets results,
         Text op, Text phase, Text names, int64_t axis, float softcap, int64_t block_size,
         Text schedule) {
        const RowsAttributes attributes{op, phase, names, axis, softcap, block_size, schedule};
        return run<Platform>(decode_rows, attributes, resource, operands, results);
      });
  return handler->Call(frame);
}

template <class Platform, auto kDecode>
XLA_FFI_Error* merge_handler(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = Platform::finish(
      bind_buffers<Platform>().template Attr<bool>("use_exp2").template Attr<bool>("normalized"),
      [](typename Platform::Resource resource, RemainingArgs operands, RemainingRets results,
         bool use_exp2, bool normalized) {
        const MergeAttributes attributes{use_exp2, normalized};
        return run<Platform>(kDecode, attributes, resource, operands, results);
      });
  return handler->Call(frame);
}

template <class Platform, auto kDecode>
XLA_FFI_Error* sample_handler(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = Platform::finish(
      bind_buffers<Platform>().template Attr<float>("softcap"),
      [](typename Platform::Resource resource, RemainingArgs operands, RemainingRets results,
         float softcap) { return run<Platform>(kDecode, softcap, resource, operands, results); });
  return handler->Call(frame);
}

template <auto kDecode>
XLA_FFI_Error* attention_handler(XLA_FFI_CallFrame* frame) {
  using Text = std::string_view;
  static const auto* const handler =
      Cuda::finish(bind_buffers<Cuda>()
                       .Attr<Text>("operands")
                       .Attr<Text>("schedule")
                       .Attr<bool>("portable")
                       .Attr<float>("softcap")
                       .Attr<int64_t>("left")
                       .Attr<int64_t>("right")
                       .Attr<float>("fill")
                       .Attr<bool>("mask_is_added"),
                   [](Cuda::Resource stream, RemainingArgs operands, RemainingRets results,
                      Text names, Text schedule, bool portable, float softcap, int64_t left,
                      int64_t right, float fill, bool mask_is_added) {
                     const AttentionAttributes attributes{names, schedule, portable, softcap,
                                                          left,  right,    fill,     mask_is_added};
                     return run<Cuda>(kDecode, attributes, stream, operands, results);
                   });
  return handler->Call(frame);
}

XLA_FFI_Error* pack_mask_handler(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      Cuda::finish(bind_buffers<Cuda>(),
                   [](Cuda::Resource stream, RemainingArgs operands, RemainingRets results) {
                     const auto decode = [](std::nullptr_t, Buffers mask, Buffers packed) {
                       return decode_pack_mask(std::move(mask), std::move(packed));
                     };
                     return run<Cuda>(decode, nullptr, stream, operands, results);
                   });
  return handler->Call(frame);
}

void* erase(XLA_FFI_Handler* handler) { return reinterpret_cast<void*>(handler); }

template <class Platform>
Handlers handlers() {
  return {{"jax_softmax_rows_v1", erase(rows_handler<Platform>)},
          {"jax_softmax_merge_v1", erase(merge_handler<Platform, decode_merge>)},
          {"jax_softmax_merge_grad_v1", erase(merge_handler<Platform, decode_merge_grad>)},
          {"jax_softmax_sample_v1", erase(sample_handler<Platform, decode_sample>)},
          {"jax_softmax_filter_logits_v1", erase(sample_handler<Platform, decode_filter_logits>)}};
}

}  // namespace

Handlers cpu_handlers() { return handlers<Cpu>(); }

Handlers cuda_handlers() {
  Handlers all = handlers<Cuda>();
  all["jax_softmax_attention_v1"] = erase(attention_handler<decode_attention>);
  all["jax_softmax_attention_grad_v1"] = erase(attention_handler<decode_attention_grad>);
  all["jax_softmax_pack_mask_v1"] = erase(pack_mask_handler);
  return all;
}

std::pair<int, int> api_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace jax_softmax::ffi
