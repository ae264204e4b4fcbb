"""GPT-2 as plain JAX functions: logits, sampling and a training step.

Attention, the loss and the sampler come from an `Ops`, so one model runs on jax_softmax or on
stock JAX.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import jax_softmax

Params = dict[str, Array]
Cache = dict[
    str, tuple[Array, Array]
]  # Each block's keys and values: [..., capacity, heads, depth].


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults describe distilgpt2."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 6
    epsilon: float = 1e-5
    dtype: DTypeLike = jnp.float32  # Of the activations. Parameters stay float32.


@dataclasses.dataclass(frozen=True)
class Ops:
    attention: Callable[..., Array]
    linear_cross_entropy: Callable[[Array, Array, Array], Array]
    sample: Callable[..., Any]


def _stock_attention(
    query: Array, key: Array, value: Array, *, causal: bool, query_offset: ArrayLike = 0
) -> Array:
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key)
    logits = scores.astype(jnp.float32) * query.shape[-1] ** -0.5
    if causal:
        positions = query_offset + jnp.arange(query.shape[-3])[:, None]
        logits = jnp.where(jnp.arange(key.shape[-3]) <= positions, logits, -jnp.inf)
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(logits).astype(value.dtype), value)


def _stock_loss(hidden: Array, kernel: Array, labels: Array) -> Array:
    import optax  # Only the stock training step needs it.

    logits = (hidden @ kernel).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _stock_sample(
    key: Array,
    logits: Array,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
) -> Array:
    # The least normal temperature would overflow. This one is as good as greedy.
    scaled = logits.astype(jnp.float32) / jnp.maximum(temperature, 1e-20)
    floor = jnp.float32(-jnp.inf)
    if top_k is not None and 0 < top_k < scaled.shape[-1]:
        descending = jax.lax.top_k(scaled, top_k)[0]
        floor = descending[..., -1:]
    elif top_p is not None:
        descending = jnp.sort(scaled, descending=True, stable=False)
    if top_p is not None:
        shares = jax.nn.softmax(descending)
        is_needed = jnp.cumsum(shares, -1) - shares < top_p
        floor = descending.min(-1, keepdims=True, where=is_needed, initial=jnp.inf)
    if min_p is not None:
        floor = jnp.maximum(floor, scaled.max(-1, keepdims=True) + jnp.log(min_p))
    return jax.random.categorical(key, jnp.where(scaled >= floor, scaled, -jnp.inf))


OURS = Ops(jax_softmax.attention, jax_softmax.linear_cross_entropy, jax_softmax.sample)
STOCK = Ops(_stock_attention, _stock_loss, _stock_sample)


def parameter_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The parameters, under the names that Hugging Face checkpoints use."""
    width = config.width
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (config.vocabulary, width),
        "wpe.weight": (config.context, width),
    }
    for name, shape in {**layers, "ln_f": (width,)}.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[-1:]
    return shapes


def random_params(key: Array, config: Config) -> Params:
    def initial(index: int, name: str, shape: tuple[int, ...]) -> Array:
        if len(shape) == 2:
            return 0.02 * jax.random.normal(jax.random.fold_in(key, index), shape, jnp.float32)
        return jnp.full(shape, name.endswith(".weight"), jnp.float32)

    shapes = parameter_shapes(config)
    return {name: initial(i, name, shape) for i, (name, shape) in enumerate(shapes.items())}


