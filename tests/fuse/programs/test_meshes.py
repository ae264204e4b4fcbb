"""Shardings survive, and no mesh gains a gather."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from fuse.compare import assert_alike, kernels_in, with_gradients
from fuse.spellings import integer_loss
from jax_softmax import fuse
from support import random_values

P = jax.P
X = random_values((4, 4, 4096)).astype(np.float32)
LABELS = np.arange(16, dtype=np.int32).reshape(4, 4) * 200
FUNCTIONS = {
    "weights": lambda x: jax.nn.softmax(jnp.where(np.tri(4, 4096, 3000, bool), x * 2, -1e9)),
    "loss": lambda x: (jax.nn.one_hot(LABELS[:, 1:], 4096) * jax.nn.log_softmax(x[:, :-1])).sum(-1),
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def sharding(kind, spec):
    return NamedSharding(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")), spec)


def run(function, x, **options):
    """Returns the kernels, having compared results, shardings and gathers with stock's."""
    stock, fused = (
        jax.jit(with_gradients(f), **options).lower(x) for f in (function, fuse(function))
    )
    programs = stock.compile(), fused.compile()
    assert programs[1].as_text().count("all-gather") <= programs[0].as_text().count("all-gather")
    for expected, actual in zip(*(program(x) for program in programs), strict=True):
        assert_alike(actual, expected)
        assert actual.sharding.is_equivalent_to(expected.sharding, actual.ndim)
    return kernels_in(fused)


@pytest.mark.parametrize("is_visible", [True, False], ids=["on the input", "in in_shardings"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_rows_cut_over_an_auto_mesh(name, is_visible):
    cut = sharding(AxisType.Auto, P(None, None, "x"))
    x, options = (jax.device_put(X, cut), {}) if is_visible else (X, {"in_shardings": cut})
    assert bool(run(FUNCTIONS[name], x, **options)) == (name == "loss")


def test_a_constraint_shows_that_rows_are_whole():
    by_batch = sharding(AxisType.Auto, P("x"))

    def constrained(x):
        return jax.nn.softmax(jax.lax.with_sharding_constraint(x * 2, by_batch) / 3)

    assert run(constrained, jax.device_put(X, by_batch))


@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")], ids=["batch", "rows"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_explicit_mesh(name, spec):
    cut = sharding(AxisType.Explicit, spec)
    with jax.set_mesh(cut.mesh):
        assert run(FUNCTIONS[name], jax.device_put(X, cut))


def test_inside_shard_map():
    cut = sharding(AxisType.Auto, P("x"))

    @jax.shard_map(mesh=cut.mesh, in_specs=P("x"), out_specs=P("x"))
    def local(x):
        return integer_loss(x, LABELS[:1]) + FUNCTIONS["weights"](x).max(-1) * jax.lax.axis_index(
            "x"
        )

    @jax.shard_map(mesh=cut.mesh, in_specs=P("x"), out_specs=P("x"))
    def weights(x):
        return FUNCTIONS["weights"](x)

    assert {"softmax", "loss"} <= set(
        run(
            lambda x: weights(x) + local(x * 2)[..., None] + local(x)[..., None],
            jax.device_put(X, cut),
        )
    )
