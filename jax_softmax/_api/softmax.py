"""softmax and log_softmax."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.arguments import Axis, AxisName
from jax_softmax._api.masks import Masks
from jax_softmax._backends.choice import arithmetic_dtype, requested_backend
from jax_softmax._ops.log_softmax import LogSoftmaxFunction
from jax_softmax._ops.softmax import SoftmaxFunction


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    window: int | tuple[int, int] | None = None,
    query_offset: ArrayLike | None = None,
    fill: float | None = None,
    sink: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
    block_size: int | None = None,
) -> jax.Array:
    """`jax.nn.softmax`, with the steps that usually surround it done in the same kernel.

    The logits are `softcap * tanh(x * scale / softcap) + bias`. Masked entries give 0 and have
    gradient 0, whatever they hold.

    Args:
      x: The input. Integers are promoted to floats.
      axis: The axis or axes to normalise over. None means all.
      where: A boolean mask that broadcasts against `x`. False leaves an entry out.
      scale: A differentiable factor that broadcasts against `x`.
      softcap: A positive number, known at trace time.
      bias: A differentiable term that broadcasts against `x`.
      causal: Keeps `column <= position` over the last two axes.
      lengths: Integers that broadcast to `x` without `axis`. Each row keeps that many entries.
      window: `(left, right)`, or one number for both. Keeps
        `position - left <= column <= position + right` over the last two axes.
      query_offset: Row `i` is at `position = i + query_offset`. Integers that broadcast to `x`
        without its last two axes. A decode step passes the cache's length. `causal` and `window`
        need it if there are fewer queries than keys, and otherwise it defaults to 0.
      fill: The logit that masked entries take, in place of being left out. A number or -inf.
      sink: One more logit for each row, which joins the normaliser and has no output. It broadcasts
        to `x` without `axis`, and is differentiable.
      dtype: The result's. The default is that of `x`.
      axis_name: Inside `shard_map`, the mesh axis or axes along which the rows continue.
      backend: "auto", "cuda", "cpu", "ascend" or "xla". None reads JAX_SOFTMAX_BACKEND.
      block_size: A power of two from 32 to 1024 forces CUDA's plain online kernel, with that many
        threads a row.
    """
    static = _static(
        "softmax", axis, softcap, causal, window, fill, dtype, axis_name, backend, block_size
    )
    static = static._replace(has_offset=query_offset is not None)
    return _normalise(static, *_arrays(x, where, scale, bias, lengths, query_offset, sink))


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    window: int | tuple[int, int] | None = None,
    query_offset: ArrayLike | None = None,
    fill: float | None = None,
    sink: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    backend: str | None = None,
    block_size: int | None = None,
) -> jax.Array:
    """`jax.nn.log_softmax`, with the arguments of `softmax`. Masked entries give -inf."""
    static = _static(
        "log_softmax", axis, softcap, causal, window, fill, dtype, axis_name, backend, block_size
    )
    static = static._replace(has_offset=query_offset is not None)
    return _normalise(static, *_arrays(x, where, scale, bias, lengths, query_offset, sink))


class _Static(NamedTuple):
    function: str
    axis: tuple[int, ...] | None
    softcap: float
    causal: bool
    window: tuple[int, int] | None
    fill: float | None
    dtype: jnp.dtype | None
    axis_names: tuple[Hashable, ...]
    backend: str
    block_size: int
    has_offset: bool = False  # A plain 0 is given, and yet is no operand.


def _static(
    function: str,
    axis: Axis,
    softcap: float | None,
    causal: bool,
    window: int | tuple[int, int] | None,
    fill: float | None,
    dtype: DTypeLike | None,
    axis_name: AxisName,
    backend: str | None,
    block_size: int | None,
) -> _Static:
    is_local = axis_name is None
    call = function if is_local else f"{function} with axis_name"
    return _Static(
        function,
        arguments.static_axis(axis),
        arguments.check_softcap(softcap),
        arguments.check_causal(causal),
        arguments.check_window(window),
        arguments.check_fill(fill),
        arguments.check_dtype(dtype),
        arguments.static_axis_names(axis_name),
        requested_backend(backend, call, has_ascend_kernel=is_local),
        arguments.check_block_size(block_size),
    )


def _arrays(
    x: Any, where: Any, scale: Any, bias: Any, lengths: Any, query_offset: Any, sink: Any
) -> tuple[Any, ...]:
    has_no_offset = query_offset is None or (type(query_offset) is int and query_offset == 0)
    return (
        arguments.as_array("x", x),
        arguments.optional_array("where", where),
        arguments.optional_array("scale", scale),
        arguments.optional_array("bias", bias),
        None if lengths is None else arguments.as_indices("lengths", lengths),
        None if has_no_offset else arguments.as_indices("query_offset", query_offset),
        arguments.optional_array("sink", sink),
    )


@typed.jit
def _normalise(
    static: _Static, x: Any, where: Any, scale: Any, bias: Any, lengths: Any, offset: Any, sink: Any
) -> jax.Array:
    x, options = arguments.row_options(x, where, scale, bias)
    axes = arguments.canonical_axes(static.axis, x.ndim)
    dtype = x.dtype if static.dtype is None else static.dtype
    wide = arithmetic_dtype(x.dtype, dtype)

    masks = Masks(x.shape, axes, static.axis_names)
    if not static.has_offset:
        masks.check_without_offset(static.causal, static.window)
    options = masks.with_lengths(options, lengths)
    options = masks.with_band(options, static.causal, static.window, offset)
    options = masks.with_fill(options, static.fill, wide)
    if sink is not None:
        sink = arguments.as_weight("sink", sink, x.dtype).astype(wide)
        sink = arguments.per_row("sink", sink, x.shape, axes)

    setting = arguments.setting(static.backend, axes, static.axis_names, static.softcap, dtype)
    setting = setting.but(block_size=static.block_size)
    function = SoftmaxFunction if static.function == "softmax" else LogSoftmaxFunction
    return function(setting=setting, options=options, logits=x, sink=sink)()
