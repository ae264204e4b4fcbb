"""Losses, log-probabilities, entropies and divergences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.lax import stop_gradient
from jax.nn import log_softmax, logsumexp, softmax

import jax_softmax
from fuse.compare import BATCH, CLASSES, LENGTH, check, on_operands, operands, wide
from fuse.spellings import (
    KEYS,
    entropy,
    hot,
    integer_loss,
    kl,
    log_sum,
    normalised,
    older_optax_loss,
    pick,
    shifted,
)
from fuse.tables import table_tests
from jax_softmax._fuse.rules.row_losses import values


def half_stopped_maximum(a):
    peak = a.x.max(-1, keepdims=True)
    return peak + log_sum(a.x - stop_gradient(peak))


def over_tokens(loss, a):
    """As after a product under `vmap`, the classes' axis comes first."""
    return jax.vmap(jax.vmap(loss, (1, 0)), (1, 0))(a.x.transpose(2, 0, 1), a.labels)


def guarded_entropy(a, test):
    log_p = log_softmax(jnp.where(a.mask, a.x, -jnp.inf))
    return (jnp.where(test(log_p), log_p, 0) * jnp.exp(log_p)).sum(-1)


def with_its_steps(a, frozen):
    peak = a.x.max(-1, keepdims=True)
    total = jnp.exp(a.x - frozen(peak)).sum(-1, keepdims=True)
    return frozen(peak) + jnp.log(total), peak, total


LOGSUMEXP = {
    "two potentials": lambda a: logsumexp((a.column + a.vector - a.x) / a.scalar, -1),
    "with its steps": lambda a: with_its_steps(a, lambda peak: peak),
    "with its frozen steps": lambda a: with_its_steps(a, stop_gradient),
    "plain": lambda a: logsumexp(a.x, -1),
    "where": lambda a: logsumexp(a.x, -1, where=a.holes),
    "two axes": lambda a: logsumexp(a.x, (1, 2), keepdims=True),
    "by hand": lambda a: a.x.max(-1, keepdims=True) + log_sum(shifted(a.x)),
    "Sinkhorn": lambda a: logsumexp((a.vector - a.x) / 0.3, -1),
    "fill": lambda a: logsumexp(jnp.where(a.holes, a.x, -3.0), -1),
    "our own": lambda a: jax_softmax.logsumexp(a.x * 2, -1),
}

