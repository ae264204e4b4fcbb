"""An attention function for Flax's `attention_fn=`, in linen and nnx."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_softmax import attention, softmax

if TYPE_CHECKING:  # nnx can fail to import on a JAX where linen works.
    from flax import nnx

__all__ = ["dot_product_attention"]

_Einsum = Callable[[str, Array, Array], Array]


# Linen passes only the options that it finds by name in this signature, so none can be **kwargs.
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: linen.Module | nnx.Module | None = None,
    *,
    is_causal: bool = False,
    input_positions: Array | None = None,
    promote_dtype: Callable[..., Sequence[Array]] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: _Einsum | None = None,
    attn_weights_value_einsum: _Einsum | None = None,
    backend: str | None = None,
) -> Array:
    """Flax's `dot_product_attention` on `jax_softmax.attention`, which stores no scores.

    `query` is `[batch..., queries, heads, depth]`. `key` and `value` are `[batch..., keys,
    heads, depth]`, and may have fewer heads if their number divides the query's. `bias` and
    `mask` broadcast against `[batch..., heads, queries, keys]`. The options are Flax's, but for
    `backend`, which is attention's.

    Sowing the weights, a `precision` or a custom einsum needs the scores. They are then stored in
    `dtype`, but in float32 under `force_fp32_for_softmax`, and for float16, whose range they can
    exceed.
    """
    if input_positions is not None:
        raise ValueError(
            "input_positions are for rotary embeddings, which this function does not apply. Keep "
            "Flax's dot_product_attention_with_rope, and put jax_softmax.fuse around the loss"
        )
    if promote_dtype is None:
        query, key, value = linen.dtypes.promote_dtype(query, key, value, dtype=dtype)
    else:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    _check_shapes(query, key, value)
    if (qk_attn_weights_einsum is None) != (attn_weights_value_einsum is None):
        raise ValueError("give both qk_attn_weights_einsum and attn_weights_value_einsum, or none")
    if qk_attn_weights_einsum is not None and (precision or einsum_dot_general):
        raise ValueError(
            "precision and einsum_dot_general have no effect on qk_attn_weights_einsum: "
            "give only one kind"
        )

    weights_dtype = jnp.float32 if force_fp32_for_softmax else query.dtype
    least_dtype = jnp.float32 if query.dtype == jnp.float16 else weights_dtype
    scores_dtype = jnp.promote_types(query.dtype, least_dtype)
    options: dict[str, Any] = {
        "where": None if mask is None else jnp.asarray(mask, bool),
        "bias": bias,
        "causal": is_causal,
        "query_offset": 0,
        "backend": backend,
    }

    def fill(dtype: DTypeLike) -> float | None:
        """Flax's stand-in, under which a query that may see no key gets uniform weights."""
        return float(jnp.finfo(dtype).min) if is_causal or mask is not None else None

    def dropout_mask(shape: tuple[int, ...]) -> Array | None:
        if dropout_rate == 0 or deterministic:
            return None
        return _dropout_mask(shape, dropout_rng, dropout_rate, broadcast_dropout)

    *batch, queries, heads, _ = query.shape
    shape = (*batch, heads, queries, key.shape[-3])
    has_own_products = precision or einsum_dot_general or qk_attn_weights_einsum
    # Flax also lets a mask or bias add batch axes, and the values have heads of their own.
    others = (jnp.shape(options[name]) for name in ("where", "bias") if options[name] is not None)
    is_ordinary = jnp.broadcast_shapes(shape, *others) == shape and key.shape[-2] == value.shape[-2]
    if module is None and is_ordinary and not has_own_products:
        kept = dropout_mask(shape)
        output = attention(query, key, value, fill=fill(scores_dtype), dropout_mask=kept, **options)
        output = output.astype(jnp.promote_types(weights_dtype, output.dtype))
        return output if kept is None else output / float(1 - dropout_rate)

    einsum = functools.partial(
        jnp.einsum, precision=precision, _dot_general=einsum_dot_general or jax.lax.dot_general
    )
    score_einsum = qk_attn_weights_einsum or functools.partial(
        einsum, preferred_element_type=scores_dtype
    )
    scores = _scores(score_einsum, query / jnp.sqrt(query.shape[-1]).astype(query.dtype), key)
    weights = softmax(scores, fill=fill(scores.dtype), dtype=weights_dtype, **options)
    if module is not None:
        _sow(module, weights)
    if (kept := dropout_mask(weights.shape)) is not None:
        weights *= kept.astype(weights.dtype) / float(1 - dropout_rate)
    return _weighted_values(attn_weights_value_einsum or einsum, weights, value)


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    got = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if not query.ndim == key.ndim == value.ndim >= 3:
        raise ValueError(f"query, key and value must have one rank, of at least 3; {got}")
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        raise ValueError(f"query, key and value must have the same batch axes; {got}")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"query and key must have the same depth; {got}")
    if key.shape[-3] != value.shape[-3]:
        raise ValueError(f"key and value must have the same length; {got}")
    if any(x.shape[-2] == 0 or query.shape[-2] % x.shape[-2] for x in (key, value)):
        raise ValueError(f"the heads of key and value must divide those of query; {got}")


def _scores(einsum: _Einsum, query: Array, key: Array) -> Array:
    *batch, queries, heads, depth = query.shape
    *_, keys, key_heads, _ = key.shape
    if key_heads == heads:
        return einsum("...qhd,...khd->...hqk", query, key)
    grouped = query.reshape(*batch, queries, key_heads, heads // key_heads, depth)
    return einsum("...qhgd,...khd->...hgqk", grouped, key).reshape(*batch, heads, queries, keys)


def _weighted_values(einsum: _Einsum, weights: Array, value: Array) -> Array:
    *batch, heads, queries, keys = weights.shape
    *_, value_heads, depth = value.shape
    if value_heads == heads:
        return einsum("...hqk,...khd->...qhd", weights, value)
    grouped = weights.reshape(*batch, value_heads, heads // value_heads, queries, keys)
    return einsum("...hgqk,...khd->...qhgd", grouped, value).reshape(*batch, queries, heads, depth)


def _sow(module: linen.Module | nnx.Module, weights: Array) -> None:
    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)


def _dropout_mask(shape: tuple[int, ...], rng: Array | None, rate: float, broadcast: bool) -> Array:
    """Draws the same bits as Flax does, so a seeded run drops the same weights."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if rng is None:
        raise ValueError("dropout needs dropout_rng, unless deterministic is true")
    shape = (1,) * (len(shape) - 2) + shape[-2:] if broadcast else shape
    return jax.random.bernoulli(rng, 1 - rate, shape)
