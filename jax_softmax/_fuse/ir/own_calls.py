"""Spells our own drop-in calls in jax.nn, so that they are matched and decided like any other."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_softmax._api.logsumexp import _logsumexp
from jax_softmax._api.softmax import _normalise
from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir import releases
from jax_softmax._fuse.ir.releases import body, function_name
from jax_softmax._primitive.kernel import kernel_p
from jax_softmax._primitive.rows import RowKernel


def is_logsumexp(jaxpr: Any) -> bool:
    return function_name(jaxpr) == _logsumexp.__name__


def spelled_out(jaxpr: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """Its jaxpr, if it has no option but `where` and `dtype`, and names no backend."""
    is_softmax = function_name(jaxpr) == _normalise.__name__
    steps = list(_equations(body(jaxpr))) if is_softmax or is_logsumexp(jaxpr) else []
    equations = [step for step in steps if step.primitive is kernel_p]
    if len(equations) != 1 or len(outputs) != 1 or inputs[0].dtype not in KERNEL_DTYPES:
        return None
    kernel, operands = equations[0].params["kernel"], equations[0].params["names"]
    if not isinstance(kernel, RowKernel) or operands != ("logits", "where")[: len(inputs)]:
        return None
    call, (result,) = kernel.call, outputs
    is_chosen = call.backend != "auto" or call.block_size or call.schedule
    if is_chosen or call.softcap or call.axis_names or result.dtype not in KERNEL_DTYPES:
        return None
    is_broadcast = equations[0].invars[0].aval.shape != inputs[0].shape
    if is_broadcast or any(mask.dtype != bool for mask in inputs[1:]):
        return None
    # Along some axes `causal`, `window` and `lengths` reach the kernel as part of `where`.
    if any(step.primitive.name == "iota" for step in steps):
        return None

    def in_jax(x: jax.Array, where: jax.Array | None = None) -> jax.Array:
        x = x.astype(jnp.float32)
        if is_softmax:
            return getattr(jax.nn, call.op.name)(x, call.axes, where).astype(result.dtype)
        sums = jax.nn.logsumexp(x, call.axes, keepdims=result.ndim == x.ndim, where=where)
        return sums.astype(result.dtype)

    return jax.make_jaxpr(in_jax)(*inputs)


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for equation in jaxpr.eqns:
        for jaxprs in releases.bodies(equation).values():
            for inner in jaxprs:
                yield from _equations(body(inner))
