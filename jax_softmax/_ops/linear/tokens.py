"""Runs a head on tokens of any shape, and on each shard of an Explicit mesh."""

import dataclasses
import functools
import math
from collections.abc import Hashable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_softmax._backends.mesh import Arrays, explicit_axes, spec_names, vary_over
from jax_softmax._ops.linear.derivatives import Each, Total
from jax_softmax._ops.linear.head import Head
from jax_softmax._primitive.differentiation import differentiable


def each(head: Head, operands: Arrays) -> Arrays:
    """The head's results, with the tokens' shape. Their gradients take three more products."""
    return _by_device(Each, head, operands)


def total(head: Head, operands: Arrays) -> tuple[jax.Array, Arrays]:
    """The sum of the results that have a weight among the operands. Its gradients take two more.

    Beside it are the results, with no derivative.
    """
    results = _by_device(Total, head, operands)
    return results.pop("total"), jax.lax.stop_gradient(results)


def sharded_alike(head: Head, operands: Arrays) -> Arrays:
    """On an Explicit mesh: tokens as in `hidden`, classes as in `kernel`, and features gathered."""
    if not _is_sharded(operands):
        return operands
    mesh = max((jax.typeof(x).sharding.mesh for x in operands.values()), key=lambda m: m.size)
    tokens, class_axes = _layout(operands)

    def spec(name: str, rank: int) -> PartitionSpec:
        if name in head.shared:
            return PartitionSpec(*(None, class_axes or None)[2 - rank :])
        return PartitionSpec(*tokens, *[None] * (rank - len(tokens)))

    return {n: jax.reshard(x, NamedSharding(mesh, spec(n, x.ndim))) for n, x in operands.items()}


def _is_sharded(operands: Arrays) -> bool:
    return any(any(jax.typeof(x).sharding.spec) for x in operands.values())


def _layout(operands: Arrays) -> tuple[PartitionSpec, tuple[Hashable, ...]]:
    """The tokens' spec, and the mesh axes that split the classes."""
    *tokens, _ = jax.typeof(operands["hidden"]).sharding.spec
    taken = {name for entry in tokens for name in spec_names(entry)}
    *_, classes = jax.typeof(operands["kernel"]).sharding.spec
    return PartitionSpec(*tokens), tuple(name for name in spec_names(classes) if name not in taken)


def _by_device(form: type[Each | Total], head: Head, operands: Arrays) -> Arrays:
    if not _is_sharded(operands):
        return _on_one_device(form, head, (), operands)
    operands = sharded_alike(head, operands)
    mesh = jax.typeof(operands["hidden"]).sharding.mesh
    tokens, class_axes = _layout(operands)
    token_axes = tuple(name for entry in tokens for name in spec_names(entry))
    head = dataclasses.replace(head, axis_names=(*head.axis_names, *class_axes))
    sums = {"total": PartitionSpec()} if form is Total else {}
    return jax.shard_map(
        functools.partial(_on_one_device, form, head, token_axes),
        mesh=mesh,
        in_specs=({name: jax.typeof(x).sharding.spec for name, x in operands.items()},),
        out_specs=dict.fromkeys(head.results, tokens) | sums,
        axis_names=explicit_axes(mesh),
    )(operands)


def _on_one_device(
    form: type[Each | Total], head: Head, token_axes: tuple[Hashable, ...], operands: Arrays
) -> Arrays:
    tokens = operands["hidden"].shape[:-1]
    inputs = {
        name: x if name in head.shared else x.reshape(math.prod(tokens), *x.shape[len(tokens) :])
        for name, x in operands.items()
    }
    inputs["kernel"] = vary_over(inputs["kernel"], head.axis_names)
    return {
        name: jax.lax.psum(x, token_axes) if name == "total" else x.reshape(tokens)
        for name, x in differentiable(form(head), inputs, head.axis_names).items()
    }
