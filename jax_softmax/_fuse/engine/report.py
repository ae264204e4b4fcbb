"""What `explain` says."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

from jax.extend import source_info_util

from jax_softmax._fuse.engine.selector import Decision
from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.releases import is_from
from jax_softmax._fuse.rules.facts import Subject
from jax_softmax._fuse.rules.rule import Refusal

_HEADINGS = ("Source", "Found", "Became", "Absorbed, or why it was left")
_CONDITIONS = {"always": "", "training": ", with a gradient", "forward": ", with no gradient"}
_FRAMES = 24
_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(os.path.dirname(__file__)))


@dataclasses.dataclass(frozen=True)
class Finding:
    """One softmax, or one sort of a sampler. It has either a `kernel` or a `reason`."""

    function: str
    shape: tuple[int, ...]
    dtype: str
    kernel: str | None = None
    absorbed: tuple[str, ...] = ()
    reason: str | None = None
    when: str = "always"  # Or only in "training", which is under differentiation, or "forward".
    notes: tuple[str, ...] = ()  # Beside a `kernel`: why no wider rewrite was taken.
    node: Node | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def source(self) -> str:
        """The file and line that asked for it: the user's own, if it is near enough."""
        return _source(self.node) if self.node else "unknown"

    def cells(self) -> tuple[str, ...]:
        found = f"{self.function} {self.dtype}{list(self.shape)}"
        if self.kernel is None:
            return self.source, found, "left to XLA", self.reason or ""
        became = self.kernel + _CONDITIONS[self.when]
        absorbed = ", ".join(self.absorbed) or "nothing"
        return self.source, found, became, "; ".join((absorbed, *self.notes))


def findings(
    default_reasons: Mapping[Subject, str], decisions: Sequence[Decision]
) -> Iterator[tuple[int, Finding]]:
    """Each with its place in the program."""
    subjects = {subject.value: subject for subject in default_reasons}
    about: dict[Value, list[Decision]] = collections.defaultdict(list)
    for decision in decisions:
        for subject in decision.verdict.subjects:
            subjects.setdefault(subject.value, subject)
            about[subject.value].append(decision)
    for value, subject in subjects.items():
        assert value.node is not None
        found = Finding(subject.function, subject.shape, str(value.dtype), node=value.node)
        refusals: dict[str, str] = {}
        explained = {decision.rule for decision in about[value] if not decision.modes}
        for decision in about[value]:
            if decision.modes:
                taken = dataclasses.replace(
                    found,
                    kernel=decision.candidate.kernel,
                    absorbed=tuple(dict.fromkeys(decision.candidate.absorbed)),
                    when=decision.modes[0] if len(decision.modes) == 1 else "always",
                    notes=tuple(f"no {rule}: {reason}" for reason, rule in refusals.items()),
                )
                yield value.node.index, taken
            # A winner of one mode lost the other. Its rule may have a better reason than its cost.
            if decision.refusal and not (decision.modes and decision.rule in explained):
                refusals.setdefault(_worded(decision.refusal), decision.rule)
        if not any(decision.modes for decision in about[value]):
            reasons = [
                f"no {rule}: {why}" if len(refusals) > 1 else why for why, rule in refusals.items()
            ]
            reason = "; ".join(reasons) or default_reasons[subject]
            yield value.node.index, dataclasses.replace(found, reason=reason)


def _worded(refusal: Refusal) -> str:
    line = f" ({_source(refusal.step)})" if refusal.step else ""
    return refusal.reason + line + (f": {refusal.cure}" if refusal.cure else "")


def _source(node: Node) -> str:
    # A library function is traced once, so its equations remember only its first caller.
    places = [
        line.partition(" (")[0]
        for step in (*node.calls, node)
        if not any(map(_is_library, step.calls))
        for line in source_info_util.summarize(step.equation.source_info, _FRAMES).splitlines()
    ][::-1]
    own = (place for place in places if not any(folder in place for folder in _INSTALLED))
    parts = os.path.basename(next(own, places[0] if places else "unknown")).split(":")
    return ":".join(parts[:2])


def _is_library(call: Node) -> bool:
    return call.has_rule or call.is_ours or is_from(call.callee, "jax")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A sequence of findings, which prints as a table."""

    findings: Sequence[Finding]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, index: int) -> Finding:
        return self.findings[index]

    def __repr__(self) -> str:
        if not self.findings:
            return "No softmax was found."
        lines = [finding.cells() for finding in self.findings]
        # A model's layers would repeat one line.
        counts = collections.Counter(lines)
        table = [(s if n == 1 else f"{s} ({n} times)", *rest) for (s, *rest), n in counts.items()]
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *table, strict=True)]
        rows = (map(str.ljust, row, widths) for row in (_HEADINGS, *table))
        return "\n".join("  ".join(row).rstrip() for row in rows)
