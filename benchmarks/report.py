"""A run's tables, as Markdown that also reads well in a terminal."""

import re
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.cases import DIRECTIONS, DTYPES, MAIN_REGIMES
from benchmarks.results import TITLES, Result, Run
from benchmarks.targets import Verdict, verdicts

_MOST_FAILURES_SHOWN = 10


def summary(run: Run) -> str:
    """What a run prints at its end."""
    return join([heading(run), regimes(run), other_work(run), targets(run), failures(run)])


def join(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def literal(text: str) -> str:
    """A code span, so that no text from a file becomes markup."""
    return "`" + re.sub(r"[`|\s]+", " ", text).strip() + "`"


def heading(run: Run) -> str:
    machine = run.machine
    clock = "kernel time"
    if machine["backend"] != "cuda":
        clock = f"wall time, with a load average of {machine['load']:.1f} at the start"
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    lines = [
        f"- Machine: {literal(machine['device'])}, {machine['cores']} CPU cores; {clock}",
        f"- Versions: {literal(versions)}",
        f"- Command: {literal(run.command)}, on {literal(run.date)}",
    ]
    if len(run.results) < run.planned:
        lines.append(f"- The run was cut short after {len(run.results)} of {run.planned} cases.")
    return "\n".join(lines)


def regimes(run: Run) -> str:
    results = run.of(*MAIN_REGIMES, "inner", "sweep")
    peers = [peer for peer in TITLES if any(peer in result.peers for result in results)]
    base = "floor" if any(result.time("floor") for result in results) else "ours"
    rows = []
    for regime in (*MAIN_REGIMES, "inner", "sweep"):
        for direction in DIRECTIONS:
            if group := [r for r in run.of(regime) if r.case.direction == direction]:
                means = [_mean([r.over(base, of=peer) for r in group]) for peer in peers]
                rows.append([regime, direction, *map(_number, means)])
    unit = "the floor" if base == "floor" else "jax_softmax's"
    caption = f"Time over {unit}, geometric mean of the cases and dtypes:"
    return _table(caption, ["Regime", "Pass", *(TITLES[peer] for peer in peers)], rows)


def main_cases(run: Run) -> str:
    results = run.of(*MAIN_REGIMES, "inner")
    columns = [(dtype, direction) for direction in DIRECTIONS for dtype in DTYPES]
    rows: dict[tuple[str, str], list[str]] = {}
    for result in results:
        case = result.case
        cells = rows.setdefault((case.regime, case.problem), ["-"] * len(columns))
        cell = f"{_time(result, 'ours')} ({_number(result.over('floor'))})"
        cells[columns.index((case.dtype, case.direction))] = cell
    return _table(
        "jax_softmax on each case, in microseconds (and over the floor):",
        ["Regime", "Shape", *(f"{dtype} {direction}" for dtype, direction in columns)],
        [[*key, *cells] for key, cells in rows.items()],
    )


def other_work(run: Run) -> str:
    def beside_xla(result: Result) -> list[str]:
        name = f"{result.case.problem} {result.case.dtype}"
        return [name, _time(result, "ours"), _time(result, "xla"), _number(result.speedup("xla"))]

    header = ["Work", "jax_softmax", "Stock JAX", "Speed-up"]
    kernels = run.of("fused", "merge_decode", "merge_large")
    return join(
        [
            _table(
                "Fused options, the other functions and the attention merge, in microseconds:",
                [*header, "Floor"],
                [[*beside_xla(result), _time(result, "floor")] for result in kernels],
            ),
            _table(
                "Whole jitted pipelines, in microseconds, and their peak memory:",
                [*header, "jax_softmax MB", "Stock JAX MB"],
                [[*beside_xla(r), _peak(r, "ours"), _peak(r, "xla")] for r in run.of("pipeline")],
            ),
            _table(
                "Wall time of an eager softmax call, in microseconds:",
                header,
                [beside_xla(result) for result in run.of("eager")],
            ),
        ]
    )


def growing_rows(run: Run) -> str:
    rows = [
        [r.case.problem, _time(r, "ours"), _time(r, "floor"), r.figure("ours", "scratch_bytes")]
        for r in run.of("rows")
        if not r.case.backward and str(r.case.shape[0]).rstrip("0") == "1"
    ]
    caption = "More and more rows, bfloat16 forward, in microseconds:"
    return _table(caption, ["Shape", "jax_softmax", "Floor", "Scratch bytes"], rows)


def targets(run: Run) -> str:
    found = verdicts(run)
    met = sum(not verdict.misses for verdict in found)
    caption = f"{met} of the {len(found)} targets measured here are met:"
    return _table(caption, ["Target", "Limit", "Worst", "Where", "Verdict"], map(_verdict, found))


def failures(run: Run) -> str:
    lines = [
        f"- {result.case}, {peer}: {literal(failure)}"
        for result in run.results
        for peer, failure in result.failures.items()
    ]
    if len(lines) > _MOST_FAILURES_SHOWN:
        lines[_MOST_FAILURES_SHOWN:] = [f"- and {len(lines) - _MOST_FAILURES_SHOWN} more"]
    return "\n".join(["These failed, and were not timed:", "", *lines]) if lines else ""


def _verdict(verdict: Verdict) -> list[str]:
    where, worst = verdict.worst or ("-", None)
    count = len(verdict.figures) + verdict.failures
    outcome = f"MISSED in {verdict.misses} of {count}" if verdict.misses else "met"
    limit = f"{'>=' if verdict.at_least else '<='} {verdict.limit:g}"
    return [verdict.name, limit, _number(worst, 3), where, outcome]


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def _number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _time(result: Result, peer: str) -> str:
    time = result.time(peer)
    return "failed" if peer in result.failures else _number(time, 1 if time and time < 100 else 0)


def _peak(result: Result, peer: str) -> str:
    peak = result.figure(peer, "peak_bytes")
    return _number(peak and peak / 1e6, 0)


def _table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows."""
    body = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    if not body:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    padded = (" | ".join(map(str.ljust, line, widths)) for line in lines)
    return "\n".join([caption, "", *(f"| {line} |" for line in padded)])
