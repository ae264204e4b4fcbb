"""Describes one whole attention, however it is spelled."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jax_softmax._backends.attention.plan import DEEPEST, DEPTH_STEP, obstacle
from jax_softmax._fuse.ir import factors
from jax_softmax._fuse.ir.factors import Layout, finest
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import Term, Terms, combined
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.logits import is_moderate
from jax_softmax._fuse.match.normalisers import Distribution
from jax_softmax._fuse.match.sink_columns import sink_column
from jax_softmax._fuse.rules.attention import levels, masks, operands, paths, roles
from jax_softmax._fuse.rules.attention.operands import Pair, Source
from jax_softmax._fuse.rules.attention.paths import Path, Step
from jax_softmax._fuse.rules.attention.scores import Scores, Weights
from jax_softmax._fuse.rules.rule import Refusal


class Weighting(NamedTuple):
    """Weights. If there is a `total`, the code divides by it only after the second product."""

    weights: Value
    distribution: Distribution
    clears_empty_rows: bool = False
    total: Value | None = None


@dataclasses.dataclass(frozen=True)
class Attention:
    """Its terms have the axes of the scores, `[..., H, T, S]`."""

    path: Path
    pairs: list[Pair]  # They are joined along the depth. The roles have the depth of the first.
    value: Source
    roles: roles.Roles
    scale: Term | None
    softcap: float | None
    masks: masks.MaskOptions
    sink: Term | None
    dropout: tuple[Term, ...]
    factor: Term | None  # Of each row of the result.

    @property
    def inputs(self) -> list[Value]:
        terms = filter(None, (self.scale, self.sink, self.factor, *self.masks.terms, *self.dropout))
        leaves = (value for term in terms for value in term.leaves())
        sources = (source.value for pair in self.pairs for source in (pair.query, pair.key))
        return list(dict.fromkeys([*sources, self.value.value, *leaves]))


class Describer:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._opened = Terms(opens_floats=True)

    def readings(self, softmax: Weighting) -> Iterator[Attention | Refusal]:
        """One for each product that could give the scores."""
        if (later := paths.way_on(softmax.weights)) is None:
            return
        column, axes = sink_column(softmax.distribution), softmax.distribution.axes
        logits = (column or softmax.distribution).logits
        sink = column.sink if column else None
        for first, earlier in paths.ways_back(logits):
            try:
                links = paths.without_slice(later, column) if column else later
                if (path := paths.line_up(first, earlier, logits, axes, links)) is None:
                    continue
                with contextlib.suppress(Refusal):  # An added product may still be a bias.
                    if joined := paths.with_added_product(path):
                        yield self._described(joined, softmax, sink)
                yield self._described(path, softmax, sink)
            except Refusal as refusal:
                yield refusal

    def _described(self, path: Path, softmax: Weighting, column: Value | None) -> Attention:
        if softmax.total and not paths.divides_result(path, softmax.total, self._terms):
            raise Refusal(
                "the row's sum does other things than divide the result", softmax.total.node
            )
        (query, key, _), *added = pairs = operands.pairs_of(path, self._terms)
        value = operands.source_of(path.value, self._terms, False)
        operands.check_precision(path, pairs, value)
        _check_kernel(path, query)
        own_mask, own_sink = softmax.distribution.mask, softmax.distribution.sink
        if column and (own_mask or own_sink):
            raise Refusal("a sink's column meets the softmax's own `where`", softmax.weights.node)

        of_logits = path.logits.layout
        mask, sink = (
            self._terms.of_operand(array, len(of_logits)) if array else None
            for array in (own_mask, column or own_sink)
        )
        others = {step: self._operands_of(step) for step in (*path.before, *path.after)}
        placed = [operand for own in others.values() for operand in own]
        placed += [(mask, of_logits)] if mask else []
        assigned = roles.assign(
            path, query, key, value, placed, (sink, of_logits) if sink else None
        )
        if any(set(pair.key.factors) - {*finest(*assigned.of_key, pair.depth)} for pair in added):
            raise Refusal("an added product has more key heads than the first", path.first)

        def lined_up(term: Term, layout: Layout) -> Term:
            return factors.regrouped(term, layout, assigned.of_scores)

        shape = tuple(map(factors.extent, assigned.of_scores))
        scores, weights = Scores(len(shape)), Weights()
        for op, scalar in (*query.scalings, *key.scalings):
            scores.multiply(op, lined_up(scalar, ((),) * len(scalar.shape)), path.first)
        for step in path.before:
            scores.then(step, [lined_up(*operand) for operand in others[step]])
        own = tuple(indices.conditions(lined_up(mask, of_logits))) if mask else ()
        scores.select(own, -math.inf, softmax.weights.node or path.first)
        weights.conditions += own if softmax.clears_empty_rows else ()
        for step in path.after:
            weights.then(step, [lined_up(*operand) for operand in others[step]])
        if softmax.total and not set(own) <= set(weights.conditions):
            raise Refusal(
                "the row's sum leaves out keys that the product takes", softmax.total.node
            )

        settled, dropout = masks.settle(scores, weights.conditions, bool(sink), shape)
        scale, softcap = _scale_then_cap(scores, path)
        sink = sink and lined_up(sink, of_logits)
        return Attention(
            path,
            pairs,
            value,
            assigned,
            scale,
            softcap,
            settled,
            sink,
            dropout,
            weights.factor,
        )

    def _operands_of(self, step: Step) -> list[tuple[Term, Layout]]:
        """Float arithmetic is looked into only where it hides a mask."""
        if step.name == "select_n":
            return [(self._terms(value), layout) for value, layout in step.others]
        if step.name not in ("add", "sub", "mul", "div"):
            return []
        ((value, layout),) = step.others
        opened = self._opened(value)
        return [(opened if levels.holds_a_flag(opened) else self._terms(value), layout)]


def _check_kernel(path: Path, query: Source) -> None:
    if max(path.depth, factors.extent(path.value_depth)) > DEEPEST:
        raise Refusal(f"the kernels take a depth of up to {DEEPEST}", path.first)
    padded = jax.core.ShapedArray((DEPTH_STEP,), query.value.dtype)
    if reason := obstacle({"query": padded, "value": padded}, "cuda"):
        raise Refusal(reason)


def _scale_then_cap(scores: Scores, path: Path) -> tuple[Term | None, float | None]:
    scale, softcap = scores.scale, None
    if scores.cap:
        softcap = scores.cap.number
        if not is_moderate(softcap):
            tanh = next(step.node for step in path.before if step.node.name == "tanh")
            raise Refusal("the softcap is no positive constant", tanh)
        scale = combined("mul", scale, scores.cap)
    if scale and scale.size > 1 and path.first.outputs[0].dtype.itemsize > 2:
        # It would go into the queries, and be rounded with them.
        cure = "scale the queries in 16 bits"
        raise Refusal("float32 scores have a scale for each head or row", path.first, cure)
    return scale, softcap
