#include "cuda/attention/bias_grad.cuh"
#include "cuda/attention/forward.cuh"
#include "cuda/attention/hopper.cuh"
#include "cuda/attention/key_grad.cuh"
#include "cuda/attention/query_grad.cuh"

namespace jax_softmax::cuda::attention {
namespace {

// From the driver at run time, so that the extension imports on a machine without one.
auto* find_encoder() {
  constexpr char kName[] = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

cudaError_t Hopper::describe(Source& source, const Tokens& array, int sequences, int tile_rows) {
  static auto* const encode = find_encoder();
  if (!encode) return cudaErrorSymbolNotFound;
  // From the fastest axis to the slowest. What a copy finds outside these sizes is zeros.
  const cuuint64_t depth = array.depth, heads = array.heads, tokens = array.tokens;
  const cuuint64_t sizes[] = {depth, heads, tokens, static_cast<cuuint64_t>(sequences)};
  const cuuint64_t strides[] = {2 * depth, 2 * depth * heads, 2 * depth * heads * tokens};
  const cuuint32_t panel[] = {kPanelDepth, 1, static_cast<cuuint32_t>(tile_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUresult result =
      encode(&source, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.data, sizes, strides, panel, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

template struct Kernels<Hopper>;

}  // namespace jax_softmax::cuda::attention
