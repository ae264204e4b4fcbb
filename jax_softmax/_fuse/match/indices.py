"""Reads integer expressions: which entry of each row a gather takes, one-hots, and band masks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.graph import Node
from jax_softmax._fuse.ir.terms import BOOL, Term, Terms, apply, cast, iota, number, viewed
from jax_softmax._fuse.ir.views import View, per_row, without_ones

_LARGEST_CONSTANT_READ = 2**24
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}

# The factor of each axis's index, and under None the constant.
Affine = dict[int | None, int]


class Labels(NamedTuple):
    """A column for each row. `outside` says what one that is out of range gives."""

    columns: Term
    outside: str  # "fill", "clip", or "clip_value", which has no gradient.
    fill: float = 0.0

    @property
    def is_nan_outside(self) -> bool:
        return self.outside == "fill" and math.isnan(self.fill)


class Band(NamedTuple):
    """Keeps `query - left <= column <= query + right`, where `query` is the index along `axis`."""

    axis: int
    left: int | None
    right: int | None


def gathered_labels(node: Node, axis: int, terms: Terms) -> Labels | None:
    """The labels, if the gather takes one entry from each row, in the rows' order."""
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    rows = per_row(operand.shape, (axis,))
    indexed = list(map(int, numbers.start_index_map))
    if axis not in indexed or any(size != 1 for size in node.params["slice_sizes"]):
        return None
    if without_ones(indices.shape[:-1]) != without_ones(rows):
        return None
    # For each batch axis, the axis of `indices` that must run along it.
    long_axes = ([a for a, n in enumerate(s) if n != 1] for s in (rows, indices.shape[:-1]))
    runs_along = dict(zip(*long_axes, strict=True))
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    join = indices.made_by("concatenate")
    parts = join.inputs if join and len(indexed) > 1 else [indices]
    if len(parts) != len(indexed) or any(part.shape[-1] != 1 for part in parts):
        return None
    columns = {a: terms(part) for a, part in zip(indexed, parts, strict=True)}
    for a in {*runs_along, *indexed} - {axis}:
        expected = {runs_along[a]: 1} if a in runs_along else {}
        is_batched = a in batched and batched[a] == runs_along.get(a)
        if not is_batched and (a not in columns or _affine(columns[a]) != expected):
            return None
    mode = getattr(node.params["mode"], "name", "")
    outside = {"FILL_OR_DROP": "fill", "CLIP": "clip", "PROMISE_IN_BOUNDS": "clip_value"}.get(mode)
    if outside is None:
        return None
    fill = node.params["fill_value"]
    labels = viewed(columns[axis], View("reshape", parts[0].shape, rows))
    return Labels(labels, outside, math.nan if fill is None else float(fill))


def gathered_column(node: Node, terms: Terms) -> Labels | None:
    """The column, if the gather takes the same one of every row, as `x[..., [-1]]` does."""
    (operand, index), rank = node.inputs, len(node.inputs[0].shape)
    rows, indexed = (*operand.shape[:-1], 1), node.params["dimension_numbers"].start_index_map
    takes_a_column = tuple(node.params["slice_sizes"]) == rows == node.outputs[0].shape
    is_clipped = getattr(node.params["mode"], "name", "") in ("CLIP", "PROMISE_IN_BOUNDS")
    if takes_a_column and is_clipped and tuple(indexed) == (rank - 1,) and {*index.shape} == {1}:
        return Labels(viewed(terms(index), View("reshape", index.shape, (1,) * rank)), "clip")
    return None


def is_squeeze(node: Node, terms: Terms) -> bool:
    """Whether it is a gather that only drops an axis of size 1, as `take(0, axis)` may."""
    if node.name != "gather" or node.inputs[1].shape != (1,):
        return False
    is_whole = tuple(node.params["slice_sizes"]) == node.inputs[0].shape
    return is_whole and _affine(terms(node.inputs[1])) == {}


def one_hot_labels(term: Term, axis: int, width: int) -> Labels | None:
    """The labels, if the term is `labels == arange(width)`."""
    if term.op == "eq" and jnp.issubdtype(term.args[0].dtype, jnp.integer):
        for labels, columns in (term.args, term.args[::-1]):
            if (
                labels.is_per_row((axis,))
                and term.shape[axis] == width
                and _affine(columns) == {axis: 1}
            ):
                return Labels(labels, "fill")
    return None


def conditions(term: Term, wanted: bool = True) -> Iterator[Term]:
    """Boolean terms that all hold exactly where `bool(term)` is `wanted`."""
    op, args = term.op, term.args
    is_bool = term.dtype == BOOL
    if op == "number" and bool(term.number) == wanted:
        return
    if op == "cast" and _is_flag(args[0]):
        yield from conditions(args[0], wanted)
    elif op == "not" and is_bool:
        yield from conditions(args[0], not wanted)
    elif op in ("ne", "gt", "eq") and args[1].number == 0 and _is_flag(args[0]):
        yield from conditions(args[0], wanted != (op == "eq"))
    elif op == ("and" if wanted else "or") and is_bool:
        for arg in args:
            yield from conditions(arg, wanted)
    elif op == "select_n" and args[1].number == 0 and (wanted or args[2].number):
        yield from conditions(args[0], wanted)
        yield from conditions(args[2]) if wanted else ()
    elif not wanted and op in _OPPOSITES and jnp.issubdtype(args[0].dtype, jnp.integer):
        yield apply(_OPPOSITES[op], *args)
    else:
        yield cast(term, BOOL) if wanted else apply("not", cast(term, BOOL))


