#include "cuda/attention/bias_grad.cuh"
#include "cuda/attention/forward.cuh"
#include "cuda/attention/key_grad.cuh"
#include "cuda/attention/portable.cuh"
#include "cuda/attention/query_grad.cuh"

namespace jax_softmax::cuda::attention {

template struct Kernels<Portable>;

}  // namespace jax_softmax::cuda::attention
