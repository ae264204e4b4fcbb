"""Hooks for this project's own tests."""

from contextlib import AbstractContextManager

from jax_softmax._backends.attention.settings import Forced
from jax_softmax._backends.choice import forced_attention, forced_schedule
from jax_softmax._backends.extension import native


def force_schedule(name: str) -> AbstractContextManager[None]:
    """Calls traced in this context run the CUDA schedule `name`, forward and backward, or fail.

    "without_clusters" plans as for a GPU that has none.
    """
    known = (*native.cuda_schedules, "without_clusters")
    if name not in known:
        raise ValueError(f"the schedule must be one of {', '.join(known)}, not {name!r}")
    return forced_schedule(name)


def force_attention(*, portable: bool = False, pieces: int = 0) -> AbstractContextManager[None]:
    """Attention traced in this context takes the portable products, or that many pieces."""
    return forced_attention(Forced(portable, pieces))
