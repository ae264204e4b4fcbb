"""Checks the public functions' arguments, and puts them in the form that the kernels take."""

import contextlib
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._backends.axes import row_shape, without
from jax_softmax._backends.call import Options, Setting
from jax_softmax._backends.choice import (
    KERNEL_DTYPES,
    arithmetic_dtype,
    avoids_gathers,
    forced_schedule,
    in_place,
)

Axis = int | Sequence[int] | None
AxisName = Hashable | None

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
INDEX_LIMIT = 2**31 - 1  # Lengths and labels are int32 in the kernels.

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, bool, int, float, complex)

# These run on every eager call, outside `jit`.


def as_array(name: str, value: Any) -> Any:
    """Refuses what `jit` would take for a pytree."""
    if isinstance(value, _ARRAY_TYPES):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(f"{name} must be an array or a scalar, not {type(value).__name__}")


def optional_array(name: str, value: Any) -> Any:
    return None if value is None else as_array(name, value)


def as_indices(name: str, value: Any) -> Any:
    """Saturates wide integers from the host, which JAX would wrap around."""
    if type(value) is int:
        return np.int32(min(max(value, -INDEX_LIMIT - 1), INDEX_LIMIT))
    is_wide = isinstance(value, np.ndarray | np.generic) and value.dtype in (np.int64, np.uint64)
    if is_wide and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        lowest = 0 if value.dtype == np.uint64 else -INDEX_LIMIT - 1
        return np.clip(value, lowest, INDEX_LIMIT).astype(np.int32)
    return as_array(name, value)


def static_axis(axis: Axis) -> tuple[int, ...] | None:
    if type(axis) is int:
        return (axis,)
    if axis is None:
        return None
    numbers: Any = axis if np.iterable(axis) else (axis,)
    return tuple(static_integer("axis", number) for number in numbers)


def static_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer known at trace time, not {value!r}") from None


def static_number(name: str, value: Any) -> float:
    if not (isinstance(value, jax.core.Tracer | str) or np.ndim(value) or np.iscomplexobj(value)):
        with contextlib.suppress(TypeError):
            return float(value)
    raise TypeError(f"{name} must be a real number known at trace time, not {value!r}")


def static_axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def check_block_size(block_size: int | None) -> int:
    """0 stands for None."""
    if block_size is None:
        return 0
    if not isinstance(block_size, int | np.integer) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be a power of two from 32 to 1024, not {block_size!r}")
    return int(block_size)


def check_softcap(softcap: float | None) -> float:
    """0 stands for None."""
    if softcap is None:
        return 0.0
    # Both the cap and its inverse must be normal float32 numbers.
    if not 2.0**-126 <= static_number("softcap", softcap) <= 2.0**126:
        raise ValueError(f"softcap must be positive and finite in float32, not {softcap!r}")
    return float(softcap)


def check_causal(causal: Any) -> bool:
    if not isinstance(causal, int | np.bool_ | None):
        raise TypeError(
            f"causal must be True or False, not {type(causal).__name__}. Pass a mask as `where`."
        )
    return bool(causal)


def check_fill(fill: Any) -> float | None:
    if fill is None:
        return None
    if not static_number("fill", fill) <= float(np.finfo(np.float32).max):
        raise ValueError(f"fill must be -inf or a number that is finite in float32, not {fill!r}")
    return float(fill)


def check_window(window: Any) -> tuple[int, int] | None:
    if window is None:
        return None
    sides = tuple(window) if np.iterable(window) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"window must be one integer or a pair (left, right), not {window!r}")
    left, right = (static_integer("window", side) for side in sides)
    if min(left, right) < 0:
        raise ValueError(f"window cannot be negative, and is {window!r}")
    return min(left, INDEX_LIMIT), min(right, INDEX_LIMIT - 1)


def check_dtype(dtype: Any) -> jnp.dtype | None:
    if dtype is None:
        return None
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type, not {jnp.dtype(dtype)}")
    return jax.dtypes.canonicalize_dtype(dtype)


# These are traced.


def as_inexact(x: Any) -> jax.Array:
    """Promotes integers as jax.nn does."""
    x = jnp.asarray(x)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"the input must hold numbers, not {x.dtype}")
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(x.dtype)  # No longer weakly typed.
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def as_mask(where: Any) -> jax.Array:
    where = jnp.asarray(where)
    if where.dtype != jnp.bool_:
        raise ValueError(f"where must be a boolean array, not {where.dtype}")
    return where


def as_integers(name: str, value: Any) -> jax.Array:
    value = jnp.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {value.dtype}")
    return value


def clamp_to_int32(indices: jax.Array, lowest: int = -1) -> jax.Array:
    """Every index below 0 becomes -1, so that subtracting a shard's offset cannot wrap around."""
    limits = jnp.iinfo(indices.dtype)
    low, high = (
        np.array(n, indices.dtype) for n in (max(limits.min, lowest), min(limits.max, INDEX_LIMIT))
    )
    return jnp.clip(indices, low, high).astype(jnp.int32)


def check_indexable(name: str, size: Any) -> None:
    if not jax.export.is_symbolic_dim(size) and size > INDEX_LIMIT:
        raise ValueError(f"{name} can address at most 2**31 - 1 entries of an axis, not {size}")


