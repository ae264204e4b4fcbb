"""What a pipeline is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from benchmarks.case import Shape, halved
from benchmarks.work import Function, Noise


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A step in stock JAX. `make` takes a `Noise` and the sizes, and returns the operands."""

    title: str
    function: Function
    make: Callable[..., tuple[Any, ...]]
    sizes: Mapping[str, int]
    gradient: bool = True  # With respect to the first operand.

    def operands(self, noise: Noise, sizes: Shape) -> tuple[Any, ...]:
        return self.make(noise, **dict(zip(self.sizes, sizes, strict=True)))

    def shapes(self, max_elements: int | None = None) -> tuple[Any, ...]:
        """The operands' shapes and dtypes, with sizes whose product is at most `max_elements`."""
        sizes = tuple(self.sizes.values())
        sizes = halved(sizes, max_elements) if max_elements else sizes
        return jax.eval_shape(lambda: self.operands(Noise(), sizes))

    def step(self, wrap: Callable[[Function], Function]) -> Function:
        """The function to compile, with `wrap` where `fuse` belongs."""
        function = wrap(self.function)
        return jax.value_and_grad(function) if self.gradient else function
