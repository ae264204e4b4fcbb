"""Looks up each row's label in a mask of classes."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_softmax._backends.mesh import Arrays, Placement, shard_together
from jax_softmax._primitive.kernel import Kernel


def mask_at_labels(where: jax.Array, labels: jax.Array, axis: int) -> jax.Array:
    """Both have one rank, and the labels size 1 along `axis`. One out of range gives anything."""
    return _Lookup(backend="xla", axis=axis - labels.ndim)({"labels": labels, "where": where})[
        "is_kept"
    ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Lookup(Kernel):
    """A kernel, because JAX refuses most gathers on an Explicit mesh, even one that `vmap` adds."""

    axis: int  # Counted from the end.

    broadcast = frozenset({"where"})

    @property
    def results(self) -> tuple[str, ...]:
        return ("is_kept",)

    def define(self, operands: Arrays) -> Arrays:
        shape = operands["where"].shape
        columns = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) + self.axis)
        arrays = shard_together(operands | {"columns": columns})
        is_label = arrays["columns"] == jnp.minimum(arrays["labels"], shape[self.axis] - 1)
        return {"is_kept": (arrays["where"] & is_label).any(self.axis, keepdims=True)}

    def lowered(self, operands: Arrays, placement: Placement) -> Arrays:
        if any(x.size == 0 or any(jax.typeof(x).sharding.spec) for x in operands.values()):
            return self.define(operands)
        where, labels = operands["where"], operands["labels"]
        return {"is_kept": jnp.take_along_axis(where, labels, self.axis, mode="clip")}
