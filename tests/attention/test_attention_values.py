"""Inputs on which attention kernels are known to go wrong, on each path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import (
    LOWEST,
    assert_right,
    check,
    cotangents,
    inputs,
    normal,
    run,
    split,
    with_gradients,
)

from jax_softmax._testing import force_attention
from support import assert_same_bits

rng = np.random.default_rng(0)


def int32(*values):
    return np.array(values, np.int32)


def with_empty_rows(queries, keys):
    where = np.tril(np.ones((queries, keys), bool), keys - queries)
    where[[0, queries // 2, -1]] = False
    return where


def test_a_query_with_no_key_gives_zeros(path):
    where = with_empty_rows(150, 200)
    found = check(inputs(150, 200) | {"where": where, "return_lse": True}, path)
    empty = ~where.any(-1)
    assert not found["output"][:, empty].any() and not found["d_query"][:, empty].any()
    assert (found["lse"][:, empty] == -np.inf).all()


@pytest.mark.parametrize(
    "options",
    [
        {"fill": LOWEST, "return_lse": True},
        {"fill": -1e4, "dropout_mask": rng.random((150, 300)) < 0.7},
        {"fill": LOWEST, "mask_is_added": True, "bias": normal(rng, (4, 150, 300))},
    ],
    ids=["lowest", "dropout", "added"],
)
def test_under_a_fill_it_weighs_all_values_alike(path, options):
    check(inputs(150, 300) | {"where": with_empty_rows(150, 300)} | options, path)


@pytest.mark.parametrize("pieces", [1, 3])
@pytest.mark.parametrize("spelling", ["fill", "bias"])
def test_a_row_of_minus_infinity_is_nan_as_in_softmax(path, spelling, pieces):
    where, call = with_empty_rows(5, 300), inputs(5, 300)
    bias = np.where(where, 0, -np.inf).astype(np.float32)
    options = {"where": where, "fill": -np.inf} if spelling == "fill" else {"bias": bias}
    with force_attention(pieces=pieces):
        got = run(call | options, path, trains=False)["output"].astype(np.float32)
    want = check(call | {"where": where}, path, trains=False)["output"].astype(np.float32)
    is_kept = where.any(-1)
    assert np.isnan(got[:, ~is_kept]).all()
    np.testing.assert_allclose(got[:, is_kept], want[:, is_kept], rtol=2**-6, atol=2**-9)


@pytest.mark.parametrize(("queries", "trains"), [(140, True), (2, False)])
@pytest.mark.parametrize("options", [{}, {"fill": LOWEST, "softcap": 30.0}], ids=["plain", "fill"])
def test_what_lies_past_the_lengths_reaches_nothing(path, queries, trains, options):
    lengths = int32(0, 1, 130, 599)
    clean = inputs(queries, 600, batch=(4,)) | {"lengths": lengths} | options
    poisoned = dict(clean)
    for name in ("key", "value"):
        is_past = np.arange(600)[:, None, None] >= lengths[:, None, None, None]
        junk = rng.choice([np.nan, np.inf, -np.inf], clean[name].shape)
        clean[name] = np.where(is_past, 0, clean[name]).astype(jnp.bfloat16)
        poisoned[name] = np.where(is_past, junk, clean[name]).astype(jnp.bfloat16)
    want, got = check(clean, path, trains=trains), run(poisoned, path, trains=trains)
    if "fill" in options and trains:  # The first sequence's mean gives those values a gradient.
        want["d_value"], got["d_value"] = want["d_value"][1:], got["d_value"][1:]
    for name in want:
        np.testing.assert_array_equal(got[name].astype(np.float32), want[name].astype(np.float32))


def test_a_nan_stays_in_its_row_and_its_sequence(path):
    call = inputs(100, 100, batch=(3,)) | {"causal": True}
    want = check(call, path)
    call["query"][0, 7, 1] = call["key"][1, 99] = np.nan
    got = run(call, path)
    is_touched = np.zeros((3, 100, 4), bool)
    is_touched[0, 7, 1] = is_touched[1, 99] = True
    assert (np.isnan(got["output"].astype(np.float32)).all(-1) == is_touched).all()
    assert_same_bits(got["output"][~is_touched], want["output"][~is_touched])
    assert_same_bits(got["d_query"][0][~is_touched[0]], want["d_query"][0][~is_touched[0]])
    assert_same_bits(got["d_key"][2], want["d_key"][2])


def test_a_low_lse_with_a_partial_last_tile(path):
    call = inputs(70, 70) | {"return_lse": True}
    call["query"], call["key"] = np.abs(call["query"]) * 5, np.abs(call["key"]) * -5
    found = run(call, path)
    assert found["lse"].max() < -60 and found["lse"].min() < -88
    assert all(np.isfinite(array.astype(np.float32)).all() for array in found.values())


def test_a_row_whose_bias_absorbs_its_scores_is_uniform_in_both_passes(path):
    bias = np.where(with_empty_rows(70, 200), 0, LOWEST).astype(np.float32)
    check(inputs(70, 200) | {"bias": bias}, path)


def test_rows_that_attend_almost_wholly_to_one_key(path):
    check(inputs(200, 12) | {"scale": np.asarray(1.0, np.float32)}, path)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_huge_scores_pick_one_value(path, dtype):
    call = inputs(70, 200, heads=(2, 2), dtype=dtype)
    call["query"], call["key"] = (call[name] * np.array(1e4, dtype) for name in ("query", "key"))
    scores = np.einsum("bthd,bshd->bths", *(call[n].astype(np.float64) for n in ("query", "key")))
    picked = np.take_along_axis(call["value"], scores.argmax(-1)[..., None], 1)
    found = run(call, path)
    assert_same_bits(found["output"], picked)
    assert np.isfinite(found["d_value"].astype(np.float32)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"window": (40, 0)},
        {"window": (0, 40)},
        {"window": (2**31 - 1, 0), "query_offset": int32(2**31 - 1, -(2**31))},
        {"window": 2**40, "lengths": int32(2**31 - 1, -(2**31))},
        {"scale": np.zeros((), np.float32), "causal": True},
        {"softcap": 1e20},
        {"sink": np.array([-np.inf, 0, 80, -80], np.float32), "where": with_empty_rows(140, 140)},
    ],
    ids=["past", "future", "far", "wide", "no-scale", "huge-cap", "sinks"],
)
def test_options_at_their_limits(path, options):
    check(inputs(140, 140) | options, path)


def test_segments_do_not_see_each_other(path):
    segments = np.sort(rng.integers(0, 4, (2, 300)))
    call = inputs(300, 300) | {"where": (segments[:, :, None] == segments[:, None])[:, None]}
    want = check(call, path)["output"]
    call["value"][segments == 2] *= 100
    assert_same_bits(run(call, path)["output"][segments != 2], want[segments != 2])


@pytest.mark.parametrize("shape", [(2, 4, 70, 90), (4, 1, 90), (2, 1, 70, 1), ()], ids=str)
def test_the_gradient_of_a_float32_bias(path, shape):
    check(inputs(70, 90) | {"bias": normal(rng, shape)}, path)


@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_bias_whose_rows_are_aligned(path, dtype, depth):
    """Hopper copies these to shared memory."""
    call = inputs(150, 200, depths=(depth, depth))
    check(call | {"bias": normal(rng, (4, 150, 200), dtype)}, path)


@pytest.mark.parametrize("depths", [(4, 4), (20, 64), (264, 8)], ids=str)
def test_depths_that_have_no_kernel(path, depths):
    check(inputs(9, 20, depths=depths) | {"sink": normal(rng, 4)}, path)


def test_float32(path):
    with jax.default_matmul_precision("highest"):
        check(inputs(30, 30, dtype=np.float32) | {"causal": True, "return_lse": True}, path)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_arrays(path, batch, queries, keys):
    call = inputs(queries, keys, batch=(batch,)) | {"return_lse": True}
    arrays, static = split(call | {"backend": path})
    assert_right(jax.jit(with_gradients(static))(arrays, cotangents(call)), call)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_a_large_batch_gives_the_same_bits_every_time(portable):
    call = inputs(384, 384, batch=(48,), heads=(8, 2), depths=(128, 128))
    with force_attention(portable=portable):
        for options in ({"causal": True}, {"bias": normal(rng, (8, 384, 384))}):
            first, *later = (run(call | options, "cuda") for _ in range(3))
            for found in later:
                for name in first:
                    assert_same_bits(found[name], first[name])
