"""Follows the parts of axes through reshapes, transposes and broadcasts.

A factor is one index that code loops over, such as the batch or the head. An axis holds several
factors once a reshape has merged them, and a reshape that cuts through a factor splits it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax

from jax_softmax._fuse.ir.terms import Term, apply, viewed
from jax_softmax._fuse.ir.views import Shape, View


@dataclasses.dataclass(eq=False)
class Factor:
    size: int
    parts: "tuple[Factor, ...]" = ()  # The slower one first, once it has been split.


Factors = tuple[Factor, ...]
Layout = tuple[Factors, ...]  # Those of each axis of an array. An axis of size 1 has none.


def new_layout(shape: Shape) -> Layout:
    return tuple((Factor(size),) if size != 1 else () for size in shape)


def finest(*axes: Iterable[Factor]) -> Factors:
    """The factors of the axes in order, as they are split by now."""
    return tuple(
        part
        for axis in axes
        for factor in axis
        for part in (finest(factor.parts) if factor.parts else [factor])
    )


def extent(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def restricted(layout: Layout, shape: Shape) -> Layout:
    """The layout of an operand of that shape, which broadcasts to an array with `layout`."""
    return tuple(axis if size != 1 else () for axis, size in zip(layout, shape, strict=False))


def after(layout: Layout | None, views: Iterable[View]) -> Layout | None:
    """The layout of the views' result. None if they cut, repeat or interleave entries."""
    for view in (view for view in views if not view.is_idle):
        if layout is None or view.kind not in ("transpose", "reshape"):
            return None
        is_transpose = view.kind == "transpose"
        layout = (
            tuple(layout[a] for a in view.numbers) if is_transpose else _cut(layout, view.after)
        )
    return layout


def before(layout: Layout | None, views: Sequence[View]) -> Layout | None:
    """The layout of the views' operand, which lacks the factors that they broadcast it along."""
    for view in views[::-1]:
        if layout is not None and view.kind == "broadcast":
            layout = restricted(layout, view.before)
        else:
            layout = after(layout, [view.inverse()])
    return layout


def regrouping(source: Layout, target: Layout, is_full: bool = False) -> list[View]:
    """The views from one layout to another that has all its factors.

    Unless `is_full`, an axis with none of the source's factors gets size 1.
    """
    own = finest(*source)
    axes = [axis if is_full or set(axis) & set(own) else () for axis in map(finest, target)]
    wanted = finest(*axes)
    order = tuple(own.index(factor) for factor in wanted if factor in own)
    shape, views = tuple(map(extent, source)), list[View]()

    def then(kind: str, sizes: Iterable[int], numbers: tuple[int, ...] = ()) -> None:
        views.append(View(kind, views[-1].after if views else shape, tuple(sizes), numbers))

    if list(order) != sorted(order):
        then("reshape", (factor.size for factor in own))
        then("transpose", (own[place].size for place in order), order)
    if len(own) < len(wanted):
        then("reshape", (factor.size if factor in own else 1 for factor in wanted))
        then("broadcast", (factor.size for factor in wanted))
    then("reshape", map(extent, axes))
    return views


def rearranged(array: jax.Array, source: Layout, target: Layout) -> jax.Array:
    """The array in the `target` layout, repeated along the factors that it lacks."""
    for view in regrouping(source, target, is_full=True):
        array = array if view.is_idle else view(array)
    return array


def pieces(term: Term, layout: Layout) -> Iterator[tuple[Term, Layout]]:
    """The arrays that a term is computed from, each with only the factors that it varies along."""
    layout = restricted(layout, term.shape)
    inner = _operands(term, layout)
    if not inner:
        yield term, layout
    for operand in inner:
        yield from pieces(*operand)


def regrouped(term: Term, layout: Layout, target: Layout) -> Term:
    """The term in the `target` layout, with the broadcasts that its reshapes hid undone."""
    layout = restricted(layout, term.shape)
    inner = _operands(term, layout)
    if not inner:
        return functools.reduce(viewed, regrouping(layout, target), term)
    args = [regrouped(*operand, target) for operand in inner]
    return args[0] if term.op == "view" else apply(term.op, *args, dtype=term.dtype)


def _operands(term: Term, layout: Layout) -> list[tuple[Term, Layout]]:
    if term.op == "view":
        earlier = before(layout, [term.what])
        return [] if earlier is None else [(term.args[0], earlier)]
    return [(arg, layout) for arg in term.args]


def _cut(layout: Layout, shape: Shape) -> Layout | None:
    pending, axes = list(finest(*layout)), []
    for size in shape:
        axis = []
        while size > 1:
            factor = pending.pop(0)
            if size % factor.size:
                if factor.size % size:
                    return None
                factor.parts = Factor(size), Factor(factor.size // size)
                pending[:0] = factor.parts
                continue
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)
