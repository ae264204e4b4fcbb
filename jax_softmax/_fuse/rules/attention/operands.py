"""The queries, keys and values as they were before they were repeated, widened or scaled."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir import factors
from jax_softmax._fuse.ir.factors import Factors, Layout
from jax_softmax._fuse.ir.graph import Node, Value, is_array
from jax_softmax._fuse.ir.terms import Term, Terms, is_widening
from jax_softmax._fuse.ir.views import View, views_of
from jax_softmax._fuse.rules.attention.paths import NEUTRAL, Operand, Path
from jax_softmax._fuse.rules.rule import Refusal

_KERNEL_ALGORITHMS = {"bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32"}
_MOST_STEPS = 16


class Source(NamedTuple):
    value: Value
    layout: Layout
    scalings: tuple[tuple[str, Term], ...] = ()  # "mul" or "div", and a scalar.
    is_repeated: bool = False

    @property
    def factors(self) -> Factors:
        """In the order of memory."""
        return factors.finest(*self.layout)


class Pair(NamedTuple):
    """The queries and keys of one product."""

    query: Source
    key: Source
    depth: Factors


def pairs_of(path: Path, terms: Terms) -> list[Pair]:
    """A scale on one product of several is not that of their sum."""
    is_alone = len(path.products) == 1
    return [
        Pair(source_of(query, terms, is_alone), source_of(key, terms, is_alone), depth)
        for query, key, _, depth in path.products
    ]


def source_of(operand: Operand, terms: Terms, takes_scale: bool) -> Source:
    best = source = Source(*operand)
    is_past_constraint = False
    for _ in range(_MOST_STEPS):
        node = source.value.node
        if node is None or (earlier := _before(node, source, terms, takes_scale)) is None:
            break
        # A sharding constraint stays, unless it would keep repeated keys in memory.
        is_past_constraint |= node.name == "sharding_constraint"
        is_past_constraint &= len(earlier.factors) == len(source.factors)
        source = earlier
        best = best if is_past_constraint else source
    return best


def _before(node: Node, source: Source, terms: Terms, takes_scale: bool) -> Source | None:
    if not node.inputs or not all(map(is_array, node.inputs)):
        return None
    value, first = source.value, node.inputs[0]
    views = _tiling(node) if node.name == "tile" else views_of(node)
    if views is not None:
        if (layout := factors.before(source.layout, views)) is None:
            return None
        is_repeated = source.is_repeated or any(view.kind == "broadcast" for view in views)
        return Source(first, layout, source.scalings, is_repeated)
    if node.name in NEUTRAL - {"name"} and is_widening(first.dtype, value.dtype):
        return source._replace(value=first)
    if not takes_scale or node.name not in ("mul", "div"):
        return None
    for array, other in (node.inputs, node.inputs[::-1])[: 1 + (node.name == "mul")]:
        factor = terms(other)
        is_free = factor.number is not None and len(value.users) == 1 and not value.is_output
        is_scaled = factor.size == 1 and (array.shape, array.dtype) == (value.shape, value.dtype)
        if is_scaled and (is_free or value.dtype.itemsize > 2):
            return source._replace(value=array, scalings=((node.name, factor), *source.scalings))
    return None


def _tiling(node: Node) -> list[View]:
    shape, tiled = node.inputs[0].shape, node.outputs[0].shape
    once = tuple(n for size in shape for n in (1, size))
    copies = tuple(n for pair in zip(node.params["reps"], shape, strict=True) for n in pair)
    return [
        View("reshape", shape, once),
        View("broadcast", once, copies),
        View("reshape", copies, tiled),
    ]


def check_precision(path: Path, pairs: Sequence[Pair], value: Source) -> None:
    """Raises a refusal if a kernel would compute less exactly than the code asks."""
    dtype, steps = pairs[0].query.value.dtype, [product.node for product in path.products]
    named = [
        (name, source, step)
        for pair, step in zip(pairs, steps, strict=True)
        for name, source in (("queries", pair.query), ("keys", pair.key))
    ]
    for name, source, step in (*named, ("values", value, path.second)):
        if source.value.dtype.name not in _KERNEL_ALGORITHMS:
            cure = "cast the queries, keys and values to bfloat16 or float16"
            raise Refusal(f"the {name} are {source.value.dtype}", step, cure)
        if source.value.dtype != dtype:
            raise Refusal(f"the queries are {dtype}, and the {name} {source.value.dtype}", step)
    for product in (*steps, path.second):
        precision = product.params["precision"]
        levels = precision if type(precision) is tuple else (precision,)
        names = {getattr(level, "name", "custom") for level in levels if level is not None}
        if asked := names - {"DEFAULT", _KERNEL_ALGORITHMS[dtype.name]}:
            cure = "use the default precision"
            raise Refusal(f"a product asks for the precision {min(asked)}", product, cure)
    if not _is_rounded(path.result.value, dtype):
        raise Refusal(
            f"the result is kept in {path.result.value.dtype}", path.second, f"cast it to {dtype}"
        )


def _is_rounded(value: Value, dtype: np.dtype) -> bool:
    """Whether the value is at most scaled and moved before it is cast to `dtype`."""
    for _ in range(_MOST_STEPS):
        user = value.only_user
        if value.dtype == dtype or user is None or not jnp.issubdtype(value.dtype, jnp.floating):
            break
        if user.name not in NEUTRAL | {"mul", "div", "select_n"} and views_of(user) is None:
            break
        value = user.outputs[0]
    return value.dtype == dtype
