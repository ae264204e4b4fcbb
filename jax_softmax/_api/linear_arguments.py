"""Checks what linear_cross_entropy and linear_log_prob have in common."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_softmax._api import arguments
from jax_softmax._api.arguments import AxisName
from jax_softmax._backends.choice import requested_backend
from jax_softmax._backends.mesh import Arrays


def head_fields(
    function: str,
    softcap: float | None,
    chunk_size: int | None,
    precision: jax.lax.PrecisionLike,
    axis_name: AxisName,
    backend: str | None,
) -> dict[str, Any]:
    if chunk_size is not None:
        chunk_size = arguments.static_integer("chunk_size", chunk_size)
        if chunk_size < 1:
            raise ValueError(f"chunk_size counts tokens, and must be at least 1, not {chunk_size}")
    if precision is None:  # The products are traced during lowering, when a context may have ended.
        precision = jax.default_matmul_precision.value
    return {
        "softcap": arguments.check_softcap(softcap) or None,
        "chunk_size": chunk_size,
        "precision": tuple(precision) if isinstance(precision, list) else precision,
        "axis_names": arguments.static_axis_names(axis_name),
        "backend": requested_backend(backend, function, has_ascend_kernel=False),
    }


def given_arrays(kernel: Any, **optional: Any) -> dict[str, Any]:
    """It runs outside `jit`."""
    given = {"kernel": kernel} | {name: x for name, x in optional.items() if x is not None}
    return {name: arguments.as_array(name, value) for name, value in given.items()}


def checked_operands(hidden: Any, others: dict[str, Any]) -> Arrays:
    """The kernel gets the product's dtype, and the labels the tokens' whole shape."""
    operands = {name: jnp.asarray(x) for name, x in ({"hidden": hidden} | others).items()}
    for name, array in operands.items():
        if jnp.iscomplexobj(array):
            raise TypeError(f"{name} must be real, not {array.dtype}")
    hidden, kernel = (arguments.as_inexact(operands[name]) for name in ("hidden", "kernel"))
    _check_shapes(hidden.shape, kernel.shape)
    classes = kernel.shape[1]
    if "bias" in operands:
        if (shape := operands["bias"].shape) != (classes,):
            raise ValueError(f"bias must have shape ({classes},), one for each class, not {shape}")
        operands["bias"] = arguments.as_inexact(operands["bias"])
    return operands | {
        "hidden": hidden,
        "kernel": kernel.astype(jnp.result_type(hidden, kernel)),
        "labels": for_each_token(
            hidden, "labels", arguments.as_integers("labels", others["labels"])
        ),
    }


def for_each_token(hidden: jax.Array, name: str, array: jax.Array, *rest: int) -> jax.Array:
    shape = (*hidden.shape[:-1], *rest)
    if arguments.joint_shape(shape, array.shape) != shape:
        raise ValueError(
            f"{name} of shape {array.shape} does not broadcast to {shape}, "
            f"for hidden of shape {hidden.shape}"
        )
    return jnp.broadcast_to(array, shape)


def _check_shapes(hidden: tuple[int, ...], kernel: tuple[int, ...]) -> None:
    if not hidden:
        raise ValueError("hidden must have shape [..., features], and is a scalar")
    features = hidden[-1]
    if len(kernel) != 2 or kernel[0] != features:
        cure = ". Pass its transpose, `.T`" if kernel[1:] == (features,) else ""
        raise ValueError(
            f"kernel must have shape ({features}, classes) for hidden of shape {hidden}, "
            f"not {kernel}{cure}"
        )
    if kernel[1] == 0:
        raise ValueError(f"kernel must have at least one class, and has shape {kernel}")
