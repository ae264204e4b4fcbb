// Starts a kernel: plainly, in clusters, or with every block resident.
#pragma once

#include <cuda_runtime.h>

#include "cuda/plan/geometry.h"

#define JS_TRY(call) \
  if (const cudaError_t error = (call); error != cudaSuccess) return error

namespace jax_softmax::cuda {

inline constexpr int64_t kMaxBlocks = (int64_t{1} << 31) - 1;

struct Grid {
  int64_t blocks;  // With Meeting::kScratch, the kernel gets only as many as can be resident.
  dim3 threads;
  int shared_bytes = 0;
  Meeting meeting = Meeting::kNone;
  int parts = 1;
  bool has_whole_rows_only = false;  // Then that number is a multiple of `parts`.
};

// For a kernel whose blocks loop over any number of rows.
inline Grid grid_over(int64_t rows, dim3 threads) { return {std::min(rows, kMaxBlocks), threads}; }

// Of the current device. It asks the driver once.
cudaError_t cached_facts(DeviceFacts& facts);

// Empty for cudaSuccess.
std::string message_of(cudaError_t error);

cudaError_t enqueue_untyped(const void* kernel, const Grid& grid, void** arguments,
                            cudaStream_t stream);

template <class... Arguments>
cudaError_t enqueue(void (*kernel)(Arguments...), const Grid& grid, cudaStream_t stream,
                    const Arguments&... arguments) {
  void* addresses[] = {const_cast<Arguments*>(&arguments)...};
  return enqueue_untyped(reinterpret_cast<const void*>(kernel), grid, addresses, stream);
}

}  // namespace jax_softmax::cuda
