"""Turns the masks on the scores into options that let the kernel skip tiles.

A row that keeps a key gives no weight to masked ones, however the masks are written. The spellings
differ in a row that keeps none. There the keys with the highest fill share the weight, and the
scores still have a gradient if the fill was added to them and did not replace them.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_softmax._fuse.ir.terms import FLOAT32, INT32, Term, apply, cast, number
from jax_softmax._fuse.match import indices, sixteen_bits
from jax_softmax._fuse.match.logits import keep
from jax_softmax._fuse.rules.attention import levels
from jax_softmax._fuse.rules.attention.scores import Scores
from jax_softmax._fuse.rules.rule import Arrays, Refusal

# Absorbs any score in float32, and is a number in bfloat16 too.
_LOWEST = -(2.0**100)
_FAR = levels.absorbing(FLOAT32)
_BELOW_ANY_SCORE = -(2.0**20)

_LATE = "a bias is added to the finite fill of a mask"
_ADD_EARLIER = "add it before the mask, or fill with -inf"


class Ranks(NamedTuple):
    """For masks that no one `fill` stands for."""

    fills: Term  # Of each key, or 0 if it is kept.
    gives_nan: bool  # For a row whose fills are all -inf, if there can be one.

    def where_and_bias(self, arrays: Arrays, is_live: Any) -> tuple[Any, Any]:
        """In an empty row the kernel's fill stands for keys that are not live, and a bias ties."""
        fills = self.fills(arrays)
        highest = fills.max(-1, keepdims=True)
        has_weight = fills == highest
        bias = jnp.where(highest < 0, jnp.where(has_weight, _LOWEST, -jnp.inf), 0)
        return jnp.where(highest < 0, is_live | ~has_weight, has_weight), bias

    def nan_rows(self, arrays: Arrays) -> Any:
        """They get their NaN after the kernel, where it would reach the keys' gradient."""
        return (self.fills(arrays) == -jnp.inf).all(-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    """The mask and the bias, in the kernel's terms."""

    bias: Term | None = None
    conditions: tuple[Term, ...] = ()
    band: indices.Band | None = None
    lengths: Term | None = None
    fill: float | None = None
    ranks: Ranks | None = None
    is_added: bool = False
    reads_bias: bool = False  # Whether to skip the keys that the bias seems to mask.

    @property
    def terms(self) -> list[Term]:
        return list(filter(None, (self.bias, *self.conditions, self.lengths, self._fills)))

    @property
    def _fills(self) -> Term | None:
        return self.ranks.fills if self.ranks else None

    @property
    def bias_shape(self) -> tuple[int, ...] | None:
        return joint_shape([self.bias, self._fills])

    @property
    def where_shape(self) -> tuple[int, ...] | None:
        return joint_shape([*self.conditions, self._fills, self.bias if self.reads_bias else None])

    @property
    def names(self) -> Iterator[str]:
        if self.bias:
            yield "bias"
        if self.band:
            yield "causal" if self.band[1:] == (None, 0) else "window"
        if self.lengths:
            yield "lengths"
        if self.conditions or self.ranks:
            yield "mask"

    def settings(self, queries: int, keys: int) -> dict[str, Any]:
        """The arguments that are no arrays."""
        if self.band is None:
            return {"fill": self.fill}
        far = max(queries, keys)
        left, right = (min(far, far if reach is None else reach) for reach in self.band[1:])
        band = {"causal": True} if (left, right) == (far, 0) else {"window": (left, right)}
        return {"fill": self.fill, "query_offset": 0, **band}

    def operands(self, arrays: Arrays, dtype: Any) -> dict[str, Any]:
        """The arguments that are arrays, for queries of that dtype."""
        where, bias = (t(arrays) if t else None for t in (keep(self.conditions), self.bias))
        if self.ranks:
            where, ties = self.ranks.where_and_bias(arrays, True if where is None else where)
            ties = ties.astype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)
            bias = ties if bias is None else bias + ties
        elif self.reads_bias:
            where = _with_weight(bias, where)
        lengths = self.lengths(arrays)[..., 0, 0, 0] if self.lengths else None
        return {"where": where, "bias": bias, "lengths": lengths}


def joint_shape(terms: Sequence[Term | None]) -> tuple[int, ...] | None:
    shapes = [term.shape for term in terms if term]
    return jnp.broadcast_shapes(*shapes) if shapes else None


def _with_weight(bias: Any, where: Any) -> Any:
    """Leaves out the keys whose bias is far below that of another in their row."""
    bias, where = bias.astype(jnp.float32), True if where is None else where
    has_ordinary = ((bias > _FAR / 2) & where).any(-1, keepdims=True)
    return where & ~((bias <= _FAR) & has_ordinary)


