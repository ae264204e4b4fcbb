"""The project's targets for speed and memory, and whether a run meets them."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence

from benchmarks.cases import MAIN_REGIMES
from benchmarks.results import TITLES, Result, Run, ratio

_OVER_FLOOR = {
    "narrow": 1.03,
    "mid": 1.03,
    "wide": 1.05,
    "vocab": 1.05,
    "odd": 1.05,
    "axis": 1.15,
    "inner": 1.15,
    "merge_large": 1.05,
}
_FUSED_SPEEDUP = {"scale_mask": 2.5, "cross_entropy": 2.5, "log_softmax": 1.9, "logsumexp": 1.9}
_WIDEST_SWEEP_TARGET = 262144

Metric = Callable[[Result], float | None]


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


def _each(
    name: str, results: Sequence[Result], metric: Metric, limit: float, *, at_least: bool = False
) -> Verdict:
    figures = {str(r.case): figure for r in results if (figure := metric(r)) is not None}
    return Verdict(name, limit, at_least, figures, sum("ours" in r.failures for r in results))


def _mean_speedup(name: str, results: Sequence[Result], peers: list[str], limit: float) -> Verdict:
    """Each dtype and direction has its own mean, so that a strong one hides no weak one."""
    groups = collections.defaultdict(list)
    for result in results:
        if speedup := result.speedup(*peers):
            groups[f"{result.case.dtype} {result.case.direction}"].append(speedup)
    means = {group: statistics.geometric_mean(speedups) for group, speedups in groups.items()}
    failures = sum("ours" in result.failures for result in results)
    return Verdict(f"{name}, geometric mean", limit, True, means, failures)


def _over_floor(name: str, results: Sequence[Result], limit: float) -> Verdict:
    return _each(f"{name}: time over the floor", results, lambda r: r.over("floor"), limit)


def _over_peer(name: str, results: Sequence[Result], peer: str, limit: float) -> Verdict:
    timed = [result for result in results if peer in result.peers]
    return _each(f"{name}: time over {TITLES[peer]}'s", timed, lambda r: r.over(peer), limit)


def _over_xla_speed(name: str, results: Sequence[Result], limit: float) -> Verdict:
    name = f"{name}: speed over XLA's"
    return _each(name, results, lambda r: r.speedup("xla"), limit, at_least=True)


def _growth(name: str, results: Sequence[Result], figure: str) -> Verdict:
    by_case = {result.case: result for result in results}

    def over_a_tenth(result: Result) -> float | None:
        rows, width = result.case.shape
        tenth = by_case.get(dataclasses.replace(result.case, shape=(rows // 10, width)))
        if tenth is None or rows % 10:
            return None
        return ratio(result.figure("ours", figure), tenth.figure("ours", figure))

    return _each(f"ten times the rows: growth of {name}", results, over_a_tenth, 10)


def _scratch_share(result: Result) -> float | None:
    allowance = 0.01 * result.case.elements * result.case.item_bytes + 1e6
    return ratio(result.figure("ours", "scratch_bytes"), allowance)


def _peak_over_xla(result: Result) -> float | None:
    return ratio(result.figure("ours", "peak_bytes"), result.figure("xla", "peak_bytes"))


def _gpu_verdicts(run: Run) -> Iterator[Verdict]:
    for regime, limit in _OVER_FLOOR.items():
        yield _over_floor(regime, run.of(regime), limit)
    long = run.of("long")
    in_l2 = [r for r in long if r.case.width * r.case.item_bytes <= run.machine["l2_bytes"]]
    yield _over_floor("long, a row fits in L2", in_l2, 1.25)
    for direction, limit in ("forward", 1.5), ("backward", 1.65):
        beyond = [r for r in long if r not in in_l2 and r.case.direction == direction]
        yield _over_floor(f"long, beyond L2, {direction}", beyond, limit)
    yield _mean_speedup("small: speed over XLA's", run.of("small"), ["xla"], 2)
    forward = [result for result in run.of("wide", "vocab") if not result.case.backward]
    yield _over_xla_speed("wide and vocab, forward", forward, 1.8)
    for peer in "xla", "torch", "torch_compile":
        yield _over_peer("main cases", run.of(*MAIN_REGIMES), peer, 1.02)
    for op, limit in _FUSED_SPEEDUP.items():
        yield _over_xla_speed(op, [r for r in run.of("fused") if r.case.op == op], limit)
    yield _mean_speedup("merge_decode: speed over XLA's", run.of("merge_decode"), ["xla"], 2)
    bounded = [result for result in run.of("sweep") if result.case.width <= _WIDEST_SWEEP_TARGET]
    yield _over_floor(f"sweep to width {_WIDEST_SWEEP_TARGET}", bounded, 1.10)
    yield _growth("time", run.of("rows"), "us")
    yield _growth("scratch", run.of("rows"), "scratch_bytes")


def _cpu_verdicts(run: Run) -> Iterator[Verdict]:
    main = run.of(*MAIN_REGIMES)
    rivals = [peer for peer in ("xla", "torch") if any(peer in result.peers for result in main)]
    if rivals:
        best = " and ".join(TITLES[peer] for peer in rivals)
        best = f"the faster of {best}" if len(rivals) > 1 else f"{best}'s"
        yield _mean_speedup(f"main cases: speed over {best}", main, rivals, 1.5)
    for peer in rivals:
        yield _over_peer("main cases", main, peer, 1)


def _common_verdicts(run: Run) -> Iterator[Verdict]:
    softmax = run.of(*MAIN_REGIMES, "inner", "rows", "sweep")
    yield _each("scratch over 1% of the input plus 1 MB", softmax, _scratch_share, 1)
    training = [result for result in run.results if result.case.op == "gpt2_training"]
    yield _over_peer("gpt2_training", training, "xla", 1)
    yield _each("gpt2_training: peak memory over XLA's", training, _peak_over_xla, 1)
    yield _over_peer("eager call", run.of("eager"), "xla", 1)


def verdicts(run: Run) -> list[Verdict]:
    """One for each target that the run measured. Ascend has no targets."""
    own = {"cuda": _gpu_verdicts, "cpu": _cpu_verdicts}.get(run.machine["backend"])
    found = [*own(run), *_common_verdicts(run)] if own else []
    return [verdict for verdict in found if verdict.figures or verdict.failures]
