"""linear_log_prob's own arguments. It shares the loss's tests of transformations and meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from two_steps import CLASSES, assert_matches, inputs, pair_for, with_gradients

from jax_softmax import linear_log_prob
from support import assert_close, oracle, run_on
from support.compiler import in_float64

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.mark.backends("cpu", "cuda", "xla")
def test_values_and_every_gradient(backend):
    ours, exact = (with_gradients(f, chunk_size=4, backend=backend) for f in pair_for("policy"))
    assert_matches(run_on(backend, ours, *inputs()), in_float64(exact, *inputs()))


@pytest.mark.parametrize("shape", [(), (2, 7), (2, 7, 1), (2, 1), (7, 1)], ids=str)
def test_a_temperature_may_have_or_lack_the_last_axis(backend, shape):
    floats, labels = inputs()
    # Small whole numbers, so that no product is rounded.
    hidden, kernel = (floats[name].round().astype(jnp.bfloat16) for name in ("hidden", "kernel"))
    temperature = np.random.default_rng(0).uniform(0.5, 2, shape).astype(np.float32)
    call = functools.partial(linear_log_prob, chunk_size=4, backend=backend)
    found = run_on(backend, lambda t: call(hidden, kernel, labels, temperature=t), temperature)
    column = temperature[..., None] if shape[:1] == (2,) and len(shape) == 2 else temperature
    exact = oracle.log_prob(np.float64(hidden) @ np.float64(kernel), labels, temperature=column)
    assert found.dtype == jnp.float32
    assert np.array_equal(np.isnan(found), labels < 0)
    assert_close(found, exact, log_form=True)


def test_a_masked_token_may_hold_anything(backend):
    floats, labels = inputs((14,))
    counts = ~np.isin(np.arange(14), [2, 3, 4])

    def masked(function):
        def loss(floats, labels):
            losses = function(labels=labels, **floats, chunk_size=4, backend=backend)
            return jnp.where(counts, losses, 0).sum()

        return jax.value_and_grad(loss)

    ours, exact = map(masked, pair_for("policy"))
    expected = in_float64(exact, floats, labels)
    floats["hidden"][2], labels[3], floats["weights"][4] = np.nan, CLASSES, 1e30
    assert_matches(run_on(backend, ours, floats, labels), expected)


@pytest.mark.parametrize(("wanted", "products"), [((), 1), ((0,), 3), ((0, 1, 2), 4)])
def test_it_does_only_the_products_that_are_needed(wanted, products):
    floats, labels = inputs()

    def loss(hidden, kernel, temperature):
        return sum(
            linear_log_prob(hidden, kernel, labels, temperature=temperature, return_entropy=True)
        ).sum()

    function = jax.value_and_grad(loss, wanted) if wanted else loss
    text = jax.jit(function).lower(floats["hidden"], floats["kernel"], 0.7).as_text()
    assert text.count("stablehlo.dot_general") == products


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": 0.0}, ValueError, "temperature must be positive"),
        ({"temperature": np.ones((2, 7, 44))}, ValueError, "temperature of shape"),
        ({"hidden": np.zeros((7, 7, 6)), "temperature": np.ones((7, 1))}, ValueError, "ambiguous"),
        ({"kernel": np.zeros((44, 6))}, ValueError, "transpose"),
        ({"labels": np.zeros((2, 7))}, TypeError, "labels must be integers"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"backend": "ascend"}, NotImplementedError, "linear_log_prob"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    floats, _ = inputs()
    with pytest.raises(error, match=message):
        linear_log_prob(
            **{"hidden": floats["hidden"], "kernel": floats["kernel"], "labels": 0} | change
        )
