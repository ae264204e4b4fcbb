"""What a run measured, and its JSON file."""

import dataclasses
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.case import Case

FLOORS = ("xla_floor", "torch_floor")
TITLES = {
    "ours": "jax_softmax",
    "ours_array": "jax_softmax, mask array",
    "bridge": "from JAX",
    "xla": "XLA",
    "cudnn": "cuDNN",
    "cudnn_array": "cuDNN, mask array",
    "torch": "PyTorch",
    "torch_compile": "torch.compile",
    "liger": "Liger",
    "floor": "floor",
}


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    moved_bytes: int
    # For each peer either "failure", or "us" and perhaps "error", "scratch_bytes", "note" and
    # "schedules". Stock JAX's other spellings are named like "xla/one_hot".
    peers: dict[str, dict[str, Any]]

    def fastest(self, *peers: str) -> str | None:
        """Among those peers, in all their spellings. "floor" stands for both floors."""
        names = [name for peer in peers for name in (FLOORS if peer == "floor" else [peer])]
        times = {
            name: found["us"]
            for name, found in self.peers.items()
            if name.partition("/")[0] in names and found.get("us")
        }
        return min(times, key=times.__getitem__, default=None)

    def figure(self, peer: str, name: str) -> Any:
        return self.peers.get(self.fastest(peer) or peer, {}).get(name)

    def scratch(self, peer: str) -> int | None:
        return self.figure(peer, "scratch_bytes")

    def time(self, *peers: str) -> float | None:
        """The fastest of those peers' microseconds."""
        return self.peers[name]["us"] if (name := self.fastest(*peers)) else None

    def over(self, *peers: str, of: str = "ours") -> float | None:
        """A time over the fastest of those peers'."""
        return ratio(self.time(of), self.time(*peers))

    def speedup(self, *peers: str) -> float | None:
        return ratio(self.time(*peers), self.time("ours"))

    @property
    def failures(self) -> dict[str, str]:
        return {peer: found["failure"] for peer, found in self.peers.items() if "failure" in found}

    def __str__(self) -> str:
        times = [f"{peer} {self.time(peer):.1f}" for peer in TITLES if self.time(peer)]
        failures = [f"; {peer} FAILED: {failure}" for peer, failure in self.failures.items()]
        return f"{self.case.regime} {self.case}: {', '.join(times)} us{''.join(failures)}"


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def mean(ratios: Iterable[float | None]) -> float | None:
    known = list(filter(None, ratios))
    return statistics.geometric_mean(known) if known else None


@dataclasses.dataclass
class Run:
    machine: dict[str, Any]  # As Machine.describe gives it.
    command: str
    date: str
    planned: int  # More than there are results, if the run was cut short.
    results: list[Result] = dataclasses.field(default_factory=list)

    def of(self, *regimes: str) -> list[Result]:
        return [result for result in self.results if result.case.regime in regimes]

    def followed_by(self, later: "Run") -> "Run":
        """Both as one run. A regime that both have keeps only its later results."""
        regimes = {result.case.regime for result in later.results}
        kept = [result for result in self.results if result.case.regime not in regimes]
        command = f"{self.command}; {later.command}" if kept else later.command
        results = kept + later.results
        return Run(later.machine, command, later.date, len(results), results)

    def like(self, *kinds: str) -> list[Result]:
        """Of those regimes, with the drawn cases that resemble them."""
        return [result for result in self.results if result.case.kind in kinds]

    def save(self, path: Path) -> None:
        """Writes a result a line, and replaces the file in one step so that it is always whole."""
        header = {key: value for key, value in vars(self).items() if key != "results"}
        rows = (vars(result) | {"case": vars(result.case)} for result in self.results)
        lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(f'{json.dumps(header)[:-1]}, "results": [\n{lines}\n]}}\n')
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            fields = json.loads(path.read_text())
            return cls(**fields | {"results": [_read_result(row) for row in fields["results"]]})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold the benchmark's results: {error!r}") from error


def _read_result(row: dict[str, Any]) -> Result:
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in row["case"].items()}
    return Result(Case(**fields), row["moved_bytes"], row["peers"])
