"""Decides which backend runs a call. The lowering and `explain` both ask here."""

import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._backends import ascend, extension
from jax_softmax._backends.attention.settings import Forced

BACKENDS = ("auto", "cuda", "cpu", "ascend", "xla")
ENVIRONMENT_VARIABLE = "JAX_SOFTMAX_BACKEND"
NATIVE_PLATFORMS = ("cpu", "cuda")
KERNEL_DTYPES = tuple(map(jnp.dtype, ("float32", "float16", "bfloat16")))

# For tests. As user contexts they are part of the key of every JAX cache.
forced_schedule = jax.make_user_context("")
forced_attention = jax.make_user_context(Forced())
# Calls traced under it write their gradient over the cotangent, or a loss's over its logits. XLA
# copies that input first if it is still needed, so only a caller that sees the program can tell.
in_place = jax.make_user_context(False)
# Calls traced under it run in XLA if the program has an Auto mesh that could gather their rows.
avoids_gathers = jax.make_user_context(False)


class Choice(NamedTuple):
    backend: str
    reason: str
    is_degraded: bool = False  # A kernel exists for the call, and cannot run on this machine.


def arithmetic_dtype(*dtypes: Any) -> jnp.dtype:
    """float32, unless one of `dtypes` is wider or complex."""
    wide = [d for d in map(jnp.dtype, dtypes) if jnp.issubdtype(d, jnp.inexact) and d.itemsize > 4]
    return np.result_type(np.float32, *wide)


def requested_backend(backend: str | None, function: str, *, has_ascend_kernel: bool) -> str:
    """Resolves the `backend` argument. Call it outside `jit`, whose cache ignores the variable."""
    name = (os.environ.get(ENVIRONMENT_VARIABLE) or "auto") if backend is None else backend
    if name not in BACKENDS:
        source = ENVIRONMENT_VARIABLE if backend is None else "backend"
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, not {name!r}")
    if name != "ascend" or has_ascend_kernel:
        return name
    if backend is None:
        return "auto"
    raise NotImplementedError(
        f'{function} has no Ascend kernel. Use backend="auto", or choose Ascend with '
        f'{ENVIRONMENT_VARIABLE}=ascend, which runs such calls as "auto".'
    )


def choose(requested: str, platform: str, dtypes: Iterable[jnp.dtype]) -> Choice:
    """What runs arrays of `dtypes` in a program for `platform`. Only "auto" ever falls back."""
    if requested == "xla":
        return Choice("xla", "It was asked for.")
    lacking = [d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and d not in KERNEL_DTYPES]
    if requested == "auto":
        if lacking:
            return Choice("xla", f"There is no kernel for {lacking[0]}.")
        if platform not in NATIVE_PLATFORMS:
            return Choice("xla", f"There are no kernels for the {platform} platform.")
        if obstacle := _obstacle(platform, platform):
            return Choice("xla", f"The {platform} kernels cannot run. {obstacle}", is_degraded=True)
        return Choice(platform, f"The program is for the {platform} platform.")
    if obstacle := _obstacle(requested, platform):
        raise RuntimeError(f'backend="{requested}" cannot run. {obstacle}')
    if lacking:
        raise TypeError(
            f'backend="{requested}" has kernels for float32, float16 and bfloat16, and none for '
            f'{lacking[0]}. Cast the input, or use backend="auto".'
        )
    return Choice(requested, "It was asked for.")


def unavailable_reason(backend: str) -> str | None:
    """The cause and the cure when `backend` cannot run on this machine."""
    if backend == "ascend":
        return ascend.unavailable_reason()
    if backend not in NATIVE_PLATFORMS:
        return None
    if reason := extension.unavailable_reason(backend):
        return reason
    if has_devices(backend):
        return None
    install = "Run `pip install 'jax[cuda13]'`, and check" if backend == "cuda" else "Check"
    return f"JAX has no {backend} device. {install} that JAX_PLATFORMS does not leave it out."


def has_devices(platform: str) -> bool:
    try:
        return bool(jax.devices(platform))
    except RuntimeError:
        return False


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(f"jax_softmax is using plain XLA. {reason}", RuntimeWarning, stacklevel=2)


def _obstacle(backend: str, platform: str) -> str | None:
    if backend == "ascend" and platform in NATIVE_PLATFORMS:
        return unavailable_reason(backend)
    if backend != platform:
        return unavailable_reason(backend) or (
            f"The program is for the {platform} platform. Put the arrays on another device with "
            'jax.device_put, or use backend="auto".'
        )
    # A program for a platform that this machine lacks will run elsewhere.
    return unavailable_reason(backend) if has_devices(platform) else None