def settle(
    scores: Scores, dropout: tuple[Term, ...], has_sink: bool, shape: tuple[int, ...]
) -> tuple[MaskOptions, tuple[Term, ...]]:
    """The masks, and those of the conditions on the weights that they do not already imply."""
    is_zeroed = bool(dropout)  # Then the kernel must not give an empty row's NaN.
    if scores.late_bias:
        _check_late_bias(scores, shape)
    if scores.added and (masks := _added(scores, has_sink, is_zeroed, shape)):
        return masks, dropout
    if scores.late_mask:
        raise Refusal(_LATE, scores.late_mask, _ADD_EARLIER)
    if scores.added:
        scores.add_bias(scores.added, scores.added.dtype)

    bias, fills = scores.bias, {_fill(scores, select.fill) for select in scores.selects}
    conditions = tuple(dict.fromkeys(c for select in scores.selects for c in select.conditions))
    is_far = all(fill == -math.inf or (fill <= _FAR and not bias) for fill in fills)
    if is_far and (has_sink or set(conditions) <= set(dropout)):  # An empty row gives 0.
        rest = tuple(condition for condition in dropout if condition not in conditions)
        return _with_flags(MaskOptions(bias, conditions), shape), rest
    if len(fills) > 1:
        if bias or has_sink or not _are_ranked(scores):
            cure = "give them one fill"
            raise Refusal("two masks have different fills", scores.selects[-1].node, cure)
        return _ranked(scores, is_zeroed), dropout
    fill = max(fills, default=-math.inf)
    masks = MaskOptions(bias, conditions, fill=None if is_zeroed and fill == -math.inf else fill)
    return _with_flags(masks, shape), dropout


def _added(
    scores: Scores, has_sink: bool, is_zeroed: bool, shape: tuple[int, ...]
) -> MaskOptions | None:
    """None if the additive mask must be a part of the bias."""
    assert scores.added and scores.fills
    bias, found = scores.bias, levels.levels(scores.fills) or set()
    is_left_out = found == {0, -math.inf}
    if not _are_ranked(scores) or (scores.bias_may_mask and not is_left_out):
        return None
    if has_sink or is_left_out:
        selected = (condition for select in scores.selects for condition in select.conditions)
        conditions = tuple(dict.fromkeys((*levels.conditions(scores.added), *selected)))
        fill = None if has_sink or is_zeroed else -math.inf
        return _with_flags(MaskOptions(bias, conditions, fill=fill), shape)
    if scores.selects or len(found) > 2:
        return _ranked(scores, is_zeroed)
    masks = _with_flags(MaskOptions(bias, levels.conditions(scores.added), fill=_LOWEST), shape)
    return dataclasses.replace(masks, is_added=not _keeps_a_key_in_each_row(masks, shape))


def _are_ranked(scores: Scores) -> bool:
    """Whether the fills alone decide which keys of a row have weight."""
    found = (scores.fills and levels.levels(scores.fills)) or set()
    for select in scores.selects:
        dtype = select.node.outputs[0].dtype
        if select.fill > max(levels.absorbing(dtype), _BELOW_ANY_SCORE):
            return False
    return 0 in found and levels.are_far_apart(found)


def _ranked(scores: Scores, is_zeroed: bool) -> MaskOptions:
    assert scores.fills
    conditions = tuple(dict.fromkeys(c for select in scores.selects for c in select.conditions))
    gives_nan = not is_zeroed and -math.inf in (levels.levels(scores.fills) or ())
    ranks = Ranks(cast(scores.fills, FLOAT32), gives_nan)
    return MaskOptions(scores.bias, conditions, fill=_LOWEST, ranks=ranks)


def _fill(scores: Scores, fill: float) -> float:
    dtype = scores.magnified_for
    return fill if dtype is None else sixteen_bits.magnified(number(fill, 0), dtype).number


def _check_late_bias(scores: Scores, shape: tuple[int, ...]) -> None:
    """A bias on the fill changes nothing if no masked key ever has weight."""
    conditions = tuple(c for select in scores.selects for c in select.conditions)
    is_filled = _keeps_a_key_in_each_row(_with_flags(MaskOptions(None, conditions), shape), shape)
    if scores.added or not (is_filled and _are_ranked(scores)) or scores.bias_may_mask:
        raise Refusal(_LATE, scores.late_bias, _ADD_EARLIER)


def _with_flags(masks: MaskOptions, shape: tuple[int, ...]) -> MaskOptions:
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
    bias, is_far = masks.bias, masks.fill is None or masks.fill <= _FAR
    reads_bias = _is_like_a_mask(bias, shape) and is_far and not band and not lengths
    masks = dataclasses.replace(
        masks, conditions=conditions, band=band, lengths=lengths, reads_bias=reads_bias
    )
    # A fill costs a launch, which is needless if it can never have weight.
    is_idle = not bias and (masks.fill or 0) <= _LOWEST / 2
    if is_idle and _keeps_a_key_in_each_row(masks, shape):
        return dataclasses.replace(masks, fill=None)
    return masks


def _is_like_a_mask(bias: Term | None, shape: tuple[int, ...]) -> bool:
    """Whether it is the same for all heads. Those may have become the last batch axis."""
    heads = max((axis for axis, size in enumerate(shape[:-2]) if size > 1), default=-3)
    return bias is not None and bias.shape[heads] == 1 < bias.shape[-1]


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


def _keeps_a_key_in_each_row(masks: MaskOptions, shape: tuple[int, ...]) -> bool:
    if masks.conditions or masks.lengths or masks.band is None:
        return False
    return masks.band.left is None or shape[-2] - masks.band.left <= shape[-1]
