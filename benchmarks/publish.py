"""Keeps published runs in results/, and writes their figures into docs/performance.md."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks import report
from benchmarks.results import TITLES, Run
from benchmarks.suites import SUITES
from benchmarks.tables import join, literal, spread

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
        runs = _saved_runs(name, results)
        blocks = [_figures(name, run, is_whole=run is runs[0]) for run in runs]
        if page.with_name(f"{name}.png").exists():
            blocks.append(f"![The {name} suite beside stock JAX]({name}.png)")
        return f"{start}{join(blocks) or 'There are no saved figures.'}\n{end}"

    return _FIGURES.sub(figures, page.read_text())


def _saved_runs(suite: str, results: Path) -> list[Run]:
    runs = map(Run.load, sorted(results.glob(f"{suite}-*.json")))
    return sorted(runs, key=lambda run: _BACKENDS.index(run.machine["backend"]))


def _figures(suite: str, run: Run, is_whole: bool) -> str:
    """Only a suite's first machine gets its table, to keep the page short."""
    machine = run.machine
    cores = f", {machine['cores']} cores" if machine["backend"] == "cpu" else ""
    releases = "JAX {jax}, jax_softmax {jax-softmax}".format_map(machine["versions"])
    source = literal(f"{machine['device']}{cores}, {releases}")
    figures = SUITES[suite].table(run) if is_whole else _speeds(run)
    return join([f"{source}. {figures}", report.failures(run)])


def _speeds(run: Run) -> str:
    speeds = {peer: [result.speedup(peer) for result in run.results] for peer in ("xla", "torch")}
    return " ".join(
        f"The speed over {TITLES[peer]}'s is {spread(own, min)}."
        for peer, own in speeds.items()
        if any(own)
    )
