"""Turns the masks on the scores into options that let the kernel skip tiles.

A row that keeps a key gives no weight to masked ones, however the masks are written. The spellings
differ in a row that keeps none. There the keys with the highest fill share the weight, and the
scores still have a gradient if the fill was added to them and did not replace them.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jax_softmax._fuse.ir.terms import FLOAT32, INT32, Term, apply, cast, number
from jax_softmax._fuse.match import indices, sixteen_bits
from jax_softmax._fuse.match.logits import keep
from jax_softmax._fuse.rules.attention import levels
from jax_softmax._fuse.rules.attention.scores import Scores, Select
from jax_softmax._fuse.rules.rule import Arrays, Refusal

# Absorbs any score in float32, and is a number in bfloat16 too.
_LOWEST = -(2.0**100)
_FAR = levels.absorbing(FLOAT32)


@dataclasses.dataclass(frozen=True)
class Masks:
    """The mask and the bias, in the kernel's terms."""

    bias: Term | None = None
    conditions: tuple[Term, ...] = ()
    band: indices.Band | None = None
    lengths: Term | None = None
    fill: float | None = None
    # In place of the conditions, where fills differ: each key's fill, or 0 if it is kept.
    fills: Term | None = None
    is_added: bool = False
    reads_bias: bool = False  # Whether to skip the keys that the bias seems to mask.

    @property
    def terms(self) -> list[Term]:
        return list(filter(None, (self.bias, *self.conditions, self.lengths, self.fills)))

    @property
    def where_shape(self) -> tuple[int, ...] | None:
        parts = [*self.conditions, self.fills, self.bias if self.reads_bias else None]
        shapes = [part.shape for part in parts if part]
        return jnp.broadcast_shapes(*shapes) if shapes else None

    @property
    def names(self) -> Iterator[str]:
        if self.bias:
            yield "bias"
        if self.band:
            yield "causal" if self.band[1:] == (None, 0) else "window"
        if self.lengths:
            yield "lengths"
        if self.conditions or self.fills:
            yield "mask"

    def settings(self, queries: int, keys: int) -> dict[str, Any]:
        """The arguments that are no arrays."""
        if self.band is None:
            return {"fill": self.fill}
        far = max(queries, keys)
        left, right = (min(far, far if reach is None else reach) for reach in self.band[1:])
        band = {"causal": True} if (left, right) == (far, 0) else {"window": (left, right)}
        return {"fill": self.fill, "query_offset": 0, **band}

    def operands(self, arrays: Arrays, query: Any) -> dict[str, Any]:
        """The arguments that are arrays. They include the query, which a mask may change."""
        joint = keep(self.conditions)
        where, bias, lengths = (t and t(arrays) for t in (joint, self.bias, self.lengths))
        if self.fills is not None:
            fills = self.fills(arrays)
            highest = fills.max(-1, keepdims=True)
            where, is_empty = (fills == highest) & (fills > -jnp.inf), highest < 0
            if self.is_added:
                absorbing = jnp.where(is_empty, jnp.float32(_LOWEST), 0)
                bias = absorbing if bias is None else bias + absorbing
            else:
                query = jnp.where(is_empty.swapaxes(-2, -3), jnp.zeros((), query.dtype), query)
        elif self.reads_bias:
            where = _with_weight(bias, where)
        lengths = None if lengths is None else lengths[..., 0, 0, 0]
        return {"query": query, "where": where, "bias": bias, "lengths": lengths}


def _with_weight(bias: Any, where: Any) -> Any:
    """Leaves out the keys whose bias is far below that of another in their row."""
    bias, where = bias.astype(jnp.float32), True if where is None else where
    has_ordinary = ((bias > _FAR / 2) & where).any(-1, keepdims=True)
    return where & ~((bias <= _FAR) & has_ordinary)


