"""sample and filter_logits."""

import functools
import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_softmax._api import arguments
from jax_softmax._backends.choice import arithmetic_dtype, requested_backend
from jax_softmax._backends.mesh import Arrays, shard_together, with_sharding
from jax_softmax._ops.sample import FilterKernel, SampleKernel

_RANGES = {
    "temperature": (lambda value: 0 <= value < math.inf, "0 or more, and finite"),
    "top_p": (lambda value: value > 0, "above 0"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
}
# A mass or a ratio within rounding of its threshold has reached it, on every backend, because each
# threshold is lowered by this share. The error of a mass near 1 is that of the small rest.
_ROUNDING = {
    "top_p": lambda top_p: jnp.finfo(top_p.dtype).epsneg * (1 + 64 * (1 - jnp.maximum(top_p, 0))),
    "min_p": lambda min_p: jnp.finfo(min_p.dtype).epsneg * 32,
}


@overload
def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = ...,
    top_k: ArrayLike | None = ...,
    top_p: ArrayLike | None = ...,
    min_p: ArrayLike | None = ...,
    where: ArrayLike | None = ...,
    softcap: float | None = ...,
    return_log_prob: Literal[False] = ...,
    backend: str | None = ...,
) -> jax.Array: ...


@overload
def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = ...,
    top_k: ArrayLike | None = ...,
    top_p: ArrayLike | None = ...,
    min_p: ArrayLike | None = ...,
    where: ArrayLike | None = ...,
    softcap: float | None = ...,
    return_log_prob: Literal[True],
    backend: str | None = ...,
) -> tuple[jax.Array, jax.Array]: ...


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    return_log_prob: bool = False,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Draws an int32 token for each row from `softmax(filter_logits(logits, ...))`.

    A row with nothing to draw, or with a NaN that is not masked, gives token -1.

    Args:
      key: One JAX key, or one for each row. With one for each, a row's token depends on neither
        its place nor the other rows.
      logits: `[..., vocabulary]`. The options up to `softcap` are those of `filter_logits`.
      return_log_prob: Returns the tokens and their float32 log-probabilities under the filtered
        distribution, which are NaN for token -1.
      backend: "auto", "cuda", "cpu" or "xla". None reads JAX_SOFTMAX_BACKEND.
    """
    kernel = SampleKernel(
        backend=requested_backend(backend, "sample", has_ascend_kernel=False),
        softcap=arguments.check_softcap(softcap),
    )
    given = _checked(logits, where, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    tokens, log_probs = _sample(kernel, arguments.as_array("key", key), **given)
    return (tokens, log_probs) if return_log_prob else tokens


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`softcap * tanh(logits / softcap) / temperature` in float32, with -inf outside the kept set.

    The filters apply in the order below, each to the distribution that the one before left. Each
    keeps everything tied with the last entry that it keeps. They and the temperature are scalars
    or one for each row, with or without a last axis of size 1, and may be traced.

    Args:
      logits: `[..., vocabulary]`.
      temperature: At 0, only the first largest entry is kept, and its result is 0.
      top_k: Keeps the entries at least as large as the k-th largest. Off at 0 or less.
      top_p: Keeps an entry if the strictly larger ones hold a mass under this. Off at 1 or more.
      min_p: Keeps the entries with at least this share of the largest probability. Off at 0.
      where: Booleans that broadcast against `logits`. False drops an entry before the filters.
      softcap: A positive number known at trace time.
      backend: "auto", "cuda", "cpu" or "xla". None reads JAX_SOFTMAX_BACKEND.
    """
    kernel = FilterKernel(
        backend=requested_backend(backend, "filter_logits", has_ascend_kernel=False),
        softcap=arguments.check_softcap(softcap),
    )
    given = _checked(logits, where, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    return _filter_logits(kernel, **given)


def _checked(logits: Any, where: Any, **settings: Any) -> dict[str, Any]:
    given = {
        "logits": arguments.as_array("logits", logits),
        "where": arguments.optional_array("where", where),
    }
    for name, value in settings.items():
        if value is None and name != "temperature":
            continue
        if name == "top_k":
            given[name] = arguments.as_indices(name, value)
            continue
        given[name] = arguments.as_array(name, value)
        if isinstance(value, int | float | np.integer | np.floating):
            is_in_range, expected = _RANGES[name]
            if not is_in_range(value):
                raise ValueError(f"{name} must be {expected}, not {value!r}")
            given[name] = float(value)
    return given


@functools.partial(jax.jit, static_argnums=0)
def _sample(kernel: SampleKernel, key: Any, **given: Any) -> tuple[jax.Array, jax.Array]:
    operands = _operands(**given)
    operands["random_bits"] = _random_bits(key, operands["logits"].shape[:-1])[..., None]
    results = kernel(_with_whole_rows(operands))
    return results["token"].squeeze(-1), results["log_prob"].squeeze(-1)


@functools.partial(jax.jit, static_argnums=0)
def _filter_logits(kernel: FilterKernel, **given: Any) -> jax.Array:
    operands = shard_together(_operands(**given))
    filtered = kernel(_with_whole_rows(operands))["filtered"]
    return with_sharding(filtered, jax.typeof(operands["logits"]).sharding)


def _operands(logits: Any, where: Any, **settings: Any) -> Arrays:
    if jax.dtypes.issubdtype(jnp.asarray(logits).dtype, jax.dtypes.prng_key):
        raise TypeError("logits must hold numbers, not keys. The key is sample's first argument.")
    if jnp.ndim(logits) == 0:
        raise ValueError("logits must be [..., vocabulary], not a scalar")
    logits, options = arguments.row_options(logits, where)
    arguments.check_indexable("a token", logits.shape[-1])
    operands = {"logits": _real("logits", logits)}
    if options.where is not None:
        operands["where"] = options.where
    for name, value in settings.items():
        if name == "top_k":
            value = arguments.as_integers(name, value)
            value = value if value.dtype == jnp.int32 else arguments.clamp_to_int32(value)
        else:
            value = _real(name, value).astype(arithmetic_dtype(logits.dtype))
        if name in _ROUNDING:
            value = jnp.where(value < 1, value * (1 - _ROUNDING[name](value)), value)
        operands[name] = arguments.row_setting(name, value, logits.shape, (logits.ndim - 1,))
    return operands


def _real(name: str, array: Any) -> jax.Array:
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, not {jnp.result_type(array)}")
    return jnp.asarray(array)


def _with_whole_rows(operands: Arrays) -> Arrays:
    """On an Explicit mesh, shards the batch axes alike and gathers the vocabulary."""

    def gathered(array: jax.Array) -> jax.Array:
        sharding = jax.typeof(array).sharding
        return with_sharding(array, sharding.update(spec=jax.P(*sharding.spec[:-1], None)))

    return shard_together({name: gathered(array) for name, array in operands.items()})


def _random_bits(key: Any, rows: tuple[int, ...]) -> jax.Array:
    """32 for each row, as int32."""
    key = jnp.asarray(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.dtype != jnp.uint32 or key.ndim == 0:
            raise TypeError(
                f"key must come from jax.random.key or jax.random.PRNGKey, and is {key.dtype} of "
                f"shape {key.shape}"
            )
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), rows):
        raise ValueError(f"key must be one key or one a row, of shape {rows}, not {key.shape}")
    if "rbg" in str(jax.random.key_impl(key)):
        # Under vmap these generators read only the first key.
        words = jax.random.key_data(key)
        key = jax.random.wrap_key_data(words[..., :2] + 3 * words[..., 2:], impl="threefry2x32")

    draw = functools.partial(jax.random.bits, shape=() if key.ndim else rows, dtype=jnp.uint32)
    for _ in range(key.ndim):
        draw = jax.vmap(draw)  # type: ignore[assignment]
    return jax.lax.bitcast_convert_type(draw(key), jnp.int32)
