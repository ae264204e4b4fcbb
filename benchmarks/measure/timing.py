"""The two clocks: the durations of a GPU's kernels, and the host's time."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax

from benchmarks.measure.cupti import Activity, Recorder

REPEATS = 15
_WARM_UPS = 2
_SECONDS, _FEWEST_REPEATS = 0.3, 3  # The host's clock repeats a slow call less often.

Call = Callable[[], Any]


class Clock(Protocol):
    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def microseconds(self, call: Call) -> float:
        """The median time of one call, after warming up."""


class HostClock:
    """Times up to `most_in_a_row` quick calls together, with a `wait` on the last one's result."""

    def __init__(
        self,
        wait: Callable[[Any], object],
        most_in_a_row: int = 1,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._now = now
        self._wait = wait
        self._most_in_a_row = most_in_a_row

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def microseconds(self, call: Call) -> float:
        once = min(self._seconds(call, 1) for _ in range(_WARM_UPS))
        in_a_row = max(1, min(self._most_in_a_row, int(_SECONDS / REPEATS / once)))
        repeats = max(_FEWEST_REPEATS, min(REPEATS, int(_SECONDS / once)))
        seconds = statistics.median(self._seconds(call, in_a_row) for _ in range(repeats))
        return seconds / in_a_row * 1e6

    def _seconds(self, call: Call, count: int) -> float:
        start = self._now()
        self._wait(_repeat(call, count))
        return self._now() - start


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
