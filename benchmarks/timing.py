"""The two clocks: kernel durations on a GPU, and wall time elsewhere."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax

from benchmarks.cupti import Activity, Recorder

REPEATS = 15
_WARM_UPS = 2

Call = Callable[[], Any]


class Clock(Protocol):
    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def microseconds(self, call: Call) -> float:
        """The median time of one call, after warming up."""


class WallClock:
    """Times `batch` calls in a row, then `wait` on the last one's result."""

    def __init__(self, wait: Callable[[Any], object], batch: int = 1) -> None:
        self._wait = wait
        self._batch = batch

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def microseconds(self, call: Call) -> float:
        seconds = []
        for _ in range(_WARM_UPS + REPEATS):
            start = time.perf_counter()
            self._wait(_repeat(call, self._batch))
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[_WARM_UPS:]) / self._batch * 1e6


class KernelClock:
    """Sums the durations of a call's kernels, memsets and copies."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self._recorder.attached()

    def microseconds(self, call: Call) -> float:
        self._record(call, _WARM_UPS)
        # Calls run back to back, which is quick. If they differ in what they launch, the record
        # cannot be cut evenly, so each is then recorded alone.
        calls = _cut_evenly(self._record(call, REPEATS))
        calls = calls or [self._record(call, 1) for _ in range(REPEATS)]
        if not all(work and all(0 < item.start <= item.end for item in work) for work in calls):
            raise RuntimeError("CUPTI recorded no GPU work for a call, or work with no times")
        return statistics.median(sum(item.end - item.start for item in w) for w in calls) / 1e3

    def _record(self, call: Call, count: int) -> list[Activity]:
        jax.block_until_ready(_repeat(call, count))
        return self._recorder.drain()


def _repeat(call: Call, count: int) -> Any:
    # Dropping each result lets the next call reuse its memory.
    for _ in range(count - 1):
        call()
    return call()


def _cut_evenly(activities: list[Activity]) -> list[list[Activity]]:
    length = len(activities) // REPEATS
    kinds = [activity.kind for activity in activities]
    if kinds != kinds[:length] * REPEATS:
        return []
    return [activities[call * length : (call + 1) * length] for call in range(REPEATS)]