CROSS_ENTROPY = {
    "optax": lambda a: integer_loss(wide(a.x), a.labels),
    "optax, wild labels": lambda a: integer_loss(a.x, a.wild),
    "optax, masked classes": lambda a: integer_loss(a.x, a.labels, where=a.holes),
    "optax, masked rows": lambda a: integer_loss(a.x, a.labels, where=a.tokens),
    "older optax": lambda a: older_optax_loss(a.x, a.labels),
    "older optax, wild labels": lambda a: older_optax_loss(a.x, a.wild),
    "older optax, clipped labels": lambda a: older_optax_loss(a.x, a.wild, mode="clip"),
    "older optax, filled labels": lambda a: older_optax_loss(a.x, a.wild, fill_value=3.0),
    "older optax, an empty row": lambda a: older_optax_loss(
        jnp.where(a.holes, a.x, -1e30), a.labels
    ),
    "optax on each token": lambda a: over_tokens(integer_loss, a),
    "an index on each token": lambda a: over_tokens(lambda x, i: log_softmax(x)[i], a),
    "z-loss": lambda a: integer_loss(a.x, a.labels) + 0.1 * logsumexp(a.x, -1) ** 2,
    "shifted": lambda a: integer_loss(wide(a.x)[:, :-1] / a.column[:, 1:], a.labels[:, 1:]),
    "shifted and flat": lambda a: integer_loss(
        a.x[:, 1:].reshape(-1, CLASSES), a.labels[:, 1:].ravel()
    ),
    "shifted afterwards": lambda a: pick(log_softmax(a.x)[:, :-1], a.labels[:, 1:]),
    "padded vocabulary": lambda a: pick(log_softmax(a.x[..., :-7]), a.wild),
    "capped after its padding": lambda a: integer_loss(3 * jnp.tanh(a.x[..., :-7] / 3), a.wild),
    "gather": lambda a: pick(-log_softmax(a.x), a.wild, fill_value=3.0),
    "clipped gather": lambda a: pick(log_softmax(a.x), a.wild, mode="clip"),
    "index": lambda a: log_softmax(a.x).reshape(-1, CLASSES)[jnp.arange(12), a.wild.ravel()],
    "index of three": lambda a: log_softmax(a.x)[
        np.arange(BATCH)[:, None], np.arange(LENGTH), a.labels
    ],
    "vmapped index": lambda a: jax.vmap(jax.vmap(lambda x, i: log_softmax(x)[i]))(a.x, a.wild),
    "another axis": lambda a: jnp.take_along_axis(
        log_softmax(a.x.reshape(2, -1, 6), 1), a.labels[:, None], 1
    ),
    "one-hot": lambda a: -(hot(a.wild) * log_softmax(wide(a.x))).sum(-1),
    "one-hot, all summed": lambda a: (log_softmax(a.x) * a.column * hot(a.labels)).mean(),
    "one-hot, einsum": lambda a: jnp.einsum("blc,blc->bl", hot(a.labels), log_softmax(a.x)),
    "one-hot, select": lambda a: jnp.where(a.wild[..., None] == KEYS, log_softmax(a.x), 0).sum(-1),
    "one-hot logits": lambda a: logsumexp(a.x, -1) - (hot(a.wild) * a.x).sum(-1),
    "one-hot, where": lambda a: optax.softmax_cross_entropy(a.x, hot(a.labels), where=a.holes),
    "class weights": lambda a: (hot(a.labels) * a.vector * log_softmax(a.x)).sum(-1),
    "smoothed": lambda a: optax.softmax_cross_entropy(a.x, optax.smooth_labels(hot(a.wild), 0.1)),
    "smoothed by where": lambda a: (
        jnp.where(a.labels[..., None] == KEYS, 0.9, 0.01) * log_softmax(a.x)
    ).sum(-1),
    "smoothed apart": lambda a: 0.9 * pick(log_softmax(a.x), a.labels) + log_softmax(a.x).mean(-1),
    "finite fill": lambda a: pick(log_softmax(jnp.where(a.holes, a.x, -1e9)), a.labels),
    "moderate fill": lambda a: (
        (hot(a.labels) + 0.01) * log_softmax(jnp.where(a.holes, a.x, 1.0))
    ).sum(-1),
    "filled logit": lambda a: integer_loss(jnp.where(a.holes, a.x, -4.0), a.labels),
    "infinite fill": lambda a: pick(log_softmax(jnp.where(a.holes, a.x, -jnp.inf)), a.labels),
    "cap and bias": lambda a: integer_loss(jnp.tanh(a.x / 3) * 3 / 0.7 + a.vector, a.labels),
    "with accuracy": lambda a: (integer_loss(wide(a.x), a.labels), wide(a.x).argmax(-1)),
    "doubled": lambda a: pick(log_softmax(log_softmax(a.x / 2)), a.labels),
    "any order": lambda a: (a.column[..., 0] - pick(a.x, a.wild) / 2) + logsumexp(a.x, -1) * 0.5,
    "two means": lambda a: logsumexp(a.x, -1).mean() - pick(a.x, a.labels).mean(),
    "learned smoothing": lambda a: optax.softmax_cross_entropy(
        a.x, optax.smooth_labels(hot(a.wild), a.scalar), where=a.holes
    ),
    "a guarded one-hot": lambda a: jnp.where(
        hot(a.wild) == 0, 0, hot(a.wild) * log_softmax(a.x)
    ).sum(-1),
    "focal": lambda a: (hot(a.wild) * a.vector * (1 - softmax(a.x)) ** 2 * log_softmax(a.x)).sum(
        -1
    ),
    "a probability": lambda a: pick(softmax(a.x), a.wild),
    "clipped probabilities": lambda a: (
        hot(a.labels) * jnp.log(jnp.clip(normalised(softmax(a.x)), 1e-4, 1 - 1e-4))
    ).sum(-1),
    "clipped logits": lambda a: integer_loss(jnp.clip(a.x, -1e4, 1e4) / a.scalar, a.labels),
    "our own": lambda a: pick(jax_softmax.log_softmax(a.x), a.labels),
}

LOG_PROB = {
    "with entropy": lambda a: (
        pick(log_softmax(a.x / 0.7), a.wild),
        entropy(log_softmax(a.x / 0.7)),
    ),
}

ENTROPY = {
    "log_softmax": lambda a: entropy(log_softmax(a.x)),
    "both": lambda a: (softmax(a.x / a.column) * log_softmax(a.x / a.column)).sum(),
    "log of softmax": lambda a: (softmax(a.x) * jnp.log(softmax(a.x))).sum(-1),
    "from logits": lambda a: logsumexp(a.x, -1) - (softmax(a.x) * a.x).sum(-1),
    "from logits, in any order": lambda a: (
        -(softmax(a.x) * a.x).sum(-1) - a.column[..., 0] + logsumexp(a.x, -1)
    ),
    "a test of p": lambda a: guarded_entropy(a, lambda log_p: jnp.exp(log_p) != 0),
    "a test of log p": lambda a: guarded_entropy(a, jnp.isfinite),
    "a test of the mask": lambda a: guarded_entropy(a, lambda _: a.mask),
    "a floor": lambda a: (softmax(a.x) * jnp.maximum(log_softmax(a.x), -1e9)).sum(-1),
    "any sign": lambda a: entropy(log_softmax(a.x * (a.column - 1))),
    "softcap": lambda a: entropy(log_softmax(jnp.tanh(a.x / 3) * 3 / a.scalar)),
    "where": lambda a: jnp.sum(
        softmax(a.x, where=a.mask) * log_softmax(a.x, where=a.mask), -1, where=a.mask
    ),
}

