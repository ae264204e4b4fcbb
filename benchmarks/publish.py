"""Keeps published runs in results/, and writes their figures into docs/performance.md."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks import report
from benchmarks.results import Run
from benchmarks.suites import SUITES
from benchmarks.tables import join, literal

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_FIGURES = re.compile(r"(<!-- figures of (\w+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
_BACKENDS = ("cuda", "cpu", "ascend")


def publish(runs: Iterable[Run], results: Path = RESULTS, page: Path = PAGE) -> None:
    """Each suite has a file for each device. A run replaces the regimes that it has."""
    for run in runs:
        device = "-".join(re.findall(r"[a-z0-9]{2,}", run.machine["device"].lower())[:3])
        for name, suite in SUITES.items():
            path, part = results / f"{name}-{device}.json", suite.part_of(run)
            if part.results:
                (Run.load(path).followed_by(part) if path.exists() else part).save(path)
    for name, suite in SUITES.items():
        if suite.picture and (saved := _saved_runs(name, results)):
            suite.picture(saved[0], page.with_name(f"{name}.png"))
    page.write_text(text(results, page))


def text(results: Path = RESULTS, page: Path = PAGE) -> str:
    def figures(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        blocks = [_figures(name, run) for run in _saved_runs(name, results)]
        if page.with_name(f"{name}.png").exists():
            blocks.insert(0, f"![The {name} suite beside stock JAX]({name}.png)")
        return f"{start}\n{join(blocks) or 'There are no saved figures.'}\n\n{end}"

    return _FIGURES.sub(figures, page.read_text())


def _saved_runs(suite: str, results: Path) -> list[Run]:
    runs = map(Run.load, sorted(results.glob(f"{suite}-*.json")))
    return sorted(runs, key=lambda run: _BACKENDS.index(run.machine["backend"]))


def _figures(suite: str, run: Run) -> str:
    machine = run.machine
    cores = f", {machine['cores']} cores" if machine["backend"] == "cpu" else ""
    releases = "JAX {jax}, jax_softmax {jax-softmax}".format_map(machine["versions"])
    source = literal(f"{machine['device']}{cores}, {releases}")
    return join([f"{source}. {SUITES[suite].table(run)}", report.failures(run)])
