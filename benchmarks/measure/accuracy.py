"""Checks a whole result against float64, on the device that holds it."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.work import Work

_FLOAT32_TOLERANCE = 2e-5
_LOG_FORM_SLACK = 2e-6
# One wrong row hardly moves the norm of a large array, so its worst entry is bounded too: by this
# many tolerances of the largest entry.
_WORST_ENTRY_TOLERANCES = 4
# Peers promise no accuracy, so this only shows that they compute the same function.
_PEER_TOLERANCE = 0.25


class Errors(NamedTuple):
    by_norm: Array  # Relative.
    over_tolerance: Array  # The error that jax_softmax promises to bound, over that bound.


def errors(work: Work, backward: bool, result: Any, basis: Any) -> Errors:
    """Trace this in x64 mode. `basis` is the operands, or for "like_stock" stock JAX's result."""
    if callable(work.judged):
        error = jnp.where(work.judged(result, *basis), 0, jnp.inf)
        return Errors(error, error)
    if work.judged == "like_stock":
        # A model's gradients are one vector, since some of them are little but rounding.
        parts = (jax.tree.leaves(r, lambda node: isinstance(node, dict)) for r in (result, basis))
        error = _nan_as_inf(jnp.array(list(itertools.starmap(_distance, zip(*parts, strict=True)))))
        return Errors(error.max(), error.max() / work.tolerance)
    if backward:
        x, *others, cotangent = jax.tree.map(_exact, basis)
        expected = jax.vjp(lambda x: work.stock(x, *others), x)[1](cotangent)
    else:
        expected = work.stock(*jax.tree.map(_exact, basis))
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
    of_each_array = jnp.array([_array_errors(work.judged, *pair) for pair in pairs])
    return Errors(*_nan_as_inf(of_each_array).max(0).astype(jnp.float32))


def require_right(found: Errors, *, is_ours: bool) -> float:
    """Returns the error by norm."""
    by_norm, over_tolerance = map(float, found)
    if is_ours and over_tolerance > 1:
        raise ArithmeticError(f"wrong result: the error is {over_tolerance:.3g} of the tolerance")
    if by_norm > _PEER_TOLERANCE:
        raise ArithmeticError(f"wrong result: the relative error is {by_norm:.3g}")
    return by_norm


def _exact(operand: Array) -> Array:
    return operand.astype(jnp.float64) if jnp.issubdtype(operand.dtype, jnp.floating) else operand


def _distance(actual: Any, expected: Any) -> Array:
    """Relative. Integers are left out, since a rounding may change a token or an index."""
    miss, size = jnp.array([0, jnp.finfo(jnp.float64).tiny])
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(b.dtype, jnp.floating):
            miss, size = miss + ((_exact(a) - b) ** 2).sum(), size + (_exact(b) ** 2).sum()
    return jnp.sqrt(miss / size)


def _array_errors(judged: str | None, actual: Array, expected: Array) -> Errors:
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {actual.shape}, not {expected.shape}")
    is_16_bit = actual.dtype.itemsize == 2
    limits = jnp.finfo(actual.dtype if is_16_bit else jnp.float32)
    # What underflow costs: float32 may flush its subnormals, and float16 has few of them.
    underflow = float(limits.smallest_subnormal if is_16_bit else limits.tiny)
    expected = expected.astype(jnp.float64)
    size, miss = jnp.abs(expected), _nan_as_inf(jnp.abs(actual.astype(jnp.float64) - expected))

    excess = jnp.maximum(miss - underflow, 0)
    by_norm = jnp.sqrt((excess**2).sum() / ((size**2).sum() + underflow**2))
    tolerance = float(limits.eps) if is_16_bit else _FLOAT32_TOLERANCE
    if judged == "by_norm":
        worst_entry = excess.max() / (_WORST_ENTRY_TOLERANCES * size.max() + underflow)
        return Errors(by_norm, jnp.maximum(by_norm, worst_entry) / tolerance)
    allowed = tolerance * (_binade(size) if is_16_bit else size)
    slack = _LOG_FORM_SLACK if judged == "by_log_entry" else 0
    return Errors(by_norm, (miss / (jnp.maximum(allowed, underflow) + slack)).max())


def _nan_as_inf(error: Array) -> Array:
    """XLA's maximum of an array can drop a NaN on a CPU."""
    return jnp.where(jnp.isnan(error), jnp.inf, error)


def _binade(size: Array) -> Array:
    """The largest power of two that is no more than a float64."""
    exponent_bits = jax.lax.bitcast_convert_type(size, jnp.int64) & (0x7FF << 52)
    return jax.lax.bitcast_convert_type(exponent_bits, jnp.float64)
