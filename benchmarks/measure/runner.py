"""Runs the cases in two stages, so that nothing compiles while anything is timed."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from benchmarks.case import Case
from benchmarks.measure.compiler import Compiler
from benchmarks.measure.machine import Machine
from benchmarks.measure.trial import Trial
from benchmarks.results import Result
from benchmarks.work import Work

_SECONDS_BETWEEN_NOTES = 5


class _Progress:
    def __init__(self) -> None:
        self._start = self._last = time.monotonic()

    def say(self, text: str) -> None:
        self._last = time.monotonic()
        print(f"[{self._last - self._start:4.0f} s] {text}", file=sys.stderr, flush=True)

    def say_now_and_then(self, text: str) -> None:
        if time.monotonic() - self._last >= _SECONDS_BETWEEN_NOTES:
            self.say(text)


def measure(
    cases: Sequence[Case], work: Callable[[Case], Work], machine: Machine, peers: Sequence[str]
) -> Iterator[Result]:
    progress = _Progress()
    trials = [Trial(case, work(case), machine, peers) for case in cases]
    with _filling_torch_cache(trials, machine, progress):
        count = max(trial.numbers_needed() for trial in trials)
        numbers = jax.jit(lambda: jax.random.normal(jax.random.key(0), (count,), "float32"))()
        _compile(trials, numbers, machine.cores, progress)

    counts = itertools.count(1)
    # Recording kernels slows each launch, so wall time is taken outside it.
    for name, group in itertools.groupby(trials, lambda trial: trial.work.clock):
        clock = machine.clocks[name]
        with clock.running():
            for trial in group:
                result = trial.run(clock, numbers)
                progress.say(f"{next(counts)}/{len(trials)} {result}")
                yield result


def _compile(trials: Sequence[Trial], numbers: jax.Array, cores: int, progress: _Progress) -> None:
    progress.say(f"compiling {len(trials)} cases")
    with contextlib.closing(Compiler(cores)) as compiler:
        for count, trial in enumerate(trials, 1):
            trial.start_peers(compiler, numbers)
            progress.say_now_and_then(f"lowered {count}/{len(trials)} cases")
        for trial in trials:  # These are quick to compile, so they come last.
            trial.start_checks(compiler)
        for count, _ in enumerate(compiler.finishing(), 1):
            progress.say_now_and_then(f"compiled {count}/{len(compiler.compilations)} programs")


@contextlib.contextmanager
def _filling_torch_cache(
    trials: Sequence[Trial], machine: Machine, progress: _Progress
) -> Iterator[None]:
    cases = [trial.case for trial in trials if "torch_compile" in trial.peer_names]
    if not cases:
        yield
        return
    from benchmarks.measure.torch_softmax import filling_compile_cache

    with filling_compile_cache(cases, machine.torch_device.type, machine.cores):
        yield
        progress.say(f"waiting for torch.compile's {len(cases)} programs")
