"""fill, sink, window and query_offset, against float64 and against JAX's own attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import DTYPES, assert_close, oracle, random_mask, random_values
from support.checks import KERNELS, NORMALISERS, check, over

SHAPE = (2, 3, 5, 21)
X = random_values(SHAPE)
LOWEST, INT_MAX = float(np.finfo(np.float32).min), 2**31 - 1


def every_option(shape):
    _, heads, queries, width = shape
    return {
        "where": random_mask((2, 1, queries, width)),
        "scale": 0.7 + random_values((heads, 1, 1), seed=1, spread=0.2),
        "bias": random_values((heads, queries, width), seed=2),
        "window": (width // 2, 3),
        "query_offset": np.int32([[width - queries], [1]]),
        "lengths": np.int32([[[width - 1]], [[3]]]),
        "fill": -2.0,
        "sink": random_values((heads, 1), seed=3),
    }


@over(*NORMALISERS)
@pytest.mark.parametrize("fill", [0.5, -1e30, LOWEST, -np.inf], ids=str)
def test_fill_stands_in_for_whatever_is_masked(name, backend, fill):
    where, lengths = random_mask((5, 21)), np.int32([0, 4, 21, 9, 2])
    keep = where & (np.arange(21) < lengths[:, None])
    x = np.where(keep, X[0, 0], np.resize(np.float32([np.nan, np.inf]), keep.shape))
    value, _ = check(name, backend, x, where=where, lengths=lengths, fill=fill)
    plain = getattr(oracle, name)(np.where(keep, x, np.float32(fill)))
    assert_close(value, plain, log_form=name != "softmax")
    assert np.isnan(value[0]).all() if fill == -np.inf else np.all(value[0] == value[0, 0])


@over(*NORMALISERS)
def test_a_sink_is_one_more_logit_that_no_option_touches(name, backend):
    sink = np.float32([-np.inf, -200, 0, 30, 1e30])
    where = np.array([True, False])[:, None, None, None]
    value, _ = check(name, backend, X, where=where, sink=sink, scale=2.0, softcap=3.0)
    logits = np.concatenate(
        [3 * np.tanh(np.float64(X[0]) / 1.5), np.tile(sink[:, None], (3, 1, 1))], -1
    )
    assert_close(value[0], getattr(oracle, name)(logits)[..., :-1], log_form=name != "softmax")


@over(*NORMALISERS)
@pytest.mark.parametrize("wrt", [("x", "sink"), ("sink",)], ids="+".join)
def test_a_sink_alone_and_beside_special_rows(name, backend, wrt):
    x, sink = random_values((6, 33), "bfloat16"), np.float32([1, -np.inf, 9, 0, np.nan, np.inf])
    x[3] = -np.inf
    value, _ = check(name, backend, x, sink=sink, wrt=wrt)
    assert np.all(value[3] == (0 if name == "softmax" else -np.inf))


BANDS = {
    "one number": {"window": 2, "query_offset": 0},
    "the diagonal": {"window": (0, 0), "query_offset": 7},
    "with causal": {"window": (3, 9), "causal": True, "query_offset": np.int32([[16], [0]])},
    "a decode step": {"causal": True, "query_offset": np.array(20, np.uint8)},
    "before the first key": {"window": (1, 4), "query_offset": np.int32([-5, -2, 30])},
    "far out": {
        "window": (2**40, 2**40),
        "query_offset": np.int32([INT_MAX - 9, -INT_MAX + 99, 0]),
    },
    "offsets at the limits": {"causal": True, "query_offset": np.int32([INT_MAX, -INT_MAX - 1, 0])},
    "over the queries": {"window": (1, 2), "query_offset": 3, "axis": -2},
}


@over("softmax")
@pytest.mark.parametrize("band", BANDS)
def test_a_band_of_keys(name, backend, band):
    check(name, backend, X, **BANDS[band])


@pytest.mark.parametrize("function", [jax_softmax.softmax, jax_softmax.log_softmax])
@pytest.mark.parametrize("band", [{"causal": True}, {"window": 2}], ids=str)
def test_fewer_queries_than_keys_need_an_offset(function, band):
    def shape_of(shape, **options):
        scores = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.eval_shape(lambda x: function(x, **band, **options), scores).shape

    queries, keys = jax.export.symbolic_shape("queries, keys")
    for shape in (1, 8), (2, 7, 8), (queries, keys):
        with pytest.raises(ValueError, match="needs query_offset"):
            shape_of(shape)
        assert shape_of(shape, query_offset=0) == shape
    for shape in (8, 8), (9, 8), (keys, keys):
        assert shape_of(shape) == shape
    with pytest.raises(ValueError, match=r"fewer queries \(4\) than keys \(8\)"):
        jax.vmap(lambda x: function(x, **band, axis_name="i"), axis_name="i")(np.zeros((2, 4, 4)))


@over("softmax")
@pytest.mark.parametrize("causal", [False, True])
def test_window_agrees_with_dot_product_attention(name, backend, causal):
    size, window = 9, (2, 3)
    bias, zeros = random_values((1, 1, size, size)), np.zeros((1, size, 1, size), "f4")
    identity = np.eye(size, dtype="f4")[None, :, None]
    with jax.default_matmul_precision("highest"):
        weights = jax.nn.dot_product_attention(
            zeros, zeros, identity, bias, is_causal=causal, local_window_size=window
        )[0, :, 0]
    options = {"causal": causal, "window": window, "backend": backend}
    assert_close(jax_softmax.softmax(bias[0, 0], **options), weights)
    assert_close(jax_softmax.softmax(bias[0, 0, 5:7], query_offset=5, **options), weights[5:7])


@over(*NORMALISERS)
@pytest.mark.parametrize(
    ("dtype", "wrt", "softcap"),
    [
        (DTYPES[0], ("x", "scale", "bias", "sink"), 4.0),
        (DTYPES[1], ("x", "bias", "sink"), None),
        (DTYPES[2], ("x", "scale"), None),
    ],
    ids=DTYPES,
)
def test_all_of_them_together(name, backend, dtype, wrt, softcap):
    x = X.astype(jnp.dtype(dtype))
    check(name, backend, x, wrt=wrt, softcap=softcap, **every_option(SHAPE))


@over(*NORMALISERS, backends=KERNELS)
def test_all_of_them_on_wide_rows(name, backend):
    shape = (2, 1, 2, 40001)
    check(name, backend, random_values(shape, "bfloat16"), **every_option(shape))


@over(*NORMALISERS)
@pytest.mark.parametrize("axis", [1, (0, 3)], ids=str)
def test_fill_and_sink_on_other_axes(name, backend, axis):
    sink = random_values(np.delete(SHAPE, axis), seed=3)
    check(name, backend, X, axis=axis, where=random_mask(SHAPE[1:]), fill=-1.0, sink=sink)


@over("softmax", "logsumexp", backends=("cpu", "cuda"))
@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "bfloat16"), ("bfloat16", "float32")], ids="-".join
)
def test_the_gradient_of_a_bias_is_as_fine_as_its_result(name, backend, dtypes):
    x, bias = random_values((64, 300), dtypes[0]), random_values((300,), dtypes[1], seed=2)
    check(name, backend, x, bias=bias, dtype=dtypes[1])
