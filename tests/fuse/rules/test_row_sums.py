"""Row sums of other formulas in probabilities."""

import jax
import jax.numpy as jnp
import pytest
from jax.lax import stop_gradient
from jax.nn import log_softmax, softmax

from fuse.compare import assert_alike, check, on_operands, operands
from fuse.drawn import whatever_it_costs
from fuse.spellings import (
    KEYS,
    entropy,
    jensen_shannon,
    kl,
    normalised,
)
from fuse.tables import table_tests
from jax_softmax import fuse

SUMS = {
    "Jensen-Shannon": lambda a: jensen_shannon(log_softmax(a.x / a.scalar), log_softmax(a.y)),
    "an epsilon in a logarithm": lambda a: (softmax(a.x) * jnp.log(softmax(a.x) + 1e-3)).mean(),
    "half-frozen": lambda a: (stop_gradient(softmax(a.x)) * log_softmax(a.x) * a.vector).sum(-1),
    "entropy with a fill": lambda a: entropy(log_softmax(jnp.where(a.holes, a.x, -1e4))),
    "two temperatures": lambda a: kl(log_softmax(a.y / 2), log_softmax(a.x / 3)),
    "a shifted one-hot": lambda a: ((a.labels[..., None] == KEYS + 1) * log_softmax(a.x) ** 2).sum(
        -1
    ),
    "another guard": lambda a: jnp.where(a.mask, log_softmax(a.x), 0).sum(-1),
}

NEAR_MISSES = {
    "a maximum in place of the sum": lambda a: (softmax(a.x) * jnp.log1p(softmax(a.x))).max(-1),
    "a step that mixes entries": lambda a: (jnp.cumsum(softmax(a.x), -1) ** 2).sum(-1),
    "a summand that is returned": lambda a: (softmax(a.x) ** 3, (softmax(a.x) ** 3).sum(-1)),
}

TestSpellings = table_tests({"logsumexp": SUMS}, NEAR_MISSES)

# On a CPU these gain only with no gradient.
NORMALISED_AGAIN = {
    "a division": lambda a: (a.targets * jnp.log(normalised(softmax(a.x)) + 1e-4)).sum(-1),
    "a log_softmax": lambda a: (a.targets * log_softmax(log_softmax(a.x)) ** 2).sum(-1),
    "beside computed logits": lambda a: kl(
        log_softmax(jnp.sin(a.y)), log_softmax(log_softmax(a.x))
    ),
}


@pytest.mark.parametrize("name", NORMALISED_AGAIN)
def test_a_second_normalisation_is_no_part_of_the_formula(name):
    with whatever_it_costs():
        check(on_operands(NORMALISED_AGAIN[name]), *operands())


def test_a_guarded_sum_has_tangent_0_on_a_row_of_nan():
    def function(x, temperature):
        p = softmax(x / temperature)
        return jnp.where(p > 0, jnp.log1p(p), 0).sum(-1)

    primals = jnp.array([[0, jnp.nan, 1], [0, jnp.inf, 1], [0, 2, 1]]), jnp.float32(0.5)
    directions = jnp.arange(9.0).reshape(3, 3), jnp.float32(1)
    with whatever_it_costs():
        assert fuse(function).explain(*primals)[0].kernel == "logsumexp"
        _, actual = jax.jit(lambda *at: jax.jvp(fuse(function), at, directions))(*primals)
    assert actual[:2].tolist() == [0, 0]
    assert_alike(actual[2], jax.jvp(function, primals, directions)[1][2])
