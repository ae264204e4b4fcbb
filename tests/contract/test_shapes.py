"""Ordinary values over widths, row counts, axes and block sizes."""

import jax
import numpy as np
import pytest

import jax_softmax
from support import DTYPES, custom_calls, random_mask, random_values
from support.checks import DROP_INS, FUNCTIONS, KERNELS, NATIVE, NORMALISERS, check, over

# Around vectors, warps, blocks and tiles, and the vocabularies of well-known models.
WIDTHS = (15, 16, 17, 31, 33, 64, 127, 197, 256, 781, 1023, 1024, 1025, 4096, 4099, 8193)
WIDE_WIDTHS = (16384, 16385, 30522, 32768, 50257, 65537, 151936, 262147)


def with_dtypes(cases):
    """Pairs the cases with the dtypes in turn: their product would take three times as long."""
    return [(case, DTYPES[index % len(DTYPES)]) for index, case in enumerate(cases)]


@over(*FUNCTIONS, backends=KERNELS)
@pytest.mark.parametrize(("width", "dtype"), with_dtypes([*range(1, 10), *WIDTHS, *WIDE_WIDTHS]))
def test_widths(name, backend, width, dtype):
    rows = 37 if width < 100 else 3
    check(name, backend, random_values((rows, width), dtype))


@over("softmax")
@pytest.mark.parametrize("dtype", DTYPES)
def test_1823_by_781(name, backend, dtype):
    check(name, backend, random_values((1823, 781), dtype))


@over(*FUNCTIONS, backends=(*NATIVE, "xla"))
@pytest.mark.parametrize("shape", [(70001, 3), (1, 2**21 + 1), (300, 4100)], ids=str)
def test_inputs_that_many_threads_share(name, backend, shape):
    check(name, backend, random_values(shape))


@over(*DROP_INS)
@pytest.mark.parametrize(
    ("axis", "dtype"),
    with_dtypes([0, 1, 2, 3, -2, -4, (1,), (2, 3), (1, 2), (0, 1), (3, 0), (-1, 1, 0), None]),
    ids=str,
)
def test_axes(name, backend, axis, dtype):
    check(name, backend, random_values((2, 3, 4, 5), dtype), axis=axis)


@over(*FUNCTIONS, backends=KERNELS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    with_dtypes([(3, 700, 2), (2, 21, 33), (1, 130, 64), (2, 5003, 3), (3, 1, 7), (5, 9, 1)]),
    ids=str,
)
def test_a_middle_axis(name, backend, shape, dtype):
    check(name, backend, random_values(shape, dtype), axis=1)


@over(*DROP_INS)
@pytest.mark.parametrize("shape", [(7,), (1, 1, 1), (2, 1, 2, 1, 2, 1, 2, 3)], ids=str)
def test_ranks(name, backend, shape):
    check(name, backend, random_values(shape))


@over(*DROP_INS)
@pytest.mark.parametrize(("shape", "axis"), [((), None), ((2, 3), ())], ids=str)
def test_a_reduction_over_no_axes_sees_rows_of_one(name, backend, shape, axis):
    x = random_values(shape)
    expected = {"softmax": np.ones(shape), "log_softmax": np.zeros(shape), "logsumexp": x}[name]
    actual = getattr(jax_softmax, name)(x, axis, backend=backend)
    np.testing.assert_array_equal(actual, expected.astype(np.float32), strict=True)


@over(*NORMALISERS, backends=KERNELS)
@pytest.mark.parametrize(
    ("block_size", "dtype"), with_dtypes([32, 64, 128, 256, 512, 1024]), ids=str
)
def test_block_sizes(name, backend, block_size, dtype):
    check(name, backend, random_values((3, 777), dtype), block_size=block_size)


@over(*NORMALISERS)
def test_block_size_with_a_mask_and_another_axis(name, backend):
    x = random_values((2, 150, 3))
    check(name, backend, x, axis=1, where=random_mask((150, 1)), scale=0.5, block_size=64)


@over(*DROP_INS)
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0), (2, 0, 4)], ids=str)
def test_an_empty_dimension_launches_nothing(name, backend, shape):
    def value_and_gradient(x):
        function = getattr(jax_softmax, name)
        value, pullback = jax.vjp(lambda x: function(x, 1, backend=backend), x)
        return value, pullback(value)[0]

    x = np.zeros(shape, np.float16)
    lowered = jax.jit(value_and_gradient).lower(x)
    value, gradient = lowered.compile()(x)
    expected = np.full(np.delete(shape, 1), -np.inf, x.dtype) if name == "logsumexp" else x
    np.testing.assert_array_equal(value, expected, strict=True)
    np.testing.assert_array_equal(gradient, x, strict=True)
    assert custom_calls(lowered) == []


@over(*NORMALISERS)
def test_an_empty_dimension_with_options(name, backend):
    x, options = np.zeros((2, 3, 0), np.float32), {"lengths": np.int32([1, 2, 3]), "causal": True}
    result = getattr(jax_softmax, name)(x, -1, x > 0, dtype="float16", backend=backend, **options)
    assert (result.shape, result.dtype) == (x.shape, np.float16)
