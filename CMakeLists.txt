cmake_minimum_required(VERSION 3.25...4.1)
project(jax_softmax LANGUAGES CXX)

# tools/toolchain.py finds nvcc and the local GPU, and sets these for pip and build.py.
option(JAX_SOFTMAX_CUDA "Build the CUDA kernels" OFF)
option(JAX_SOFTMAX_EXTENSION "Build the Python extension" ON)
option(JAX_SOFTMAX_CUDA_CHECK "Build cuda_check and attention_check, which compute-sanitizer runs" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
include_directories(csrc)

# For code that runs once a call. Parsing headers is most of its build, so a target is one file.
function(compile_as_glue target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

add_subdirectory(csrc/cpu)

# The part of ffi/ that the native checks share. It needs neither Python nor XLA.
set(declaration_sources ${PROJECT_SOURCE_DIR}/csrc/ffi/declarations.cc)
add_library(jax_softmax_declarations STATIC ${declaration_sources})
compile_as_glue(jax_softmax_declarations)

# Plans need no CUDA, so that every build can explain and test them.
file(GLOB plan_sources CONFIGURE_DEPENDS csrc/cuda/plan/*.cc csrc/cuda/sample/plan.cc)
add_library(jax_softmax_plan STATIC ${plan_sources})
compile_as_glue(jax_softmax_plan)

if(JAX_SOFTMAX_CUDA)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # The extension then imports on a machine with neither toolkit nor driver.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  message(STATUS "jax_softmax: CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
  add_subdirectory(csrc/cuda)
  target_link_libraries(jax_softmax_cuda PUBLIC jax_softmax_plan)
else()
  add_library(jax_softmax_cuda STATIC csrc/binding/without_cuda.cc)
  target_link_libraries(jax_softmax_cuda PUBLIC jax_softmax_plan)
endif()

if(JAX_SOFTMAX_CUDA_CHECK)
  add_executable(cuda_check tests/native/cuda_check.cu)
  target_link_libraries(cuda_check PRIVATE jax_softmax_cuda jax_softmax_declarations)
  add_executable(attention_check tests/native/attention_check.cu
    csrc/ffi/attention_call.cc csrc/ffi/arguments.cc csrc/ffi/named_buffers.cc)
  target_link_libraries(attention_check PRIVATE jax_softmax_cuda)
  add_dependencies(cuda_check attention_check)
endif()

if(JAX_SOFTMAX_EXTENSION)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

  function(find_python_package package result)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations)"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(NOT folder)
      message(FATAL_ERROR "The build needs ${package}: run `pip install ${package}`.")
    endif()
    set(${result} "${folder}" PARENT_SCOPE)
  endfunction()

  find_python_package(nanobind nanobind_folder)
  find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)
  if(NOT XLA_INCLUDE_DIR)
    find_python_package(jaxlib jaxlib_folder)
    set(XLA_INCLUDE_DIR "${jaxlib_folder}/include")
  endif()

  file(GLOB ffi_sources CONFIGURE_DEPENDS csrc/ffi/*.cc)
  list(REMOVE_ITEM ffi_sources ${declaration_sources})
  add_library(jax_softmax_ffi STATIC ${ffi_sources})
  compile_as_glue(jax_softmax_ffi)
  target_include_directories(jax_softmax_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
  target_compile_options(jax_softmax_ffi PRIVATE -Wall -Wextra)
  target_link_libraries(jax_softmax_ffi PUBLIC jax_softmax_cpu jax_softmax_cuda jax_softmax_declarations)

  nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS
    csrc/module.cc csrc/binding/explain.cc csrc/binding/into.cc csrc/binding/row_ops.cc)
  get_target_property(nanobind_library _native LINK_LIBRARIES)
  list(FILTER nanobind_library INCLUDE REGEX "^nanobind-static")
  foreach(target _native ${nanobind_library})
    compile_as_glue(${target})
  endforeach()
  target_compile_options(_native PRIVATE -Wall -Wextra)
  target_link_libraries(_native PRIVATE jax_softmax_ffi)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Keeps our CUDA runtime apart from those of JAX and PyTorch.
    target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
  endif()

  set(cuda_version "0,0")
  set(cuda_architectures "")
  if(JAX_SOFTMAX_CUDA)
    string(REGEX REPLACE "^([0-9]+)\\.([0-9]+).*" "\\1,\\2" cuda_version "${CMAKE_CUDA_COMPILER_VERSION}")
    list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^.+$" "\"\\0\"" OUTPUT_VARIABLE quoted)
    list(JOIN quoted "," cuda_architectures)
  endif()
  target_compile_definitions(_native PRIVATE
    "JS_CUDA_VERSION=${cuda_version}" "JS_CUDA_ARCHITECTURES=${cuda_architectures}")

  install(TARGETS _native LIBRARY DESTINATION jax_softmax)
endif()
