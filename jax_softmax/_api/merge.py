"""splitk_reduce and merge_attention."""

from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_softmax._api import typed
from jax_softmax._api.arguments import as_array, check_dtype
from jax_softmax._backends.choice import arithmetic_dtype, requested_backend
from jax_softmax._backends.mesh import Arrays
from jax_softmax._ops.merge import MergeKernel
from jax_softmax._primitive.differentiation import differentiable


@overload
def splitk_reduce(
    partials: ArrayLike,
    exp_sum: ArrayLike,
    qk_max: ArrayLike,
    *,
    use_exp2: bool = ...,
    normalized: bool = ...,
    dtype: DTypeLike | None = ...,
    return_lse: Literal[False] = ...,
    backend: str | None = ...,
) -> jax.Array: ...


@overload
def splitk_reduce(
    partials: ArrayLike,
    exp_sum: ArrayLike,
    qk_max: ArrayLike,
    *,
    use_exp2: bool = ...,
    normalized: bool = ...,
    dtype: DTypeLike | None = ...,
    return_lse: Literal[True],
    backend: str | None = ...,
) -> tuple[jax.Array, jax.Array]: ...


def splitk_reduce(
    partials: ArrayLike,
    exp_sum: ArrayLike,
    qk_max: ArrayLike,
    *,
    use_exp2: bool = False,
    normalized: bool = True,
    dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Merges the attention outputs of partitions of the keys, given their softmax statistics.

    The result is `sum(w * partials) / sum(w)`, with `w = exp_sum * exp(qk_max - max(qk_max))`.
    A partition with `exp_sum == 0` or `qk_max == -inf` is left out, whatever else it holds.
    With none left, the output is 0 and the log-sum-exp is -inf.

    Args:
      partials: `[partitions, ..., depth]`.
      exp_sum: `[partitions, ...]`, each partition's sum of `exp(score - qk_max)`.
      qk_max: `[partitions, ...]`, each partition's largest score.
      use_exp2: `qk_max` and the returned log-sum-exp are in log2 units.
      normalized: Each partial is already divided by its own `exp_sum`.
      dtype: The output's. The default is that of `partials`.
      return_lse: Returns the output and its float32 log-sum-exp.
      backend: "auto", "cuda", "cpu" or "xla". None reads JAX_SOFTMAX_BACKEND.
    """
    static = _static("splitk_reduce", use_exp2, normalized, dtype, backend)
    arrays = (
        as_array("partials", partials),
        as_array("qk_max", qk_max),
        as_array("exp_sum", exp_sum),
    )
    output, lse = _merge(static, *arrays)
    return (output, lse) if return_lse else output


def merge_attention(
    outputs: ArrayLike,
    lse: ArrayLike,
    *,
    use_exp2: bool = False,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`splitk_reduce` for outputs that come with a log-sum-exp. Returns the same pair, merged.

    `outputs` is `[partitions, ..., depth]` and `lse` is `[partitions, ...]`. A partition whose
    `lse` is either infinity is left out, whatever its output holds.
    """
    static = _static("merge_attention", use_exp2, True, dtype, backend)
    return _merge(static, as_array("outputs", outputs), as_array("lse", lse))


class _Static(NamedTuple):
    use_exp2: bool
    normalized: bool
    dtype: jnp.dtype | None
    backend: str


def _static(
    function: str, use_exp2: bool, normalized: bool, dtype: DTypeLike | None, backend: str | None
) -> _Static:
    backend = requested_backend(backend, function, has_ascend_kernel=False)
    return _Static(bool(use_exp2), bool(normalized), check_dtype(dtype), backend)


@typed.jit
def _merge(
    static: _Static, partials: Any, qk_max: Any, exp_sum: Any = None
) -> tuple[jax.Array, jax.Array]:
    partials = jnp.asarray(partials)
    statistics = {"qk_max": jnp.asarray(qk_max)}
    if exp_sum is None:
        _check("outputs", partials, lse=statistics["qk_max"])
    else:
        statistics["exp_sum"] = jnp.asarray(exp_sum)
        _check("partials", partials, **statistics)

    dtype = partials.dtype if static.dtype is None else static.dtype
    wide = arithmetic_dtype(dtype, partials.dtype, *(x.dtype for x in statistics.values()))
    operands = {"partials": partials} | {name: x.astype(wide) for name, x in statistics.items()}
    kernel = MergeKernel(**static._replace(dtype=dtype)._asdict())
    results = differentiable(kernel, _shard_by_rows(operands))
    return results["output"], results["lse"]


def _check(partials_name: str, partials: jax.Array, **statistics: jax.Array) -> None:
    for name, array in {partials_name: partials, **statistics}.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must be real floating-point numbers, not {array.dtype}")
    shape = partials.shape
    if len(shape) < 2:
        raise ValueError(f"{partials_name} must be [partitions, ..., depth], not of shape {shape}")
    if shape[0] == 0:
        raise ValueError(f"{partials_name} must have at least one partition, not shape {shape}")
    for name, array in statistics.items():
        if array.shape != shape[:-1]:
            raise ValueError(
                f"{name} must have shape {shape[:-1]}, that of {partials_name} without the depth, "
                f"not {array.shape}"
            )


def _shard_by_rows(operands: Arrays) -> Arrays:
    """On an Explicit mesh, shards the middle axes alike and gathers those the kernels sum over."""
    shardings = (jax.typeof(array).sharding for array in operands.values())
    first = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if first is None:
        return operands
    rows = first.spec[1 : operands["qk_max"].ndim]
    return jax.reshard(operands, first.update(spec=jax.P(None, *rows)))
