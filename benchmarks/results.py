"""What a run measured, and its JSON file."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

FLOORS = ("xla_floor", "torch_floor")
TITLES = {
    "ours": "jax_softmax",
    "bridge": "from JAX",
    "xla": "XLA",
    "torch": "PyTorch",
    "torch_compile": "torch.compile",
    "floor": "floor",
}


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    moved_bytes: int
    # For each peer either "failure", or "us" and perhaps "error", "scratch_bytes", "peak_bytes".
    peers: dict[str, dict[str, Any]]

    def figure(self, peer: str, name: str) -> Any:
        return self.peers.get(peer, {}).get(name)

    def time(self, *peers: str) -> float | None:
        """The fastest of those peers' microseconds. "floor" stands for both floors."""
        names = [name for peer in peers for name in (FLOORS if peer == "floor" else [peer])]
        return min(filter(None, (self.figure(name, "us") for name in names)), default=None)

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


@dataclasses.dataclass
class Run:
    machine: dict[str, Any]  # As Machine.describe gives it.
    command: str
    date: str
    planned: int  # More than there are results, if the run was cut short.
    results: list[Result] = dataclasses.field(default_factory=list)

    def of(self, *regimes: str) -> list[Result]:
        return [result for result in self.results if result.case.regime in regimes]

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
    case = Case(**row["case"] | {"shape": tuple(row["case"]["shape"])})
    return Result(case, row["moved_bytes"], row["peers"])
