"""How much XLA optimises for the CPU. Most tests take far longer to compile than to run.

The kernels do not depend on XLA's code generator, so the programs around them compile quickly.
Where XLA itself does the arithmetic that a test judges, it must round as it does for a user: its
optimiser fuses products into sums.
"""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np

_HAS_TWO_EMITTERS = jax.__version_info__ < (0, 11)  # The older one compiles in half the time.


def prefer_the_quick_emitter():
    """Call it before JAX starts a backend."""
    if _HAS_TWO_EMITTERS:
        os.environ["XLA_FLAGS"] = (
            f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
        )


@contextlib.contextmanager
def optimising(enabled):
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not enabled)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def compile_as_for_a_user(lowered):
    with optimising(True):
        return lowered.compile({"xla_cpu_use_fusion_emitters": True} if _HAS_TWO_EMITTERS else None)


def in_float64(function, *arrays):
    """A reference's results. It runs on the CPU, where it compiles several times faster."""

    def widened(x):
        return np.asarray(x, np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), optimising(False):
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(widened, arrays)))
