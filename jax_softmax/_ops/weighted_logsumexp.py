"""`log(sum(b * exp(a)))` with its sign. It has no kernel."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._backends.call import Options, Setting
from jax_softmax._backends.mesh import shard_together
from jax_softmax._ops.operands import finite_or_zero, only
from jax_softmax._ops.weights import OnLogits
from jax_softmax._primitive.multiplication import chained, multiplied


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Weighted(OnLogits):
    b: Array


def weighted_logsumexp(
    setting: Setting, options: Options, a: Array, b: Array, of_size: bool
) -> tuple[Array, Array]:
    """The logarithm of the sum, or with `of_size` of its absolute value, and the sum's sign."""
    given = _Weighted(setting=setting, options=options, logits=a, b=b)
    terms = _Weighted.of(setting, shard_together(given.arrays))
    b, names = terms.read(terms.b), setting.axis_names
    shift = _shift(only(b != 0, terms.value, -jnp.inf), setting.axes, names).astype(a.dtype)

    # An entry of weight 0 adds 0 whatever it holds, but its weight has a gradient.
    exponent = terms.value - shift
    fits = exponent.real < jnp.log(jnp.finfo(a.dtype).max / 2)
    exponent = only((b != 0) | fits, exponent, -jnp.inf)
    total = jax.lax.psum(terms.sum(multiplied(chained(jnp.exp, exponent), b)), names)
    if not of_size:
        return chained(jnp.log, total) + shift, jnp.sign(total)
    return chained(jnp.log, jnp.abs(total)) + shift.real, jnp.sign(total)


def _shift(values: Array, axes: tuple[int, ...], axis_names: tuple[Hashable, ...]) -> Array:
    peak = jnp.max(jax.lax.stop_gradient(values).real, axes, keepdims=True, initial=-jnp.inf)
    return finite_or_zero(jax.lax.pmax(peak, axis_names))