def split_band(masks: tuple[Term, ...], axis: int) -> tuple[Band | None, tuple[Term, ...]]:
    """Separates the causal and window conditions on rows along `axis` from the others."""
    bands = [_band(mask, axis) for mask in masks]
    first = next(filter(None, bands), None)
    if first is None:
        return None, masks
    alike = [band for band in bands if band and band.axis == first.axis]
    left = min((band.left for band in alike if band.left is not None), default=None)
    right = min((band.right for band in alike if band.right is not None), default=None)
    others = tuple(mask for mask, band in zip(masks, bands, strict=True) if band not in alike)
    return Band(first.axis, left, right), others


def band_start(band: Band, shape: tuple[int, ...], axis: int) -> Term:
    """The band's left edge as a mask."""
    reach = number(band.left, len(shape), np.dtype("int32"))
    return apply("ge", apply("add", iota(shape, axis), reach), iota(shape, band.axis))


def _band(mask: Term, axis: int) -> Band | None:
    others = [a for a, size in enumerate(mask.shape) if size != 1 and a != axis]
    if len(others) != 1 or mask.shape[axis] == 1:
        return None
    (query,) = others
    if (data := constant(mask)) is not None:
        matrix = data.reshape(without_ones(mask.shape))
        is_causal = query < axis and np.array_equal(matrix, np.tri(*matrix.shape, dtype=bool))
        return Band(query, None, 0) if is_causal else None
    if mask.op not in _OPPOSITES:
        return None
    larger, smaller = mask.args if mask.op in ("ge", "gt") else mask.args[::-1]
    if (margin := _sum(_affine(larger), _affine(smaller), -1)) is None:
        return None
    reach = margin.pop(None, 0) - (mask.op in ("gt", "lt"))
    if reach >= 0 and margin == {query: 1, axis: -1}:
        return Band(query, None, reach)
    return Band(query, reach, None) if reach >= 0 and margin == {query: -1, axis: 1} else None


def _is_flag(term: Term) -> bool:
    """Whether it holds only 0 and 1."""
    if term.op == "select_n":
        return all(map(_is_flag, term.args[1:]))
    return (
        term.dtype == BOOL
        or term.number in (0, 1)
        or (term.op == "cast" and _is_flag(term.args[0]))
    )


def _affine(term: Term) -> Affine | None:
    """The term as a sum of multiples of indices, if it is one and never wraps around."""
    if not jnp.issubdtype(term.dtype, jnp.integer):
        return None
    form = _unchecked_affine(term)
    limits = jnp.iinfo(term.dtype)
    if form is None:
        return None
    lowest, highest = _extremes(form, term)
    return form if limits.min <= lowest and highest <= limits.max else None


def _unchecked_affine(term: Term) -> Affine | None:
    op, args = term.op, term.args
    if op == "number":
        return _sum({None: term.number}, {}, 1)
    if op == "iota":
        return {term.shape.index(term.size): 1}
    if op == "cast":
        return _affine(args[0])
    if op in ("add", "sub"):
        return _sum(_affine(args[0]), _affine(args[1]), 1 if op == "add" else -1)
    if op == "select_n" and (choices := constant(args[0])) is not None:
        return None if choices.any() else _affine(args[1])
    if op == "select_n" and args[0].op == "lt" and args[0].args[0] == args[1]:
        # Indexing adds the size to a negative index.
        form, bound = _affine(args[1]), args[0].args[1].number
        return (
            form if form is not None and bound == 0 and _extremes(form, args[1])[0] >= 0 else None
        )
    data = constant(term) if len(without_ones(term.shape)) == 1 else None
    is_range = data is not None and np.array_equal(data.ravel(), np.arange(term.size))
    return {term.shape.index(term.size): 1} if is_range else None


def _sum(first: Affine | None, second: Affine | None, sign: int) -> Affine | None:
    if first is None or second is None:
        return None
    total = {key: first.get(key, 0) + sign * second.get(key, 0) for key in first | second}
    return {key: factor for key, factor in total.items() if factor}


def _extremes(form: Affine, term: Term) -> tuple[int, int]:
    spans = [factor * (term.shape[axis] - 1) for axis, factor in form.items() if axis is not None]
    start = form.get(None, 0)
    return start + sum(min(s, 0) for s in spans), start + sum(max(s, 0) for s in spans)


def constant(term: Term) -> Any:
    """The entries, in order, of a term that is an array closed over by the function."""
    while term.op == "view" and term.what.keeps_order:
        term = term.args[0]
    is_readable = term.op == "leaf" and term.size <= _LARGEST_CONSTANT_READ
    return term.what.on_host() if is_readable else None
