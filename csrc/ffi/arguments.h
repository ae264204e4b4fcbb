// A custom call's buffers, free of XLA's types, and the checks that every target makes of them.
// A failed check throws std::invalid_argument, which the handlers turn into an XLA error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"

namespace jax_softmax::ffi {

// The first three are those of DType.
enum class ElementType : int32_t { kFloat32, kFloat16, kBFloat16, kBool, kInt32, kOther };

inline constexpr std::string_view kStorageTypeNames[] = {"float32", "float16", "bfloat16"};

using Shape = std::vector<int64_t>;

struct Buffer {
  std::string_view name;  // For error messages.
  void* data = nullptr;
  ElementType type = ElementType::kOther;
  Shape shape;  // Logical. The layout is not known here.

  DType storage_type() const;
  void expect_type(ElementType expected) const;
  void expect_shape(const Shape& expected) const;
  void expect_rank_at_least(size_t rank) const;

  float* floats(const Shape& expected) const {
    expect_type(ElementType::kFloat32);
    expect_shape(expected);
    return static_cast<float*>(data);
  }
};

using Buffers = std::vector<Buffer>;

template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  std::string message;
  (message.append(pieces), ...);
  throw std::invalid_argument(message);
}

// For what the functions of cuda/launch.h return.
inline void throw_if_failed(const std::string& error) {
  if (!error.empty()) throw std::runtime_error(error);
}

// 0 is none. Otherwise both the cap and its inverse must be normal numbers.
float checked_softcap(float softcap);

std::string describe(const Shape& shape);

// The product of the sizes of axes `first` to `last - 1`.
int64_t count_elements(const Shape& shape, size_t first, size_t last);

// There must be a name for each.
void name_buffers(Buffers& buffers, std::initializer_list<std::string_view> names);

void expect_result_count(const Buffers& results, size_t count);

// The last of `buffers` is optional: says whether it is there, after `required` others.
bool has_optional_last(const Buffers& buffers, size_t required, std::string_view what);

// The enumerator whose position in `names` is that of `name`.
template <class Enum, size_t kCount>
Enum parse_name(std::string_view what, std::string_view name,
                const std::string_view (&names)[kCount]) {
  for (size_t i = 0; i < kCount; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  std::string choices;
  for (const auto choice : names) choices.append(choices.empty() ? "" : ", ").append(choice);
  refuse("unknown ", what, " '", name, "': expected one of ", choices);
}

}  // namespace jax_softmax::ffi