KL = {
    "log_softmax": lambda a: kl(log_softmax(wide(a.y) / 2), log_softmax(wide(a.x) / 2)),
    "optax": lambda a: optax.kl_divergence(log_softmax(a.x), softmax(a.y)),
    "frozen teacher": lambda a: kl(stop_gradient(log_softmax(a.y)), log_softmax(a.x)),
    "any sign": lambda a: kl(log_softmax(a.y / -a.scalar), log_softmax(a.x / -a.scalar)),
    "shifted": lambda a: kl(log_softmax(a.y[:, 1:]), log_softmax(a.x[:, 1:])),
}

SOFT_TARGETS = {
    "optax": lambda a: optax.softmax_cross_entropy(a.x, a.targets),
    "optax, safe": lambda a: optax.safe_softmax_cross_entropy(a.x, a.targets),
    "optax, where": lambda a: optax.softmax_cross_entropy(a.x, a.targets, where=a.holes),
    "guarded": lambda a: jnp.where(a.targets != 0, a.targets * log_softmax(a.x), 0).sum(-1),
}

MATCHES = {
    "logsumexp": LOGSUMEXP,
    "cross_entropy": CROSS_ENTROPY,
    "log_prob": LOG_PROB,
    "entropy": ENTROPY,
    "kl_divergence": KL,
    "soft_cross_entropy": SOFT_TARGETS,
}


def printed_mean_logit(a):
    jax.debug.callback(lambda _: None, (softmax(a.x) * a.x).sum(-1))
    return logsumexp(a.x, -1)


EDGES = {
    "a maximum that returns with another derivative": half_stopped_maximum,
    "a learned scale of 0": lambda a: (
        a.targets * log_softmax(a.x * (a.scalar - stop_gradient(a.scalar)))
    ).sum(-1),
    "a label in an empty row": lambda a: pick(log_softmax(a.x, where=a.holes), a.labels),
    "the same, padded": lambda a: pick(
        log_softmax(a.x[..., :-7], where=a.holes[..., :-7]), a.labels // 2
    ),
    "the entropy of an empty row": lambda a: (
        logsumexp(a.x, -1, where=a.holes) - (softmax(a.x, where=a.holes) * a.x).sum(-1)
    ),
    "a floor that cuts": lambda a: (softmax(a.x) * jnp.maximum(log_softmax(a.x), -4)).sum(-1),
    "a test that cuts": lambda a: guarded_entropy(a, lambda log_p: log_p > -4),
    "unlike factors": lambda a: logsumexp(a.x, -1) - 2 * (softmax(a.x) * a.x).sum(-1),
    "a reader with no result": printed_mean_logit,
}

NEAR_MISSES = {
    "a sum that may overflow": lambda a: log_sum(a.x),
    "weights in logsumexp": lambda a: logsumexp(a.x, -1, b=a.targets),
    "broadcast logits": lambda a: logsumexp(a.column + a.vector, -1),
    "a clip that cuts": lambda a: integer_loss(jnp.clip(a.x, -3, 3), a.labels),
    "a log_softmax along another axis": lambda a: logsumexp(log_softmax(a.x, 1) * a.vector, -1),
    "rows out of order": lambda a: log_softmax(a.x[0])[jnp.arange(LENGTH)[::-1], a.labels[0]],
    "a gather across rows": lambda a: pick(log_softmax(a.x, 1), a.labels),
    "a sum across rows": lambda a: (a.targets * log_softmax(a.x)).sum(1),
}

TestSpellings = table_tests(MATCHES, NEAR_MISSES, EDGES)


def test_targets_on_masked_classes_still_count():
    def loss(a):
        return (a.targets * jax.nn.log_softmax(jax.numpy.where(a.mask, a.x, -1e4))).sum(-1)

    assert "soft_targets" not in check(on_operands(loss), *operands(), uses_kernels=None)


def test_the_tables_see_an_error_in_a_single_spelling(monkeypatch):
    monkeypatch.setattr(values, "_if_label_fits", lambda part, found, arrays: found)
    test = TestSpellings().test_a_spelling_keeps_its_values_and_gradients
    test("cross_entropy", "optax", "cpu")
    with pytest.raises(AssertionError):
        test("cross_entropy", "gather", "cpu")
