"""Idioms that the tables of spellings are written in."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.nn import one_hot

from fuse.compare import CLASSES, LENGTH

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


def older_optax_loss(x, labels, **options):
    logits = x - jax.lax.stop_gradient(x.max(-1, keepdims=True))
    return log_sum(logits)[..., 0] - pick(logits, labels, **options)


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
