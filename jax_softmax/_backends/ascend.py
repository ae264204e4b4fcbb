"""The Ascend backend. torch and Triton are imported when a program first needs a kernel."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_softmax.ascend import _tiles
from jax_softmax.ascend._diagnostics import device_name, interpreting, unavailable_reason

__all__ = ["describe", "rows", "unavailable_reason"]


def rows(
    op: str,
    values: jax.Array,
    cotangent: jax.Array | None,
    where: jax.Array | None,
    dtype: DTypeLike,
) -> jax.Array:
    """Applies `op` along the last axis. It has no batching or differentiation rule."""
    from jax_softmax.ascend import _bridge

    # A kernel has one storage type. Mixed ones meet in float32, so the result is rounded once.
    stored = jnp.dtype(dtype)
    if any(x is not None and x.dtype != stored for x in (values, cotangent)):
        stored = jnp.dtype(jnp.float32)
    cotangent = None if cotangent is None else cotangent.astype(stored)
    return _bridge.run(_tiles.Op[op.upper()], values.astype(stored), cotangent, where).astype(dtype)


def describe(op: str, shape: tuple[int, ...], dtype: DTypeLike, masked: bool) -> tuple[str, str]:
    """The schedule's name and the reason for it. Every op and dtype has the same tiles."""
    width = shape[-1]
    place = "in Triton's interpreter" if interpreting() else f"on {device_name()}"
    if _tiles.fits_fused(width, masked):
        tile = _tiles.fused_tile(width, masked)
        return (
            "fused",
            f"A {tile.rows} x {tile.columns} tile fits the Unified Buffer; runs {place}.",
        )
    limit = _tiles.largest_block(masked)
    return "chunked", f"A row exceeds the largest tile's {limit} entries; runs {place}."
