"""Carries a sharding from one layout of some factors to another."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_softmax._backends.mesh import Arrays, spec_names
from jax_softmax._fuse.ir.factors import Factor, Layout, finest
from jax_softmax._fuse.ir.graph import Node


class Split(NamedTuple):
    """An axis's entry in a `PartitionSpec` belongs to the slowest of its factors."""

    mesh: Any
    entries: Mapping[Factor, Any]
    node: Node  # The step that it comes from.

    @classmethod
    def of(cls, sharding: Any, layout: Layout, node: Node) -> Self:
        if not isinstance(sharding, NamedSharding):
            return cls(None, {}, node)
        axes = zip(map(finest, layout), sharding.spec, strict=False)
        return cls(sharding.mesh, {axis[0]: entry for axis, entry in axes if axis and entry}, node)

    def cuts(self, factor: Factor) -> bool:
        return self._shards(self.entries.get(factor)) > 1

    def applied(self, array: jax.Array, layout: Layout) -> jax.Array:
        """The array under this constraint."""
        if not self.entries:
            return array
        return jax.lax.with_sharding_constraint(array, self._sharding(array.shape, layout))

    def of_results(
        self,
        function: Callable[..., Arrays],
        arguments: Sequence[Any],
        layout_of: Callable[[str], Layout],
    ) -> Arrays:
        """Calls a function that reshapes freely, which the types of an Explicit mesh forbid."""
        if self.mesh is None or not self.mesh.explicit_axes:
            return function(*arguments)

        def giving(shardings: Any) -> Callable[..., Arrays]:
            axes = tuple(self.mesh.explicit_axes)
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)

        types = jax.eval_shape(giving(NamedSharding(self.mesh, PartitionSpec())), *arguments)
        shardings = {name: self._sharding(t.shape, layout_of(name)) for name, t in types.items()}
        return giving(shardings)(*arguments)

    def _sharding(self, shape: tuple[int, ...], layout: Layout) -> NamedSharding:
        entries = (self.entries.get(axis[0]) if axis else None for axis in map(finest, layout))
        pairs = zip(entries, shape, strict=True)
        spec = (None if size % self._shards(entry) else entry for entry, size in pairs)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def _shards(self, entry: Any) -> int:
        names = () if entry is PartitionSpec.UNCONSTRAINED else spec_names(entry)
        return math.prod(self.mesh.shape[name] for name in names)
