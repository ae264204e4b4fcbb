"""Unchanged attention from JAX, Flax and Equinox runs through the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fuse.compare import assert_alike, check, fuse_small, kernels_in, with_gradients
from support import random_values

TOKENS = random_values((2, 12, 16), spread=1).astype(np.float32)
IS_TOKEN = np.arange(12) < np.array([[12], [7]])


def assert_fused_like_stock(function, first):
    """In float32, since these layers fix some of their dtypes."""
    lowered = jax.jit(with_gradients(fuse_small(function))).lower(first)
    assert {"softmax", "softmax_grad"} <= set(kernels_in(lowered))
    sides = lowered.compile()(first), jax.jit(with_gradients(function))(first)
    assert_alike(*(np.concatenate([np.ravel(a) for a in jax.tree.leaves(side)]) for side in sides))


def test_dot_product_attention():
    def attention(x):
        queries = x.reshape(2, 12, 4, 4)
        keys, lengths = queries[:, :, ::2], IS_TOKEN.sum(1).astype(np.int32)
        options = {"is_causal": True, "local_window_size": (3, 0), "key_value_seq_lengths": lengths}
        return jax.nn.dot_product_attention(queries, keys, -keys, x[:, None, :, :12], **options)

    assert_fused_like_stock(attention, TOKENS)


def test_linen():
    linen = pytest.importorskip("flax.linen")
    layer = linen.MultiHeadAttention(2)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), TOKENS)
    params = jax.tree.map(lambda s: random_values(s.shape, spread=0.3).astype(s.dtype), shapes)

    def attention(params):
        padding = linen.make_attention_mask(IS_TOKEN, IS_TOKEN)
        mask = linen.combine_masks(padding, linen.make_causal_mask(IS_TOKEN))
        return layer.apply(params, TOKENS, mask=mask)

    assert "causal" in fuse_small(attention).explain(params)[0].absorbed
    assert_fused_like_stock(attention, params)


def test_equinox():
    equinox = pytest.importorskip("equinox")
    layer = equinox.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
    mask = np.tri(12, dtype=bool)
    assert_fused_like_stock(jax.vmap(lambda x: layer(x, x, x, mask)), TOKENS)


@pytest.fixture
def nnx():
    reason = "this Flax's nnx does not import on this JAX"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


def test_a_frozen_nnx_module_may_belong_to_an_outer_trace(nnx):
    teacher = nnx.Linear(16, 16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    assert_alike(jax.jit(lambda x: fuse_small(teacher)(x))(TOKENS), teacher(TOKENS))


def test_changes_to_an_nnx_module_reach_the_original(nnx):
    model = nnx.Dropout(0.5)
    model.old, model.seen = nnx.Variable(jnp.ones(1)), nnx.Variable(())

    def append(model):
        model.seen.set_value((*model.seen.get_value(), model.old[...]))

    def rebuild(model):
        model.eval()
        model.new = nnx.Variable(2 * model.old[...])
        del model.old
        return {"model": model}

    fuse_small(append)(model)
    assert model.seen.get_value() == (1,)
    assert fuse_small(rebuild)(model)["model"] is model
    assert model.deterministic and model.new[...] == 2 and not hasattr(model, "old")


def test_nnx_keeps_its_state(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
            self.calls = nnx.BatchStat(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return jnp.square(self.attention(x)).mean()

    def loss(model, x):
        return model(x)

    model = Model()
    assert fuse_small(loss).explain(model, TOKENS)[0].kernel == "softmax"
    assert model.calls[...] == 0
    actual = nnx.jit(nnx.value_and_grad(fuse_small(loss)))(model, TOKENS)
    nnx.jit(lambda model: fuse_small(model)(TOKENS))(model)
    assert model.calls[...] == 2
    sides = actual, nnx.jit(nnx.value_and_grad(loss))(model, TOKENS)
    assert_alike(*(np.concatenate([np.ravel(a) for a in jax.tree.leaves(side)]) for side in sides))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_attention(dtype):
    def attention(inputs):
        x, bias = inputs
        scores = jnp.einsum("bqd,bkd->bqk", x, x).astype(jnp.promote_types(x.dtype, "float32"))
        weights = jax.nn.softmax(jnp.where(IS_TOKEN[:, None], scores / 8 + bias, -1e30))
        return weights.astype(x.dtype) @ x

    check(attention, (TOKENS.astype(dtype), TOKENS[0, :, :12].astype(dtype)))
