"""Computes what `filters.py` matches, with the ties and special values of a sort."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._api.sample import filter_logits
from jax_softmax._fuse.ir.tangents import with_tangent_of
from jax_softmax._fuse.match.rankings import (
    Count,
    Entry,
    Nucleus,
    Ranking,
    Result,
    Sorted,
    Unsorted,
)
from jax_softmax._fuse.rules.rule import Arrays


class _Edge(NamedTuple):
    """Some first ranks, as a threshold: all entries above it, and `ties` of those equal to it."""

    threshold: Array
    above: Array
    ties: Any


class UnsortedRows:
    """Computes a ranking's results from the unsorted rows. XLA drops whatever is then not read."""

    def __init__(self, ranking: Ranking, arrays: Arrays) -> None:
        self._ranking, self._arrays = ranking, arrays
        self._edges: dict[Any, _Edge] = {}
        # XLA may skip a 16-bit rounding where it computes `x` again, and ties would then differ.
        self._x = jax.lax.optimization_barrier(jnp.asarray(arrays[ranking.x]))
        self._frozen = jax.lax.stop_gradient(self._x)
        # A NaN ranks at one end, as an infinity does.
        self._keys = jnp.where(
            jnp.isnan(self._frozen), jnp.inf if ranking.nans_first else -jnp.inf, self._frozen
        )

    def compute(self, result: Result, dtype: Any) -> Array:
        if isinstance(result, Count):
            return self._count(result)
        return self._entry(result) if isinstance(result, Entry) else self._unsorted(result, dtype)

    def _count(self, count: Count) -> Array:
        mask, length = count.mask, self._ranking.length
        assert mask.nucleus is not None
        size = self._size(mask.nucleus)
        trues = size if mask.inside else length - size
        if not count.is_argmax:
            return trues
        return (length - trues) % length * (mask.inside != mask.is_descending)

    def _entry(self, entry: Entry) -> Array:
        last, place = self._ranking.length - 1, entry.place
        if entry.nucleus:
            edge = self._nucleus_edge(entry.nucleus)
            value = edge.threshold
        else:
            assert place is not None
            columns = place.columns(self._arrays)
            rank = jnp.clip(columns, 0, min(last, jnp.iinfo(columns.dtype).max)).astype(jnp.int32)
            rank = rank if entry.is_descending else last - rank
            edge = self._first(rank + 1)
            nans = _count(jnp.isnan(self._frozen))
            is_nan = rank < nans if self._ranking.nans_first else rank >= self._x.shape[-1] - nans
            is_nan |= entry.is_minimum & (nans > 0)
            value = jnp.where(is_nan, jnp.nan, edge.threshold)
        numbers = self._tie_numbers(edge)
        if entry.is_minimum:
            is_least = (self._frozen == value) & (numbers <= edge.ties)
            source = self._x.sum(-1, keepdims=True, where=is_least) / edge.ties.astype(value.dtype)
        else:
            is_it = (self._keys == edge.threshold) & (numbers == edge.ties)
            source = self._x.sum(-1, keepdims=True, where=is_it)
        value = with_tangent_of(value, source)
        if entry.nucleus or place is None or (place.outside == "clip" and columns.size == 1):
            return value
        # A gather of its own treats a place that is out of range as the code does, checks included.
        mode = {"clip_value": "promise_in_bounds"}.get(place.outside, place.outside)
        return jnp.take_along_axis(
            jnp.broadcast_to(value, self._ranking.shape),
            columns,
            -1,
            mode,
            place.fill if mode == "fill" else None,
            wrap_negative_indices=False,
        )

    def _unsorted(self, unsorted: Unsorted, dtype: Any) -> Array:
        content, background = unsorted
        values = jnp.asarray(self._x if isinstance(content, Sorted) else content).astype(dtype)
        if isinstance(content, Sorted) and (nucleus := content.nucleus):
            edge = self._nucleus_edge(nucleus)
            kept = self._kept(
                edge._replace(ties=self._size(nucleus._replace(least=0)) - edge.above)
            )
            kept |= nucleus.top_p(self._arrays) >= 1
            if nucleus.least == 1:
                kept |= (edge.above == 0) & self._kept(edge._replace(ties=1))
            elif nucleus.least:
                kept |= self._kept(self._first(nucleus.least))
            is_mask = content.kind == "mask"
            values = kept == content.inside if is_mask else jnp.where(kept, values, content.fill)
        if background is None:
            return values
        return jnp.where(self._is_ranked, values, background(self._arrays))

    @functools.cached_property
    def _is_ranked(self) -> Array:
        return self._kept(self._first(self._ranking.length))

    def _first(self, count: Any) -> _Edge:
        """The edge of the first `count` ranks."""
        per_row = count if jnp.ndim(count) == 0 else self._per_row(count)
        is_kept = filter_logits(self._keys, top_k=per_row) > -jnp.inf
        # The kernel never keeps -inf.
        least = jnp.where(is_kept, self._keys, jnp.inf).min(-1, keepdims=True)
        threshold = jnp.where(_count(is_kept) < count, -jnp.inf, least)
        above = _count(self._keys > threshold)
        return _Edge(threshold, above, count - above)

    def _nucleus_edge(self, nucleus: Nucleus) -> _Edge:
        if nucleus.search not in self._edges:
            self._edges[nucleus.search] = self._search(nucleus)
        return self._edges[nucleus.search]

    def _search(self, nucleus: Nucleus) -> _Edge:
        """With its last rank. The threshold of a row that holds a NaN is NaN."""
        logits, top_p = self._frozen, jax.lax.stop_gradient(nucleus.top_p(self._arrays))
        if not self._ranking.is_whole:
            logits = jnp.where(self._is_ranked, logits, -jnp.inf)
        if nucleus.temperature is None:
            logits = jnp.log(logits.astype(jnp.float32))
        filtered = filter_logits(
            logits, temperature=nucleus.temperature or 1.0, top_p=self._per_row(top_p)
        )
        threshold = jnp.where(filtered == -jnp.inf, jnp.inf, self._frozen).min(-1, keepdims=True)
        threshold = jnp.minimum(threshold, self._frozen.max(-1, keepdims=True))

        # The kernel keeps every tie, where a sort takes only as many as reach top_p.
        scaled = logits.astype(jnp.float32) / (nucleus.temperature or 1.0)
        shares = jax.nn.softmax(scaled)
        is_above, is_tied = self._frozen > threshold, self._frozen == threshold
        missing = top_p - jnp.where(is_above, shares, 0).sum(-1, keepdims=True)
        needed = missing / jnp.where(is_tied, shares, 0).max(-1, keepdims=True)
        needed = jnp.ceil(needed) if nucleus.is_strict else jnp.floor(needed) + 1
        ties = jnp.where(needed > 1, jnp.minimum(needed, _count(is_tied)), 1).astype(jnp.int32)
        return _Edge(threshold, _count(is_above), ties)

    def _size(self, nucleus: Nucleus) -> Array:
        edge, length = self._nucleus_edge(nucleus), self._ranking.length
        size = edge.above + edge.ties - (not nucleus.has_last)
        size = jnp.where(nucleus.top_p(self._arrays) >= 1, length, size)
        return jnp.clip(size, nucleus.least, length)

    def _tie_numbers(self, edge: _Edge) -> Array:
        """Numbers the entries that equal the threshold from 1, in the order of their ranks."""
        is_tied = (self._keys == edge.threshold).astype(jnp.int32)
        return jax.lax.cumsum(is_tied, self._x.ndim - 1, not self._ranking.earlier_ties_first)

    def _kept(self, edge: _Edge) -> Array:
        is_late_tie = (self._keys == edge.threshold) & (self._tie_numbers(edge) > edge.ties)
        return ~(self._keys < edge.threshold) & ~is_late_tie

    def _per_row(self, array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        return jnp.broadcast_to(array.squeeze(-1), self._x.shape[:-1])


def _count(mask: Array) -> Array:
    return mask.sum(-1, jnp.int32, keepdims=True)
