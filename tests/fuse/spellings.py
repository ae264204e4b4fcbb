"""The ways in which people write a softmax and its neighbours, and some that only look alike.

Each takes the arrays of `compare.operands`. The tables are by the kernel that it must become.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient
from jax.nn import log_softmax, logsumexp, one_hot, softmax

import jax_softmax
from fuse.compare import BATCH, CLASSES, LENGTH, SHAPE, wide

integer_loss = optax.softmax_cross_entropy_with_integer_labels
QUERIES, KEYS = np.arange(LENGTH, dtype=np.int32)[:, None], np.arange(CLASSES, dtype=np.int32)


def shifted(x, axis=-1):
    return x - x.max(axis, keepdims=True)


def normalised(weights, axis=-1):
    return weights / weights.sum(axis, keepdims=True)


def log_sum(x):
    return jnp.log(jnp.exp(x).sum(-1, keepdims=True))


def pick(x, labels, **options):
    return jnp.take_along_axis(x, labels[..., None], -1, **options)[..., 0]


def hot(labels):
    return one_hot(labels, CLASSES)


def distances():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(CLASSES)


def entropy(log_p):
    return -(jnp.exp(log_p) * log_p).sum(-1)


def kl(log_p, log_q):
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def jensen_shannon(log_p, log_q):
    log_mean = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
    return sum(jnp.exp(log) * (log - log_mean) for log in (log_p, log_q)).sum(-1)


def sink_in_the_sum(a):
    peak = jnp.maximum(a.x.max(-1, keepdims=True), a.column)
    weights = jnp.exp(a.x - peak)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(a.column - peak))


def half_stopped_maximum(a):
    peak = a.x.max(-1, keepdims=True)
    return peak + log_sum(a.x - stop_gradient(peak))


def older_optax_loss(a):
    logits = a.x - stop_gradient(a.x.max(-1, keepdims=True))
    return log_sum(logits)[..., 0] - pick(logits, a.labels)


@jax.custom_jvp
def straight_through(x):
    return softmax(x)


straight_through.defjvp(lambda primals, tangents: (softmax(*primals), *tangents))

SOFTMAX = {
    "plain": lambda a: softmax(a.x),
    "another axis": lambda a: softmax(a.x, 1),
    "two axes": lambda a: softmax(a.x, (0, 2)),
    "all axes": lambda a: softmax(a.x, None),
    "where": lambda a: softmax(a.x, where=a.holes),
    "by hand": lambda a: normalised(jnp.exp(shifted(a.x))),
    "with no shift": lambda a: normalised(jnp.exp(a.x)),
    "by a reciprocal": lambda a: jnp.exp(a.x) * (1 / jnp.exp(a.x).sum(-1)[..., None]),
    "masked after exp": lambda a: normalised(jnp.where(a.mask, jnp.exp(shifted(a.x)), 0)),
    "exp of log_softmax": lambda a: jnp.exp(log_softmax(a.x)),
    "exp less logsumexp": lambda a: jnp.exp(a.x - logsumexp(a.x, -1, keepdims=True)),
    "vmapped": lambda a: jax.vmap(jax.vmap(softmax), 1)(a.x),
    "casts": lambda a: softmax(wide(a.x) / 8).astype(a.x.dtype),
    "temperatures": lambda a: softmax(-a.x * a.scalar / a.column),
    "softcap": lambda a: softmax(3 * jnp.tanh(a.x * a.scalar / 3)),
    "bias then scale": lambda a: softmax((a.bias - a.x) * 0.5 + a.vector),
    "whole bias": lambda a: softmax(a.x + a.y),
    "finite fill": lambda a: softmax(jnp.where(a.holes, a.x * a.scalar + a.bias, -1e30)),
    "moderate fill": lambda a: softmax(jnp.where(a.holes, -2.0, a.x) / 2),
    "infinite fill": lambda a: softmax(jnp.where(a.holes, a.x, -jnp.inf)),
    "mask then bias": lambda a: softmax(jnp.where(a.mask, a.x, -jnp.inf) / a.scalar + a.bias),
    "two masks": lambda a: softmax(jnp.where(a.mask, jnp.where(distances() < 0, -1e9, a.x), -1e9)),
    "tril of floats": lambda a: softmax(jnp.where(jnp.tril(jnp.ones(SHAPE[1:])) == 0, -1e9, a.x)),
    "NumPy's tril": lambda a: softmax(jnp.where(QUERIES >= KEYS, a.x, -1e9)),
    "window": lambda a: softmax(jnp.where((distances() < 3) & (distances() > -9), a.x, -1e9)),
    "below the diagonal": lambda a: softmax(jnp.where(distances() > 0, a.x, -1e9)),
    "transposed": lambda a: softmax(jnp.where(distances()[:, None] >= 0, a.x.swapaxes(0, 1), -9.0)),
    "reshaped": lambda a: softmax((a.x * a.column).reshape(-1, CLASSES) + a.vector),
    "sink column": lambda a: softmax(shifted(jnp.concatenate([a.x * 2, a.column], -1)))[..., :-1],
    "sink first": lambda a: softmax(jnp.concatenate([a.column, a.x], -1))[..., 1:],
    "sink in the sum": sink_in_the_sum,
    "across a jit": lambda a: softmax(jax.jit(lambda x: x * 2)(a.x)),
    "straight through": lambda a: straight_through(a.x),
    "our own": lambda a: jax_softmax.softmax(a.x * 2, where=a.holes),
}

LOG_SOFTMAX = {
    "plain": lambda a: log_softmax(a.x),
    "where": lambda a: log_softmax(a.x, where=a.holes),
    "by hand": lambda a: shifted(a.x) - log_sum(shifted(a.x)),
    "finite fill": lambda a: log_softmax(jnp.where(a.holes, a.x, -30.0)),
}

LOGSUMEXP = {
    "plain": lambda a: logsumexp(a.x, -1),
    "where": lambda a: logsumexp(a.x, -1, where=a.holes),
    "two axes": lambda a: logsumexp(a.x, (1, 2), keepdims=True),
    "by hand": lambda a: a.x.max(-1, keepdims=True) + log_sum(shifted(a.x)),
    "Sinkhorn": lambda a: logsumexp((a.vector - a.x) / 0.3, -1),
    "fill": lambda a: logsumexp(jnp.where(a.holes, a.x, -3.0), -1),
    "our own": lambda a: jax_softmax.logsumexp(a.x * 2, -1),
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

CROSS_ENTROPY = {
    "optax": lambda a: integer_loss(wide(a.x), a.labels),
    "optax, wild labels": lambda a: integer_loss(a.x, a.wild),
    "optax, masked classes": lambda a: integer_loss(a.x, a.labels, where=a.holes),
    "optax, masked rows": lambda a: integer_loss(a.x, a.labels, where=a.tokens),
    "older optax": older_optax_loss,
    "z-loss": lambda a: integer_loss(a.x, a.labels) + 0.1 * logsumexp(a.x, -1) ** 2,
    "shifted": lambda a: integer_loss(wide(a.x)[:, :-1] / a.column[:, 1:], a.labels[:, 1:]),
    "shifted and flat": lambda a: integer_loss(
        a.x[:, 1:].reshape(-1, CLASSES), a.labels[:, 1:].ravel()
    ),
    "shifted afterwards": lambda a: pick(log_softmax(a.x)[:, :-1], a.labels[:, 1:]),
    "padded vocabulary": lambda a: pick(log_softmax(a.x[..., :-7]), a.wild),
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
    "softmax": SOFTMAX,
    "log_softmax": LOG_SOFTMAX,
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


# Each is easy to get wrong at an edge, whether it becomes a kernel or not.
EDGES = {
    "a maximum that returns with another derivative": half_stopped_maximum,
    "our own with where and causal": lambda a: jax_softmax.softmax(
        a.x, 1, a.holes, causal=True, query_offset=0
    ),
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
    "an additive mask that overflows": lambda a: softmax(
        (a.x + (1 - a.mask) * jnp.finfo(jnp.float32).min) / 0.5
    ),
    "a reader with no result": printed_mean_logit,
}


def square(a):
    return a.x[0, :, :LENGTH] @ a.y[0, :, :LENGTH]


# Each must leave the program as it is.
NEAR_MISSES = {
    "another numerator": lambda a: jnp.exp(a.y) / jnp.exp(a.x).sum(-1, keepdims=True),
    "sums out of line": lambda a: jnp.exp(square(a) / 99) / jnp.exp(square(a) / 99).sum(-1),
    "an epsilon": lambda a: jnp.exp(a.x) / (jnp.exp(a.x).sum(-1, keepdims=True) + 1e-3),
    "a frozen sum": lambda a: jnp.exp(a.x) / stop_gradient(jnp.exp(a.x).sum(-1, keepdims=True)),
    "a partial sum": lambda a: jnp.exp(a.x) / jnp.exp(a.x).sum(-1, keepdims=True, where=a.mask),
    "another base": lambda a: normalised(jnp.exp2(a.x)),
    "a sum that may overflow": lambda a: log_sum(a.x),
    "a sum that repeats the result": lambda a: (
        jnp.exp(a.x[:1]) / jnp.broadcast_to(jnp.exp(a.x[:1]).sum(-1, keepdims=True), a.column.shape)
    ),
    "weights in logsumexp": lambda a: logsumexp(a.x, -1, b=a.targets),
    "a scale after a shift": lambda a: softmax(shifted(a.x) / 0.7),
    "computed logits": lambda a: softmax(jnp.sin(a.x)),
    "broadcast logits": lambda a: logsumexp(a.column + a.vector, -1),
    "a narrowing cast": lambda a: softmax(wide(a.x.astype(jnp.bfloat16))),
    "bias after a finite fill": lambda a: softmax(jnp.where(a.mask, a.x, -9.0) + a.bias),
    "two fills": lambda a: softmax(jnp.where(a.mask, jnp.where(a.holes, a.x, -3.0), -9.0)),
    "a kept sink": lambda a: softmax(jnp.concatenate([a.x, a.column], -1))[..., 1:],
    "rows out of order": lambda a: log_softmax(a.x[0])[jnp.arange(LENGTH)[::-1], a.labels[0]],
    "a gather across rows": lambda a: pick(log_softmax(a.x, 1), a.labels),
    "a sum across rows": lambda a: (a.targets * log_softmax(a.x)).sum(1),
}
