"""The parts of the suites' tables, as Markdown that also reads well in a terminal."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.results import Result, mean


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows."""
    body = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    if not body:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    padded = (" | ".join(map(str.ljust, line, widths)) for line in lines)
    return "\n".join([caption, "", *(f"| {line} |" for line in padded)])


def join(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def literal(text: str) -> str:
    """A code span, so that no text from a file becomes markup."""
    return "`" + re.sub(r"[`|\s]+", " ", text).strip() + "`"


def number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def time(result: Result, peer: str, unit: float = 1) -> str:
    """In microseconds over `unit`."""
    if not (microseconds := result.time(peer)):
        return "failed" if peer in result.failures else "-"
    value = microseconds / unit
    return number(value, 0 if value >= 100 else 1 if value >= 10 or unit == 1 else 2)


def megabytes(size: int | None) -> str:
    return number(size and size / 1e6, 0)


def means(groups: Mapping[str, Sequence[Result]]) -> str:
    """A line for each group of cases, against the floor and stock JAX's fastest spelling."""
    rows = []
    for name, group in groups.items():
        over_floor, speedups = [r.over("floor") for r in group], [r.speedup("xla") for r in group]
        worst = (
            max(filter(None, over_floor), default=None),
            min(filter(None, speedups), default=None),
        )
        figures = mean(over_floor), worst[0], mean(speedups), worst[1]
        rows += [[name, len(group), *map(number, figures)]] if group else []
    header = ["Work", "Cases", "Time over the floor", "Worst", "Speed over stock", "Worst"]
    return table("Geometric means, and the worst case:", header, rows)


def spread(ratios: Iterable[float | None], worst: Callable[..., float | None] = max) -> str:
    known = list(filter(None, ratios))
    typical, extreme = number(mean(known)), number(worst(known, default=None))
    return f"{typical} by geometric mean, and {extreme} at worst"


def drawn(results: Sequence[Result], what: str, ratio: Callable[[Result], float | None]) -> str:
    """A sentence on a ratio of times, for the drawn cases that have it. Empty if none has."""
    ratios = [found for result in results if result.case.is_drawn and (found := ratio(result))]
    return f"On {len(ratios)} drawn cases, {what} is {spread(ratios)}." if ratios else ""


def single_cases(results: Sequence[Result]) -> str:
    """A line for each problem, with the figures of its directions side by side."""

    def cells(result: Result) -> list[str]:
        times = [time(result, peer) for peer in ("ours", "xla")]
        return [result.case.direction, *times, number(result.over("floor"))]

    lines: dict[str, list[list[str]]] = {}
    for result in results:
        lines.setdefault(f"{result.case.problem} {result.case.dtype}", []).append(cells(result))
    rows = [[name, *map("; ".join, zip(*each, strict=True))] for name, each in lines.items()]
    header = ["Work", "Direction", "jax_softmax", "Stock", "Time over the floor"]
    return table("In microseconds:", header, rows)


def beside_stock(
    ours: str, results: Sequence[Result], titles: Mapping[str, str], milliseconds: bool = False
) -> str:
    """Whole steps, with their time and temporary memory. `titles` has a name for each op."""
    unit, per = ("ms", 1000) if milliseconds else ("us", 1)

    def row(result: Result) -> list[object]:
        times = time(result, "xla", per), time(result, "ours", per), number(result.speedup("xla"))
        memory = (megabytes(result.scratch(peer)) for peer in ("xla", "ours"))
        notes = [result.figure("ours", "note") or "none"] if has_notes else []
        return [titles[result.case.op], *notes, *times, *memory]

    has_notes = any(result.figure("ours", "note") for result in results)
    header = ["Step", *["Kernels"] * has_notes, f"Stock, {unit}", f"{ours}, {unit}", "Speed"]
    header += ["Stock, MB", f"{ours}, MB"]
    return table("Time and temporary memory:", header, map(row, results))
