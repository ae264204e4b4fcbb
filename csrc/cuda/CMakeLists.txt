# The slowest files come first, so that a parallel build ends soonest.
add_library(jax_softmax_cuda STATIC
  schedules/held.cu schedules/span.cu schedules/columns.cu schedules/staged.cu schedules/split.cu
  schedules/block_cluster.cu schedules/online.cu schedules/two_pass.cu
  merge.cu merge_grad.cu enqueue.cu launch.cu)
