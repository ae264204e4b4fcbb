"""Computes a matched attention with `jax_softmax.attention`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_softmax._api.attention import attention, attention_with_added_mask
from jax_softmax._backends.attention.plan import DEPTH_STEP
from jax_softmax._fuse.ir import factors
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.match.logits import keep
from jax_softmax._fuse.model.splits import Split
from jax_softmax._fuse.rules.attention.match import Attention
from jax_softmax._fuse.rules.attention.operands import Source
from jax_softmax._fuse.rules.rule import Arrays, Refusal


def check_sharding(found: Attention) -> None:
    """The kernel would gather a sequence that the code asks to split."""
    sequences = factors.finest(found.roles.queries, found.roles.keys)
    for split in _splits(found):
        if any(map(split.cuts, sequences)):
            cure = "use shard_map, so that each device has a whole attention"
            raise Refusal("a sequence is split over devices", split.node, cure)


def results(found: Attention, arrays: Arrays, total: Value | None) -> list[jax.Array]:
    """The second product's result, and the `total` that the code will divide it by."""
    roles, result = found.roles, found.path.result
    typed, *constraints = _splits(found)
    layouts = {
        "query": roles.of_query,
        "key": roles.of_key,
        "value": roles.of_value,
        "sink": (*roles.batch, roles.heads),
        "lengths": roles.batch,
        "factor": roles.of_result,
        "is_nan": roles.of_result,
        "scale": (),
    }
    inputs = found.inputs
    operands = typed.of_results(
        lambda *given: _operands(found, dict(zip(inputs, given, strict=True))),
        [arrays[value] for value in inputs],
        lambda name: layouts.get(name, roles.of_scores),
    )
    for constraint in constraints:
        operands["query"] = constraint.applied(operands["query"], roles.of_query)

    of_rows = [operands.pop(name, None) for name in ("factor", "is_nan")]
    settings = found.masks.settings(*map(factors.extent, (roles.queries, roles.keys)))
    if "scale" not in operands:
        constant = found.scale and found.scale.number
        settings["scale"] = 1.0 if constant is None else constant
    function: Any = attention_with_added_mask if found.masks.is_added else attention
    output = function(**operands, **settings, softcap=found.softcap)

    def as_written(array: jax.Array, factor: Any, is_nan: Any) -> dict[str, jax.Array]:
        array = array[..., : factors.extent(roles.value_depth)]
        array = array if factor is None else array.astype(jnp.float32) * factor
        array = array if is_nan is None else jnp.where(is_nan, jnp.nan, array)
        return {"result": factors.rearranged(array, roles.of_result, result.layout)}

    outputs = [*typed.of_results(as_written, [output, *of_rows], lambda _: result.layout).values()]
    return [*outputs, jnp.ones(total.shape, total.dtype)] if total else outputs


def _operands(found: Attention, arrays: Arrays) -> dict[str, jax.Array]:
    roles, scale, dropout = found.roles, found.scale, keep(found.dropout)
    own = [(pair, roles._replace(depth=pair.depth)) for pair in found.pairs]
    query = _joined(arrays, [(pair.query, each.of_query) for pair, each in own])
    key = _joined(arrays, [(pair.key, each.of_key) for pair, each in own])
    value = _joined(arrays, [(found.value, roles.of_value)])
    operands = {"key": key, "value": value, "dropout_mask": dropout(arrays) if dropout else None}
    if scale and scale.size > 1:
        query = (query * scale(arrays).astype(jnp.float32).swapaxes(-2, -3)).astype(query.dtype)
    elif scale and scale.number is None:
        operands["scale"] = scale(arrays).reshape(())
    if found.sink:
        operands["sink"] = found.sink(arrays)[..., 0, 0]
    if found.factor:
        operands["factor"] = found.factor(arrays).astype(jnp.float32).swapaxes(-2, -3)
    if found.masks.ranks and found.masks.ranks.gives_nan:
        operands["is_nan"] = found.masks.ranks.nan_rows(arrays).swapaxes(-2, -3)
    operands |= found.masks.operands(arrays, query.dtype) | {"query": query}
    return {name: array for name, array in operands.items() if array is not None}


def _joined(arrays: Arrays, parts: Sequence[tuple[Source, factors.Layout]]) -> jax.Array:
    """Side by side, and padded to a depth that the kernels take."""
    array = jnp.concatenate(
        [factors.rearranged(jnp.asarray(arrays[s.value]), s.layout, to) for s, to in parts], -1
    )
    missing = -array.shape[-1] % DEPTH_STEP
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def _splits(found: Attention) -> list[Split]:
    """That in the type of the scores, and then that of each constraint on them."""
    path = found.path
    marks = (s for s in (*path.before, *path.after) if s.node.name == "sharding_constraint")
    return [
        Split.of(path.logits.value.aval.sharding, path.logits.layout, path.first),
        *(Split.of(s.node.params["sharding"], s.layout, s.node) for s in marks),
    ]
