"""Functions whose derivative is computed in another way than their value."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def with_tangent_of(value: Array, source: Array) -> Array:
    return value


@with_tangent_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_tangent_of(*primals), tangents[1]


def switched_by_differentiation(
    plain: Callable[..., Any], differentiated: Callable[..., Any]
) -> Any:
    """Two ways to compute one function. Only JAX knows, later, whether there is a gradient."""
    function = jax.custom_jvp(plain)
    function.defjvp(
        lambda primals, directions: jvp_along(differentiated, primals, moving(directions)),
        symbolic_zeros=True,
    )
    return function


def moving(directions: Sequence[Any]) -> dict[int, Array]:
    """The tangents that are not known to be zero, by their place."""
    return {
        place: direction
        for place, direction in enumerate(directions)
        if type(direction) is not SymbolicZero and direction.dtype != jax.dtypes.float0
    }


def jvp_along(
    function: Callable[..., Any], primals: Sequence[Any], tangents: dict[int, Array]
) -> Any:
    def of_moving(arrays: dict[int, Any]) -> Any:
        return function(*(arrays.get(place, primal) for place, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({place: primals[place] for place in tangents},), (tangents,))
