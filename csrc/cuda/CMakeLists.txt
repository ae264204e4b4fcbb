# The slowest files come first, so that a parallel build ends soonest.
add_library(jax_softmax_cuda STATIC
  attention/portable.cu rows/in_registers.cu rows/span.cu rows/stream.cu rows/columns_by_entry.cu rows/split.cu
  rows/staged.cu rows/columns_by_pack.cu rows/online.cu rows/two_pass.cu
  sample/kernel.cu merge/merge.cu merge/merge_grad.cu device/enqueue.cu launch.cu
  attention/pack_mask.cu attention/launch.cu)

# Hopper's own instructions need the target sm_90a, whose code runs on no other GPU.
if("90" IN_LIST CMAKE_CUDA_ARCHITECTURES OR "90-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  add_library(jax_softmax_hopper OBJECT attention/hopper.cu)
  set_target_properties(jax_softmax_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(jax_softmax_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_sources(jax_softmax_cuda PRIVATE $<TARGET_OBJECTS:jax_softmax_hopper>)
  set_source_files_properties(attention/launch.cu PROPERTIES COMPILE_DEFINITIONS JS_HAS_HOPPER_KERNELS)
endif()
