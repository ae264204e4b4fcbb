// The kernels that each kind of product is compiled into, as launch.cu sees them.
#pragma once

#include <cuda_runtime.h>

#include "cuda/attention/problem.h"

namespace jax_softmax::cuda::attention {

// The first pass leaves masked entries out, and so skips masked tiles. That is exact wherever a
// fill has no weight. The second redoes the few blocks of rows where it has some.
enum class Pass { kWithoutFill, kWithFill };

// What the pieces of the keys leave in the scratch, in the form that the merge takes.
struct Partials {
  Tokens outputs;
  float *max, *sum;

  JS_INLINE explicit Partials(const Forward& problem) : outputs(problem.output) {
    const int64_t rows = problem.pieces * outputs.row(problem.in.sequences, 0, 0);
    outputs.data = problem.scratch;
    outputs.dtype = DType::kFloat32;
    max = problem.scratch + rows * outputs.depth;
    sum = max + rows;
  }
};

struct Portable;
struct Hopper;

template <class Products>
struct Kernels {
  static cudaError_t forward(const Forward& problem, Pass pass, cudaStream_t stream);
  // The other two read the scratch that this one writes.
  static cudaError_t query_grad(const Backward& problem, cudaStream_t stream);
  static cudaError_t key_grad(const Backward& problem, cudaStream_t stream);
  static cudaError_t bias_grad(const Backward& problem, cudaStream_t stream);
};

}  // namespace jax_softmax::cuda::attention
