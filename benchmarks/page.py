"""`python -m benchmarks.page` writes docs/performance.md and its pictures from saved runs."""

import string
from pathlib import Path

from benchmarks import picture, report
from benchmarks.results import Run

_FOLDER = Path(__file__).parent
RESULTS = _FOLDER / "results"
PAGE = _FOLDER.parent / "docs" / "performance.md"
_SECTIONS = {"cuda": "GPU", "cpu": "CPU", "ascend": "Ascend"}


def load_runs(folder: Path) -> dict[str, Run]:
    """By the files' names without `.json`, in the page's order."""
    runs = {path.stem: Run.load(path) for path in sorted(folder.glob("*.json"))}
    order = list(_SECTIONS)
    return dict(sorted(runs.items(), key=lambda item: order.index(item[1].machine["backend"])))


def picture_name(run_name: str) -> str:
    return f"bandwidth-{run_name}.png"


def text(runs: dict[str, Run]) -> str:
    measured = {run.machine["backend"] for run in runs.values()}
    absent = [section for backend, section in _SECTIONS.items() if backend not in measured]
    blocks = [_section(name, run) for name, run in runs.items()]
    if absent:
        blocks.append(f"## Not measured\n\nThere are no saved figures for: {', '.join(absent)}.")
    template = string.Template((_FOLDER / "performance.md.in").read_text())
    return template.substitute(results=report.join(blocks))


def write(results: Path, page: Path) -> None:
    runs = load_runs(results)
    for name, run in runs.items():
        if picture.drawn_results(run):
            picture.draw(run, page.with_name(picture_name(name)))
    page.write_text(text(runs))


def _section(name: str, run: Run) -> str:
    has_picture = bool(picture.drawn_results(run))
    return report.join(
        [
            f"## {_SECTIONS[run.machine['backend']]}: {report.literal(f'{name}.json')}",
            report.heading(run),
            f"![Bandwidth against row width](<{picture_name(name)}>)" if has_picture else "",
            report.targets(run),
            report.failures(run),
            report.regimes(run),
            report.main_cases(run),
            report.other_work(run),
            report.growing_rows(run),
        ]
    )


if __name__ == "__main__":
    write(RESULTS, PAGE)
    print(f"Wrote {PAGE}")