def settle(
    scores: Scores, dropout: tuple[Term, ...], has_sink: bool, shape: tuple[int, ...]
) -> tuple[Masks, tuple[Term, ...]]:
    """The masks, and those of the conditions on the weights that they do not already imply."""
    bias, added, selects = _sorted_out(scores, has_sink)
    fills = {select.fill for select in selects}
    conditions = tuple(dict.fromkeys(c for select in selects for c in select.conditions))
    # Where the code zeroes an empty row's NaN, the kernel must not give one.
    nothing = None if dropout else -math.inf

    if added and len(levels.levels(added) or ()) == 2 and not selects:
        masks = _with_flags(Masks(bias, levels.conditions_for_zero(added), fill=_LOWEST), shape)
        if _keeps_a_key_in_each_row(masks, shape):
            return masks, dropout
        if bias is None:
            return dataclasses.replace(masks, is_added=True), dropout
    if added:
        return Masks(bias, fill=nothing, fills=_fills(added, selects), is_added=True), dropout

    is_far = all(fill == -math.inf or (fill <= _FAR and not bias) for fill in fills)
    if is_far and (has_sink or set(conditions) <= set(dropout)):
        rest = tuple(condition for condition in dropout if condition not in conditions)
        return _with_flags(Masks(bias, conditions), shape), rest
    if len(fills) > 1:
        is_far = levels.are_far_apart(fills) and max(fills) <= _highest_fill(selects)
        if bias or has_sink or not is_far:
            cure = "give them one fill"
            raise Refusal("two masks have different fills", selects[-1].node, cure)
        return Masks(fill=nothing, fills=_fills(number(0, len(shape)), selects)), dropout
    fill = max(fills, default=-math.inf)
    masks = Masks(bias, conditions, fill=nothing if fill == -math.inf else fill)
    return _with_flags(masks, shape), dropout


def _highest_fill(selects: tuple[Select, ...]) -> float:
    """One that no score falls below: float16 has none that is far in float32's terms."""
    dtypes = {select.node.outputs[0].dtype for select in selects}
    return max(_FAR / 2**8, *(float(jnp.finfo(dtype).min) / 2 for dtype in dtypes))


def _sorted_out(
    scores: Scores, has_sink: bool
) -> tuple[Term | None, Term | None, tuple[Select, ...]]:
    """The bias, the additive mask and the selects, once each is of the kind that suits it."""
    added, selects = scores.added, scores.selects
    if added:
        found = levels.levels(added) or set()
        has_finite_fill = any(select.fill != -math.inf for select in selects)
        if 0 not in found or not levels.are_far_apart(found) or has_finite_fill:
            scores.add_bias(added, added.dtype)
            added = None
        elif has_sink or found == {0, -math.inf}:  # An empty row has no weight on any key.
            assert scores.last_sum is not None
            select = Select(levels.conditions_for_zero(added), -math.inf, scores.last_sum)
            added, selects = None, (select, *selects)
    if (dtype := scores.magnified_for) is not None:
        selects = tuple(
            s._replace(fill=sixteen_bits.magnified(number(s.fill, 0), dtype).number)
            for s in selects
        )
    return scores.bias, added, selects


def _fills(first: Term, selects: tuple[Select, ...]) -> Term:
    def then(fills: Term, select: Select) -> Term:
        condition = keep(select.conditions)
        assert condition is not None
        return apply("select_n", condition, number(select.fill, len(fills.shape)), fills)

    return functools.reduce(then, selects, cast(first, FLOAT32))


def _with_flags(masks: Masks, shape: tuple[int, ...]) -> Masks:
    """Moves the conditions that need no array into `band` and `lengths`."""
    axis = len(shape) - 1
    band, conditions = indices.split_band(masks.conditions, axis)
    if band and band.axis != axis - 1:
        band, conditions = None, masks.conditions
    lengths = None
    for condition in conditions:
        if lengths := _lengths(condition, shape):
            conditions = tuple(other for other in conditions if other is not condition)
            break
    # A bias that is the same for all heads is most likely an additive mask.
    bias, is_far = masks.bias, masks.fill is None or masks.fill <= _FAR
    is_like_a_mask = bias is not None and bias.shape[-3] == 1 < bias.shape[-2]
    reads_bias = is_like_a_mask and is_far and not band and not lengths
    return dataclasses.replace(
        masks, conditions=conditions, band=band, lengths=lengths, reads_bias=reads_bias
    )


def _lengths(condition: Term, shape: tuple[int, ...]) -> Term | None:
    """One for each sequence, if the condition is `arange(keys) < lengths`."""
    if condition.op not in ("lt", "le", "gt", "ge") or condition.args[0].dtype != INT32:
        return None
    column, bound = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
    if column.op != "iota" or column.shape[-1] == 1 or bound.shape[-3:] != (1, 1, 1):
        return None
    limit, one = (number(n, len(shape), INT32) for n in (shape[-1], 1))
    bound = apply("min", bound, limit)
    return apply("add", bound, one) if condition.op in ("le", "ge") else bound


def _keeps_a_key_in_each_row(masks: Masks, shape: tuple[int, ...]) -> bool:
    if masks.conditions or masks.lengths or masks.band is None:
        return False
    return masks.band.left is None or shape[-2] - masks.band.left <= shape[-1]
