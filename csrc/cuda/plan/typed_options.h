// The options as the typed kernels take them. Each is in the one layout that models give it, so a
// thread finds its row in a few instructions and tests nothing for each entry.
#pragma once

#include <optional>

#include "core/problem.h"

namespace jax_softmax::cuda {

// Absent when `data` is null.
struct TypedOperand {
  const char* data = nullptr;
  ShortRowMap rows;

  JS_INLINE const char* at(uint32_t row) const { return rows.moved(data, row); }
};

struct TypedOptions {
  TypedOperand scale, starts, lengths, fill;  // One a row.
  TypedOperand where, bias;                   // Contiguous along rows.
  const char* where_end = nullptr;            // As Operand::end.
  DType scale_dtype = DType::kFloat32;
  float softcap = 0;

  // Nothing if an option has another layout.
  static std::optional<TypedOptions> of(const Problem& problem) {
    const Options& options = problem.options;
    bool fits = problem.rows.count() <= INT32_MAX && !options.logits.data &&
                (!options.where.data || options.where.end);
    const auto typed = [&](const Operand& operand, int size, int column_stride) -> TypedOperand {
      if (!operand.data) return {};
      const std::optional<ShortRowMap> rows = operand.rows.shortened(size);
      fits &= rows && operand.column_stride == column_stride;
      return {static_cast<const char*>(operand.data), rows.value_or(ShortRowMap{})};
    };
    const TypedOptions result{typed(options.scale, size_of(options.scale.dtype), 0),
                              typed(options.starts, 4, 0),
                              typed(options.lengths, 4, 0),
                              typed(options.fill, 4, 0),
                              typed(options.where, 1, 1),
                              typed(options.bias, size_of(options.bias.dtype), 1),
                              static_cast<const char*>(options.where.end),
                              options.scale.dtype,
                              options.softcap};
    return fits ? std::optional(result) : std::nullopt;
  }
};

struct TypedProblem {
  Rows rows;
  TypedOptions options;
};

}  // namespace jax_softmax::cuda
