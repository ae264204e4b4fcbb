"""The pictures, which need matplotlib. Each function says whether it had anything to draw."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.case import DIRECTIONS, DTYPES
from benchmarks.results import TITLES, Result, Run, ratio

_BLUE, _GREY = "#0072b2", "0.72"
_STYLES: dict[str, dict[str, Any]] = {
    "floor": {"color": "0.35", "linestyle": "--", "linewidth": 1.2},
    "ours": {"color": _BLUE, "marker": ".", "markersize": 4, "linewidth": 1.6, "zorder": 3},
    "xla": {"color": "#d55e00", "marker": "o"},
    "torch": {"color": "#009e73", "marker": "s"},
    "torch_compile": {"color": "#cc79a7", "marker": "^"},
}
_PEER_STYLE = {"linestyle": ":", "linewidth": 1, "markersize": 4}


def gains_of_fuse(titles: Mapping[str, str], run: Run, path: Path) -> bool:
    """The speed and the memory of each op that has a title, beside stock JAX's."""
    from matplotlib.figure import Figure

    results = [r for r in run.results if r.case.op in titles and r.speedup("xla")]
    if not results:
        return False
    figure = Figure((9.5, 1.3 + 0.42 * len(results)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    for peer, name, colour, shift in (
        ("xla", "stock JAX", _GREY, -0.2),
        ("ours", "fuse", _BLUE, 0.2),
    ):
        places = [row + shift for row in range(len(results))]
        speeds = [r.over(peer, of="xla") or 0 for r in results]
        times = [f"{(r.time(peer) or 0) / 1e3:.3g} ms" for r in results]
        times = [
            f"{s:.1f}x, {t}" if peer == "ours" else t for s, t in zip(speeds, times, strict=True)
        ]
        bars = speed.barh(places, speeds, 0.38, color=colour, label=name)
        speed.bar_label(bars, times, padding=3, fontsize=8)
        shares = [ratio(r.scratch(peer), r.scratch("xla")) or 0 for r in results]
        sizes = [f"{(r.scratch(peer) or 0) / 1e6:,.0f} MB" for r in results]
        memory.bar_label(
            memory.barh(places, shares, 0.38, color=colour), sizes, padding=3, fontsize=8
        )
    speed.set_yticks(range(len(results)), [titles[result.case.op] for result in results])
    speed.invert_yaxis()
    for axes, title in (speed, "Speed (longer is better)"), (memory, "Temporary memory"):
        axes.set_title(title, fontsize=10, loc="left")
        axes.margins(x=0.25, y=0.02)
        axes.set_xticks([])
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(
        f"The same code with and without fuse, on {run.machine['device']}", parse_math=False
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
    return True


def bandwidth(device: str, results: Sequence[Result], path: Path) -> bool:
    """Against the rows' width, for jax_softmax, its peers and the floor."""
    from matplotlib.figure import Figure

    if not results:
        return False
    results = sorted(results, key=lambda result: result.case.width)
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
    figure.suptitle(f"Softmax on {device} (higher is better)", parse_math=False)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path, dpi=110)
    return True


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
