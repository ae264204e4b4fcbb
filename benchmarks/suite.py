"""What a suite gives the benchmark. suites/__init__.py lists them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.case import Case, Draw
from benchmarks.results import Run
from benchmarks.targets import Verdict
from benchmarks.work import Work


@dataclasses.dataclass(frozen=True)
class Suite:
    regimes: Sequence[str]  # In the order of a run, so that one cut short has what matters most.
    cases: Callable[[], Iterable[Case]]
    work: Callable[[Case], Work]
    table: Callable[[Run], str]  # For the terminal and for the docs.
    # For each backend that has any.
    targets: Mapping[str, Callable[[Run], Iterable[Verdict]]] = dataclasses.field(
        default_factory=dict
    )
    drawn: Callable[[Draw], Iterable[Case]] = lambda draw: ()  # One round of drawn cases.
    draws: int = 0  # How many of those a run has by default.
    shrunk: Callable[[Case, int], Case] = Case.with_fewer_rows  # To a number of elements.
    picture: Callable[[Run, Path], bool] | None = None  # Says whether the run had anything to draw.

    def all_cases(
        self, seed: int = 0, draws: int | None = None, max_elements: int | None = None
    ) -> list[Case]:
        draw, count = Draw(seed), draws or self.draws
        drawn = itertools.chain.from_iterable(self.drawn(draw) for _ in range(count))
        cases = sorted(self.cases(), key=lambda case: self.regimes.index(case.regime))
        cases += itertools.islice(drawn, count)
        if max_elements is not None:
            cases = [self.shrunk(case, max_elements) for case in cases]
        return list(dict.fromkeys(cases))  # Shrinking can make two cases equal.

    def part_of(self, run: Run) -> Run:
        results = run.like(*self.regimes)
        return dataclasses.replace(run, planned=len(results), results=results)

    def verdicts(self, run: Run) -> list[Verdict]:
        """One for each target that the run measured."""
        targets = self.targets.get(run.machine["backend"], lambda run: ())
        return [found for found in targets(self.part_of(run)) if found.figures or found.failures]
