"""Checks and times jax_softmax beside its peers and the floor, and writes JSON and tables."""

import argparse
import datetime
import importlib.util
import os
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from benchmarks import publish, report
from benchmarks.case import DIRECTIONS, DTYPES, Case
from benchmarks.measure import runner
from benchmarks.measure.machine import Machine
from benchmarks.results import Run
from benchmarks.suites import SUITES, softmax

_PEERS = ("xla", "cudnn", "torch", "torch_compile", "liger", "floor")
_DEFAULT_MAX_ELEMENTS = {"cuda": None, "cpu": 2**22, "ascend": 2**25}
_FILTERS = {
    "regime": (*(name for suite in SUITES.values() for name in suite.regimes), "main", "drawn"),
    "dtype": DTYPES,
    "direction": DIRECTIONS,
    "peer": _PEERS,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if anything failed its check or raised. A missed target is only reported."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        if options.publish is not None:
            publish.publish([Run.load(path) for path in options.publish])
            print(f"Wrote {publish.PAGE}")
            return 0
        if options.show:
            run = Run.load(options.show)
            print(*run.results, "", report.summary(run), sep="\n")
            return 0
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.7")  # The rest is PyTorch's.
        machine = Machine(options.ascend)
        chosen = _chosen_cases(options, machine.backend)
        if any("torch" in peer for peer in options.peer or ()) and machine.torch_device is None:
            raise ValueError(f"--peer names PyTorch, but none is installed for {machine.backend}")
        planned = sum(map(len, chosen.values()))
        run = Run(machine.describe(), _command(options), str(datetime.date.today()), planned)
        options.output.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    # A named backend never falls back, so the figures are this backend's.
    os.environ["JAX_SOFTMAX_BACKEND"] = machine.backend
    for name, cases in chosen.items():
        for result in runner.measure(cases, SUITES[name].work, machine, options.peer or _PEERS):
            run.results.append(result)
            run.save(options.output)
    print(f"{report.summary(run)}\n\nWrote {options.output}", flush=True)
    for name in chosen if importlib.util.find_spec("matplotlib") else ():
        path = options.output.with_name(f"{options.output.stem}-{name}.png")
        if (picture := SUITES[name].picture) and picture(SUITES[name].part_of(run), path):
            print(f"Wrote {path}")
    return int(any(result.failures for result in run.results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        type=_one_of(SUITES),
        metavar="SUITE",
        help=f"to run, in this order (default: {', '.join(SUITES)})",
    )
    for name, choices in _FILTERS.items():
        parser.add_argument(
            f"--{name}",
            type=_list_of(choices),
            action="extend",
            metavar="A,B",
            help=f"only these: {', '.join(choices)}",
        )
    parser.add_argument(
        "--max-elements",
        type=_positive,
        metavar="N",
        help="shrink larger cases to this size (default: 2**22 on a CPU, 2**25 on an NPU)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the drawn cases (default: 0)")
    parser.add_argument("--draws", type=_positive, metavar="N", help="how many a suite draws")
    parser.add_argument("--ascend", action="store_true", help="time the Ascend kernels")
    parser.add_argument(
        "--output",
        type=_json_path,
        default="build/benchmark.json",
        metavar="FILE",
        help="rewritten after each case; pictures go beside it (default: %(default)s)",
    )
    parser.add_argument("--show", type=Path, metavar="FILE", help="print a saved run in full")
    parser.add_argument(
        "--publish",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="add saved runs to benchmarks/results/, and rewrite the figures in the docs",
    )
    return parser


def _one_of(choices: Collection[str]) -> Callable[[str], str]:
    def parse(name: str) -> str:
        if name not in choices:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(choices)}")
        return name

    return parse


def _list_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    return lambda text: list(map(_one_of(choices), text.split(",")))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _json_path(text: str) -> Path:
    if Path(text).suffix != ".json" or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file whose name ends in .json")
    return Path(text)


def _chosen_cases(options: argparse.Namespace, backend: str) -> dict[str, list[Case]]:
    regimes = {*options.regime} if options.regime else set(_FILTERS["regime"])
    if not options.regime and backend != "cuda":
        regimes -= {*softmax.SWEEP_REGIMES}
    if "main" in regimes:
        regimes |= {*softmax.MAIN_REGIMES}

    def is_chosen(case: Case) -> bool:
        return (
            ("drawn" if case.is_drawn else case.regime) in regimes
            and case.dtype in (options.dtype or DTYPES)
            and case.direction in (*(options.direction or DIRECTIONS), "both")
            and (backend != "ascend" or softmax.runs_on_ascend(case))
        )

    size = options.max_elements or _DEFAULT_MAX_ELEMENTS[backend]
    chosen = {
        name: list(filter(is_chosen, SUITES[name].all_cases(options.seed, options.draws, size)))
        for name in options.suites or SUITES
    }
    if not any(chosen.values()):
        raise ValueError("no case passes these filters")
    return {name: cases for name, cases in chosen.items() if cases}


def _command(options: argparse.Namespace) -> str:
    """What repeats the run anywhere, so without the output's path."""
    flags = [f"XLA_FLAGS={shlex.quote(given)}"] if (given := os.environ.get("XLA_FLAGS")) else []
    words = [*flags, "python build.py bench", *options.suites, *["--ascend"] * options.ascend]
    words += [f"--{name} {','.join(only)}" for name in _FILTERS if (only := vars(options)[name])]
    for name in "max_elements", "seed", "draws":
        words += [f"--{name.replace('_', '-')} {value}"] if (value := vars(options)[name]) else []
    return " ".join(words)


if __name__ == "__main__":
    sys.exit(main())
