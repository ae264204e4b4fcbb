"""What `explain` says."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

from jax.extend import source_info_util

from jax_softmax._fuse.ir.graph import Node, is_from

_HEADINGS = ("Source", "Found", "Became", "Absorbed, or why it was left")
_CONDITIONS = {"always": "", "training": ", with a gradient", "forward": ", with no gradient"}
_FRAMES = 24
_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(__file__))


@dataclasses.dataclass(frozen=True)
class Finding:
    """One softmax. It has either a `kernel` or a `reason`."""

    function: str
    shape: tuple[int, ...]
    dtype: str
    kernel: str | None = None
    absorbed: tuple[str, ...] = ()
    reason: str | None = None
    when: str = "always"  # Or only in "training", which is under differentiation, or "forward".
    node: Node | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def source(self) -> str:
        """The file and line that asked for it: the user's own, if it is near enough."""
        steps = [*self.node.calls, self.node] if self.node else []
        # A library function is traced once, so its equations remember only its first caller.
        places = [
            line.partition(" (")[0]
            for step in steps
            if not any(map(_is_library, step.calls))
            for line in source_info_util.summarize(step.equation.source_info, _FRAMES).splitlines()
        ][::-1]
        own = (place for place in places if not any(folder in place for folder in _INSTALLED))
        parts = os.path.basename(next(own, places[0] if places else "unknown")).split(":")
        return ":".join(parts[:2])

    def cells(self) -> tuple[str, ...]:
        found = f"{self.function} {self.dtype}{list(self.shape)}"
        if self.kernel is None:
            return self.source, found, "left to XLA", self.reason or ""
        became = self.kernel + _CONDITIONS[self.when]
        return self.source, found, became, ", ".join(self.absorbed) or "nothing"


def _is_library(call: Node) -> bool:
    return call.has_rule or call.is_ours or is_from(call.params["jaxpr"], "jax")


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
        counts = {line: lines.count(line) for line in dict.fromkeys(lines)}
        table = [(s if n == 1 else f"{s} ({n} times)", *rest) for (s, *rest), n in counts.items()]
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *table, strict=True)]
        rows = (map(str.ljust, row, widths) for row in (_HEADINGS, *table))
        return "\n".join("  ".join(row).rstrip() for row in rows)
