"""A softmax's logits, as an array that a kernel reads and the options that it applies."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax

from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import (
    BOOL,
    FLOAT32,
    Term,
    apply,
    cast,
    combined,
    number,
    viewed,
)
from jax_softmax._fuse.ir.views import Axes, View, pushed


class Guard(NamedTuple):
    """The options mean what the code means only if the data pass some tests."""

    everywhere: tuple[Term, ...]  # Each must hold at every entry.
    in_each_row: Term | None  # It must hold at some entry of each row.
    as_written: "Logits"  # For other data. Its `x` is computed, so it is XLA's to read.


@dataclasses.dataclass(frozen=True)
class Logits:
    """`views(where(masks, cap * tanh(scale * x) + bias, fill))`, or without `cap` and `tanh`.

    The axes and the options line up with `x`, which the kernel reads.
    """

    x: Term
    axes: Axes
    views: tuple[View, ...] = ()
    scale: Term | None = None
    cap: Term | None = None
    bias: Term | None = None
    masks: tuple[Term, ...] = ()
    fill: float = -math.inf
    unwritten: tuple[Term, ...] = ()  # The masks that only `where=` applies, and no logit shows.
    cuts: tuple[Term, ...] = ()  # The masks that stand for slices, which later steps cannot fill.
    late_bias: Term | None = None  # What of the bias the code adds after a mask of -inf.
    guard: Guard | None = None
    offset: Term | None = None  # Added to each row's logsumexp. See `offsets.py`.
    absorbed: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def width(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """As the softmax sees them."""
        return self.views[-1].after if self.views else self.x.shape

    @property
    def options(self) -> list[Term]:
        return [
            term for term in (self.scale, self.cap, self.bias, self.offset, *self.masks) if term
        ]

    @property
    def source(self) -> Value:
        return next(self.x.leaves())

    @property
    def is_sliced(self) -> bool:
        return any(view.kind == "slice" for view in self.views)

    def pull(self, term: Term) -> Term:
        """Lines up with `x` a term that lines up with the softmax."""
        return functools.reduce(viewed, [view.inverse() for view in self.views[::-1]], term)

    def push(self, array: jax.Array) -> jax.Array:
        """Lines up with the softmax a kernel's result."""
        return pushed(array, self.views)

    def entries(self) -> Term:
        """The logits in float32, as a kernel computes them. They line up with `x`."""
        scale, softcap = self.scale_then_cap() or (None, None)
        entries, rank = cast(self.x, FLOAT32), len(self.x.shape)
        if scale is not None:
            entries = combined("mul", entries, scale)
        if softcap is not None:
            cap = number(softcap, rank)
            entries = apply("mul", cap, apply("tanh", apply("div", entries, cap)))
        if self.bias is not None:
            entries = combined("add", entries, self.bias)
        if mask := keep([mask for mask in self.masks if mask not in self.unwritten]):
            entries = apply("select_n", mask, number(self.fill, rank), entries)
        return entries

    def but(self, absorbed: str | None = None, /, **changes: Any) -> Self:
        names = (*self.absorbed, absorbed) if absorbed else self.absorbed
        return dataclasses.replace(self, absorbed=tuple(dict.fromkeys(names)), **changes)

    def scale_then_cap(self) -> tuple[Term | None, float | None] | None:
        """As `softmax` takes them, if they can be put so."""
        if self.cap is None:
            return self.scale, None
        if not is_moderate(self.cap.number):
            return None
        scale = combined("mul", self.scale, self.cap)
        # x / 30 arrives as x * float32(1 / 30).
        is_one = scale.number is not None and abs(scale.number - 1) < 2**-22
        return None if is_one else scale, self.cap.number

    def cap_then_rate(self) -> tuple[float | None, Term | None] | None:
        """The softcap and 1 / temperature of `entropy`, if they can be put so."""
        softcap, rate = None, self.scale
        if self.cap is not None:
            inner = 1.0 if self.scale is None else self.scale.number
            if not is_moderate(inner):
                return None
            softcap, rate = 1 / inner, combined("mul", self.scale, self.cap)
        is_usable = rate is None or rate.number is None or is_moderate(rate.number)
        return (softcap, rate) if is_usable else None


def keep(masks: Sequence[Term]) -> Term | None:
    return functools.reduce(functools.partial(apply, "and"), masks) if masks else None


def computed(term: Term | None, arrays: Mapping[Value, Any]) -> Any:
    """An argument for a kernel. A plain number stays one, so that it needs no array."""
    if term is None:
        return None
    return term(arrays) if term.number is None or term.dtype == BOOL else term.number


def is_moderate(factor: float | None) -> bool:
    """Known, positive, and with an inverse in float32."""
    return factor is not None and 2.0**-60 < factor < 2.0**60
