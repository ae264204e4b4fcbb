"""How a record of GPU work becomes the time of a call."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.measure import cupti
from benchmarks.measure.timing import HostClock, KernelClock

KERNEL, MEMSET = 10, 2


class FakeRecorder:
    def __init__(self):
        self.pending, self.now = [], 1

    def launch(self, kind, microseconds):
        self.pending.append(cupti.Activity(kind, self.now, self.now + 1000 * microseconds))
        self.now += 10**9

    def drain(self):
        drained, self.pending = self.pending, []
        return drained


def test_a_call_takes_the_sum_of_its_work_without_the_gaps():
    recorder = FakeRecorder()
    recorder.launch(KERNEL, 999)  # Left over from the check.

    def call():
        recorder.launch(MEMSET, 2)
        recorder.launch(KERNEL, 30)

    assert KernelClock(recorder).microseconds(call) == 32


def test_calls_that_differ_in_their_launches_are_still_told_apart():
    recorder, calls = FakeRecorder(), []

    def call():
        calls.append(None)
        if len(calls) % 4 == 0:
            recorder.launch(MEMSET, 500)
        recorder.launch(KERNEL, 30)

    assert KernelClock(recorder).microseconds(call) == 30


def test_a_call_with_no_gpu_work_is_an_error():
    with pytest.raises(RuntimeError, match="no GPU work"):
        KernelClock(FakeRecorder()).microseconds(lambda: None)


@pytest.mark.gpu
def test_cupti_sees_kernels_and_copies():
    x = jnp.ones(2**26)
    clock = KernelClock(cupti.recorder())
    for function in jax.jit(jnp.negative), jax.jit(jnp.copy):
        with clock.running():
            microseconds = clock.microseconds(lambda function=function: function(x))
        # No memory moves 50 TB a second, and other tests may share the GPU.
        wall = HostClock(jax.block_until_ready).microseconds(lambda function=function: function(x))
        assert 2 * x.nbytes / 50e6 < microseconds < 100 * wall
