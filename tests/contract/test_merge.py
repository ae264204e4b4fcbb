"""Values, gradients and errors of splitk_reduce and merge_attention, against float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_softmax import merge_attention, splitk_reduce
from support import (
    DTYPES,
    assert_close,
    assert_same_bits,
    backend_of,
    run_on,
)
from support.merge_oracle import Merge, check_with_gradients, random_partitions

pytestmark = pytest.mark.backends("cpu", "cuda", "xla")
kernels_only = pytest.mark.backends("cpu", "cuda")

INF, NAN = np.inf, np.nan


def merge(partials, exp_sum, qk_max, **options):
    if exp_sum is None:
        return merge_attention(partials, qk_max, **options)
    return splitk_reduce(partials, exp_sum, qk_max, return_lse=True, **options)


def check(backend, *arrays, dtype=None, **options):
    expected = Merge(*arrays, **options)
    function = functools.partial(merge, dtype=dtype, backend=backend, **options)
    (output, lse), gradients = check_with_gradients(backend, function, arrays, expected)
    assert (output.dtype, lse.dtype) == (dtype or arrays[0].dtype, np.float32)
    for array, gradient in zip(*map(jax.tree.leaves, (arrays, gradients)), strict=True):
        assert gradient.dtype == array.dtype
        assert not np.asarray(gradient)[expected.empty].any()
    return output, lse


def with_lse(partials, exp_sum, qk_max):
    """The same empty partitions as merge_attention takes them, marked by both infinities."""
    return partials, None, np.where(exp_sum == 0, np.float32(INF), qk_max)


@pytest.mark.parametrize("use_exp2", [False, True])
@pytest.mark.parametrize("form", ["divided", "undivided", "lse"])
def test_every_form_in_both_bases(backend, form, use_exp2):
    arrays = random_partitions((5, 3, 4, 24))
    arrays = with_lse(*arrays) if form == "lse" else arrays
    options = {"normalized": False} if form == "undivided" else {}
    check(backend, *arrays, use_exp2=use_exp2, **options)


@kernels_only
@pytest.mark.parametrize(("stored", "dtype"), list(itertools.product(DTYPES, DTYPES)))
@pytest.mark.parametrize("depth", [64, 13])
def test_every_pair_of_dtypes(backend, stored, dtype, depth):
    check(backend, *random_partitions((6, 2, 3, depth), stored), dtype=dtype)


@kernels_only
@pytest.mark.parametrize(
    "shape",
    [
        *((count, 2, 3, 128) for count in (1, 2, 31, 32, 33, 257)),
        *((3, 5, 7, depth) for depth in (1, 2, 7, 8, 72, 129, 576, 4099)),
        (5001, 1, 2, 5),
        (4096, 1, 1, 128),
        (2, 70001, 1, 8),
        (9, 16),
        (3, 2, 1, 3, 2, 16),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_count_depth_and_rank(backend, shape, dtype):
    check(backend, *random_partitions(shape, dtype))


@kernels_only
@pytest.mark.optimised
def test_rounding_does_not_grow_with_the_count(backend):
    shape = (2**18, 2)
    qk_max = np.stack([np.zeros(shape[0]), np.linspace(0, 5, shape[0])], axis=1)
    partials, exp_sum = np.full((*shape, 4), 0.1, np.float32), np.full(shape, 1.1, np.float32)
    check(backend, partials, exp_sum, qk_max.astype(np.float32))


@pytest.mark.parametrize("use_exp2", [False, True])
def test_the_lses_of_sums_2_and_8_weigh_a_fifth_and_four_fifths(backend, use_exp2):
    log = np.log2 if use_exp2 else np.log
    lse = log([2, 8]).astype(np.float32)
    output, lse = check(backend, np.eye(2, dtype=np.float32), None, lse, use_exp2=use_exp2)
    assert_close(output, [0.2, 0.8])
    assert_close(lse, log(10))


def test_empty_states(backend):
    rows = {
        "both empty": [(0, -INF), (0, -INF)],
        "garbage in the empty one": [(3, 0), (NAN, -INF)],
        "FlashAttention 2's marker": [(INF, INF), (3, 0)],
        "both markers": [(NAN, INF), (NAN, -INF)],
    }
    outputs, lse = np.float32(list(rows.values())).T
    output, lse = check(backend, outputs[..., None], None, lse)
    assert_close(output[:, 0], [0, 3, 3, 0])
    assert_close(lse, [-INF, 0, 0, -INF])


@pytest.mark.parametrize("normalized", [True, False])
def test_the_maximum_of_an_empty_partition_is_left_out(backend, normalized):
    qk_max = np.float32([[-1000] * 4, [1000, 3e38, INF, NAN]])
    exp_sum = np.float32([[1] * 4, [0] * 4])
    partials = np.float32([[[3]] * 4, [[INF]] * 4])
    output, lse = check(backend, partials, exp_sum, qk_max, normalized=normalized)
    assert_close(output[:, 0], [3] * 4)
    assert_close(lse, [-1000] * 4)


@pytest.mark.parametrize("use_exp2", [False, True])
@pytest.mark.optimised
def test_huge_maxima_keep_the_small_sums(backend, use_exp2):
    lowest, highest = np.finfo(np.float32).min, np.finfo(np.float32).max
    qk_max = np.float32(
        [[lowest, -2.38e38, 3e9, highest, lowest], [lowest, -2.38e38, 3e9, highest, highest]]
    )
    exp_sum = np.float32([[2] * 5, [8] * 5])
    partials = np.float32([[[1, 0]] * 5, [[0, 1]] * 5])
    output, _ = check(backend, partials, exp_sum, qk_max, use_exp2=use_exp2)
    assert_close(output, [[0.2, 0.8]] * 4 + [[0, 1]])


def test_a_nan_spoils_its_own_row_only(backend):
    partials, exp_sum, qk_max = random_partitions((4, 8, 8), filled=1)
    partials[0, 0, 3] = exp_sum[1, 2] = qk_max[2, 4] = NAN
    qk_max[3, 6] = INF
    exp_sum[0, 2] = 0
    output, lse = check(backend, partials, exp_sum, qk_max)
    assert np.isnan(output).sum(axis=-1).tolist() == [1, 0, 8, 0, 8, 0, 8, 0]
    assert np.flatnonzero(np.isnan(lse)).tolist() == [2, 4, 6]


def test_an_empty_row_ignores_its_cotangents(backend):
    def gradients(arrays, cotangents):
        return jax.vjp(functools.partial(merge, backend=backend), *arrays)[1](cotangents)

    cotangents = np.full((2, 8), NAN, np.float32), np.float32([NAN, INF])
    for gradient in run_on(backend, gradients, random_partitions((3, 2, 8), filled=0), cotangents):
        assert not np.any(gradient)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_statistics_are_widened(backend, dtype):
    partials, *statistics = random_partitions((5, 3, 8))
    check(backend, partials, *(x.astype(jnp.dtype(dtype)) for x in statistics))


def test_depth_0_still_gives_the_lse(backend):
    check(backend, *random_partitions((3, 2, 0)))


def test_no_rows(backend):
    output, lse = merge(*random_partitions((3, 0, 2, 8)), backend=backend)
    assert (output.shape, lse.shape) == ((0, 2, 8), (0, 2))


def test_eager_calls_repeat_the_jitted_bits_and_omit_the_lse(backend):
    arrays = random_partitions((70, 2, 32), "bfloat16")
    function = functools.partial(splitk_reduce, backend=backend)
    jitted = run_on(backend, function, *arrays)
    assert_same_bits(function(*arrays), jitted)
    assert_same_bits(function(*arrays), jitted)


@kernels_only
def test_float64_runs_in_xla_and_stays_float64(backend):
    arrays = tuple(x.astype(np.float64) for x in random_partitions((5, 3, 8)))
    with jax.enable_x64():
        output, lse = run_on("xla", merge, *arrays)
        with pytest.raises(TypeError, match="float64"):
            merge(*arrays, backend=backend)
    assert output.dtype == lse.dtype == np.float64
    assert_close(output, Merge(*arrays).output)
    assert_close(lse, Merge(*arrays).lse)


def test_float8_runs_in_xla():
    arrays = random_partitions((5, 3, 8), "float8_e4m3fn")
    output, _ = run_on("xla", functools.partial(merge, dtype="float32"), *arrays)
    assert_close(output, Merge(*arrays).output)


@pytest.mark.parametrize(("name", "runs"), [("xla", "xla"), ("ascend", "native")])
def test_the_environment_chooses_the_backend(monkeypatch, name, runs):
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", name)
    arrays = random_partitions((2, 3, 8))
    assert backend_of(jax.jit(lambda: merge(*arrays)).lower()) == runs


PARTIALS, STATISTIC = np.ones((3, 2, 8), np.float32), np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"partials": PARTIALS[0, 0]}, ValueError, r"partials must be \[partitions, .*\(8,\)"),
        ({"partials": PARTIALS[:0]}, ValueError, "partials must have at least one partition"),
        ({"exp_sum": STATISTIC.T}, ValueError, r"exp_sum must have shape \(3, 2\).*\(2, 3\)"),
        ({"qk_max": STATISTIC[:1]}, ValueError, r"qk_max must have shape \(3, 2\).*\(1, 2\)"),
        ({"partials": PARTIALS.astype(np.int32)}, TypeError, "partials must be .*float.*int32"),
        ({"exp_sum": STATISTIC > 0}, TypeError, "exp_sum must be .*float.*bool"),
        ({"qk_max": STATISTIC * 1j}, TypeError, "qk_max must be .*float.*complex64"),
        ({"exp_sum": None}, TypeError, "exp_sum must be an array"),
        ({"dtype": np.int8}, TypeError, "dtype must be .*float.*int8"),
        ({"backend": "tpu"}, ValueError, "backend.*'tpu'"),
        ({"backend": "ascend"}, NotImplementedError, "splitk_reduce has no Ascend kernel"),
    ],
)
def test_splitk_reduce_names_the_bad_argument(changes, error, message):
    with pytest.raises(error, match=message):
        splitk_reduce(
            **{"partials": PARTIALS, "exp_sum": STATISTIC, "qk_max": STATISTIC, **changes}
        )


@pytest.mark.parametrize(
    ("outputs", "lse", "error", "message"),
    [
        (PARTIALS[:0], STATISTIC[:0], ValueError, "outputs must have at least one partition"),
        (PARTIALS, STATISTIC.T, ValueError, r"lse must have shape \(3, 2\).*outputs"),
        (list(PARTIALS), STATISTIC, TypeError, "outputs must be an array"),
    ],
)
def test_merge_attention_names_the_bad_argument(outputs, lse, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outputs, lse)
