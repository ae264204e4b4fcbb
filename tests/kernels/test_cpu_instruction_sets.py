"""Each instruction set's kernels, through JAX.

A process chooses its instruction set once, so the tests run this file as a program.
"""

import ast
import functools
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from jax_softmax import _native
from support import random_mask, random_values
from support.checks import check

NARROWEST_FIRST = ("portable", "avx2", "avx512")

# Each of these gets the same schedule at every vector width.
SHAPES = {
    "narrow": (70, 5, 1),
    "rows": (5, 4201, 1),
    "interleaved": (2, 1500, 3),
    "columns": (2, 41, 290),
}


def describe(shape=(1, 1, 1)):
    return _native.describe_cpu(shape, "float32")


def check_schedules():
    for (schedule, shape), dtype in zip(
        SHAPES.items(), ("float16", "bfloat16", "float32", "float16"), strict=True
    ):
        assert describe(shape)["schedule"] == schedule
        check("softmax", "cpu", random_values(shape, dtype), axis=1)


def check_options():
    shape = (9, 301)
    x, where = random_values(shape), random_mask(shape)
    check(
        "log_softmax",
        "cpu",
        x,
        where=where,
        bias=random_values(shape[1:]),
        causal=True,
        query_offset=0,
    )
    check("cross_entropy", "cpu", x, scale=np.float32(0.7), softcap=5.0, label_smoothing=0.1)


def check_the_whole_range_of_exp():
    x = np.linspace(-87, 0, 100_003, dtype=np.float32)
    special = [-np.inf, np.inf, np.nan, -3e38, 3e38, -200]
    pairs = np.stack([np.append(x, np.float32(special)), np.zeros(len(x) + 6, np.float32)], axis=1)
    check("softmax", "cpu", pairs, wrt=())
    check("logsumexp", "cpu", pairs, wrt=())


def check_rounding():
    """A 16-bit result is the float32 one rounded to nearest even, subnormals included."""
    # Whole vectors, so that every output dtype sums a row in the same order.
    x = random_values((64, 4000), spread=4)
    for function in (jax_softmax.softmax, jax_softmax.log_softmax):
        exact = np.asarray(function(x, backend="cpu"))
        for dtype in (jnp.float16, jnp.bfloat16):
            rounded = np.asarray(function(x, dtype=dtype, backend="cpu"))
            np.testing.assert_array_equal(
                rounded.view(np.uint16), exact.astype(dtype).view(np.uint16)
            )


def run_capped(cap, *arguments):
    environment = os.environ | {
        "JAX_SOFTMAX_CPU_ISA": cap,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@functools.cache
def choice_under(cap):
    """The instruction set of a process with this cap, and what it wrote to stderr."""
    code = "import jax_softmax._native as n; print(n.describe_cpu((1, 1, 1), 'float32'))"
    result = run_capped(cap, "-c", code)
    return ast.literal_eval(result.stdout)["instruction_set"], result.stderr


@pytest.mark.parametrize("instruction_set", NARROWEST_FIRST)
def test_instruction_set_matches_float64(instruction_set):
    widest, _ = choice_under("")
    if NARROWEST_FIRST.index(instruction_set) > NARROWEST_FIRST.index(widest):
        pytest.skip(f"this processor has no {instruction_set}")
    assert run_capped(instruction_set, __file__).stdout.strip() == instruction_set


def test_an_unknown_cap_is_reported_and_ignored():
    chosen, complaint = choice_under("avx3")
    assert chosen == choice_under("")[0]
    assert "JAX_SOFTMAX_CPU_ISA=avx3: expected portable, avx2 or avx512" in complaint


if __name__ == "__main__":
    check_schedules()
    check_options()
    check_the_whole_range_of_exp()
    check_rounding()
    print(describe()["instruction_set"])
