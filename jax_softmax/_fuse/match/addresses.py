"""Recognises a gather or a scatter that moves entries within each row, and never between rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.terms import Term, Terms


def columns_of(node: Node, terms: Terms, width_of: Callable[[Value], int | None]) -> Value | None:
    """The array that holds the columns which the node addresses in each row of its operand.

    `width_of` knows which arrays hold only valid columns, and of rows how wide. The operand may be
    those rows in any shape, even flat, since the addresses are checked as offsets in memory.
    """
    (operand, indices, *_), numbers = node.inputs, node.params["dimension_numbers"]
    shape, listed = operand.shape, indices.shape[:-1]
    if node.name == "gather":
        indexed, batched = numbers.start_index_map, numbers.start_indices_batching_dims
        is_single = all(size == 1 for size in node.params["slice_sizes"])
    else:
        indexed, batched = (
            numbers.scatter_dims_to_operand_dims,
            numbers.scatter_indices_batching_dims,
        )
        is_single = math.prod(node.inputs[2].shape) == math.prod(listed)
    join = indices.made_by("concatenate")
    parts = join.inputs if join and len(indexed) > 1 else [indices]
    if not is_single or [part.shape for part in parts] != [(*listed, 1)] * len(indexed):
        return None

    columns: Value | None = None
    starts: Any = 0
    for axis, along in zip(numbers.operand_batching_dims, batched, strict=True):
        starts = starts + np.indices((*listed, 1), sparse=True)[along] * math.prod(
            shape[axis + 1 :]
        )
    for axis, part in zip(indexed, parts, strict=True):
        term = _unwrapped(terms(part))
        if axis < len(shape) - 1:
            constant = _evaluated(term)
        elif term.op == "add":
            first, second = term.args[:: 1 if _whole(term.args[0], part) else -1]
            columns, constant = _whole(first, part), _evaluated(second)
        else:
            columns, constant = _whole(term, part), np.zeros((), int)
        if constant is None or constant.min() < 0 or constant.max() >= shape[axis]:
            return None
        starts = starts + constant * math.prod(shape[axis + 1 :])
    if columns is None or not (width := width_of(columns)) or shape[-1] % width:
        return None
    rows = math.prod(shape) // width
    if math.prod(listed) % rows:
        return None
    starts = np.broadcast_to(starts, (*listed, 1)).reshape(rows, -1)
    return columns if (starts == np.arange(rows)[:, None] * width).all() else None


def is_column_numbers(term: Term, width: int) -> bool:
    """Whether every row of the term is `arange(width)`."""
    numbers = _evaluated(term) if term.size == term.shape[-1] == width else None
    return numbers is not None and np.array_equal(numbers.ravel(), np.arange(width))


def bare(term: Term) -> Term:
    """Without the steps that change no index that is in range: casts, reshapes and the wrap."""
    while True:
        term = _unwrapped(term)
        is_cast = term.op == "cast" and term.dtype.kind == "i" and term.dtype.itemsize >= 4
        if not (is_cast or (term.op == "view" and term.what.keeps_order)):
            return term
        term = term.args[0]


def _unwrapped(term: Term) -> Term:
    """Indexing adds the size to an index that is negative."""
    if term.op == "select_n" and (test := term.args[0]).op == "lt":
        return term.args[1] if test.args[0] == term.args[1] and test.args[1].number == 0 else term
    return term


def _whole(term: Term, like: Value) -> Value | None:
    term = bare(term)
    is_whole = term.op == "leaf" and term.what.data is None and term.size == math.prod(like.shape)
    return term.what if is_whole else None


def _evaluated(term: Term) -> Any:
    """The entries of an integer term that is made of constants."""
    term = _unwrapped(term)
    args = [_evaluated(arg) for arg in term.args]
    if term.dtype.kind not in "iub" or any(arg is None for arg in args):
        return None
    if term.op == "number":
        return np.full(term.shape, term.number)
    if term.op == "iota":
        return np.arange(term.size).reshape(term.shape)
    if term.op == "leaf" and (entries := term.what.on_host()) is not None:
        return entries.astype(int)
    if term.op == "view" and term.what.kind == "broadcast":
        return np.broadcast_to(args[0], term.shape)
    if term.op == "view" and term.what.keeps_order:
        return args[0].reshape(term.shape)
    if term.op == "select_n":
        return np.where(args[0], args[2], args[1])
    if term.op in ("add", "mul", "cast") and term.dtype != bool:
        result = np.asarray(sum(args) if term.op == "add" else math.prod(args))
        return result if 0 <= result.min() <= result.max() <= np.iinfo(term.dtype).max else None
    return None
