"""The terms in which `sorts.py` describes what is computed from a sort.

A *rank* is a place in a row's order, from 0 for its largest entry. Each value in sorted order gets
a `Sorted`, which says what it holds at each rank. A step that leaves that order gives a `Result`.
"""

import dataclasses
import math
from typing import NamedTuple

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.match import addresses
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

    @property
    def is_whole(self) -> bool:
        return self.shape == self.x.shape


class Nucleus(NamedTuple):
    """The first ranks, up to the one at which the probability reaches `top_p`."""

    top_p: Term
    temperature: float | None  # None if the entries are probabilities already.
    is_strict: bool  # False if the probability must pass `top_p`.
    has_last: bool  # Whether that last rank belongs.
    least: int = 0  # So many ranks belong in any case.

    @property
    def search(self) -> tuple[Term, float | None, bool]:
        """Those with the same one share a call of the kernel."""
        return self.top_p, self.temperature, self.is_strict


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

    @property
    def order(self) -> tuple[Ranking, bool]:
        """Values of one order line up, place by place."""
        return self.ranking, self.is_descending

    @property
    def is_plain(self) -> bool:
        return self.temperature == 1 and not self.lacks_first

    def with_first(self, count: int) -> "Sorted":
        """This mask, with the first `count` ranks put inside."""
        assert self.nucleus is not None
        nucleus = self.nucleus._replace(least=max(count, self.nucleus.least))
        return self._replace(nucleus=nucleus, lacks_first=False)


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


def nucleus_ending_at(place: Labels, entries: Sorted) -> Nucleus | None:
    """The nucleus whose last rank the place is, if it is counted from that nucleus's mask."""
    term, offset, length = addresses.bare(place.columns), 0, entries.ranking.length
    while term.op in ("add", "sub", "min", "max"):
        is_swapped = term.op != "sub" and term.args[0].number is not None
        inner, other = term.args[is_swapped], term.args[not is_swapped].number
        if other is None:
            return None
        if term.op in ("add", "sub"):
            offset += other if term.op == "add" else -other
        elif offset or (other < length - 1 if term.op == "min" else other > 0):
            return None
        term = addresses.bare(inner)
    count = entries.ranking.results.get(term.what) if term.op == "leaf" else None
    if not isinstance(count, Count) or not (place.outside != "fill" or math.isnan(place.fill)):
        return None
    mask, nucleus = count.mask, count.mask.nucleus
    if nucleus is None or nucleus.least > nucleus.has_last or mask.order != entries.order:
        return None
    if count.is_argmax:  # In descending order it gives 0 where no rank is outside.
        is_last = mask.inside and not mask.is_descending and nucleus.has_last and offset == 0
    elif mask.is_descending:
        is_last = mask.inside and offset == -nucleus.has_last
    else:
        is_last = not mask.inside and offset == nucleus.has_last - 1
    return nucleus if is_last else None
