// Checks the calls of jax_softmax_attention_v1, jax_softmax_attention_grad_v1 and
// jax_softmax_pack_mask_v1 (docs/custom-calls.md).
#pragma once

#include "cuda/attention/problem.h"
#include "ffi/arguments.h"

namespace jax_softmax::ffi {

struct AttentionAttributes {
  std::string_view operands, schedule;
  bool portable;
  float softcap;
  int64_t left, right;
  float fill;
  bool mask_is_added;
};

cuda::attention::Forward decode_attention(const AttentionAttributes& attributes, Buffers operands,
                                          Buffers results);
cuda::attention::Backward decode_attention_grad(const AttentionAttributes& attributes,
                                                Buffers operands, Buffers results);
cuda::attention::MaskPacking decode_pack_mask(Buffers operands, Buffers results);

}  // namespace jax_softmax::ffi
