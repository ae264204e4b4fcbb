"""Gives each factor of the scores its place among the axes that `attention` takes.

Several choices are right. The best one expands no mask, and neither copies nor repeats the keys.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_softmax._fuse.ir.factors import Factors, Layout, extent, finest, pieces
from jax_softmax._fuse.ir.terms import BOOL, Term
from jax_softmax._fuse.rules.attention.operands import Source
from jax_softmax._fuse.rules.attention.paths import Path

# Up to this many rows that share their keys are as well taken for a group of heads.
_FEW = 32


class Roles(NamedTuple):
    batch: Layout
    queries: Factors
    key_heads: Factors
    group: Factors  # The heads that share one key head.
    keys: Factors
    depth: Factors
    value_depth: Factors

    @property
    def heads(self) -> Factors:
        return (*self.key_heads, *self.group)

    @property
    def of_query(self) -> Layout:
        return (*self.batch, self.queries, self.heads, self.depth)

    @property
    def of_key(self) -> Layout:
        return (*self.batch, self.keys, self.key_heads, self.depth)

    @property
    def of_value(self) -> Layout:
        return (*self.batch, self.keys, self.key_heads, self.value_depth)

    @property
    def of_scores(self) -> Layout:
        return (*self.batch, self.heads, self.queries, self.keys)

    @property
    def of_result(self) -> Layout:
        return (*self.batch, self.queries, self.heads, self.value_depth)


def assign(
    path: Path,
    query: Source,
    key: Source,
    value: Source,
    options: Sequence[tuple[Term, Layout]],
    sink: tuple[Term, Layout] | None,
) -> Roles:
    """`options` are the masks, biases and scales of the steps between the products."""
    found = [(term.dtype, own) for term, layout in options for _, own in pieces(term, layout)]
    of_sink = [own for _, own in pieces(*sink)] if sink else []
    # Only now are the factors split as far as they will be.
    dependences = [set(finest(*own)) for _, own in found]
    masked = {factor for dtype, own in found if dtype == BOOL for factor in finest(*own)}
    by_head = {factor for own in of_sink for factor in finest(*own)}

    def badness(roles: Roles) -> tuple[int, ...]:
        copies = 1 + (key.factors != finest(*roles.of_key))
        entries = copies * (extent(finest(*roles.of_key)) + extent(finest(*roles.of_value)))
        for own in dependences:
            entries += extent(finest(*(axis for axis in roles.of_scores if own & set(axis))))
        count, is_transposed = extent(roles.queries), query.factors != finest(*roles.of_query)
        few = count if count <= _FEW else 0
        return entries, masked.isdisjoint(roles.queries), few, is_transposed, -count

    choices = _choices(path, query, key, value)
    return min((roles for roles in choices if by_head.isdisjoint(roles.queries)), key=badness)


def _choices(path: Path, query: Source, key: Source, value: Source) -> Iterator[Roles]:
    depth, value_depth = finest(path.products[0].depth), finest(path.value_depth)
    keys = finest(path.keys)
    in_order = dict.fromkeys((*query.factors, *key.factors, *finest(*path.logits.layout)))
    keys = tuple(factor for factor in in_order if factor in keys)
    rows = [factor for factor in in_order if factor not in (*keys, *depth)]
    shared = [factor for factor in rows if factor not in (*key.factors, *value.factors)]

    # A key head that is slower in memory than the keys is a batch axis, which spares a transpose.
    inner = [
        factor
        for source in (key, value)
        for factor in itertools.dropwhile(lambda factor: factor not in keys, source.factors)
    ]
    stored = [factor for factor in dict.fromkeys((*key.factors, *rows)) if factor in rows]
    heads = tuple(factor for factor in stored if factor in inner)
    orders = rows, [factor for factor in finest(*path.logits.layout) if factor not in keys]
    ends = itertools.combinations(range(len(rows) + 1), 2)
    runs = (order[start:stop] for start, stop in ends for order in orders)
    for queries in ([], *(run for run in runs if set(run) <= set(shared))):
        rest = [factor for factor in shared if factor not in queries]
        for count, start in itertools.product(range(len(heads) + 1), range(len(rest) + 1)):
            key_heads, group = heads[count:], tuple(rest[start:])
            batch = tuple((f,) for f in stored if f not in (*queries, *key_heads, *group))
            yield Roles(batch, tuple(queries), key_heads, group, keys, depth, value_depth)
