"""What the benchmark prints about a run: the suites' tables, their targets and any failures."""

from benchmarks.results import Run
from benchmarks.suites import SUITES
from benchmarks.tables import join, literal, number, table
from benchmarks.targets import Verdict

_MOST_FAILURES_SHOWN = 10


def summary(run: Run) -> str:
    parts = {name: suite.part_of(run) for name, suite in SUITES.items()}
    tables = [f"## {n}\n\n{SUITES[n].table(part)}" for n, part in parts.items() if part.results]
    return join([heading(run), *tables, targets(run), failures(run)])


def heading(run: Run) -> str:
    machine = run.machine
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    lines = [
        f"- Machine: {literal(machine['device'])}, {machine['cores']} CPU cores, "
        f"with a load average of {machine['load']:.1f} at the start",
        f"- Versions: {literal(versions)}",
        f"- Command: {literal(run.command)}, on {literal(run.date)}",
    ]
    if len(run.results) < run.planned:
        lines.append(f"- The run was cut short after {len(run.results)} of {run.planned} cases.")
    return "\n".join(lines)


def targets(run: Run) -> str:
    found = [verdict for suite in SUITES.values() for verdict in suite.verdicts(run)]
    met = sum(not verdict.misses for verdict in found)
    caption = f"{met} of the {len(found)} targets measured here are met:"
    return table(caption, ["Target", "Limit", "Worst", "Where", "Verdict"], map(_verdict, found))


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
    return [verdict.name, limit, number(worst, 3), where, outcome]
