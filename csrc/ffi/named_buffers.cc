#include "ffi/named_buffers.h"

#include <algorithm>

namespace jax_softmax::ffi {

NamedBuffers::NamedBuffers(std::string_view kind, std::string_view names, Buffers buffers)
    : kind_(kind) {
  const size_t count = std::count(names.begin(), names.end(), ',') + 1;
  if (count != buffers.size()) {
    refuse("'", names, "' in the attribute operands does not name the call's ",
           std::to_string(buffers.size()), " ", kind, "s");
  }
  buffers_.reserve(count);
  for (Buffer& buffer : buffers) {
    const std::string_view name = buffer.name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    add(name, std::move(buffer));
  }
}

std::optional<Buffer> NamedBuffers::take_if_present(std::string_view name) {
  const auto found = std::find_if(buffers_.begin(), buffers_.end(),
                                  [&](const auto& named) { return named.first == name; });
  if (found == buffers_.end()) return std::nullopt;
  Buffer buffer = std::move(found->second);
  buffers_.erase(found);
  return buffer;
}

Buffer NamedBuffers::take(std::string_view name) {
  auto buffer = take_if_present(name);
  if (!buffer) refuse("the ", kind_, " '", name, "' is missing");
  return std::move(*buffer);
}

void NamedBuffers::expect_none_left() const {
  if (buffers_.empty()) return;
  refuse("the ", kind_, " '", buffers_[0].first, "' is repeated, or not one that this call has");
}

std::pair<NamedBuffers, NamedBuffers> name_both(std::string_view names, Buffers operands,
                                                Buffers results) {
  const size_t arrow = names.find("->");
  if (arrow == names.npos) refuse("'", names, "' in the attribute operands names no results");
  return {NamedBuffers("operand", names.substr(0, arrow), std::move(operands)),
          NamedBuffers("result", names.substr(arrow + 2), std::move(results))};
}

}  // namespace jax_softmax::ffi
