"""What a piece of code costs, and the policy for when a rewrite of it is taken.

Time is counted in bytes moved at the speed of a copy. Nothing is timed while a program runs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jax_softmax._fuse.model.speeds import Speeds

Mode = Literal["training", "forward"]  # With a gradient, and without.
MODES: tuple[Mode, ...] = ("training", "forward")

# To count as faster, a rewrite must promise this share of XLA's time, since the speeds are rough.
_FASTER = 0.92
GIGABYTE = 10**9


@dataclasses.dataclass(frozen=True)
class ByMode:
    """An amount for each mode. That for training includes the forward pass."""

    forward: float = 0
    training: float = 0

    def __getitem__(self, mode: Mode) -> float:
        return self.forward if mode == "forward" else self.training

    def __add__(self, other: "ByMode") -> "ByMode":
        return ByMode(self.forward + other.forward, self.training + other.training)

    def __mul__(self, factor: float) -> "ByMode":
        return ByMode(self.forward * factor, self.training * factor)


def both(amount: float) -> ByMode:
    return ByMode(amount, amount)


class Cost(NamedTuple):
    """Bytes and flops are each multiplied by how much slower than the platform's best they go."""

    bytes: ByMode = ByMode()  # Moved, except where the products' arithmetic hides that.
    flops: ByMode = ByMode()  # Of matrix products.
    memory: ByMode = ByMode()  # Temporary bytes. Those that both sides take may be left out.

    def time(self, mode: Mode, speeds: Speeds) -> float:
        return self.bytes[mode] + self.flops[mode] / speeds.flops_a_byte


class Estimate(NamedTuple):
    stock: Cost  # The code as written.
    ours: Cost

    def freed(self, mode: Mode) -> float:
        return self.stock.memory[mode] - self.ours.memory[mode]


def objection(estimate: Estimate, mode: Mode, speeds: Speeds) -> str | None:
    """None for a rewrite that is faster in no more memory, or no slower and frees a gigabyte."""
    stock, ours = (cost.time(mode, speeds) for cost in estimate)
    if estimate.freed(mode) < 0:
        return "a kernel would need more temporary memory"
    if ours <= stock * (1 if estimate.freed(mode) >= GIGABYTE else _FASTER):
        return None
    return f"no clear gain: a kernel would take about {ours / stock:.2f} of XLA's time"


def beats(narrow: Estimate, wide: Sequence[Estimate], mode: Mode, speeds: Speeds) -> bool:
    """Whether a rewrite is better than those that it overlaps, which cover as much code or more.

    A gigabyte more of memory freed decides, and otherwise the time saved.
    """
    more_freed = narrow.freed(mode) - sum(estimate.freed(mode) for estimate in wide)
    if abs(more_freed) >= GIGABYTE:
        return more_freed > 0
    stock, ours = (sum(c.time(mode, speeds) for c in costs) for costs in zip(*wide, strict=True))
    # Two rules may price the same code differently, but a part costs no more than the whole.
    saved = min(narrow.stock.time(mode, speeds), stock) - narrow.ours.time(mode, speeds)
    return saved > stock - ours
