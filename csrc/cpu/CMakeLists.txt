option(JAX_SOFTMAX_CPU_CHECK "Build cpu_check, which judges the CPU kernels against float64" OFF)

find_package(Threads REQUIRED)
add_library(jax_softmax_cpu STATIC instruction_set.cc launch.cc parallel.cc plan.cc)
compile_as_glue(jax_softmax_cpu)
target_compile_options(jax_softmax_cpu PRIVATE -Wall -Wextra)
target_link_libraries(jax_softmax_cpu PUBLIC Threads::Threads)

set(optimisation -O2)
if("${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_RELEASE}" MATCHES "-fsanitize=.*address")
  # Otherwise the instrumented passes take minutes to compile.
  set(optimisation -O1 -fno-sanitize-address-use-after-scope)
endif()

file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cc)

# Compiles simd/ into the namespace `name`. The linker could give baseline callers a copy of any
# shared inline function that is emitted here, so even a debug build optimises, which inlines them.
function(add_instruction_set name)
  add_library(jax_softmax_${name} OBJECT ${simd_sources})
  # As one file, since parsing the intrinsics' header takes as long as most of them do.
  set_target_properties(jax_softmax_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(jax_softmax_${name} PRIVATE JS_ISA=${name})
  target_compile_options(jax_softmax_${name} PRIVATE
    ${optimisation} -ffp-contract=off -Wall -Wextra ${ARGN})
  target_sources(jax_softmax_cpu PRIVATE $<TARGET_OBJECTS:jax_softmax_${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  target_compile_definitions(jax_softmax_cpu PRIVATE JS_HAS_AVX)
endif()

if(JAX_SOFTMAX_CPU_CHECK)
  add_executable(cpu_check ${PROJECT_SOURCE_DIR}/tests/native/cpu_check.cc)
  # Its float64 reference would take most of the time. Its arrays are guarded all the same.
  target_compile_options(cpu_check PRIVATE -O2 -fno-sanitize=all)
  target_link_libraries(cpu_check PRIVATE jax_softmax_cpu jax_softmax_declarations)
endif()
