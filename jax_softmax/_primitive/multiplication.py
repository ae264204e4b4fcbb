"""Multiplications whose gradient is 0 under a cotangent of 0, even if a factor is not finite."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_softmax._backends.mesh import Arrays, Types, shard_together
from jax_softmax._primitive.differentiation import differentiable
from jax_softmax._primitive.kernel import Kernel


def weighed(cotangent: jax.Array, slope: jax.Array) -> jax.Array:
    """`cotangent * slope`, for a pullback. The slope broadcasts to the cotangent."""
    operands = {"cotangent": cotangent, "slope": slope.astype(cotangent.dtype)}
    return _Weigh(backend="xla")(operands)["weighed"]


def multiplied(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left * right`, for arrays of one dtype. The second broadcasts to the first."""
    right = jnp.broadcast_to(right, left.shape)
    return differentiable(_Multiplication(), shard_together({"left": left, "right": right}))


def chained(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """An elementwise `function` of `x`, whose slope enters a gradient as such a factor."""
    return differentiable(_Chained(function), {"x": x})


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Weigh(Kernel):
    """A kernel, because a pullback must stay transposable, and a test of its cotangent is not."""

    linear = frozenset({"cotangent"})
    broadcast = frozenset({"slope"})

    @property
    def results(self) -> tuple[str, ...]:
        return ("weighed",)

    def define(self, operands: Arrays) -> Arrays:
        return {"weighed": operands["cotangent"] * operands["slope"]}

    def xla(self, operands: Arrays) -> Arrays:
        slope = jnp.where(operands["cotangent"] == 0, 0, operands["slope"])
        return self.define(operands | {"slope": slope})

    def transposed(self, fixed: Arrays, cotangents: Arrays, linear: Types) -> Arrays:
        return {"cotangent": weighed(cotangents["weighed"], fixed["slope"])}


@dataclasses.dataclass(frozen=True)
class _Multiplication:
    def forward(self, inputs: Arrays, wanted: tuple[str, ...]) -> tuple[jax.Array, Arrays]:
        slopes = {"left": inputs["right"], "right": inputs["left"]}
        return inputs["left"] * inputs["right"], slopes

    def pullback(self, slopes: Arrays, cotangent: jax.Array, wanted: tuple[str, ...]) -> Arrays:
        return {name: weighed(cotangent, slopes[name]) for name in wanted}


@dataclasses.dataclass(frozen=True)
class _Chained:
    function: Callable[[jax.Array], jax.Array]

    def forward(
        self, inputs: Arrays, wanted: tuple[str, ...]
    ) -> tuple[jax.Array, jax.Array | None]:
        x = inputs["x"]
        return (
            jax.jvp(self.function, (x,), (jnp.ones_like(x),))
            if wanted
            else (self.function(x), None)
        )

    def pullback(self, slope: jax.Array, cotangent: jax.Array, wanted: tuple[str, ...]) -> Arrays:
        return {"x": weighed(cotangent, slope)}
