// Checks the calls of jax_softmax_merge_v1 and jax_softmax_merge_grad_v1 (docs/custom-calls.md).
#pragma once

#include "core/merge.h"
#include "ffi/arguments.h"

namespace jax_softmax::ffi {

struct MergeAttributes {
  bool use_exp2 = false;
  bool normalized = true;
};

MergeProblem decode_merge(const MergeAttributes& attributes, Buffers operands, Buffers results);
MergeGradProblem decode_merge_grad(const MergeAttributes& attributes, Buffers operands,
                                   Buffers results);

}  // namespace jax_softmax::ffi
