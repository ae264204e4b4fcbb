// A call's operands or results, under the names that its `operands` attribute gives them.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/problem.h"
#include "ffi/arguments.h"

namespace jax_softmax::ffi {

// Hands each buffer out once, so that whatever is left over is one that the call does not have.
class NamedBuffers {
 public:
  // `kind` is "operand" or "result".
  explicit NamedBuffers(std::string_view kind) : kind_(kind) {}
  // `names` are joined by commas.
  NamedBuffers(std::string_view kind, std::string_view names, Buffers buffers);

  // Errors keep calling the buffer by its own name.
  void add(std::string_view name, Buffer buffer) { buffers_.emplace_back(name, std::move(buffer)); }

  std::optional<Buffer> take_if_present(std::string_view name);
  Buffer take(std::string_view name);
  void expect_none_left() const;

 private:
  std::string_view kind_;
  std::vector<std::pair<std::string_view, Buffer>> buffers_;
};

// For an `operands` attribute of the form "a,b->c,d".
std::pair<NamedBuffers, NamedBuffers> name_both(std::string_view names, Buffers operands,
                                                Buffers results);

// A call in the form that names its results.
struct NamedCall {
  Rows rows;  // With no arrays yet.
  NamedBuffers operands{"operand"}, results{"result"};
  // Row operands and summary fields that are the same for every row, and so have no buffer.
  std::vector<std::pair<std::string_view, float>> constants;
};

}  // namespace jax_softmax::ffi
