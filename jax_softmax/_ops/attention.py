"""Attention and its gradient as kernels. Their definition is XLA's products around our softmax.

`_backends/attention/settings.py` lists the operands.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._backends.attention import calls, plan
from jax_softmax._backends.attention.settings import LONGEST_SEQUENCE, RESIDUALS, Settings
from jax_softmax._backends.call import Options, Setting
from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._backends.mesh import Arrays, Placement, Types, shard_together, with_sharding
from jax_softmax._ops.operands import only
from jax_softmax._ops.softmax import Softmax, SoftmaxFunction
from jax_softmax._ops.weights import or_one
from jax_softmax._primitive.kernel import Kernel

_OPTIONS = frozenset({"scale", "sink", "bias", "where", "dropout_mask", "query_offset", "lengths"})
_SUMMED_BY_CALLER = ("scale", "sink")  # Their gradients have a term for each query and head.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnCuda(Kernel):
    """A kernel that only CUDA has, and only for some operands."""

    def composition(self, types: Types, platform: str) -> Callable[[Arrays], Arrays] | None:
        return self.define if plan.obstacle(types, platform) else None

    def ascend(self, operands: Arrays) -> Arrays:
        return self.define(operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionKernel(_OnCuda):
    settings: Settings
    returns_lse: bool
    saves_residuals: bool = False

    broadcast = _OPTIONS

    @property
    def results(self) -> tuple[str, ...]:
        if self.saves_residuals:
            return ("output", "lse", *RESIDUALS)
        return self.outputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output", "lse") if self.returns_lse else ("output",)

    def plain_types(self, types: Types) -> Types:
        query = types["query"]
        output = query.update(shape=(*query.shape[:-1], types["value"].shape[-1]))
        rows = dict.fromkeys(("lse", "max", "log_sum"), _row_type(query))
        return rows | dict.fromkeys(("output", "remainder"), output)

    def define(self, operands: Arrays) -> Arrays:
        query, key, value = _readable_inputs(operands, self.settings)
        *batch, queries, heads, depth = query.shape
        key_heads, wide = key.shape[-2], arithmetic_dtype(query.dtype)
        grouped = query.reshape(*batch, queries, key_heads, heads // key_heads, depth)
        scores = jnp.einsum("...tkgd,...skd->...kgts", grouped, key, preferred_element_type=wide)

        setting = Setting(
            backend=self.backend,
            axes=(scores.ndim - 1,),
            dtypes=(query.dtype,),
            softcap=self.settings.softcap,
        )
        arrays = _softmax_operands(scores, operands, self.settings, setting)
        weights = SoftmaxFunction.of(setting, arrays)()
        if "dropout_mask" in operands:
            weights = only(_by_group(operands["dropout_mask"], key_heads), weights)
        output = jnp.einsum("...kgts,...skd->...tkgd", weights, value, preferred_element_type=wide)
        results = {"output": output.astype(query.dtype).reshape(*query.shape[:-1], value.shape[-1])}
        if "lse" in self.results:
            row = Softmax.of(setting, arrays).sunk
            lse = jnp.where(row.exp_sum == 0, -jnp.inf, row.max + jnp.log(or_one(row.exp_sum)))
            results["lse"] = jnp.moveaxis(lse[..., 0], -1, -3).reshape(query.shape[:-1])
        if self.saves_residuals:
            results |= dict.fromkeys(("max", "log_sum"), _zeros_like(results["lse"]))
            results["remainder"] = _zeros_like(results["output"])
        return results

    def native(self, operands: Arrays, placement: Placement) -> Arrays:
        return calls.forward(self.settings, operands, self.results, placement)

    def describe(self, types: Types, backend: str) -> tuple[str, str]:
        if self.is_empty(types):
            return "none", "An input is empty."
        if obstacle := plan.obstacle(types, backend):
            return "stored_scores", f"{obstacle} XLA's products run around our softmax."
        return plan.describe(self.settings, types)

    def without(self, unused: frozenset[str]) -> Self:
        needs_lse = "lse" in self.results and "lse" not in unused
        if self.saves_residuals and not unused.issuperset(RESIDUALS):
            return self
        return dataclasses.replace(self, returns_lse=needs_lse, saves_residuals=False)

    # With these two it is also an `Op`.

    def forward(self, inputs: Arrays, wanted: tuple[str, ...]) -> tuple[Arrays, Arrays]:
        found = dataclasses.replace(self, saves_residuals=bool(wanted))(inputs)
        return {name: found[name] for name in self.outputs}, inputs | found

    def pullback(self, residuals: Arrays, cotangents: Arrays, wanted: tuple[str, ...]) -> Arrays:
        kernel = _AttentionGradKernel(backend=self.backend, attention=self, wanted=wanted)
        found = kernel(residuals | {f"d_{name}": cotangents[name] for name in self.outputs})
        return {name: found[f"d_{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AttentionGradKernel(_OnCuda):
    attention: AttentionKernel
    wanted: tuple[str, ...]

    linear = frozenset({"d_output", "d_lse"})

    @property
    def broadcast(self) -> frozenset[str]:  # type: ignore[override]
        # Under vmap each example has a gradient of its own, and the bias's is summed inside.
        return _OPTIONS - {"bias"} if "bias" in self.wanted else _OPTIONS

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(f"d_{name}" for name in self.wanted)

    def plain_types(self, types: Types) -> Types:
        return {
            f"d_{name}": types["lse" if name in _SUMMED_BY_CALLER else name] for name in self.wanted
        }

    def define(self, operands: Arrays) -> Arrays:
        """Starts again from the inputs, so that its own derivatives need none of the residuals."""
        each_row = _zeros_like(operands["lse"])
        moving = {
            name: operands[name] + each_row if name in _SUMMED_BY_CALLER else operands[name]
            for name in self.wanted
        }
        _, pullback = jax.vjp(lambda arrays: self.attention.define(operands | arrays), moving)
        (gradients,) = pullback({n: operands[f"d_{n}"] for n in self.attention.outputs})
        return {f"d_{n}": _sharded_like(moving[n], gradient) for n, gradient in gradients.items()}

    def native(self, operands: Arrays, placement: Placement) -> Arrays:
        return calls.backward(self.attention.settings, operands, self.wanted, placement)

    def without(self, unused: frozenset[str]) -> Self:
        wanted = tuple(name for name in self.wanted if f"d_{name}" not in unused)
        return dataclasses.replace(self, wanted=wanted)


def _row_type(query: jax.core.ShapedArray) -> jax.core.ShapedArray:
    return query.update(shape=query.shape[:-1], dtype=arithmetic_dtype(query.dtype))


def _sharded_like(model: Array, array: Array) -> Array:
    """Where no mesh is set, JAX leaves the sharding out of some results' types."""
    return with_sharding(array, jax.typeof(model).sharding)


