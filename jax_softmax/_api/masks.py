"""Turns `lengths`, `causal`, `window` and `fill` into the operands that the kernels know."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._api import arguments
from jax_softmax._api.arguments import INDEX_LIMIT
from jax_softmax._backends.call import Options
from jax_softmax._ops.operands import both


class Masks(NamedTuple):
    """For an input of this `shape`. Each method adds to the options."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    axis_names: tuple[Hashable, ...]

    def with_lengths(self, options: Options, lengths: Any) -> Options:
        if lengths is None:
            return options
        lengths = arguments.as_integers("lengths", lengths)
        lengths = arguments.per_row("lengths", lengths, self.shape, self.axes)
        return self._keeping(options, "lengths", self.axes, None, lengths)

    def check_without_offset(self, causal: bool, window: tuple[int, int] | None) -> None:
        """Fewer queries than keys may be the first ones or, as in a decode step, the last."""
        if len(self.shape) < 2 or not (causal or window is not None):
            return
        queries = self.shape[-2]
        keys = self.shape[-1] * math.prod(map(jax.lax.axis_size, self.axis_names))
        if jax.core.min_dim(queries, keys) != keys:  # `<` fails on symbolic sizes.
            raise ValueError(
                f"{'causal' if causal else 'window'} needs query_offset, the position of the first "
                f"query, when there may be fewer queries ({queries}) than keys ({keys}). A decode "
                "step passes the cache's length, and 0 lines the first query up with the first key."
            )

    def with_band(
        self, options: Options, causal: bool, window: tuple[int, int] | None, query_offset: Any
    ) -> Options:
        """As starts and lengths, since a kernel does not know which queries its shard holds."""
        if not causal and window is None and query_offset is None:
            return options
        option = "causal" if causal else "query_offset" if window is None else "window"
        positions, keys = self._positions(option, query_offset), (len(self.shape) - 1,)
        if not causal and window is None:
            return options
        if self.axis_names and self.axes != keys:
            raise ValueError(f"{option} with axis_name needs axis=-1")
        starts = None if window is None else jnp.maximum(positions, window[0]) - window[0]
        right = 0 if causal or window is None else window[1]
        return self._keeping(options, option, keys, starts, _saturated_sum(positions, right + 1))

    def with_fill(self, options: Options, fill: float | None, dtype: jnp.dtype) -> Options:
        if fill is None or (options.where is None and options.lengths is None):
            return options
        with np.errstate(over="ignore"):
            value = np.full((1,) * len(self.shape), fill).astype(dtype)
        return options._replace(fill=jnp.asarray(value))

    def _positions(self, option: str, query_offset: Any) -> jax.Array:
        shape = self.shape
        if len(shape) < 2:
            raise ValueError(f"{option} needs an input with two axes or more, not shape {shape}")
        arguments.check_indexable(option, shape[-2])
        rows = arguments.with_rank(jnp.arange(shape[-2], dtype=jnp.int32)[:, None], len(shape))
        if query_offset is None:
            return rows
        offset = arguments.as_integers("query_offset", query_offset)
        if arguments.joint_shape(shape[:-2], offset.shape) != shape[:-2]:
            raise ValueError(
                f"query_offset of shape {offset.shape} does not broadcast to {shape[:-2]}, "
                "the input's shape without its last two axes"
            )
        offset = arguments.clamp_to_int32(offset, lowest=-INDEX_LIMIT - 1)
        return _saturated_sum(arguments.with_rank(offset[..., None, None], len(shape)), rows)

    def _keeping(
        self,
        options: Options,
        option: str,
        along: tuple[int, ...],
        starts: jax.Array | None,
        lengths: jax.Array,
    ) -> Options:
        """Keeps the entries from `starts` up to `lengths` along some axes, in row-major order."""
        shape = [size if axis in along else 1 for axis, size in enumerate(self.shape)]
        width = math.prod(shape)
        lengths = arguments.local_indices(option, lengths, width, self.axis_names)
        if starts is not None:
            starts = arguments.local_indices(option, starts, width, self.axis_names)
        if along == self.axes and len(along) == 1:
            if options.lengths is not None:
                lengths = jnp.minimum(options.lengths, lengths)
            return options._replace(starts=starts, lengths=lengths)
        columns = jnp.arange(width, dtype=jnp.int32).reshape(shape)
        keep = both(columns < lengths, None if starts is None else columns >= starts)
        return options._replace(where=both(keep, options.where))


def _saturated_sum(number: jax.Array, step: jax.Array | int) -> jax.Array:
    """For a `step` of 0 or more."""
    return jnp.minimum(number, INDEX_LIMIT - step) + step
