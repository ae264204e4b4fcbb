"""Takes some leaves out of a pytree and puts others in their place, as tracing a call needs."""

from collections.abc import Callable, Iterable
from typing import Any

import jax


def taken_out(
    tree: Any, is_taken: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """Those leaves, and a function that fills their gaps. It holds none, so no tracer leaks."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_taken)
    places = range(len(leaves))
    others = {place: leaf for place, leaf in enumerate(leaves) if not is_taken(leaf)}

    def filled(replacements: Iterable[Any]) -> Any:
        new = iter(replacements)
        return jax.tree.unflatten(
            structure, [others[p] if p in others else next(new) for p in places]
        )

    return list(filter(is_taken, leaves)), filled


def traced(call: Callable[[], Any]) -> tuple[Any, Callable[[list[Any]], Any]]:
    """The call's jaxpr, with the arrays that it reads as constants, and a way to its result."""
    ways = []

    def traced_results() -> list[Any]:
        tracers, rebuild = taken_out(call(), lambda leaf: isinstance(leaf, jax.core.Tracer))
        ways.append(rebuild)
        return tracers

    return jax.make_jaxpr(traced_results)(), ways[0]