def canonical_axes(axis: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    for number in axis:
        if not -rank <= number < rank:
            raise ValueError(f"axis {number} is out of bounds for an array of dimension {rank}")
    axes = tuple(number % rank for number in axis)
    if len(set(axes)) < len(axes):
        raise ValueError(f"duplicate value in axis: {axis}")
    return axes


def setting(
    backend: str,
    axes: tuple[int, ...],
    axis_names: tuple[Hashable, ...],
    softcap: float,
    *dtypes: jnp.dtype,
) -> Setting:
    return Setting(
        backend=backend,
        axes=axes,
        axis_names=axis_names,
        dtypes=dtypes,
        softcap=softcap,
        schedule=forced_schedule.value,
        in_place=in_place.value,
        avoids_gathers=avoids_gathers.value,
    )


def row_options(
    x: Any, where: Any = None, scale: Any = None, bias: Any = None
) -> tuple[jax.Array, Options]:
    """Gives the input and its options one rank. Only the input is ever expanded."""
    x = as_inexact(x)
    given = {"scale": scale, "bias": bias}
    operands = {name: as_weight(name, w, x.dtype) for name, w in given.items() if w is not None}
    if where is not None:
        operands["where"] = as_mask(where)
    x = broadcast_against(x, **operands)
    return x, Options(**{name: with_rank(operand, x.ndim) for name, operand in operands.items()})


def broadcast_against(x: jax.Array, **operands: jax.Array) -> jax.Array:
    shape = x.shape
    for name, operand in operands.items():
        if (joint := joint_shape(shape, operand.shape)) is None:
            raise ValueError(
                f"{name} of shape {operand.shape} does not broadcast against the input's {shape}"
            )
        shape = joint
    return x if x.shape == shape else jnp.broadcast_to(x, shape)


def per_row(name: str, array: jax.Array, shape: tuple[int, ...], axes: Sequence[int]) -> jax.Array:
    """Lines up an array that has one entry a row with an input of `shape`."""
    rows = without(shape, axes)
    if joint_shape(rows, array.shape) != rows:
        raise ValueError(
            f"{name} of shape {array.shape} does not broadcast to {rows}, "
            "the input's shape without the reduced axis"
        )
    return jnp.expand_dims(with_rank(array, len(rows)), axes)


def has_one_a_row(
    name: str, given: tuple[int, ...], shape: tuple[int, ...], axes: Sequence[int]
) -> bool:
    """Whether an array of the `given` shape lacks the `axes` of an input, and fits its rows.

    If it also broadcasts against the input, and would mean something else there, that is an error.
    """
    rows = without(shape, axes)
    if joint_shape(rows, given) != rows:
        return False
    padded = iter((1,) * (len(rows) - len(given)) + given)
    by_rows = tuple(1 if axis in axes else next(padded) for axis in range(len(shape)))
    broadcast = (1,) * (len(shape) - len(given)) + given
    if by_rows != broadcast and joint_shape(shape, given) == shape:
        raise ValueError(
            f"{name} of shape {given} is ambiguous for an input of shape {shape}. Give it the "
            f"input's rank: {name}.reshape{by_rows} lines it up with the rows, and "
            f"{name}.reshape{broadcast} with the input's last axes."
        )
    return True


def row_setting(
    name: str, array: jax.Array, shape: tuple[int, ...], axes: Sequence[int]
) -> jax.Array:
    """Like `per_row`, for an array that may also have the `axes`, with size 1."""
    rows = row_shape(shape, axes)
    fits_as_it_is = joint_shape(rows, array.shape) == rows
    # Against `rows`, since a setting never runs along the classes.
    if has_one_a_row(name, array.shape, rows, axes) or not fits_as_it_is:
        return per_row(name, array, shape, axes)
    return with_rank(array, len(shape))


def local_indices(
    name: str, indices: jax.Array, width: int, axis_names: tuple[Hashable, ...]
) -> jax.Array:
    """Turns positions in the whole row into int32 positions in this device's `width` entries."""
    check_indexable(name, width * math.prod(map(jax.lax.axis_size, axis_names)))
    if not axis_names and indices.dtype == jnp.int32:
        return indices  # Any value is safe, and a clamp would be a GPU kernel of its own.
    indices = clamp_to_int32(indices)
    return indices - jax.lax.axis_index(axis_names) * width if axis_names else indices


def joint_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return jnp.broadcast_shapes(a, b)
    except (ValueError, TypeError):  # The latter for symbolic shapes.
        return None


def with_rank(array: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(array, tuple(range(rank - array.ndim)))


def as_weight(name: str, weight: Any, input_dtype: jnp.dtype) -> jax.Array:
    weight = jnp.asarray(weight)
    if name == "bias" and weight.dtype == jnp.bool_:
        raise TypeError("bias is added to the logits, and this one is boolean. Pass it as `where`.")
    if jnp.iscomplexobj(weight) and not jnp.issubdtype(input_dtype, jnp.complexfloating):
        raise TypeError(f"{name} is {weight.dtype}, and the input is real")
    is_stored = weight.dtype in KERNEL_DTYPES and input_dtype in KERNEL_DTYPES
    return weight.astype(weight.dtype if is_stored else arithmetic_dtype(input_dtype))
