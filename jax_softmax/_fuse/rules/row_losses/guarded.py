"""Chooses at run time between a fast function and an exact one, which agree on ordinary data.

`lax.cond` would do, but for its gradient: JAX copies the logits out of the branches as residuals.
Here the derivative is one opaque step, whose exact branch starts again from the inputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax import Array, lax

from jax_softmax._backends.mesh import Arrays, Types, on_one_mesh
from jax_softmax._fuse.ir.tangents import moving
from jax_softmax._primitive.kernel import Kernel, kernel_p

Function = Callable[[Sequence[Any]], list[Array]]


@jax.custom_batching.custom_vmap
def for_all_examples(test: Array) -> Array:
    """One answer under `vmap`. With one for each example, `cond` would run both its branches."""
    return test


@for_all_examples.def_vmap
def _(size: int, is_batched: Any, tests: Array) -> tuple[Array, bool]:
    return for_all_examples(tests.all()), False


def guarded(is_ordinary: Array, fast: Function, exact: Function, inputs: Sequence[Any]) -> Any:
    """The two functions give results of one type, and close over no tracer."""
    is_ordinary = for_all_examples(is_ordinary)
    if not isinstance(is_ordinary, jax.core.Tracer):
        return (fast if is_ordinary else exact)(inputs)

    @jax.custom_jvp
    def either(is_ordinary: Array, inputs: Sequence[Any]) -> list[Array]:
        return lax.cond(is_ordinary, fast, exact, inputs)

    def with_tangents(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        (is_ordinary, inputs), directions = primals, moving(tangents[1])
        places = list(directions)

        def along(function: Function, inputs: Sequence[Any]) -> Any:
            return lambda moved: function(
                [moved[places.index(p)] if p in places else x for p, x in enumerate(inputs)]
            )

        results, pushforward = jax.linearize(along(fast, inputs), [inputs[p] for p in places])
        results = lax.cond(is_ordinary, lambda: results, lambda: exact(inputs))
        saved, structure = jax.tree.flatten((is_ordinary, inputs, pushforward))

        def derivative(is_transposed: bool) -> Any:
            def linear(saved: list[Any], arrays: list[Array]) -> list[Array]:
                is_ordinary, inputs, pushforward = jax.tree.unflatten(structure, saved)
                at = [inputs[place] for place in places]

                def of_fast() -> Any:
                    if is_transposed:
                        return jax.linear_transpose(pushforward, at)(arrays)[0]
                    return pushforward(arrays)

                def of_exact() -> Any:
                    if is_transposed:
                        return jax.vjp(along(exact, inputs), at)[1](arrays)[0]
                    return jax.jvp(along(exact, inputs), (at,), (arrays,))[1]

                return lax.cond(for_all_examples(is_ordinary), of_fast, of_exact)

            return linear

        step = _Linear(
            backend="xla",
            function=derivative(False),
            transpose=derivative(True),
            counts=(len(places), len(results)),
        )
        return results, step.of(saved, list(directions.values()))

    either.defjvp(with_tangents, symbolic_zeros=True)
    return either(is_ordinary, list(inputs))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Linear(Kernel):
    """`function(saved, arrays)`, which is linear in the arrays."""

    function: Callable[[list[Any], list[Array]], list[Array]]
    transpose: Callable[[list[Any], list[Array]], list[Array]]
    counts: tuple[int, int]  # Of the arrays, and of the results.

    @property
    def linear(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(_names("array", self.counts[0]))

    @property
    def results(self) -> tuple[str, ...]:
        return _names("result", self.counts[1])

    def of(self, saved: Sequence[Any], arrays: Sequence[Array]) -> list[Array]:
        names = (*_names("saved", len(saved)), *_names("array", len(arrays)))
        return list(self(dict(zip(names, (*saved, *arrays), strict=True))).values())

    def __call__(self, operands: Arrays) -> Arrays:
        """Inside `shard_map` each operand keeps its type, since the function was traced for it."""
        results = kernel_p.bind(*on_one_mesh(operands).values(), kernel=self, names=tuple(operands))
        return dict(zip(self.results, results, strict=True))

    def define(self, operands: Arrays) -> Arrays:
        saved = [operands[name] for name in _names("saved", len(operands) - self.counts[0])]
        arrays = [operands[name] for name in _names("array", self.counts[0])]
        return dict(zip(self.results, self.function(saved, arrays), strict=True))

    def batched(self) -> Self:
        function, transpose = jax.vmap(self.function), jax.vmap(self.transpose)
        return dataclasses.replace(self, function=function, transpose=transpose)

    def transposed(self, fixed: Arrays, cotangents: Arrays, linear: Types) -> Arrays:
        twin = dataclasses.replace(
            self, function=self.transpose, transpose=self.function, counts=self.counts[::-1]
        )
        gradients = twin.of(list(fixed.values()), list(cotangents.values()))
        return dict(zip(_names("array", self.counts[0]), gradients, strict=True))


def _names(kind: str, count: int) -> tuple[str, ...]:
    return tuple(f"{kind}{place}" for place in range(count))
