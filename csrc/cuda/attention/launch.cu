// Chooses the kind of product, and starts each pass's kernels in their order.
#include "cuda/attention/instances.h"
#include "cuda/attention/launch.h"
#include "cuda/device/enqueue.cuh"
#include "cuda/launch.h"

namespace jax_softmax::cuda::attention {
namespace {

// Calls run(Kernels<Products>{}).
template <class Run>
std::string with_products(const Inputs& in, Run run) {
  DeviceFacts device;
  if (std::string error = current_device_facts(device); !error.empty()) return error;
#ifdef JS_HAS_HOPPER_KERNELS
  if (device.architecture == 90 && !in.is_portable) return run(Kernels<Hopper>{});
#endif
  if (device.built_architecture < 80)
    return "attention needs a GPU, and a build, of sm_80 or later";
  return run(Kernels<Portable>{});
}

MergeProblem merge_of(const Forward& problem) {
  const Partials partials(problem);
  MergeProblem merge;
  merge.in.count = problem.pieces;
  merge.in.rows = problem.output.row(problem.in.sequences, 0, 0);
  merge.in.depth = problem.output.depth;
  merge.in.partials = partials.outputs.data;
  merge.in.qk_max = partials.max;
  merge.in.exp_sum = partials.sum;
  merge.out = problem.output.data;
  merge.out_dtype = problem.output.dtype;
  merge.lse = problem.lse;
  return merge;
}

// Pieces cannot tell a row of -inf, which is NaN, from an empty one. The second pass can.
bool needs_second_pass(const Forward& problem) {
  const Inputs& in = problem.in;
  return in.has_finite_fill() || (problem.pieces > 1 && (in.fill == -INFINITY || in.bias.data));
}

}  // namespace

std::string launch_forward(const Forward& problem, void* stream) {
  return with_products(problem.in, [&](auto kernels) {
    const auto launch = [&](const Forward& forward, Pass pass) {
      return message_of(kernels.forward(forward, pass, static_cast<cudaStream_t>(stream)));
    };
    std::string error = launch(problem, Pass::kWithoutFill);
    if (error.empty() && problem.pieces > 1) error = launch_merge(merge_of(problem), stream);
    if (!error.empty() || !needs_second_pass(problem)) return error;
    Forward whole = problem;
    whole.pieces = 1;
    return launch(whole, Pass::kWithFill);
  });
}

std::string launch_backward(const Backward& problem, void* untyped_stream) {
  const auto stream = static_cast<cudaStream_t>(untyped_stream);
  const BiasGradient& d_bias = problem.d_bias;
  return with_products(problem.in, [&](auto kernels) {
    return message_of([&] {
      JS_TRY(kernels.query_grad(problem, stream));
      if (problem.d_key.data) JS_TRY(kernels.key_grad(problem, stream));
      if (d_bias.zeroed_bytes) JS_TRY(cudaMemsetAsync(d_bias.data, 0, d_bias.zeroed_bytes, stream));
      return d_bias.data ? kernels.bias_grad(problem, stream) : cudaSuccess;
    }());
  });
}

}  // namespace jax_softmax::cuda::attention
