"""Losses over a vocabulary or over classes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.fuse_pipelines.pipeline import Pipeline
from benchmarks.work import Noise

_TEMPERATURE, _DISTILLATION_TEMPERATURE, _IGNORED = 0.7, 2.0, 255


def _lm_head(inputs: tuple[Array, Array], tokens: Array) -> Array:
    hidden, embedding = inputs
    logits = (hidden @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def _lm_head_operands(noise: Noise, batch: int, length: int, features: int, classes: int) -> Any:
    hidden = noise.normal((batch, length, features))
    embedding = noise.normal((classes, features), spread=features**-0.5)
    return (hidden, embedding), noise.integers((batch, length), below=classes)


def _one_hot(logits: Array, labels: Array) -> Array:
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * log_probs).sum(-1).mean()


def _labelled(noise: Noise, rows: int, classes: int) -> Any:
    return noise.logits((rows, classes)), noise.integers((rows,), below=classes)


def _policy(logits: Array, actions: Array, old: Array, advantages: Array) -> tuple[Array, Array]:
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32) / _TEMPERATURE)
    ratio = jnp.exp(jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0] - old)
    clipped = jnp.clip(ratio, 0.8, 1.2)
    return -jnp.minimum(ratio * advantages, clipped * advantages).mean(), log_probs


def _policy_with_bonus(*operands: Array) -> Array:
    loss, log_probs = _policy(*operands)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return loss - 0.01 * entropy.mean()


def _rollouts(noise: Noise, rows: int, classes: int) -> Any:
    logits = noise.logits((4, rows // 4, classes))
    actions = logits.argmax(-1)
    old = noise.normal((4, rows // 4), spread=0.3, dtype=jnp.float32) - 1
    return logits, actions, old, noise.normal((4, rows // 4), dtype=jnp.float32)


def _mixup(logits: Array, targets: Array) -> Array:
    return optax.softmax_cross_entropy(logits.astype(jnp.float32), targets).mean()


def _mixed(noise: Noise, rows: int, classes: int) -> Any:
    logits, labels = _labelled(noise, rows, classes)
    one_hot = optax.smooth_labels(jax.nn.one_hot(labels, classes), 0.1)
    return logits, 0.7 * one_hot + 0.3 * one_hot[::-1]


def _softened(logits: Array) -> Array:
    return jax.nn.log_softmax(logits.astype(jnp.float32) / _DISTILLATION_TEMPERATURE)


def _kl(student: Array, teacher: Array) -> Array:
    target = _softened(teacher)
    return (jnp.exp(target) * (target - _softened(student))).sum(-1).mean()


def _jensen_shannon(student: Array, teacher: Array) -> Array:
    log_p, log_q = _softened(teacher), _softened(student)
    log_mean = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
    terms = jnp.exp(log_p) * (log_p - log_mean) + jnp.exp(log_q) * (log_q - log_mean)
    return 0.5 * terms.sum(-1).mean()


def _two_models(noise: Noise, rows: int, classes: int) -> Any:
    return noise.logits((rows, classes)), noise.logits((rows, classes))


def _clip(inputs: tuple[Array, Array, Array]) -> Array:
    images, texts, log_scale = inputs
    logits = (images @ texts.T).astype(jnp.float32) * jnp.exp(log_scale)
    labels = jnp.arange(len(logits))
    by_image = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    by_text = optax.softmax_cross_entropy_with_integer_labels(logits.T, labels)
    return (by_image.mean() + by_text.mean()) / 2


def _pairs(noise: Noise, pairs: int, features: int) -> Any:
    images, texts = (noise.normal((pairs, features), spread=features**-0.5) for _ in range(2))
    return ((images, texts, jnp.float32(2.66)),)


def _segmentation(logits: Array, labels: Array) -> Array:
    counts = labels != _IGNORED
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32), axis=1)
    picked = jnp.take_along_axis(log_probs, jnp.where(counts, labels, 0)[:, None], axis=1)[:, 0]
    return -jnp.where(counts, picked, 0).sum() / counts.sum()


def _pixels(noise: Noise, batch: int, classes: int, side: int) -> Any:
    labels = noise.integers((batch, side, side), below=classes)
    is_ignored = noise.integers((batch, side, side), below=10) == 0
    return noise.logits((batch, classes, side, side)), jnp.where(is_ignored, _IGNORED, labels)


_VOCABULARY = {"rows": 4096, "classes": 128256}

PIPELINES = {
    "lm_head": Pipeline(
        "LM head and loss on logits[:, :-1]",
        _lm_head,
        _lm_head_operands,
        {"batch": 8, "length": 1024, "features": 768, "classes": 50304},
    ),
    "one_hot": Pipeline("One-hot times log_softmax", _one_hot, _labelled, _VOCABULARY),
    "rl": Pipeline(
        "RL log-probabilities with a temperature",
        lambda *operands: _policy(*operands)[0],
        _rollouts,
        _VOCABULARY,
    ),
    "rl_entropy": Pipeline("RL with an entropy bonus", _policy_with_bonus, _rollouts, _VOCABULARY),
    "mixup": Pipeline("Mixup's soft targets", _mixup, _mixed, {"rows": 4096, "classes": 21843}),
    "distillation_kl": Pipeline("Distillation by KL", _kl, _two_models, _VOCABULARY),
    "distillation_jsd": Pipeline("Distillation by JSD", _jensen_shannon, _two_models, _VOCABULARY),
    "clip": Pipeline(
        "CLIP loss with a learned temperature",
        _clip,
        _pairs,
        {"pairs": 8192, "features": 512},
    ),
    "segmentation": Pipeline(
        "Segmentation loss over a channel axis",
        _segmentation,
        _pixels,
        {"batch": 8, "classes": 150, "side": 256},
    ),
}
