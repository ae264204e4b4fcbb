"""What the two forms of kernel share: the proposal that each makes, and its verdict."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.model import cost, meshes

Arrays = Mapping[Value, Any]

NOT_STORED = "XLA computes these logits as it goes, and a kernel would need them in memory"
MAY_GATHER = "on an Auto mesh the rows may be cut, and a kernel would gather them"


class Left(Exception):
    """Raised with the reason to leave a softmax to XLA."""


@dataclasses.dataclass(eq=False)
class Rewrite:
    """Stands in for the nodes that compute `outputs`. Results are then reshaped and cast to fit."""

    inputs: list[Value]
    outputs: list[Value]
    compute: Callable[[Arrays], Sequence[jax.Array]]
    place: Node
    when: str  # "always", or only in "training" or "forward".
    as_written: list[Any] = dataclasses.field(default_factory=list)  # The steps that it replaces.


class Proposal(NamedTuple):
    rewrite: Rewrite
    kernel: str
    absorbed: tuple[str, ...]


def cheapest(candidates: Iterable[Logits], gives_rows: bool) -> Logits:
    logits = min(candidates, key=cost.reading_cost, default=None)
    if logits is None:
        raise Left(NOT_STORED)
    if meshes.may_gather(logits, gives_rows):
        raise Left(MAY_GATHER)
    return logits


def when_it_pays(estimate: cost.Estimate) -> str:
    """As `Rewrite.when`. Raises `Left` if it never does."""
    if modes := list(filter(estimate.pays, cost.Cost._fields)):
        return "always" if len(modes) == 2 else modes[0]
    if estimate.added_memory.training > 0:
        raise Left("a kernel would need more temporary memory")
    ratio = estimate.ours.training / estimate.stock.training
    raise Left(f"no clear gain: a kernel would take about {ratio:.2f} of XLA's time")
