"""How much XLA optimises for the CPU. Most tests take far longer to compile than to run.

So most programs get XLA's own passes, but not LLVM's. Those can change a rounding, as by fusing a
product into a sum, so tests of rounding are marked `optimised` and compile as for a user.
"""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np

_IS_QUICK = "jax_disable_most_optimizations"
_HAS_TWO_EMITTERS = jax.__version_info__ < (0, 11)  # The older one compiles in half the time.


def prefer_the_quick_emitter():
    """Call it before JAX starts a backend."""
    if _HAS_TWO_EMITTERS:
        os.environ["XLA_FLAGS"] = (
            f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
        )


@contextlib.contextmanager
def optimising(enabled):
    before = jax.config.read(_IS_QUICK)
    jax.config.update(_IS_QUICK, not enabled)
    try:
        yield
    finally:
        jax.config.update(_IS_QUICK, before)


def compiled(lowered):
    """With the optimiser on, this also restores the default emitter."""
    restores = _HAS_TWO_EMITTERS and not jax.config.read(_IS_QUICK)
    return lowered.compile({"xla_cpu_use_fusion_emitters": True} if restores else None)


def in_float64(function, *arrays):
    """A reference's results. It runs on the CPU, where it compiles several times faster."""

    def widened(x):
        return np.asarray(x, np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), optimising(False):
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(widened, arrays)))
