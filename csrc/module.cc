// The extension module jax_softmax._native. Its stub, _native.pyi, documents it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/bind.h"
#include "ffi/arguments.h"
#include "ffi/handlers.h"

namespace jax_softmax::binding {
namespace {

// CMakeLists.txt defines the JS_CUDA macros.
constexpr std::pair<int, int> kCudaVersion{JS_CUDA_VERSION};
constexpr bool kHasCuda = kCudaVersion.first > 0;

nb::dict handlers(std::string_view platform) {
  if (platform != "cpu" && platform != "cuda") {
    ffi::refuse("unknown platform '", platform, "': expected cpu or cuda");
  }
  nb::dict capsules;
  if (platform == "cuda" && !kHasCuda) return capsules;
  for (const auto& [target, handler] :
       platform == "cpu" ? ffi::cpu_handlers() : ffi::cuda_handlers()) {
    capsules[target.c_str()] = nb::capsule(handler);
  }
  return capsules;
}

std::vector<std::string> targets() {
  std::vector<std::string> names;
  for (const auto& [target, handler] : ffi::cuda_handlers()) names.push_back(target);
  return names;
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("ffi_api_version") = ffi::api_version();
  module.attr("has_cuda") = kHasCuda;
  module.attr("cuda_version") = kCudaVersion;
  module.attr("cuda_architectures") = std::vector<std::string>{JS_CUDA_ARCHITECTURES};
  module.attr("targets") = targets();
  module.def("handlers", &handlers, nb::arg("platform"));
  bind_explain(module);
  bind_into(module);
  bind_row_ops(module);
}

}  // namespace jax_softmax::binding
