"""The terms in which `sorts.py` describes what is computed from a sort.

A *rank* is a place in a row's order, from 0 for its largest entry. Each value in sorted order gets
a `Sorted`, which says what it holds at each rank. A step that leaves that order gives a `Result`.
"""

import dataclasses
from typing import NamedTuple

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.terms import (
    Term,
)
from jax_softmax._fuse.match.indices import Labels


@dataclasses.dataclass(eq=False)
class Ranking:
    """The `length` largest entries of each row of `x`, along its last axis."""

    x: Value
    step: Node
    length: int
    earlier_ties_first: bool
    nans_first: bool
    values: list[Value] = dataclasses.field(default_factory=list)  # All those in sorted order.
    results: "dict[Value, Result]" = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.length)


class Nucleus(NamedTuple):
    """The first ranks, up to the one at which the probability reaches `top_p`."""

    top_p: Term
    temperature: float | None  # None if the entries are probabilities already.
    is_strict: bool  # False if the probability must pass `top_p`.
    has_last: bool  # Whether that last rank belongs.
    least: int = 0  # So many ranks belong in any case.


class Sorted(NamedTuple):
    """| kind         | At each rank                                                        |
    | entries      | the entry of `x`, over `temperature`; "negated" has its negative    |
    | columns      | its column; "ranks" is the inverse, and in the order of `x`         |
    | probability  | its probability                                                     |
    | mass         | the probability of those above it, or below it unless `is_from_top` |
    | mask         | `inside` if it is in the nucleus, and otherwise the opposite        |
    | masked       | the entry if it is in the nucleus, and otherwise `fill`             |
    """

    kind: str
    ranking: Ranking
    is_descending: bool
    temperature: float | None = 1.0
    is_from_top: bool = True
    has_own: bool = True  # The mass includes the entry's own probability.
    nucleus: Nucleus | None = None
    inside: bool = True
    lacks_first: bool = False  # A roll has put something else at rank 0.
    fill: float = 0.0


class Count(NamedTuple):
    """The sum of a mask, or the place of its first True."""

    mask: Sorted
    is_argmax: bool


class Entry(NamedTuple):
    """The entry at one place of each sorted row, or the least of a nucleus if `place` is None."""

    is_descending: bool
    place: Labels | None
    nucleus: Nucleus | None = None  # One that is known to end at that entry.
    is_minimum: bool = False  # Then a NaN wins, and ties share the gradient.


class Unsorted(NamedTuple):
    """Sorted values or a number, put back in their columns. Other columns keep `background`."""

    content: Sorted | float
    background: Term | None = None


Result = Count | Entry | Unsorted