def _dense(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"].astype(x.dtype) + params[f"{name}.bias"].astype(x.dtype)


def _layer_norm(params: Params, name: str, x: Array, config: Config) -> Array:
    unit = jax.nn.standardize(x.astype(jnp.float32), epsilon=config.epsilon)
    return (unit * params[f"{name}.weight"] + params[f"{name}.bias"]).astype(x.dtype)


def _hidden_states(
    params: Params,
    tokens: Array,
    config: Config,
    ops: Ops,
    cache: Cache | None = None,
    start: ArrayLike = 0,
) -> tuple[Array, Cache]:
    """The tokens follow the cache's first `start` positions, and the new cache has them too."""
    length, updated = tokens.shape[-1], {}
    if length > config.context:
        raise ValueError(f"{length} tokens do not fit the model's context of {config.context}")
    positions = jax.lax.dynamic_slice_in_dim(params["wpe.weight"], start, length)
    x = (params["wte.weight"][tokens] + positions).astype(config.dtype)
    for block in (f"h.{i}" for i in range(config.layers)):
        normed = _layer_norm(params, f"{block}.ln_1", x, config)
        projected = _dense(params, f"{block}.attn.c_attn", normed)
        query, key, value = jnp.unstack(
            projected.reshape(*tokens.shape, 3, config.heads, -1), axis=-3
        )
        if cache is not None:
            key, value = (
                jax.lax.dynamic_update_slice_in_dim(old, new, start, -3)
                for old, new in zip(cache[block], (key, value), strict=True)
            )
        updated[block] = key, value
        attended = ops.attention(query, key, value, causal=True, query_offset=start)
        x += _dense(params, f"{block}.attn.c_proj", attended.reshape(x.shape))
        normed = _layer_norm(params, f"{block}.ln_2", x, config)
        expanded = jax.nn.gelu(_dense(params, f"{block}.mlp.c_fc", normed))
        x += _dense(params, f"{block}.mlp.c_proj", expanded)
    return _layer_norm(params, "ln_f", x, config), updated


def _logits(params: Params, hidden: Array) -> Array:
    return jnp.einsum("...d,vd->...v", hidden, params["wte.weight"].astype(hidden.dtype))


@functools.partial(jax.jit, static_argnames=("config", "ops"))
def all_logits(params: Params, tokens: Array, config: Config, ops: Ops = OURS) -> Array:
    """Those of the token that follows each position."""
    return _logits(params, _hidden_states(params, tokens, config, ops)[0])


@functools.partial(jax.jit, static_argnames=("count", "config", "ops", "top_k"))
def _new_tokens(
    key: Array,
    params: Params,
    prompt: Array,
    count: int,
    config: Config,
    ops: Ops,
    top_k: int | None,
    **filters: ArrayLike | None,
) -> Array:
    """Reads the prompt in one pass, and then each new token alone, beside the cache."""

    def choose(hidden: Array, position: ArrayLike) -> Array:
        logits = _logits(params, hidden[..., -1, :])
        return ops.sample(jax.random.fold_in(key, position), logits, top_k=top_k, **filters)

    def step(state: tuple[Array, Cache], position: Array) -> tuple[tuple[Array, Cache], Array]:
        token, cache = state
        hidden, cache = _hidden_states(params, token[..., None], config, ops, cache, position)
        return (choose(hidden, position + 1), cache), token

    start = prompt.shape[-1]
    hidden, cache = _hidden_states(params, prompt, config, ops)
    room = [(0, 0)] * (prompt.ndim - 1) + [(0, count), (0, 0), (0, 0)]
    state = choose(hidden, start), jax.tree.map(lambda x: jnp.pad(x, room), cache)
    (last, _), earlier = jax.lax.scan(step, state, jnp.arange(start, start + count - 1))
    return jnp.moveaxis(jnp.concatenate([earlier, last[None]]), 0, -1)


def generate(
    params: Params,
    prompt: Array,
    count: int,
    config: Config,
    ops: Ops = OURS,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int = 0,
) -> Array:
    """Returns `prompt` followed by `count` new tokens. Temperature 0 picks the likeliest."""
    start = prompt.shape[-1]
    if start == 0:
        raise ValueError("the prompt needs at least one token")
    if count < 0:
        raise ValueError(f"the number of new tokens must be 0 or more, got {count}")
    if start + count > config.context:
        raise ValueError(f"{start} + {count} tokens exceed the context of {config.context}")
    if not temperature >= 0:
        raise ValueError(f"temperature must be 0 or more, got {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    if min_p is not None and not 0 <= min_p <= 1:
        raise ValueError(f"min_p must be from 0 to 1, got {min_p}")

    if count == 0:
        return prompt
    filters = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    new = _new_tokens(jax.random.key(seed), params, prompt, count, config, ops, top_k, **filters)
    return jnp.concatenate([prompt, new.astype(prompt.dtype)], -1)


def loss(params: Params, tokens: Array, config: Config, ops: Ops = OURS) -> Array:
    """The mean cross-entropy of each token after the first, given those before it."""
    if tokens.shape[-1] < 2:
        raise ValueError(f"training needs at least two tokens, got {tokens.shape[-1]}")
    hidden, _ = _hidden_states(params, tokens[..., :-1], config, ops)
    embedding = params["wte.weight"].astype(hidden.dtype)
    return ops.linear_cross_entropy(hidden, embedding.T, tokens[..., 1:])


@functools.partial(jax.jit, static_argnames=("config", "ops", "fuse"))
def train_step(
    params: Params,
    tokens: Array,
    config: Config,
    ops: Ops = OURS,
    learning_rate: float = 1e-3,
    fuse: bool = False,
) -> tuple[Params, Array]:
    """One step of gradient descent. Returns the new parameters and the loss before the step."""
    objective: Callable[..., Array] = functools.partial(loss, config=config, ops=ops)
    objective = jax_softmax.fuse(objective) if fuse else objective
    value, gradients = jax.value_and_grad(objective)(params, tokens)
    return jax.tree.map(lambda p, g: p - learning_rate * g, params, gradients), value
