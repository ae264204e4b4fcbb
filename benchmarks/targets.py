"""A target for speed or memory, and whether a run meets it. Each suite lists its own."""

import dataclasses
from collections.abc import Callable, Sequence

from benchmarks.case import Case
from benchmarks.results import TITLES, Result, mean, ratio


@dataclasses.dataclass(frozen=True)
class Verdict:
    name: str
    limit: float
    at_least: bool
    figures: dict[str, float]  # For each case, or each group of a mean.
    failures: int  # Cases in which jax_softmax failed. Any one misses the target.

    def _meets(self, figure: float) -> bool:
        return figure >= self.limit if self.at_least else figure <= self.limit

    @property
    def misses(self) -> int:
        return self.failures + sum(not self._meets(figure) for figure in self.figures.values())

    @property
    def worst(self) -> tuple[str, float] | None:
        pick = min if self.at_least else max
        return pick(self.figures.items(), key=lambda item: item[1], default=None)


def _failures(results: Sequence[Result]) -> int:
    return sum(any(peer.startswith("ours") for peer in result.failures) for result in results)


def each(
    name: str,
    results: Sequence[Result],
    metric: Callable[[Result], float | None],
    limit: float,
    *,
    at_least: bool = False,
) -> Verdict:
    figures = {str(r.case): figure for r in results if (figure := metric(r)) is not None}
    return Verdict(name, limit, at_least, figures, _failures(results))


def mean_speedup(name: str, results: Sequence[Result], limit: float, *peers: str) -> Verdict:
    """Each dtype and direction has its own mean, so that a strong one hides no weak one."""
    groups: dict[str, list[float | None]] = {}
    for result in results:
        group = f"{result.case.dtype} {result.case.direction}"
        groups.setdefault(group, []).append(result.speedup(*peers))
    means = {group: found for group, speedups in groups.items() if (found := mean(speedups))}
    return Verdict(f"{name}, geometric mean", limit, True, means, _failures(results))


def over_floor(name: str, results: Sequence[Result], limit: float) -> Verdict:
    return each(f"{name}: time over the floor", results, lambda r: r.over("floor"), limit)


def over_peer(name: str, results: Sequence[Result], peer: str, limit: float) -> Verdict:
    timed = [result for result in results if peer in result.peers]
    return each(f"{name}: time over {TITLES[peer]}'s", timed, lambda r: r.over(peer), limit)


def over_xla_speed(name: str, results: Sequence[Result], limit: float) -> Verdict:
    name = f"{name}: speed over XLA's"
    return each(name, results, lambda r: r.speedup("xla"), limit, at_least=True)


def scratch_within(name: str, results: Sequence[Result], limit: Callable[[Case], float]) -> Verdict:
    """`limit` gives the bytes that a case may have."""
    return each(name, results, lambda r: ratio(r.scratch("ours"), limit(r.case)), 1)
