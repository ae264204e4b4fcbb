"""Holds a function that `fuse` gave whole attention against the same code as it is written."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core

from fuse.compare import assert_alike, with_gradients
from jax_softmax import fuse
from jax_softmax._fuse.model.cost import Cost, Estimate, both
from jax_softmax._fuse.rules.attention import cost
from support.compiler import in_float64

TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-5}


@pytest.fixture
def at_any_size(monkeypatch):
    """A test's arrays are too small for the kernels to pay."""
    monkeypatch.setattr(cost, "estimate", lambda *_: Estimate(Cost(both(1e12)), Cost()))


def for_a_gpu(function):
    return fuse(function, platform="gpu")


def attention_calls(function, *args):
    """The shapes of the operands of each call of `attention`, by name."""

    def calls(jaxpr):
        for equation in jaxpr.eqns:
            if type(equation.params.get("kernel")).__name__ == "AttentionKernel":
                shapes = (atom.aval.shape for atom in equation.invars)
                yield dict(zip(equation.params["names"], shapes, strict=True))
        for inner in core.subjaxprs(jaxpr):
            yield from calls(inner)

    return list(calls(jax.make_jaxpr(function)(*args).jaxpr))


def check_attention(function, *args, is_exact=True, as_one_vector=False):
    """Values and the first argument's gradients, against float64 if the code `is_exact`."""
    fused, stock = with_gradients(for_a_gpu(function)), with_gradients(function)
    actual = jax.jit(fused)(*args)
    expected = in_float64(stock, *args) if is_exact else jax.jit(stock)(*args)
    types = jax.eval_shape(stock, *args)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, types)
    if as_one_vector:  # Some gradients, such as that of the keys' bias, are rounding errors of 0.
        actual, expected = (
            [
                jnp.concatenate([jnp.ravel(a).astype(float) for a in jax.tree.leaves(p)])
                for p in side
            ]
            for side in (actual, expected)
        )
    tolerance = max(TOLERANCES.get(leaf.dtype.name, 0) for leaf in jax.tree.leaves((args, types)))
    pairs = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True)
    for (path, wanted), got in pairs:
        assert_alike(got, wanted, tolerance, jax.tree_util.keystr(path))
