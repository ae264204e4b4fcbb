"""Transformers in stock JAX, with attention, losses and sampling spelled as their libraries do.

Nothing here knows of jax_softmax. As in those libraries, masks are arrays made at run time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.work import Noise

Params = dict[str, Any]
Cache = list[tuple[Array, ...]]  # Each layer's keys and values: [batch, capacity, heads, depth].

_TEMPERATURE, _TOP_P = 0.8, 0.9
_PATCH = 16 * 16 * 3


@dataclasses.dataclass(frozen=True)
class Config:
    family: str
    width: int
    heads: int
    key_heads: int
    depth: int
    hidden: int
    classes: int
    layers: int = 4
    window: int | None = None  # Of every second layer.


LLAMA = Config("llama", 3072, 24, 8, 128, 8192, 128256)  # The widths of Llama 3.2 3B,
GEMMA = Config("gemma", 2304, 8, 4, 256, 9216, 256000, window=4096)  # of Gemma 2 2B,
VIT = Config("vit", 1024, 16, 16, 64, 4096, 1000)  # and of ViT-L/16.


def parameters(config: Config, noise: Noise) -> Params:
    def dense(inputs: int, *outputs: int) -> Array:
        return noise.normal((inputs, *outputs), spread=inputs**-0.5)

    def layer() -> Params:
        return {
            "scales": jnp.ones((2, width), jnp.bfloat16),
            "query": dense(width, config.heads, config.depth),
            "key": dense(width, config.key_heads, config.depth),
            "value": dense(width, config.key_heads, config.depth),
            "output": dense(config.heads * config.depth, width),
            "up": dense(width, config.hidden),
            "down": dense(config.hidden, width),
        } | ({} if config.family == "vit" else {"gate": dense(width, config.hidden)})

    width = config.width
    return {
        "layers": [layer() for _ in range(config.layers)],
        "scale": jnp.ones(width, jnp.bfloat16),
        "embedding": noise.normal((config.classes, width), spread=width**-0.5),
    } | ({"patches": dense(_PATCH, width)} if config.family == "vit" else {})


def _normalised(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def _rotated(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10000.0 ** (-jnp.arange(half) / half)
    (first, second), sin, cos = jnp.split(x, 2, -1), jnp.sin(angles), jnp.cos(angles)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(halves, -1).astype(x.dtype)


def _capped(x: Array, cap: float) -> Array:
    return jnp.tanh(x / cap) * cap


def _grouped_attention(
    config: Config, query: Array, key: Array, value: Array, mask: Array
) -> Array:
    """Gemma scales the queries and keeps bfloat16. Llama scales the scores and widens them."""
    batch, tokens, heads, depth = query.shape
    groups = batch, tokens, config.key_heads, heads // config.key_heads, -1
    query = query * depth**-0.5 if config.family == "gemma" else query
    scores = jnp.einsum("btkgd,bskd->btkgs", query.reshape(groups), key)
    scores = scores.reshape(batch, tokens, heads, -1)
    if config.family == "gemma":
        scores = _capped(scores, 50.0)
    else:
        scores = (scores * depth**-0.5).astype(jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask[:, :, None], scores, -2.38e38)).astype(value.dtype)
    return jnp.einsum("btkgs,bskd->btkgd", weights.reshape(groups), value)


def _block(config: Config, layer: Params, x: Array, attend: Callable[..., Array]) -> Array:
    normed = _normalised(x, layer["scales"][0])
    projections = (jnp.einsum("btw,whd->bthd", normed, layer[n]) for n in ("query", "key", "value"))
    x += attend(*projections).reshape(*x.shape[:2], -1) @ layer["output"]
    normed = _normalised(x, layer["scales"][1])
    activation = jax.nn.silu if config.family == "llama" else jax.nn.gelu
    hidden = activation(normed @ layer["up"])
    return x + (hidden * (normed @ layer["gate"]) if "gate" in layer else hidden) @ layer["down"]


def _decoder(
    config: Config, params: Params, tokens: Array, positions: Array, mask: Array, cache: Cache
) -> tuple[Array, Cache]:
    """The last hidden states, and the cache with the tokens added, unless it is empty."""
    updated: Cache = []

    def attend(index: int, query: Array, key: Array, value: Array) -> Array:
        query, key = _rotated(query, positions), _rotated(key, positions)
        if cache:
            start = 0, positions[0, 0], 0, 0
            pairs = zip(cache[index], (key, value), strict=True)
            key, value = (jax.lax.dynamic_update_slice(old, new, start) for old, new in pairs)
            updated.append((key, value))
        visible = mask
        if config.window and index % 2 == 0:
            visible &= jnp.arange(key.shape[1]) > positions[..., None] - config.window
        return _grouped_attention(config, query, key, value, visible)

    x = params["embedding"][tokens]
    for index, layer in enumerate(params["layers"]):
        x = _block(config, layer, x, functools.partial(attend, index))
    return _normalised(x, params["scale"]), updated


def _logits(config: Config, params: Params, hidden: Array) -> Array:
    logits = hidden @ params["embedding"].T
    return (_capped(logits, 30.0) if config.family == "gemma" else logits).astype(jnp.float32)


def language_loss(config: Config, params: Params, tokens: Array, is_token: Array) -> Array:
    """Of each next token, in rows that are padded at their ends."""
    mask = is_token[:, None, :] & jnp.tri(tokens.shape[1], dtype=bool)
    hidden, _ = _decoder(config, params, tokens, jnp.cumsum(is_token, -1) - 1, mask, [])
    logits, labels, counts = _logits(config, params, hidden)[:, :-1], tokens[:, 1:], is_token[:, 1:]
    if config.family == "gemma":
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    else:
        losses = -(jax.nn.one_hot(labels, config.classes) * jax.nn.log_softmax(logits)).sum(-1)
    return (losses * counts).sum() / counts.sum()


def decode_step(
    config: Config, params: Params, last: Array, position: Array, key: Array, cache: Cache
) -> tuple[Array, Array, Cache]:
    """The next tokens by top-p, the hidden states that they came from, and the new cache."""
    positions = jnp.broadcast_to(position, last.shape)
    mask = jnp.arange(cache[0][0].shape[1]) <= positions[..., None]
    hidden, cache = _decoder(config, params, last, positions, mask, cache)
    logits = _logits(config, params, hidden[:, 0]) / _TEMPERATURE
    descending = jnp.sort(logits, descending=True)
    cut = (jnp.cumsum(jax.nn.softmax(descending), -1) < _TOP_P).sum(-1, keepdims=True)
    least = jnp.take_along_axis(descending, cut, -1)
    return jax.random.categorical(key, jnp.where(logits < least, -1e30, logits)), hidden, cache


def images(batch: int, patches: int, noise: Noise) -> Array:
    return noise.normal((batch, patches, _PATCH))


def image_loss(config: Config, params: Params, images: Array, labels: Array) -> Array:
    def attend(query: Array, key: Array, value: Array) -> Array:
        scores = jnp.einsum("...qhd,...khd->...hqk", query / config.depth**0.5, key)
        return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores), value)

    x = images @ params["patches"]
    for layer in params["layers"]:
        x = _block(config, layer, x, attend)
    logits = _logits(config, params, _normalised(x.mean(1), params["scale"]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
