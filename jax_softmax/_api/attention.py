"""attention."""

import dataclasses
import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.masks import Masks
from jax_softmax._backends.attention.settings import LONGEST_SEQUENCE, Settings
from jax_softmax._backends.choice import arithmetic_dtype, forced_attention, requested_backend
from jax_softmax._backends.mesh import Arrays, on_one_mesh, spec_names, with_sharding
from jax_softmax._ops.attention import AttentionKernel
from jax_softmax._primitive.differentiation import differentiable

_LIKE_SCORES = ("bias", "where", "dropout_mask")
_POSITIONS = ("query_offset", "lengths")


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Array: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Array, Array]: ...


def attention(  # type: ignore[misc]
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    query_offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    fill: float | None = None,
    sink: ArrayLike | None = None,
    dropout_mask: ArrayLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """`softmax(query . key) . value`. On a GPU, in 16 bits, the scores are never stored.

    The logits are `softcap * tanh(scores * scale / softcap) + bias`. A query that keeps no key
    gives 0, with a log-sum-exp of -inf and gradient 0.

    Args:
      query: `[..., T, H, D]`: `T` queries with `H` heads.
      key: `[..., S, K, D]`. `K` divides `H`, and head `h` reads key head `h // (H // K)`.
      value: `[..., S, K, E]`.
      scale: A differentiable scalar. The default is `D ** -0.5`.
      softcap: A positive number, known at trace time.
      bias: A differentiable term that broadcasts to the scores, `[..., H, T, S]`.
      where: Booleans that broadcast to the scores. False leaves a key out for that query.
      causal: Keeps the keys up to the query's position.
      window: `(left, right)`, or one number for both. Keeps
        `position - left <= key <= position + right`.
      query_offset: Query `i` is at `position = i + query_offset`. Integers that broadcast to the
        batch axes. `causal` and `window` need it when there are fewer queries than keys.
      lengths: Integers that broadcast to the batch axes. Keys and values from there on are left
        out, and may hold anything.
      fill: The logit that masked keys take, in place of being left out. A number or -inf.
      sink: `[H]`, one more differentiable logit for each head, which has no value.
      dropout_mask: Booleans that broadcast to the scores. False zeroes a weight after the softmax.
        Divide the result by the share that is kept.
      return_lse: Also returns the float32 log-sum-exp, `[..., T, H]`.
      backend: "auto", "cuda", "cpu", "ascend" or "xla". None reads JAX_SOFTMAX_BACKEND.

    Returns:
      `[..., T, H, E]` in the query's dtype.
    """
    return _attend(
        _kernel(softcap, causal, window, fill, return_lse, backend),
        *_arrays(
            query,
            key,
            value,
            scale=scale,
            bias=bias,
            where=where,
            query_offset=query_offset,
            lengths=lengths,
            sink=sink,
            dropout_mask=dropout_mask,
        ),
    )


def attention_with_added_mask(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    fill: float,
    softcap: float | None = None,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    backend: str | None = None,
    **options: ArrayLike | None,
) -> Array:
    """`attention` for code that adds `fill` to its masked scores, where they vanish in rounding.

    The values are the same, but a query that keeps no key still has a gradient.
    """
    kernel = _kernel(softcap, causal, window, fill, False, backend)
    kernel = dataclasses.replace(kernel, settings=kernel.settings._replace(mask_is_added=True))
    return _attend(kernel, *_arrays(query, key, value, **options))


def _kernel(
    softcap: Any, causal: Any, window: Any, fill: Any, return_lse: bool, backend: str | None
) -> AttentionKernel:
    left, right = arguments.check_window(window) or (None, None)
    settings = Settings(
        softcap=arguments.check_softcap(softcap),
        left=left,
        right=0 if arguments.check_causal(causal) else right,
        fill=arguments.check_fill(fill),
        forced=forced_attention.value,
    )
    backend = requested_backend(backend, "attention", has_ascend_kernel=True)
    return AttentionKernel(backend=backend, settings=settings, returns_lse=bool(return_lse))


def _arrays(query: Any, key: Any, value: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    given = {name: option for name, option in options.items() if option is not None}
    return arguments.as_array("query", query), {
        name: (arguments.as_indices if name in _POSITIONS else arguments.as_array)(name, array)
        for name, array in ({"key": key, "value": value} | given).items()
    }


@typed.jit
def _attend(kernel: AttentionKernel, query: Any, others: dict[str, Any]) -> Any:
    given = {name: jnp.asarray(array) for name, array in ({"query": query} | others).items()}
    _check_inputs(given["query"], given["key"], given["value"])
    operands = on_one_mesh(_operands(given, kernel.settings))
    kernel = dataclasses.replace(kernel, settings=_without_idle_fill(kernel.settings, operands))
    local = _shard_by_heads(operands)
    results = differentiable(kernel, local)

    tokens = jax.typeof(operands["query"]).sharding.spec[-3]
    output = _with_tokens_split(results["output"], -3, tokens)
    if not kernel.returns_lse:
        return output
    return output, _with_tokens_split(results["lse"], -2, tokens)


def _check_inputs(query: Array, key: Array, value: Array) -> None:
    for name, array in {"query": query, "key": key, "value": value}.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must be real floating-point numbers, not {array.dtype}")
        if array.dtype != query.dtype:
            raise TypeError(f"{name} is {array.dtype} and query is {query.dtype}: cast one of them")
        if array.ndim < 3:
            raise ValueError(f"{name} must be [..., tokens, heads, depth], not {array.shape}")
        if array.shape[:-3] != query.shape[:-3]:
            raise ValueError(
                f"{name} of shape {array.shape} must have the batch axes of query, "
                f"{query.shape[:-3]}"
            )
        tokens = array.shape[-3]
        if not jax.export.is_symbolic_dim(tokens) and tokens > LONGEST_SEQUENCE:
            raise ValueError(f"{name} can have at most 2**30 - 1 tokens, not {tokens}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"key must have the depth of query, {query.shape[-1]}, not {key.shape[-1]}"
        )
    if value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            f"value must have the tokens and heads of key, {key.shape[-3:-1]}, "
            f"not {value.shape[-3:-1]}"
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(
            f"the {key.shape[-2]} heads of key must divide the {query.shape[-2]} heads of query"
        )


def _operands(given: Arrays, settings: Settings) -> Arrays:
    """Checks the options, and gives them the batch axes and dtypes that the kernel takes."""
    query = given["query"]
    *batch, queries, heads, depth = query.shape
    keys, wide = given["key"].shape[-3], arithmetic_dtype(query.dtype)
    operands = {name: given[name] for name in ("query", "key", "value")}

    def fitted(name: str, array: Array, meaning: str, *own: int) -> Array:
        shape = (*batch, *own)
        if arguments.joint_shape(shape, array.shape) != shape:
            raise ValueError(
                f"{name} of shape {array.shape} does not broadcast to {meaning}, {shape}"
            )
        return arguments.with_rank(array, len(shape))

    scale = given["scale"] if "scale" in given else _default_scale(depth, wide)
    if scale.size != 1:
        raise ValueError(f"scale must be a scalar, not of shape {scale.shape}")
    scale = arguments.as_weight("scale", scale, query.dtype).astype(wide)
    operands["scale"] = scale.reshape((1,) * (len(batch) + 2))
    if "sink" in given:
        sink = arguments.as_weight("sink", given["sink"], query.dtype).astype(wide)
        operands["sink"] = fitted("sink", sink, "the heads", heads)[..., None, :]
    for name in (name for name in _LIKE_SCORES if name in given):
        array = given[name]
        if name == "bias":
            array = arguments.as_weight(name, array, query.dtype)
            array = array if array.dtype == query.dtype else array.astype(wide)
        elif array.dtype != jnp.bool_:
            raise ValueError(f"{name} must be a boolean array, not {array.dtype}")
        operands[name] = fitted(name, array, "the scores", heads, queries, keys)
    for name in (name for name in _POSITIONS if name in given):
        array = arguments.as_integers(name, given[name])
        if array.dtype != jnp.int32:
            array = arguments.clamp_to_int32(array, lowest=-arguments.INDEX_LIMIT - 1)
        operands[name] = fitted(name, array, "the batch axes")

    if settings.right is None:
        operands.pop("query_offset", None)
    elif "query_offset" not in operands:
        is_causal = settings.left is None
        Masks((queries, keys), (1,), ()).check_without_offset(
            is_causal, None if is_causal else (0, 0)
        )
    return operands


def _default_scale(depth: Any, dtype: jnp.dtype) -> Array:
    if jax.export.is_symbolic_dim(depth):
        return jnp.asarray(depth).astype(dtype) ** -0.5
    return jnp.asarray(max(depth, 1) ** -0.5, dtype)


def _without_idle_fill(settings: Settings, operands: Arrays) -> Settings:
    has_masks = settings.right is not None or operands.keys() & {"where", "lengths"}
    if settings.fill is None or not has_masks:
        return settings._replace(fill=None, mask_is_added=False)
    with np.errstate(over="ignore"):
        fill = np.asarray(settings.fill).astype(operands["scale"].dtype)
    return settings._replace(fill=float(fill))


def _shard_by_heads(operands: Arrays) -> Arrays:
    """On an Explicit mesh, shards the batch axes and the heads alike, and gathers all else."""
    shardings = [jax.typeof(operands[name]).sharding for name in ("query", "key", "value")]
    mesh = shardings[0].mesh
    if not mesh.explicit_axes:
        return operands
    *sizes, _, heads, _ = operands["query"].shape
    joint: list[Any] = [None] * (len(sizes) + 1)
    for sharding in shardings:  # The earlier array wins.
        for axis, entry in enumerate((*sharding.spec[:-3], sharding.spec[-2])):
            taken = {name for earlier in joint for name in spec_names(earlier)}
            if joint[axis] is None and taken.isdisjoint(spec_names(entry)):
                joint[axis] = entry
    *batch, of_heads = joint
    head_shards = math.prod(mesh.shape[name] for name in spec_names(of_heads))

    def placed(array: Array, *own: Any) -> Array:
        leading = zip(batch, sizes, array.shape, strict=False)
        spec = jax.P(*(entry if size == full else None for entry, full, size in leading), *own)
        return with_sharding(array, jax.NamedSharding(mesh, spec))

    def local(name: str, array: Array) -> Array:
        if name in ("key", "value") and (key_heads := array.shape[-2]) % head_shards != 0:
            # Each device needs a copy of the key heads that its query heads read.
            copies = math.lcm(key_heads, head_shards) // key_heads
            whole = placed(array, None, None, None)
            array = jnp.concatenate([whole[..., None, :]] * copies, -2)
            array = array.reshape(*whole.shape[:-2], key_heads * copies, whole.shape[-1])
        if name in ("query", "key", "value"):
            return placed(array, None, of_heads, None)
        if name in _LIKE_SCORES:
            return placed(array, of_heads if array.shape[-3] == heads else None, None, None)
        if name in _POSITIONS:
            return placed(array)
        return placed(array, None, of_heads if array.shape[-1] == heads else None)

    return {name: local(name, array) for name, array in operands.items()}


def _with_tokens_split(result: Array, axis: int, entry: Any) -> Array:
    """Gives a result the sharding that the query's tokens had."""
    sharding = jax.typeof(result).sharding
    spec = list(sharding.spec)
    spec[axis] = entry
    return with_sharding(result, sharding.update(spec=jax.P(*spec)))
