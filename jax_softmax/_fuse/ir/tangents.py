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


def of_some(function: Callable[..., Any], primals: Sequence[Any]) -> Callable[..., Any]:
    """The function of a dict of arguments by their place. The others stay at `primals`."""
    return lambda some: function(*(some.get(place, x) for place, x in enumerate(primals)))


def jvp_along(
    function: Callable[..., Any], primals: Sequence[Any], tangents: dict[int, Array]
) -> Any:
    at = {place: primals[place] for place in tangents}
    return jax.jvp(of_some(function, primals), (at,), (tangents,))
