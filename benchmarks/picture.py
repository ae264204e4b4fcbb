"""Draws bandwidth against width, for jax_softmax, its peers and the floor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.cases import DIRECTIONS, DTYPES
from benchmarks.results import TITLES, Result, Run

# The regimes with one total size, or nearly, reduced over the last axis.
_REGIMES = ("narrow", "mid", "wide", "vocab", "odd", "long", "sweep")
_WIDEST = 2**22
_STYLES: dict[str, dict[str, Any]] = {
    "floor": {"color": "0.35", "linestyle": "--", "linewidth": 1.2},
    "ours": {"color": "#0072b2", "marker": ".", "markersize": 4, "linewidth": 1.6, "zorder": 3},
    "xla": {"color": "#d55e00", "marker": "o"},
    "torch": {"color": "#009e73", "marker": "s"},
    "torch_compile": {"color": "#cc79a7", "marker": "^"},
}
_PEER_STYLE = {"linestyle": ":", "linewidth": 1, "markersize": 4}


def drawn_results(run: Run) -> list[Result]:
    results = [result for result in run.of(*_REGIMES) if result.case.width <= _WIDEST]
    return sorted(results, key=lambda result: result.case.width)


def draw(run: Run, path: Path) -> None:
    """Needs matplotlib, and a run that has `drawn_results`."""
    from matplotlib.figure import Figure

    results = drawn_results(run)
    # float16 looks like bfloat16, so it is drawn only when there is room.
    dtypes = [dtype for dtype in DTYPES if any(r.case.dtype == dtype for r in results)][:2]
    directions = [way for way in DIRECTIONS if any(r.case.direction == way for r in results)]
    figure = Figure((max(7, 5.5 * len(dtypes)), 0.8 + 3 * len(directions)), layout="constrained")
    grid = figure.subplots(len(directions), len(dtypes), sharex=True, sharey=True, squeeze=False)
    for row, direction in zip(grid, directions, strict=True):
        for axes, dtype in zip(row, dtypes, strict=True):
            axes.set_title(f"{dtype}, {direction}", fontsize=10)
            _plot(
                axes, [r for r in results if (r.case.dtype, r.case.direction) == (dtype, direction)]
            )
        row[0].set_ylabel("GB/s of the bytes that must move")
    for axes in grid[-1]:
        axes.set_xlabel("Row width")
    grid[0, 0].set_ylim(bottom=0)
    figure.suptitle(f"Softmax on {run.machine['device']} (higher is better)", parse_math=False)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path, dpi=110)


def _plot(axes: Any, results: Sequence[Result]) -> None:
    for peer, style in _STYLES.items():
        # Where the sweep repeats a case's width, the last one is drawn.
        points = {r.case.width: r.moved_bytes / us / 1e3 for r in results if (us := r.time(peer))}
        if points:
            style = style if peer in ("floor", "ours") else _PEER_STYLE | style
            axes.plot(list(points), list(points.values()), label=TITLES[peer], **style)
    axes.set_xscale("log", base=2)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
