"""The ways to run a kernel: custom calls (`native`), Triton (`ascend`) and jax.numpy (`xla`)."""