def _zeros_like(array: Array) -> Array:
    return _sharded_like(array, jnp.zeros_like(array))


def _readable_inputs(operands: Arrays, settings: Settings) -> tuple[Array, Array, Array]:
    """What lies past a length has weight 0, and 0 times NaN must not reach a result."""
    query, key, value = operands["query"], operands["key"], operands["value"]
    if "lengths" not in operands:
        return query, key, value
    is_filled = (
        jnp.arange(key.shape[-3])[:, None, None] < operands["lengths"][..., None, None, None]
    )
    if settings.fill is None or not math.isfinite(settings.fill):
        return query, only(is_filled, key), only(is_filled, value)
    # A query that keeps no key takes the mean of all the values.
    key, value = (only(is_filled | jnp.isfinite(array), array) for array in (key, value))
    return query, key if settings.mask_is_added else only(is_filled, key), value


def _softmax_operands(
    scores: Array, operands: Arrays, settings: Settings, setting: Setting
) -> Arrays:
    """For scores of shape `[..., K, H // K, T, S]`."""
    key_heads, queries = scores.shape[-4], scores.shape[-2]
    arrays = {"logits": scores}
    for name in ("scale", "sink"):
        if name in operands:
            arrays[name] = _by_group(operands[name].swapaxes(-1, -2)[..., None], key_heads)
    arrays |= {n: _by_group(operands[n], key_heads) for n in ("bias", "where") if n in operands}

    def per_sequence(array: Array) -> Array:
        return array[..., None, None, None, None]

    offset = operands.get("query_offset", jnp.zeros((1,) * (scores.ndim - 4), jnp.int32))
    rows = jnp.arange(queries, dtype=jnp.int32)[:, None]
    ends = [per_sequence(operands["lengths"])] if "lengths" in operands else []
    if settings.left is not None:
        arrays["starts"] = per_sequence(_clamped_sum(offset, -settings.left)) + rows
    if settings.right is not None:
        ends.append(per_sequence(_clamped_sum(offset, settings.right + 1)) + rows)
    if ends:
        arrays["lengths"] = jnp.minimum(ends[0], ends[-1])
    arrays = shard_together(arrays)
    if settings.fill is None:
        return arrays

    fill = jnp.full((1,) * scores.ndim, settings.fill, scores.dtype)
    if not settings.mask_is_added:
        return shard_together(arrays | {"fill": fill})
    bias = only(Softmax.of(setting, arrays).keep, jnp.zeros_like(fill), fill)
    if "bias" in arrays:
        bias += arrays["bias"]
    unmasked = {name: arrays[name] for name in arrays.keys() - Options._fields}
    return shard_together({"logits": scores, "scale": arrays["scale"], "bias": bias} | unmasked)


def _by_group(array: Array, key_heads: int) -> Array:
    """From `[..., H, T, S]` to `[..., K, H // K, T, S]`, where `H` may be 1."""
    *batch, heads, queries, keys = array.shape
    split = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
    return array.reshape(*batch, *split, queries, keys)


def _clamped_sum(offset: Array, step: int) -> Array:
    """`offset + step`, but no further from 0 than any key can be from any query."""
    limits, bound = jnp.iinfo(jnp.int32), LONGEST_SEQUENCE
    return jnp.clip(offset, max(-bound - step, limits.min), min(bound - step, limits.max)) + step
