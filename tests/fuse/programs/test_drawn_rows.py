"""Drawn programs around a softmax. Whatever `fuse` makes of one, its results stay.

Identities that a rewrite uses tend to fail only at extremes, or when a second reader sees one of
their terms alone. So each program has several readers, and half of its rows are far from ordinary.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.lax import stop_gradient
from jax.nn import log_softmax, logsumexp, softmax

from fuse.compare import wide
from fuse.drawn import DEVICES, Program, check_draws
from fuse.spellings import entropy, integer_loss, kl, log_sum, older_optax_loss, pick, shifted

SHAPE = _, LENGTH, CLASSES = DEVICES, 6, 40

# Each step takes the logits and the operands.
STEPS = {
    "scale": lambda x, a: x * 0.5,
    "negate": lambda x, a: -x,
    "temperature": lambda x, a: x / a.column,
    "frozen scale": lambda x, a: x * stop_gradient(a.scalar),
    "softcap": lambda x, a: 4 * jnp.tanh(x / 4),
    "bias": lambda x, a: x + a.bias,
    "from a vector": lambda x, a: a.vector - x,
    "two potentials": lambda x, a: a.column + a.vector - x,
    "mask": lambda x, a: jnp.where(a.holes, x, a.fill),
    "inverted mask": lambda x, a: jnp.where(~a.mask, a.fill, x),
    "band": lambda x, a: jnp.where(
        np.arange(LENGTH)[:, None] + 30 >= np.arange(CLASSES), x, a.fill
    ),
    "added mask": lambda x, a: x + jnp.where(a.holes, 0, a.fill).astype(x.dtype),
    "shift": lambda x, a: x - stop_gradient(x.max(-1, keepdims=True)),
    "clip": lambda x, a: jnp.clip(x, -1e4, 1e4),
    "NaN guard": lambda x, a: jnp.where(jnp.isnan(x), -1e4, x),
    "log_softmax": lambda x, a: log_softmax(x),
    "jit": lambda x, a: jax.jit(lambda x: x + 1)(x),
    "scale by class": lambda x, a: x * a.vector,
}
# These move every array that has the axis.
VIEWS = {
    "as it is": lambda x: x,
    "shifted": lambda x: x[:, 1:],
    "split": lambda x: x.reshape(x.shape[0], 2, 3, *x.shape[2:]),
    "padded vocabulary": lambda x: x[..., :-3] if x.shape[-1] == CLASSES else x,
}


def hot(a):
    return jax.nn.one_hot(a.labels, a.z.shape[-1], dtype=a.z.dtype)


def guarded_entropy(a):
    p, log_p = softmax(a.z, where=a.where), log_softmax(a.z, where=a.where)
    return jnp.where(p > 0, p * log_p, 0).sum(-1)


def guarded_divergence(a):
    log_p = log_softmax(a.q)
    return (jnp.where(jnp.exp(log_p) == 0, 0, log_p - log_softmax(a.z)) * jnp.exp(log_p)).sum(-1)


# `a.where` is a mask of classes or None.
READERS = {
    "softmax": lambda a: softmax(a.z, where=a.where),
    "log_softmax": lambda a: log_softmax(a.z, where=a.where),
    "logsumexp": lambda a: logsumexp(a.z, -1, where=a.where),
    "logit": lambda a: pick(a.z, a.labels),
    "loss": lambda a: integer_loss(a.z, a.labels, where=a.where),
    "difference": lambda a: a.weights - pick(a.z, a.labels) + logsumexp(a.z, -1, where=a.where),
    "gather": lambda a: pick(log_softmax(a.z, where=a.where), a.labels),
    "less the logsumexp": lambda a: pick(a.z - logsumexp(a.z, -1, keepdims=True), a.labels),
    "shifted difference": lambda a: older_optax_loss(a.z, a.labels),
    "moving shift": lambda a: log_sum(shifted(a.z))[..., 0] - pick(shifted(a.z), a.labels),
    "capped loss": lambda a: integer_loss(4 * jnp.tanh(a.z / 4), a.labels),
    "one-hot": lambda a: optax.softmax_cross_entropy(a.z, hot(a), where=a.where),
    "smoothed": lambda a: optax.softmax_cross_entropy(
        a.z, optax.smooth_labels(hot(a), 0.125), where=a.where
    ),
    "learned smoothing": lambda a: optax.softmax_cross_entropy(
        a.z, optax.smooth_labels(hot(a), a.scalar - 0.75), where=a.where
    ),
    "all but the label": lambda a: ((1 - hot(a)) * log_softmax(a.z)).mean(-1),
    "class weights": lambda a: (hot(a) * a.classes * log_softmax(a.z)).sum(-1),
    "focal": lambda a: (hot(a) * (1 - softmax(a.z)) ** 2 * log_softmax(a.z)).sum(-1),
    "entropy": lambda a: entropy(log_softmax(a.z)),
    "guarded entropy": guarded_entropy,
    "entropy from logits": lambda a: -(softmax(a.z) * a.z).sum(-1) + logsumexp(a.z, -1),
    "divergence": lambda a: kl(log_softmax(a.q), log_softmax(a.z)),
    "guarded divergence": guarded_divergence,
    "soft targets": lambda a: optax.softmax_cross_entropy(a.z, a.targets, where=a.where),
    "safe soft targets": lambda a: optax.safe_softmax_cross_entropy(a.z, a.targets),
    "ratio": lambda a: (a.targets * (log_softmax(a.z) - log_softmax(a.q))).sum(-1),
    "formula": lambda a: jnp.log1p(softmax(a.z) * 99).sum(-1),
    "accuracy": lambda a: (a.z.argmax(-1) == a.labels).astype(a.z.dtype),
}


def extreme_operands(rng, dtype, lowest):
    """The last two sequences are ordinary. In half of the draws, so are all the logits."""
    labels = rng.integers(CLASSES - 3, size=SHAPE[:2]).astype(np.int32)
    holes, mask = rng.random(SHAPE) < 0.7, rng.random(CLASSES) < 0.8
    holes[2:] |= labels[2:, :, None] == np.arange(CLASSES)
    holes[0, 1] = False
    x, y = 3 * rng.normal(size=(2, *SHAPE))
    targets = rng.random(SHAPE) * (rng.random(SHAPE) < 0.8) / 20
    targets[1, 1] = 0
    if rng.random() < 0.5:
        x[0, 2, labels[0, 2]] = lowest
        x[0, 3, :2] = y[0, 3, :2] = lowest
        x[0, 4, 3:9] = y[0, 4, 3:7] = -np.inf
        x[0, 5] = -np.inf
        x[1, 1, 5], x[1, 2, 5], y[1, 3, 5] = np.nan, np.inf, np.nan
    labels[1, 4:] = -1, CLASSES
    floats = {
        "x": x,
        "y": y,
        "targets": targets,
        "bias": rng.normal(size=SHAPE[1:]),
        "vector": rng.random(CLASSES) + 0.5,
        "column": rng.random((*SHAPE[:2], 1)) + 0.5,
        "scalar": np.array(rng.choice([0.75, 0.875])),
    }
    fixed = {"labels": labels, "holes": holes, "mask": mask}
    return {name: array.astype(dtype) for name, array in floats.items()}, fixed


def draw(rng):
    dtype = jnp.dtype(rng.choice(["float32", "float32", "bfloat16", "float16"]))
    lowest = float(jnp.finfo(dtype).min)
    fill = rng.choice([-np.inf, -np.inf, lowest, -8192.0, -2.0])
    steps = list(map(str, rng.choice(list(STEPS), rng.integers(0, 4), replace=False)))
    readers = list(map(str, rng.choice(list(READERS), rng.integers(1, 4), replace=False)))
    view = str(rng.choice(["as it is", *VIEWS]))
    has_where, gradients = rng.random() < 0.3, rng.integers(1, len(readers) + 1)

    def function(floats, fixed):
        a = types.SimpleNamespace(**jax.tree.map(wide, floats), **fixed, fill=float(fill))
        logits = [a.x, a.y]
        for step in steps:
            logits = [STEPS[step](x, a) for x in logits]
        moved = (*logits, a.labels, a.targets, a.holes, a.column[..., 0])
        a.z, a.q, a.labels, a.targets, where, a.weights = map(VIEWS[view], moved)
        a.where, a.classes = where if has_where else None, a.vector[: a.z.shape[-1]]
        results = {name: READERS[name](a) for name in readers}
        return [
            {name: results[name] for name in part}
            for part in (readers[:gradients], readers[gradients:])
        ]

    description = f"{dtype}; {steps}, fill {fill}; {view}; {readers}, where={has_where}"
    tolerance = 1e-4 if dtype == np.float32 else 4 * float(jnp.finfo(dtype).eps)
    return Program(function, *extreme_operands(rng, dtype, lowest), description, tolerance)


@pytest.mark.usefixtures("on_the_cpu")
def test_drawn_programs_keep_their_results(request):
    texts = check_draws(draw, request, quick=14, large=300)
    assert sum("jax_softmax_rows" in text for text in texts) >= len(texts) / 2
