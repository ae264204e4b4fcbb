"""The decorator keeps what belongs to a function: its arguments, closures, `self` and state."""

import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax

from fuse.compare import assert_alike, fuse_small, kernels_in, operands
from fuse.spellings import integer_loss

FLOATS, FIXED = operands()
X, LABELS = FLOATS["x"], FIXED["labels"]


@pytest.fixture
def nnx():
    reason = "this Flax's nnx does not import on this JAX"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


def test_a_numpy_argument_takes_a_computed_index():
    def lookup(table, tokens, name):
        return {name: table["rows"][tokens[:-1]].sum()}

    arguments = {"rows": np.arange(12.0).reshape(6, 2)}, jnp.array([1, 4, 2]), "total"
    assert fuse_small(lookup)(*arguments) == {"total": 22}


def test_a_numpy_argument_stays_known_under_jit():
    def weights(x, is_kept):
        return softmax(x[..., is_kept]) * np.count_nonzero(is_kept)

    actual = jax.jit(lambda x: fuse_small(weights)(x, FIXED["mask"]))(X)
    assert_alike(actual, weights(X, FIXED["mask"]))


def with_jvp(factor):
    function = jax.custom_jvp(lambda x: x * factor)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0] * factor * 3))
    return function


def with_vjp(factor):
    """Only its backward rule reads the array."""
    function = jax.custom_vjp(lambda x: x * 2)
    function.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent * factor,))
    return function


def with_static_argument(factor):
    function = jax.custom_vjp(lambda scale, x: scale(x), nondiff_argnums=(0,))
    function.defvjp(lambda scale, x: (scale(x), None), lambda scale, _, g: (scale(-g),))
    return functools.partial(function, lambda x: x * factor)


def in_a_checkpoint(factor):
    return jax.checkpoint(with_vjp(factor))


CLOSED_OVER = {"a constant": lambda x: jnp.sqrt(2.0), "a mask": lambda x: x > 0}


@pytest.mark.parametrize(("array", "has_softmax"), [("a constant", False), ("a mask", True)])
@pytest.mark.parametrize("rule", [with_jvp, with_vjp, with_static_argument, in_a_checkpoint])
def test_a_custom_derivative_may_close_over_an_array(rule, array, has_softmax):
    def loss(x):
        y = rule(CLOSED_OVER[array](x))(x)
        return (
            integer_loss(x, LABELS).sum() * has_softmax + (y**2).sum() if has_softmax else y.sum()
        )

    lowered = jax.jit(jax.grad(fuse_small(loss))).lower(X)
    assert bool(kernels_in(lowered)) == has_softmax
    expected = jax.jit(jax.grad(loss))(X)
    assert_alike(lowered.compile()(X) if has_softmax else jax.grad(fuse_small(loss))(X), expected)


class Model:
    temperature = 2.0

    @fuse_small
    def weights(self, x):
        return softmax(x / self.temperature)


def test_a_method_keeps_its_self():
    assert Model().weights.explain(X)[0].absorbed == ("scale",)
    assert_alike(Model().weights(X), softmax(X / 2))
    assert_alike(Model.weights(Model(), X), softmax(X / 2))


@fuse_small
def decorated(x):
    return softmax(x)


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(fuse_small(integer_loss))).explain(X, LABELS)[0].kernel


def test_an_eager_call_frees_its_arguments_with_no_collection():
    function, labels = fuse_small(integer_loss), jnp.zeros(128, int)
    gc.disable()
    try:
        for step in range(2):
            logits = jnp.full((128, 200), float(step))
            function(logits, labels).block_until_ready()
        alive = weakref.ref(logits)
        del logits
        assert alive() is None
    finally:
        gc.enable()


def test_state_in_refs_is_updated(nnx):
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.BatchStat(jnp.zeros(()))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            self.calls[...] += 1
            return self.dropout(softmax(x))

    def rebuild(model):
        model.calls[...] += 10
        model.note = "new"

    with nnx.var_defaults(ref=True):
        model, twin = Counting(), Counting()
    for call in (fuse_small(model), jax.jit(lambda x: fuse_small(Counting.__call__)(model, x))):
        assert_alike(call(X), twin(X))
    fuse_small(rebuild)(model)
    assert (model.calls[...], model.note) == (12, "new")


def test_a_fused_nnx_layer_stays_in_its_model(nnx):
    class Block(nnx.Module):
        def __init__(self, wrap):
            layer = nnx.MultiHeadAttention(2, 200, dropout_rate=0.5, decode=False, rngs=nnx.Rngs(0))
            self.attention = wrap(layer)

    def gradients(wrap):
        block = Block(wrap)
        block.eval()
        return nnx.jit(nnx.grad(lambda block: (block.attention(X / 9) ** 2).sum()))(block)

    sides = (jax.tree.leaves(gradients(wrap)) for wrap in (fuse_small, lambda layer: layer))
    assert_alike(*(np.concatenate([np.ravel(leaf) for leaf in side]) for side in sides))


def test_a_fused_equinox_layer_stays_in_its_model():
    equinox = pytest.importorskip("equinox")

    class Block(equinox.Module):
        attention: object

    def gradients(wrap):
        block = Block(wrap(equinox.nn.MultiheadAttention(2, 200, key=jax.random.key(0))))
        loss = equinox.filter_grad(lambda block: (block.attention(*[X[0] / 9] * 3) ** 2).sum())
        return equinox.filter_jit(loss)(block)

    sides = (jax.tree.leaves(gradients(wrap)) for wrap in (fuse_small, lambda layer: layer))
    assert_alike(*(np.concatenate([np.ravel(leaf) for leaf in side]) for side in sides))
