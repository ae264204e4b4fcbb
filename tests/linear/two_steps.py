"""The linear functions' meaning in float64, from all the logits, and inputs to try them on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_softmax import linear_cross_entropy, linear_log_prob
from support import assert_close, assert_gradient_close, random_values

FEATURES, CLASSES, IGNORED = 6, 44, -100


def spare(*parameters):
    return pytest.param(*parameters, marks=pytest.mark.exhaustive)


def inputs(tokens=(2, 7), dtype="float32", classes=CLASSES, seed=0):
    """The arrays that have gradients, and the labels, of which every fifth is ignored."""
    floats = {
        "hidden": random_values((*tokens, FEATURES), seed=seed, spread=1).astype(dtype),
        "kernel": random_values((FEATURES, classes), seed=seed + 1, spread=1).astype(dtype),
        "bias": random_values((classes,), seed=seed + 2, spread=1).astype(dtype),
        "weights": np.abs(random_values(tokens, seed=seed + 3, spread=1)),
    }
    labels = np.random.default_rng(seed).integers(classes, size=tokens, dtype=np.int32)
    labels.flat[1::5] = IGNORED
    return floats, labels


def two_steps(
    hidden,
    kernel,
    labels,
    weights=1.0,
    bias=0.0,
    reduction="mean",
    ignore_index=None,
    label_smoothing=0.0,
    z_loss=0.0,
    scale=1.0,
    softcap=None,
    **_,
):
    z = (hidden @ kernel + bias) * scale
    z = z if softcap is None else softcap * jnp.tanh(z / softcap)
    targets = (1 - label_smoothing) * jax.nn.one_hot(labels, z.shape[-1])
    targets += label_smoothing / z.shape[-1]
    losses = -(targets * jax.nn.log_softmax(z)).sum(-1) + z_loss * jax.nn.logsumexp(z, -1) ** 2
    weights = jnp.where(labels == (-1 if ignore_index is None else ignore_index), 0, weights)
    if reduction == "none":
        return weights * losses
    return (weights * losses).sum() / (jnp.abs(weights).sum() if reduction == "mean" else 1)


def policy_loss(hidden, kernel, labels, weights=1.0, **options):
    """linear_log_prob and its entropy with the arguments of the loss, so that they share its tests.

    `weights` gives each token's temperature.
    """
    own = {n: x for n, x in options.items() if n in ("bias", "chunk_size", "axis_name", "backend")}
    log_p, entropy = linear_log_prob(
        hidden,
        kernel,
        labels,
        temperature=0.5 + weights**2,
        softcap=6.0,
        return_entropy=True,
        **own,
    )
    return jnp.where(labels == IGNORED, 0, -log_p) - 0.3 * entropy


def policy_loss_in_two_steps(hidden, kernel, labels, weights=1.0, bias=0.0, **_):
    temperature = jnp.asarray(0.5 + weights**2)[..., None]
    log_p = jax.nn.log_softmax(6 * jnp.tanh((hidden @ kernel + bias) / 6) / temperature)
    return ((0.3 * jnp.exp(log_p) - jax.nn.one_hot(labels, log_p.shape[-1])) * log_p).sum(-1)


def pair_for(reduction):
    """Our function and its definition. The "policy" has one result a token, as "none" has."""
    if reduction == "policy":
        return policy_loss, policy_loss_in_two_steps
    return linear_cross_entropy, two_steps


def with_gradients(function, **options):
    """Under a cotangent that differs for each token."""

    def run(floats, labels):
        loss, pullback = jax.vjp(lambda x: function(labels=labels, **x, **options), floats)
        cotangent = jnp.zeros_like(loss) + random_values(loss.shape, seed=9, spread=1)
        return loss, pullback(cotangent)[0]

    return run


def assert_matches(actual, expected):
    __tracebackhide__ = True
    assert_close(actual[0], expected[0], log_form=True)
    jax.tree.map(assert_gradient_close, actual[1], expected[1])
