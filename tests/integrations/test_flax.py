"""The attention function beside Flax's own, alone and inside the linen and nnx layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import assert_gradient_close, random_mask, random_values, run_on
from support.processes import run_python

pytest.importorskip("flax", reason="needs the `flax` extra")

from flax import linen

from jax_softmax.flax import dot_product_attention

pytestmark = pytest.mark.backends("cpu", "cuda")

QUERY = random_values((2, 5, 4, 8), seed=1, spread=1)
KEY, VALUE = random_values((2, 2, 7, 4, 8), seed=2, spread=1)
BIAS = random_values((1, 4, 5, 7), seed=3)
INPUTS = random_values((2, 5, 16), seed=4, spread=1)
# A float mask, as Flax's helpers make. One query is padding, and may see no key.
MASK = random_mask((2, 1, 5, 7)).astype(np.float32)
MASK[1, :, 3] = 0
QUICK_TO_COMPILE = "unsafe_rbg"


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def nnx():
    reason = "this Flax's nnx does not import on this JAX"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


def assert_trees_close(ours, stock):
    """By norm: attention's sums cancel, and the key bias's whole gradient does."""
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, stock)
    assert_gradient_close(*(np.hstack([*map(np.ravel, jax.tree.leaves(x))]) for x in (ours, stock)))


def assert_same_as_stock(backend, compute, stock_attention, *args):
    """`compute(attention, *args)` must give the same values and gradients with ours."""

    def values_and_gradients(attention, *args):
        values, pullback = jax.vjp(functools.partial(compute, attention), *args)
        return values, pullback(jax.tree.map(jnp.cos, values))

    ours = functools.partial(dot_product_attention, backend=backend)
    actual = run_on(backend, functools.partial(values_and_gradients, ours), *args)
    expected = jax.jit(functools.partial(values_and_gradients, stock_attention))(*args)
    for pair in zip(actual, expected, strict=True):
        assert_trees_close(*pair)


@pytest.mark.backends("cpu", "cuda", "ascend")
def test_mask_and_bias(backend):
    def compute(attention, *args):
        return attention(*args, mask=MASK)

    assert_same_as_stock(backend, compute, linen.dot_product_attention, QUERY, KEY, VALUE, BIAS)


@pytest.mark.parametrize("is_causal", [False, True])
def test_every_visible_key_may_have_a_bias_of_minus_infinity(backend, is_causal):
    keys = KEY.shape[-3]
    bias = np.where(np.arange(keys) == 0, -np.inf, 0).astype(np.float32).reshape(1, 1, 1, keys)
    triangle = np.tri(QUERY.shape[-3], keys, dtype=bool)[None, None]

    def compute(attention, *args):
        if is_causal and attention is not linen.dot_product_attention:
            return attention(*args, bias, is_causal=True)
        return attention(*args, bias, triangle)

    assert np.isfinite(compute(linen.dot_product_attention, QUERY, KEY, VALUE)).all()
    assert_same_as_stock(backend, compute, linen.dot_product_attention, QUERY, KEY, VALUE)


@pytest.mark.parametrize("mask", [None, MASK], ids=["alone", "masked"])
def test_causal_with_grouped_heads(backend, nnx, mask):
    def compute(attention, query, key, value):
        return attention(query, key[..., :2, :], value[..., :2, :], mask=mask, is_causal=True)

    # With a dropout rate nnx takes its own path, and not jax.nn.dot_product_attention's.
    stock = functools.partial(nnx.dot_product_attention, dropout_rate=0.1, deterministic=True)
    assert_same_as_stock(backend, compute, stock, QUERY, KEY, VALUE)


@pytest.mark.parametrize("batch", [(), (1, 2)])
def test_any_batch_rank_with_a_mask_over_keys(backend, batch):
    def compute(attention, *args):
        return attention(*args, mask=np.arange(7) < 4)

    args = (np.resize(x, batch + x.shape[1:]) for x in (QUERY, KEY, VALUE[..., :3]))
    assert_same_as_stock(backend, compute, linen.dot_product_attention, *args)


@pytest.mark.parametrize("broadcast_dropout", [True, False])
def test_dropout_goes_into_attention_with_the_bits_of_flax(backend, broadcast_dropout, monkeypatch):
    monkeypatch.setattr("jax_softmax.flax.softmax", None)  # Only the stored weights need it.
    rng = jax.random.key(1, impl=QUICK_TO_COMPILE)

    def compute(attention, *args):
        return attention(*args, MASK, broadcast_dropout, rng, dropout_rate=0.3)

    assert_same_as_stock(backend, compute, linen.dot_product_attention, QUERY, KEY, VALUE, BIAS)


def test_a_mask_may_add_a_batch_to_shared_inputs(backend):
    def compute(attention, *args):
        return attention(*args, mask=MASK)

    args = QUERY[:1], KEY[:1], VALUE[:1]
    assert_same_as_stock(backend, compute, linen.dot_product_attention, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("force_fp32_for_softmax", [False, True])
def test_a_bfloat16_layer_with_dropout_stores_no_scores(force_fp32_for_softmax):
    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": force_fp32_for_softmax}
    layer = linen.MultiHeadAttention(
        16, dropout_rate=0.1, deterministic=False, attention_fn=dot_product_attention, **options
    )

    def loss(key, inputs):
        return layer.init_with_output(key, inputs)[0].astype(jnp.float32).sum()

    inputs = jax.ShapeDtypeStruct((2, 4096, 1024), jnp.bfloat16)
    with jax.default_matmul_precision("default"):
        step = jax.jit(jax.grad(loss, 1)).lower(jax.random.key(0), inputs).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2 * 16 * 4096**2


@pytest.mark.parametrize("broadcast_dropout", [True, False])
def test_linen_layer_with_dropout_and_sowing(backend, broadcast_dropout):
    layer = linen.MultiHeadAttention(4, dropout_rate=0.3, broadcast_dropout=broadcast_dropout)
    shapes = jax.eval_shape(
        functools.partial(layer.init, deterministic=True), jax.random.key(0), INPUTS
    )
    params = jax.tree.map(lambda x: random_values(x.shape, seed=x.ndim, spread=0.3), shapes)

    def compute(attention, params, inputs):
        output, sown = layer.clone(attention_fn=attention).apply(
            params,
            inputs,
            mask=MASK[..., :5],
            deterministic=False,
            sow_weights=True,
            rngs={"dropout": jax.random.key(1, impl=QUICK_TO_COMPILE)},
            mutable="intermediates",
        )
        return output, sown["intermediates"]["attention_weights"]

    assert_same_as_stock(backend, compute, linen.dot_product_attention, params, INPUTS)


def test_nnx_layer_with_dropout_and_sowing(backend, nnx):
    def compute(attention, inputs):
        layer = nnx.MultiHeadAttention(
            4,
            16,
            num_kv_heads=2,
            dropout_rate=0.3,
            attention_fn=attention,
            rngs=nnx.Rngs(jax.random.key(0, impl=QUICK_TO_COMPILE)),
        )
        call = nnx.capture(
            lambda layer: layer(
                inputs, decode=False, deterministic=False, sow_weights=True, is_causal=True
            ),
            nnx.Intermediate,
        )
        output, sown = call(layer)
        (weights,) = jax.tree.leaves(sown)
        return output, weights

    assert_same_as_stock(backend, compute, nnx.dot_product_attention, INPUTS)


@pytest.mark.parametrize("force_fp32_for_softmax", [False, True])
def test_bfloat16_has_the_dtype_of_flax_and_its_accuracy(backend, force_fp32_for_softmax):
    args = QUERY, KEY, VALUE, BIAS, MASK
    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": force_fp32_for_softmax}
    ours = run_on(backend, functools.partial(dot_product_attention, **options), *args)
    stock = jax.eval_shape(functools.partial(linen.dot_product_attention, **options), *args)
    assert ours.dtype == stock.dtype
    assert_gradient_close(ours, jax.jit(linen.dot_product_attention)(*args), dtype=jnp.bfloat16)


def test_float16_scores_may_exceed_its_range(backend):
    query, key, value = (x.astype(np.float16) for x in (400 * QUERY, 400 * KEY, VALUE))
    ours = run_on(backend, dot_product_attention, query, key, value)
    exact = linen.dot_product_attention(query, key, value, dtype=jnp.float32)
    assert ours.dtype == jnp.float16
    assert_gradient_close(ours, exact)


def test_einsum_dot_general_does_both_products(backend):
    def doubled(*args, **options):
        return 2 * jax.lax.dot_general(*args, **options)

    def compute(attention, *args):
        return attention(*args, einsum_dot_general=doubled)

    assert_same_as_stock(backend, compute, linen.dot_product_attention, QUERY, KEY, VALUE)


def test_promote_dtype_sees_all_three_inputs(backend):
    def halve(arrays, *, dtype):
        return [x.astype(dtype) / 2 for x in arrays]

    ours = functools.partial(dot_product_attention, promote_dtype=halve, dtype=jnp.float32)
    stock = linen.dot_product_attention(QUERY / 2, KEY / 2, VALUE / 2)
    assert_trees_close(run_on(backend, ours, QUERY, KEY, VALUE), stock)


def test_linen_passes_precision_and_einsums():
    def trace(**options):
        layer = linen.MultiHeadAttention(4, attention_fn=dot_product_attention, **options)
        return jax.jit(layer.init_with_output).trace(jax.random.key(0), INPUTS)

    program = trace(precision="high").lower().as_text()
    assert program.count("stablehlo.dot_general") == program.count("[HIGH, HIGH]") == 6

    subscripts = []

    def einsum(spec, *operands):
        subscripts.append(spec)
        return jnp.einsum(spec, *operands)

    trace(qk_attn_weights_einsum_cls=lambda: einsum, attn_weights_value_einsum_cls=lambda: einsum)
    assert subscripts == ["...qhd,...khd->...hqk", "...hqk,...khd->...qhd"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": KEY[0]}, "one rank"),
        ({"value": VALUE[:1]}, "same batch axes"),
        ({"key": KEY[..., :4]}, "same depth"),
        ({"value": VALUE[:, :6]}, "same length"),
        ({"key": KEY[..., :3, :]}, "must divide"),
        ({"dropout_rate": 0.5}, "needs dropout_rng"),
        ({"dropout_rate": 1.0}, "dropout_rate must be"),
        ({"input_positions": np.arange(5)}, "put jax_softmax.fuse around"),
        ({"qk_attn_weights_einsum": jnp.einsum}, "give both"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"query": QUERY, "key": KEY, "value": VALUE, **changes}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(dot_product_attention, **arguments))


def test_each_import_is_made_only_when_it_is_needed():
    program = """
import sys, jax_softmax
assert "flax" not in sys.modules
import jax_softmax.flax
assert "flax.nnx" not in sys.modules
"""
    run_python("-c", program)
