// The attention kernels as the handlers see them. cuda/launch.h has the conventions.
#pragma once

#include <string>

#include "cuda/attention/problem.h"

namespace jax_softmax::cuda::attention {

[[nodiscard]] std::string launch_forward(const Forward& problem, void* stream);
[[nodiscard]] std::string launch_backward(const Backward& problem, void* stream);
[[nodiscard]] std::string launch_pack_mask(const MaskPacking& problem, void* stream);

}  // namespace jax_softmax::cuda::attention
