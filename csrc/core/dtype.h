// The storage types. Arithmetic is float32 for all of them.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace jax_softmax {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

JS_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

}  // namespace jax_softmax
