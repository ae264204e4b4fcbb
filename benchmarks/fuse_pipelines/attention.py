"""Attention layers that store their scores. Arrays are [batch, heads, length, depth]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.fuse_pipelines.pipeline import Pipeline
from benchmarks.work import Noise

_MASKED = -1e30


def _scores(queries: Array, keys: Array) -> Array:
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries, keys)
    return scores.astype(jnp.float32) * queries.shape[-1] ** -0.5


def _loss(weights: Array, values: Array) -> Array:
    output = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(values.dtype), values)
    return jnp.square(output.astype(jnp.float32)).mean()


def _distances(length: int) -> Array:
    return jnp.arange(length)[:, None] - jnp.arange(length)[None, :]


def _causal(inputs: tuple[Array, ...]) -> Array:
    queries, keys, values = inputs
    length = queries.shape[2]
    keep = jnp.tril(jnp.ones((length, length), bool))
    return _loss(jax.nn.softmax(jnp.where(keep, _scores(queries, keys), _MASKED)), values)


def _sinks_and_window(inputs: tuple[Array, ...]) -> Array:
    queries, keys, values, sinks = inputs
    length = queries.shape[2]
    distances = _distances(length)
    keep = (distances >= 0) & (distances < length // 8)
    scores = jnp.where(keep, _scores(queries, keys), _MASKED)
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    weights = jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]
    return _loss(weights, values)


def _t5(inputs: tuple[Array, ...], is_token: Array) -> Array:
    queries, keys, values, bias = inputs
    scores = jnp.where(is_token[:, None, None, :], _scores(queries, keys) + bias, _MASKED)
    return _loss(jax.nn.softmax(scores), values)


def _alibi_and_segments(inputs: tuple[Array, ...], segments: Array) -> Array:
    queries, keys, values = inputs
    _, heads, length, _ = queries.shape
    distances = _distances(length)
    slopes = 2.0 ** (-8.0 * jnp.arange(1, heads + 1) / heads)
    scores = _scores(queries, keys) - slopes[:, None, None] * distances
    keep = (segments[:, None, :, None] == segments[:, None, None, :]) & (distances >= 0)
    return _loss(jax.nn.softmax(jnp.where(keep, scores, _MASKED)), values)


def _projections(noise: Noise, **sizes: int) -> tuple[Array, ...]:
    shape = (sizes[name] for name in ("batch", "heads", "length", "depth"))
    return tuple(noise.normal((3, *shape)))


def _with_sinks(noise: Noise, **sizes: int) -> Any:
    return ((*_projections(noise, **sizes), noise.normal((sizes["heads"],), dtype=jnp.float32)),)


def _with_bias(noise: Noise, **sizes: int) -> Any:
    length = sizes["length"]
    bias = noise.normal((1, sizes["heads"], length, length))
    lengths = length - noise.integers((sizes["batch"], 1), below=length // 2)
    return (*_projections(noise, **sizes), bias), jnp.arange(length) < lengths


def _with_segments(noise: Noise, **sizes: int) -> Any:
    segments = jnp.sort(noise.integers((sizes["batch"], sizes["length"]), below=4))
    return _projections(noise, **sizes), segments


_SIZES = {"batch": 8, "heads": 12, "length": 1024, "depth": 64}

PIPELINES = {
    "causal_attention": Pipeline(
        "Causal attention", _causal, lambda noise, **sizes: (_projections(noise, **sizes),), _SIZES
    ),
    "sink_attention": Pipeline(
        "Attention with sinks and a window", _sinks_and_window, _with_sinks, _SIZES
    ),
    "t5_attention": Pipeline("Attention with a T5 bias", _t5, _with_bias, _SIZES),
    "alibi_attention": Pipeline(
        "Attention with ALiBi and segments", _alibi_and_segments, _with_segments, _SIZES
    ),
}
