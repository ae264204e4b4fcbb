#include "ffi/arguments.h"

#include <cfloat>

namespace jax_softmax::ffi {
namespace {

std::string_view name_of(ElementType type) {
  switch (type) {
    case ElementType::kBool:
      return "bool";
    case ElementType::kInt32:
      return "int32";
    case ElementType::kFloat32:
    case ElementType::kFloat16:
    case ElementType::kBFloat16:
      return kStorageTypeNames[static_cast<int>(type)];
    default:
      return "another type";
  }
}

}  // namespace

DType Buffer::storage_type() const {
  if (type > ElementType::kBFloat16) {
    refuse(name, " must be float32, float16 or bfloat16, not ", name_of(type));
  }
  return static_cast<DType>(type);
}

void Buffer::expect_type(ElementType expected) const {
  if (type != expected) refuse(name, " must be ", name_of(expected), ", not ", name_of(type));
}

void Buffer::expect_shape(const Shape& expected) const {
  if (shape != expected) {
    refuse(name, " must have shape ", describe(expected), ", not ", describe(shape));
  }
}

void Buffer::expect_rank_at_least(size_t rank) const {
  if (shape.size() < rank) {
    refuse(name, " must have rank ", std::to_string(rank), " or more, not shape ", describe(shape));
  }
}

float checked_softcap(float softcap) {
  if (softcap != 0 && !(softcap >= FLT_MIN && softcap <= 1 / FLT_MIN)) {
    refuse("softcap must be 0, or from 2**-126 to 2**126");
  }
  return softcap;
}

std::string describe(const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "[" + sizes + "]";
}

int64_t count_elements(const Shape& shape, size_t first, size_t last) {
  uint64_t count = 1;  // Unsigned, because an empty array's other sizes may overflow.
  for (size_t axis = first; axis < last; ++axis) count *= shape[axis];
  return static_cast<int64_t>(count);
}

void name_buffers(Buffers& buffers, std::initializer_list<std::string_view> names) {
  for (size_t i = 0; i < buffers.size(); ++i) buffers[i].name = names.begin()[i];
}

void expect_result_count(const Buffers& results, size_t count) {
  if (results.size() != count) {
    refuse("expected ", std::to_string(count), " results, not ", std::to_string(results.size()));
  }
}

bool has_optional_last(const Buffers& buffers, size_t required, std::string_view what) {
  if (buffers.size() != required && buffers.size() != required + 1) {
    refuse("expected ", std::to_string(required), " or ", std::to_string(required + 1), " ", what,
           ", not ", std::to_string(buffers.size()));
  }
  return buffers.size() > required;
}

}  // namespace jax_softmax::ffi
