"""A slice of tokens moves ahead of the product that makes their logits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from fuse.compare import check, fuse_small, on_operands, wide
from jax_softmax._fuse.model import cost
from support import random_values

BATCH, LENGTH, FEATURES, CLASSES = 2, 34, 9, 200


@pytest.fixture(autouse=True)
def small_gigabyte(monkeypatch, on_the_cpu):
    """A slice is worth moving, and what is left of the logits is not worth chunking."""
    monkeypatch.setattr(cost, "GIGABYTE", 20_000)


def operands():
    shapes = {
        "hidden": (BATCH, LENGTH, FEATURES),
        "kernel": (FEATURES, CLASSES),
        "bias": (CLASSES,),
    }
    shapes["column"] = (BATCH, LENGTH, 1)
    floats = {n: random_values(shape, seed=len(n), spread=1) for n, shape in shapes.items()}
    return floats, {"labels": np.int32([[3, 7, 199, 0]] * BATCH), "start": np.int32(31)}


def logits(a):
    return a.hidden @ a.kernel


def loss(z, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(z), labels[..., None], -1)


def in_a_jitted_model(a):
    @jax.jit
    def model(hidden, kernel):
        return jnp.tanh(hidden) @ kernel, jnp.sin(jnp.tanh(hidden))

    z, cache = model(a.hidden, a.kernel)
    return jax.jit(lambda z: z[:, -4:])(z), cache


MOVED = {
    "an answer's loss": lambda a: loss(wide(logits(a))[:, -5:-1] / 0.7, a.labels),
    "a bias and a softcap": lambda a: (3 * jnp.tanh((logits(a) + a.bias) / 3))[:, :4],
    "a traced start": lambda a: jax.lax.dynamic_slice_in_dim(logits(a), a.start, 4, 1),
    "a stride, and a tied table": lambda a: jnp.einsum("btf,cf->btc", a.hidden, a.kernel.T)[
        :, 1::9
    ],
    "in a jitted model": in_a_jitted_model,
}
LEFT = {
    "a shift by one": lambda a: logits(a)[:, :-1],
    "a slice of the classes": lambda a: logits(a)[:, :4, :100],
    "another reader": lambda a: ((z := logits(a))[:, :4], z.max()),
    "a factor for each token": lambda a: (logits(a) * a.column)[:, :4],
    "a sum along the tokens": lambda a: logits(a).cumsum(1)[:, -4:],
}


def tokens_in_products(function):
    text = jax.jit(fuse_small(on_operands(function))).lower(*operands()).as_text()
    return re.findall(rf"dot_general.*-> tensor<{BATCH}x(\d+)x{CLASSES}x", text)


@pytest.mark.parametrize("name", MOVED)
def test_only_the_kept_tokens_get_logits(name):
    assert tokens_in_products(MOVED[name]) == ["4"]
    check(on_operands(MOVED[name]), *operands(), uses_kernels=None)


@pytest.mark.parametrize("name", LEFT)
def test_a_slice_that_cannot_move_or_gains_little_stays(name):
    assert tokens_in_products(LEFT[name]) == [str(LENGTH)]


def test_the_loss_after_it_is_still_taken():
    (finding,) = fuse_small(on_operands(MOVED["an answer's loss"])).explain(*operands())
    assert finding.kernel == "cross_entropy"


def test_on_an_explicit_mesh():
    floats, fixed = operands()
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    function = on_operands(lambda a: jnp.tanh(logits(a))[:, -1])
    with jax.set_mesh(mesh):
        specs = dict.fromkeys(floats, jax.P()) | {"hidden": jax.P("x"), "kernel": jax.P(None, "y")}
        placed = jax.device_put(floats, specs)
        actual, expected = (jax.jit(f)(placed, fixed) for f in (fuse_small(function), function))
    assert jax.typeof(actual) == jax.typeof(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
