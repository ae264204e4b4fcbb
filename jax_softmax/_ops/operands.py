"""The typed operands of an op or a function, and the logits that its options make of them."""

import dataclasses
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_softmax._backends.call import Options, Setting
from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._backends.mesh import Arrays, shard_together

NO_OPTIONS = Options()
_NEARLY_LINEAR = 2.0**-14  # Below it, two terms of tanh's series are exact in float64.


class Logits(NamedTuple):
    """An input after the scale, the cap and the bias, and before the masks."""

    value: Array
    scaled: Array  # Before the cap.
    input: Array


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Operands:
    """Each further field of a subclass is an array, or None for one that is absent.

    Inputs are read so that what a masked entry holds reaches no value and no derivative.
    """

    setting: Setting
    options: Options = NO_OPTIONS
    # False for a row whose results nobody uses. Kernels ignore it, and definitions mask that row.
    is_counted: Array | None = None

    @classmethod
    def of(cls, setting: Setting, arrays: Arrays) -> Self:
        """The inverse of `arrays`. Any other name gives a property its value."""
        options = Options(*map(arrays.get, Options._fields))
        operands = object.__new__(cls)
        own = {name: array for name, array in arrays.items() if name not in Options._fields}
        vars(operands).update(own, setting=setting, options=options)
        return operands

    @property
    def arrays(self) -> Arrays:
        """The operands that are present, by name. The first has the full shape."""
        inherited = [field.name for field in dataclasses.fields(Operands)]
        own = [field.name for field in dataclasses.fields(self) if field.name not in inherited]
        named = {name: getattr(self, name) for name in (*own, "is_counted")}
        return {
            n: array for n, array in (named | self.options._asdict()).items() if array is not None
        }

    @property
    def first(self) -> Array:
        return next(iter(self.arrays.values()))

    @cached_property
    def dtype(self) -> jnp.dtype:
        """Of the arithmetic."""
        return arithmetic_dtype(*self.setting.dtypes, *(a.dtype for a in self.arrays.values()))

    def sum(self, entries: Array) -> Array:
        return jnp.sum(entries, self.setting.axes, keepdims=True)

    @cached_property
    def columns(self) -> Array:
        (axis,) = self.setting.axes
        shape = [size if at == axis else 1 for at, size in enumerate(self.first.shape)]
        columns = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
        # Where no mesh is set, JAX cannot transpose an implicit change of sharding.
        return shard_together({"first": self.first, "columns": columns})["columns"]

    @cached_property
    def in_range(self) -> Array | None:
        """Between the row's start and its length. Here and below, None stands for all True."""
        starts, lengths = self.options.starts, self.options.lengths
        after = None if starts is None else self.columns >= starts
        before = None if lengths is None else self.columns < lengths
        return both(both(after, before), self.is_counted)

    @cached_property
    def keep(self) -> Array | None:
        return both(self.in_range, self.options.where)

    @cached_property
    def counts(self) -> Array | None:
        """Kept, or taking the row's fill."""
        fill = self.options.fill
        return self.keep if self.keep is None or fill is None else self.keep | (fill != jnp.inf)

    @property
    def readable(self) -> Array | None:
        return self.keep

    def read(self, array: Array) -> Array:
        return only(self.readable, array.astype(self.dtype))

    def through_options(self, array: Array) -> Logits:
        scaled = x = self.read(array)
        if self.options.scale is not None:
            scaled = times(x, self.read(self.options.scale))
        value = capped(scaled, self.setting.softcap) if self.setting.softcap else scaled
        if self.options.bias is not None:
            value += self.read(self.options.bias)
        if value is not x:
            # The select stops the compiler from fusing the product into the subtraction of the
            # maximum, where it would skip the rounding that the maximum itself had.
            value = jnp.where(jnp.isnan(value), jnp.nan, value)
        return Logits(value, scaled, x)

    def masked(self, logits: Logits) -> Array:
        """With the row's fill, or else -inf, at masked entries."""
        fill = self.options.fill
        if fill is None:
            return only(self.keep, logits.value, -jnp.inf)
        stand_in = jnp.where(fill == jnp.inf, -jnp.inf, jax.lax.stop_gradient(fill))
        return only(self.keep, logits.value, stand_in.astype(self.dtype))

    def to_input(self, gradient: Array, logits: Logits | None) -> Array:
        """From a logit's gradient to its input's. Only a softcap needs the logits."""
        if logits is not None and self.setting.softcap:
            gradient *= _cap_slope(logits.scaled, self.setting.softcap)
        scale = self.options.scale
        return gradient if scale is None else gradient * self.read(scale)

    def lever(self, logits: Logits) -> Array:
        """A logit's slope with respect to the scale. An infinite input has none."""
        lever = finite_or_zero(logits.input)
        softcap = self.setting.softcap
        return lever * _cap_slope(logits.scaled, softcap) if softcap else lever


def both(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a & b


def only(condition: Array | None, entries: Array, otherwise: Array | float | bool = 0) -> Array:
    return entries if condition is None else jnp.where(condition, entries, otherwise)


def finite_or_zero(entries: Array) -> Array:
    return jnp.where(jnp.isfinite(entries), entries, 0)


def one_or_nan(is_valid: Array, dtype: jnp.dtype) -> Array:
    """Chosen by its bits: a float constant would trip debug_nans, and XLA folds 0 / 0 away."""
    one, nan = np.array([1, np.nan], np.float32).view(np.int32)
    return jax.lax.bitcast_convert_type(jnp.where(is_valid, one, nan), jnp.float32).astype(dtype)


def times(entries: Array, factor: Array | None) -> Array:
    """A product in which an infinite entry adds nothing to the factor's derivative."""
    if factor is None:
        return entries
    factor = factor.astype(entries.dtype)
    special = entries * jax.lax.stop_gradient(factor)
    return jnp.where(jnp.isfinite(entries), finite_or_zero(entries) * factor, special)


def capped(x: Array, cap: float) -> Array:
    """Under a huge cap, `x / cap` underflows. The series corrects `x` instead."""
    is_small = jnp.abs(x) < cap * _NEARLY_LINEAR
    small = jnp.where(is_small, x, 0)
    return jnp.where(is_small, small * (1 - jnp.square(small / cap) / 3), cap * jnp.tanh(x / cap))


def _cap_slope(x: Array, cap: float) -> Array:
    """`1 - tanh**2`, in a form that keeps its digits where the cap saturates."""
    decay = jnp.exp(jnp.where(x.real < 0, x, -x) / cap * 2)
    return 4 * decay / jnp.square(1 + decay)
