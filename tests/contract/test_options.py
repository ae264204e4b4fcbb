"""scale, softcap, bias, causal, lengths and dtype: alone, together, and with their gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import DTYPES, assert_close, random_mask, random_values
from support.checks import KERNELS, NORMALISERS, check, over

SHAPE = (2, 3, 5, 21)


def random_scale(shape, dtype="float32"):
    return np.asarray(0.7 + random_values(shape, seed=1, spread=0.3), jnp.dtype(dtype))


def every_option(shape, dtype="float32"):
    batch, heads, queries, width = shape
    return {
        "where": random_mask((batch, 1, queries, width)),
        "scale": random_scale((heads, 1, 1)),
        "softcap": 4.0,
        "bias": random_values((heads, queries, width), dtype, seed=2),
        "causal": True,
        "query_offset": 0,
        "lengths": np.int32([[[width - 1]], [[3]]]),
    }


ALONE = {
    "a fixed scale": {"scale": 0.125},
    "an integer scale": {"scale": 2},
    "a traced scale": {"scale": random_scale(())},
    "a scale a row": {"scale": random_scale((2, 3, 5, 1))},
    "a scale a column": {"scale": random_scale((21,), "bfloat16")},
    "a scale an entry": {"scale": random_scale(SHAPE)},
    "negative and zero scales": {"scale": np.float32([[[-1.5]], [[0]], [[1]]])},
    "a tight softcap": {"softcap": 0.5},
    "a loose softcap": {"softcap": 1000.0},
    "a fixed bias": {"bias": 3.0},
    "a bias a column": {"bias": random_values((21,), seed=2)},
    "a bias a row": {"bias": random_values((5, 1), seed=2)},
    "a bias a head": {"bias": random_values((3, 5, 21), "float16", seed=2)},
    "a bias an entry": {"bias": random_values(SHAPE, seed=2)},
    "causal": {"causal": True, "query_offset": 0},
    "a fixed length": {"lengths": 7},
    "a length a batch": {"lengths": np.int32([[[20]], [[1]]])},
    "a length a row": {"lengths": np.arange(30, dtype=np.uint8).reshape(2, 3, 5)},
    "lengths out of range": {"lengths": np.int32([-(2**31), -1, 0, 22, 2**31 - 1])},
    "unsigned lengths past int32": {"lengths": np.uint32([2**32 - 1, 2**31, 0, 3, 21])},
}


@over(*NORMALISERS)
@pytest.mark.parametrize("option", ALONE)
def test_each_option_alone(name, backend, option):
    check(name, backend, random_values(SHAPE), **ALONE[option])


@pytest.mark.exhaustive
@over("softmax", backends=KERNELS)
@pytest.mark.parametrize("pair", list(itertools.combinations(every_option(SHAPE), 2)), ids="+".join)
def test_options_in_pairs(name, backend, pair):
    options = every_option(SHAPE)
    keys = (*pair, "query_offset") if "causal" in pair else pair
    check(name, backend, random_values(SHAPE), **{key: options[key] for key in keys})


@over(*NORMALISERS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrt", [("x",), ("x", "scale", "bias")], ids="+".join)
def test_all_options_together(name, backend, dtype, wrt):
    x = random_values(SHAPE, dtype)
    check(name, backend, x, wrt=wrt, **every_option(SHAPE, dtype))


@over(*NORMALISERS)
@pytest.mark.parametrize("wrt", ["scale", "bias"])
def test_an_option_as_the_only_variable(name, backend, wrt):
    check(name, backend, random_values(SHAPE), wrt=(wrt,), **every_option(SHAPE))


@over(*NORMALISERS, backends=KERNELS)
@pytest.mark.parametrize("width", [1024, 9001, 70000])
def test_options_on_wide_rows(name, backend, width):
    shape = (2, 1, 2, width)
    options = every_option(shape) | {"causal": False, "dtype": "float32"}
    check(name, backend, random_values(shape, "bfloat16"), **options)


@over(*NORMALISERS)
@pytest.mark.parametrize("axis", [0, 2])
def test_options_on_other_axes(name, backend, axis):
    lengths = np.random.default_rng(0).integers(6, size=np.delete(SHAPE, axis), dtype=np.int32)
    options = every_option(SHAPE) | {"causal": False, "lengths": lengths}
    check(name, backend, random_values(SHAPE), axis=axis, **options)


@over(*NORMALISERS)
@pytest.mark.parametrize("axis", [(2, 3), (0, 3)], ids=str)
def test_options_on_several_axes(name, backend, axis):
    options = every_option(SHAPE) | {"causal": False, "lengths": None}
    check(name, backend, random_values(SHAPE), axis=axis, **options)


@over(*NORMALISERS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 70, 70), -1),
        ((9, 4), -1),
        ((1, 6), -1),
        ((2, 6, 7), -2),
        ((3, 4, 4), 0),
        ((4, 5), None),
    ],
    ids=str,
)
def test_causal_is_over_the_last_two_axes(name, backend, shape, axis):
    check(name, backend, random_values(shape), axis=axis, causal=True, query_offset=0)


@over("softmax")
def test_causal_agrees_with_dot_product_attention(name, backend):
    queries, keys = 4, 6
    bias = random_values((1, 1, queries, keys))
    query, key = np.zeros((1, queries, 1, keys), "f4"), np.zeros((1, keys, 1, keys), "f4")
    identity = np.eye(keys, dtype="f4")[None, :, None]
    with jax.default_matmul_precision("highest"):
        weights = jax.nn.dot_product_attention(query, key, identity, bias, is_causal=True)
    ours = jax_softmax.softmax(bias, causal=True, query_offset=0, backend=backend)
    assert_close(ours[0, 0], weights[0, :, 0])


@over(*NORMALISERS)
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_garbage_that_is_cut_off_reaches_no_gradient(name, backend, softcap):
    lengths = np.int32([0, 4, 21, 9, 2])
    where = random_mask((5, 21))
    keep = where & np.tri(5, 21, dtype=bool) & (np.arange(21) < lengths[:, None])
    garbage = np.resize(np.float32([np.nan, np.inf, -np.inf]), keep.shape)
    x, bias, cotangent = (np.where(keep, random_values((5, 21), seed=s), garbage) for s in range(3))
    masks = {"where": where, "lengths": lengths, "causal": True, "query_offset": 0}
    options = {"scale": random_scale((5, 1)), "softcap": softcap, "bias": bias}
    _, gradients = check(name, backend, x, cotangent=cotangent, **masks, **options)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@over(*NORMALISERS)
def test_a_bias_of_minus_infinity_masks(name, backend):
    bias = np.where(np.tri(5, 21, 3, dtype=bool), np.float32(0), np.float32(-np.inf))
    check(name, backend, random_values(SHAPE), bias=bias, scale=random_scale(()), softcap=3.0)


@over(*NORMALISERS)
@pytest.mark.optimised
def test_softcap_tames_huge_logits(name, backend):
    x = np.float32([[np.inf, -np.inf, 0, 1], [3e38, -3e38, 100, -1e4]])
    value, _ = check(name, backend, x, softcap=10.0)
    assert np.isfinite(value).all()


@over(*NORMALISERS)
@pytest.mark.optimised
def test_scaling_happens_in_float32(name, backend):
    x = np.float16([[60000, 59968, 59904], [1, 2, 3]])
    check(name, backend, x, scale=np.float32([[2**-5], [1.0003]]), dtype="float32")
    check(name, backend, x, scale=4.0, bias=np.float32([0, 127, 382]), wrt=())


@over(*NORMALISERS)
def test_an_option_of_higher_rank_broadcasts_the_input(name, backend):
    options = {"scale": random_scale((2, 1, 1)), "bias": random_values((3, 21), seed=2)}
    check(name, backend, random_values((21,)), **options)


@over(*NORMALISERS)
@pytest.mark.parametrize(("stored", "result"), list(itertools.permutations(DTYPES, 2)))
def test_the_result_in_another_dtype(name, backend, stored, result):
    check(name, backend, random_values((5, 333), stored), dtype=jnp.dtype(result))
