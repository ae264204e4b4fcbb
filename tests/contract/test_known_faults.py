"""Worked examples, and the kinds of fault that softmax kernels are known to have shipped.

Offsets past 32 bits are in test_huge.py, and the faults of merging beside the merge's own tests.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import DTYPES, assert_same_bits, random_values, run_on
from support.checks import DROP_INS, FUNCTIONS, KERNELS, NATIVE, NORMALISERS, check, over
from support.graphs import compile_as_graph

pytestmark = pytest.mark.optimised


def assert_digits(actual, quoted, decimals):
    """For an answer quoted to so many decimals. `check` has already applied the real tolerance."""
    np.testing.assert_allclose(np.float64(actual), quoted, rtol=0, atol=10.0**-decimals)


@over("softmax")
@pytest.mark.parametrize(
    ("x", "block_size", "answer"),
    [
        (np.float32([[1, 2, 3], [-1, 0, 1]]), 64, [[0.090031, 0.244728, 0.665241]] * 2),
        (np.float32([[1000, 1001, 1002, 999]]), 128, [[0.087144, 0.236883, 0.643914, 0.032059]]),
        (
            np.float16([[-3, 2, 0.5, 4, -1]]),
            32,
            [[0.000777, 0.115356, 0.025742, 0.852539, 0.005745]],
        ),
    ],
)
def test_worked_examples(name, backend, x, block_size, answer):
    value, _ = check(name, backend, x, block_size=block_size)
    assert_digits(value, answer, 6)
    assert_same_bits(jax_softmax.softmax(x, backend=backend, block_size=block_size), value)


@over("softmax")
@pytest.mark.parametrize(("shape", "axis"), [((2, 2, 68921), 1), ((68921, 2), 1), ((2, 68921), 0)])
def test_more_rows_than_a_grid_dimension_holds(name, backend, shape, axis):
    value, _ = check(name, backend, np.zeros(shape, np.float32), axis=axis)
    assert np.all(value == 0.5)


@over("softmax", backends=NATIVE)
@pytest.mark.parametrize("options", [{}, {"block_size": 32}], ids=str)
def test_more_slabs_than_a_grid_dimension_holds(name, backend, options):
    check(name, backend, random_values((68921, 3, 2)), axis=1, **options)


@over("log_softmax")
def test_zeros_in_rows_that_start_off_a_16_byte_boundary(name, backend):
    value, _ = check(name, backend, np.zeros((2, 30522), np.float32))
    assert_digits(value, -10.326, 3)


@over(*FUNCTIONS, backends=KERNELS)
@pytest.mark.parametrize("width", [13, 1001, 30523])
def test_rows_at_every_alignment_keep_to_themselves(name, backend, width):
    # A neighbour's entry would dominate a low row, and a row's own edges dominate it.
    x = random_values((9, width), spread=1)
    x[::2] += 30
    x[:, [0, -1]] += 8
    check(name, backend, x.astype(jnp.bfloat16))


@over("softmax")
def test_a_long_run_of_minus_infinity(name, backend):
    value, _ = check(name, backend, np.float32([-np.inf] * 31998 + [1, 2]))
    assert np.all(value[:-2] == 0)
    assert_digits(value[-2:], [0.26894, 0.73106], 5)


@over(*DROP_INS)
@pytest.mark.parametrize("by_mask", [False, True])
@pytest.mark.parametrize("width", [700, 140001])
def test_chunks_with_nothing_in_them(name, backend, width, by_mask):
    starts = np.array([0, width // 3, width // 2, width - 5])[:, None]
    keep = (starts <= np.arange(width)) & (np.arange(width) < starts + 5)
    x = random_values(keep.shape) - 300
    if by_mask:
        check(name, backend, x, where=keep)
    else:
        check(name, backend, np.where(keep, x, np.float32(-np.inf)))


@over("log_softmax")
@pytest.mark.parametrize("block_size", [None, 1024])
def test_idle_threads_add_nothing(name, backend, block_size):
    value, _ = check(name, backend, np.float32([[0] * 3, [-200] * 3]), block_size=block_size)
    assert_digits(value, -1.0986, 4)


@over(*FUNCTIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 65537), "float32"),
        ((1, 4096), "float16"),
        ((1, 65536), "float16"),
        ((1, 999), "bfloat16"),
    ],
    ids=str,
)
def test_sums_of_many_equal_terms(name, backend, shape, dtype):
    value, _ = check(name, backend, np.zeros(shape, jnp.dtype(dtype)))
    if name == "softmax" and dtype == "float16":
        assert np.all(value == 1 / shape[1])


@over(*DROP_INS, backends=(*NATIVE, "xla"))
@pytest.mark.parametrize("axis", [1, 0])
def test_rounding_does_not_grow_with_the_width(name, backend, axis):
    width = 2**20 + 3
    ramp = np.linspace(0, 20, width)  # The running maximum moves at every step.
    peak_first = np.where(np.arange(width) == 0, 17.0, 0.0)  # Later terms are under half an ulp.
    equal_terms = np.where(np.arange(width) == 0, 0.1, 0.0)  # Every addition rounds the same way.
    x = np.stack([ramp, peak_first, equal_terms], 1 - axis).astype(np.float32)
    check(name, backend, x, axis=axis, wrt=())


@over(*NORMALISERS)
@pytest.mark.parametrize("width", [4, 4096])
def test_a_16_bit_backward_pass_sums_in_float32(name, backend, width):
    _, gradients = check(name, backend, np.zeros(width, np.float16), cotangent=30000)
    assert np.all(gradients["x"] == 0)


@over("log_softmax", "logsumexp", "cross_entropy")
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gradient_does_not_come_from_a_rounded_logarithm(name, backend, dtype):
    x = (random_values((4, 3000), spread=1) + 100).astype(jnp.dtype(dtype))
    check(name, backend, x, cotangent=1)


@over(*FUNCTIONS)
@pytest.mark.parametrize("width", [5, 9000])
def test_the_shift_comes_before_any_scaling(name, backend, width):
    offsets = np.float32([-2.38e38, 2.38e38, -3e9, 1e7, -1e5, 1e3])[:, None]
    value, _ = check(name, backend, random_values((len(offsets), width)) + offsets)
    if name == "softmax":
        assert np.all(value[0] == value[0, 0])


@over(*NORMALISERS)
@pytest.mark.parametrize("width", [2, 9000])
@pytest.mark.parametrize("scale", [1 / 0.3, np.array(1 / 0.3, np.float32)], ids=["fixed", "traced"])
def test_no_fused_multiply_add_across_the_shift(name, backend, width, scale):
    x = np.zeros((3, width), np.float32)
    x[:, 0] = [3e9, 7.7e12, 1.1e30]
    value, _ = check(name, backend, x, scale=scale, wrt=())
    assert np.all(value[:, 0] == (1 if name == "softmax" else 0))


@over(*DROP_INS)
def test_the_mask_is_no_finite_stand_in(name, backend):
    lowest = np.finfo(np.float32).min
    x = np.float32([[-20000, -20001, 0], [-1e30, -1e30, 0], [lowest, lowest, 0]])
    value, _ = check(name, backend, x, where=np.array([True, True, False]))
    if name == "softmax":
        assert_digits(value, [[0.731, 0.269, 0], [0.5, 0.5, 0], [0.5, 0.5, 0]], 3)


@over("softmax")
def test_a_masked_value_stays_out_of_the_gradient(name, backend):
    where = np.array([True, True, False])
    _, gradients = check(name, backend, np.float32([1, 1, 100]), where=where, cotangent=[1, 0, 0])
    assert_digits(gradients["x"], [0.25, -0.25, 0], 6)


@over("cross_entropy")
def test_a_scale_that_varies_along_one_of_two_axes_has_its_gradient_rounded_once(name, backend):
    x, scale = random_values((2, 255, 12), "float16"), random_values((2, 255, 1), "float16", seed=1)
    check(name, backend, x, axis=(2, 0), scale=scale, softcap=30.0, large_logits=True)


@over("softmax", backends=NATIVE)
@pytest.mark.parametrize("shape", [(33, 100), (2, 2**20)], ids=str)
def test_a_replayed_loop_equals_eager_calls(name, backend, shape):
    def step(x):
        return jax_softmax.softmax(x, scale=1000.0, backend=backend)

    def loop(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: step(step(x)), x)

    x = random_values(shape, spread=1e-3)
    expected = x
    for _ in range(6):
        expected = step(expected)
    assert_same_bits(run_on(backend, loop, x), expected)
    lowered = jax.jit(loop).lower(x)
    replayed = compile_as_graph(lowered) if backend == "cuda" else lowered.compile()
    for _ in range(3):
        assert_same_bits(replayed(x), expected)
