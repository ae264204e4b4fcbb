"""Iterations, decoding and routing, where XLA often stores no logits or no probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.fuse_pipelines.pipeline import Pipeline
from benchmarks.work import Noise

_EPSILON, _ITERATIONS = 0.1, 20
_TEMPERATURE, _MIN_P, _BEAMS = 0.8, 0.05, 4
_CHOSEN_EXPERTS = 8


def _sinkhorn(costs: Array) -> tuple[Array, Array]:
    def iterate(_: int, potentials: tuple[Array, Array]) -> tuple[Array, Array]:
        f = -_EPSILON * jax.nn.logsumexp((potentials[1][None, :] - costs) / _EPSILON, axis=1)
        return f, -_EPSILON * jax.nn.logsumexp((f[:, None] - costs) / _EPSILON, axis=0)

    zeros = jnp.zeros(len(costs))
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, (zeros, zeros))


def _crf(inputs: tuple[Array, Array]) -> Array:
    emissions, transitions = inputs

    def step(alpha: Array, emission: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(alpha[:, :, None] + transitions, axis=1) + emission, None

    alpha, _ = jax.lax.scan(step, emissions[0], emissions[1:])
    return jax.nn.logsumexp(alpha, axis=-1).mean()


def _chains(noise: Noise, length: int, batch: int, tags: int) -> Any:
    emissions = noise.normal((length, batch, tags), dtype=jnp.float32)
    return ((emissions, noise.normal((tags, tags), dtype=jnp.float32)),)


def _min_p(logits: Array, key: Array) -> Array:
    logits = logits.astype(jnp.float32) / _TEMPERATURE
    probabilities = jax.nn.softmax(logits)
    keep = probabilities >= _MIN_P * probabilities.max(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(keep, logits, -jnp.inf))


def _beam_step(logits: Array, scores: Array) -> Any:
    totals = jax.nn.log_softmax(logits.astype(jnp.float32)) + scores[..., None]
    return jax.lax.top_k(totals.reshape(len(totals), -1), 2 * _BEAMS)


def _beams(noise: Noise, batch: int, classes: int) -> Any:
    return noise.logits((batch, _BEAMS, classes)), noise.normal((batch, _BEAMS), dtype=jnp.float32)


def _router(inputs: tuple[Array, Array]) -> Array:
    tokens, weights = inputs
    experts = weights.shape[1]
    probabilities = jax.nn.softmax((tokens @ weights).astype(jnp.float32))
    gates, chosen = jax.lax.top_k(probabilities, _CHOSEN_EXPERTS)
    load = jax.nn.one_hot(chosen, experts).mean((0, 1))
    return jnp.square(gates).mean() + experts * (load * probabilities.mean(0)).sum()


def _tokens(noise: Noise, tokens: int, features: int, experts: int) -> Any:
    return (
        (
            noise.normal((tokens, features)),
            noise.normal((features, experts), spread=features**-0.5),
        ),
    )


PIPELINES = {
    "sinkhorn": Pipeline(
        "Sinkhorn iterations",
        _sinkhorn,
        lambda noise, rows, columns: (jnp.abs(noise.normal((rows, columns), jnp.float32)),),
        {"rows": 4096, "columns": 4096},
        gradient=False,
    ),
    "crf": Pipeline(
        "CRF scan",
        _crf,
        _chains,
        {"length": 64, "batch": 64, "tags": 128},
    ),
    "min_p": Pipeline(
        "Min-p sampling",
        _min_p,
        lambda noise, rows, classes: (noise.logits((rows, classes)), jax.random.key(0)),
        {"rows": 64, "classes": 151936},
        gradient=False,
    ),
    "beam_step": Pipeline(
        "Beam search step",
        _beam_step,
        _beams,
        {"batch": 16, "classes": 128256},
        gradient=False,
    ),
    "moe_router": Pipeline(
        "MoE router",
        _router,
        _tokens,
        {"tokens": 16384, "features": 2048, "experts": 64},
    ),
}
