// The typed XLA FFI handlers. Only handlers.cc includes XLA's headers.
#pragma once

#include <map>
#include <string>
#include <utility>

namespace jax_softmax::ffi {

// XLA_FFI_Handler pointers by target name.
using Handlers = std::map<std::string, void*>;

Handlers cpu_handlers();
Handlers cuda_handlers();

// Major and minor.
std::pair<int, int> api_version();

}  // namespace jax_softmax::ffi
