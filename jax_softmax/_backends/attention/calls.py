"""Turns attention and its gradient into the custom calls of docs/custom-calls.md."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_softmax._backends.attention import plan
from jax_softmax._backends.attention.settings import RESIDUALS, Settings
from jax_softmax._backends.custom_call import MovedAxis, custom_call
from jax_softmax._backends.mesh import Arrays, Placement, spec_names

_WORD_BITS = 32
_MARKED_TILE = 64  # A mark says whether a square of this side is empty, full or mixed.
_SCRATCH_ROWS = 128  # The gradient's scratch is padded to whole tiles of queries.


class _Typed(NamedTuple):
    """A result, in the handler's order of axes."""

    shape: tuple[int, ...]
    dtype: Any = jnp.float32
    is_by_token: bool = True  # In memory its tokens come before its key heads.


def forward(
    settings: Settings, operands: Arrays, wanted: tuple[str, ...], placement: Placement
) -> Arrays:
    call, saves_residuals = _Call(settings, operands, placement), "max" in wanted
    schedule, pieces = plan.forward(settings, call.sizes, placement.auto_devices, saves_residuals)
    value, rows = operands["value"], (*call.leading, call.sizes.queries, call.sizes.group)
    like_output = _Typed((*rows, value.shape[-1]), value.dtype)
    types = {
        n: like_output if n in ("output", "remainder") else _Typed(rows) for n in (*wanted, "lse")
    }
    if pieces > 1:  # Each has an output, a maximum and a sum for each row.
        words = math.prod(rows[-2:]) * (value.shape[-1] + 2)
        types["scratch"] = _Typed((*call.leading, pieces, words), is_by_token=False)
    # In training the masks are packed as for the gradient, so that XLA makes one call of the two.
    results = call.run(
        "jax_softmax_attention_v1", {}, types, transposes_masks=saves_residuals, schedule=schedule
    )
    return {name: call.merge_heads(results[name]) for name in wanted}


def backward(
    settings: Settings, operands: Arrays, wanted: tuple[str, ...], placement: Placement
) -> Arrays:
    call = _Call(settings, operands, placement)
    given = ("output", *RESIDUALS, "d_output", "d_lse")
    residuals = {name: operands[name] for name in given if name in operands}
    results = call.run(
        "jax_softmax_attention_grad_v1",
        residuals,
        _gradient_types(call, wanted),
        transposes_masks=True,
        schedule="tiles",
    )

    def gradient(name: str) -> Array:
        if name == "sink":
            sink = operands["sink"]
            share = jnp.where(sink == -jnp.inf, 0, jnp.exp(sink - operands["lse"]))
            return -share * call.merge_heads(results["delta"])
        if name == "bias":
            return _summed_like_bias(results["d_bias"], call)
        if name in ("key", "value"):
            return results[f"d_{name}"].sum(-2).astype(operands[name].dtype)
        return call.merge_heads(results[f"d_{name}"])

    return {f"d_{name}": gradient(name) for name in wanted}


class _Call:
    """The handlers see each array with the key heads as its last batch axis, for XLA to cut."""

    def __init__(self, settings: Settings, operands: Arrays, placement: Placement) -> None:
        self.settings, self.operands, self.placement = settings, operands, placement
        self.sizes = plan.Sizes.of(operands)
        self.rank = operands["query"].ndim - 3
        self.leading = (*operands["query"].shape[: self.rank], self.sizes.key_heads)
        self.can_shard = placement.auto_devices > 1

    def split_heads(self, array: Array, axis: int) -> Array:
        heads, key_heads = array.shape[axis], self.sizes.key_heads
        split = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
        return array.reshape(*array.shape[:axis], *split, *array.shape[axis + 1 :])

    def merge_heads(self, array: Array) -> Array:
        shape, axis = array.shape, self.rank + 1
        return array.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])

    def with_copies(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """XLA cuts a broadcast axis as it cuts the query's, so each shard needs its own copy."""
        pairs = zip(shape, self.leading, strict=False)
        devices = self.placement.auto_devices
        copies = (own if own == full else jax.core.min_dim(full, devices) for own, full in pairs)
        return (*copies, *shape[len(self.leading) :])

    def run(
        self,
        target: str,
        residuals: Arrays,
        types: dict[str, _Typed],
        *,
        transposes_masks: bool,
        schedule: str,
    ) -> Arrays:
        """Results by token come back as `[..., tokens, key heads, group, ...]`."""
        settings, rank = self.settings, self.rank
        key_heads = MovedAxis(in_memory=rank + 1, in_shape=rank, transposes=self.can_shard)
        inputs = {name: self.operands[name] for name in ("query", "key", "value")} | residuals
        by_token = {
            n: key_heads.to_handler(self.split_heads(a, rank + 1)) for n, a in inputs.items()
        }
        options = {
            name: jnp.broadcast_to(array, self.with_copies(array.shape))
            for name, array in self._options(transposes_masks).items()
        }
        arrays = by_token | options

        def layout(is_by_token: bool, rank: int) -> tuple[int, ...]:
            return key_heads.layout(rank) if is_by_token else tuple(range(rank))

        results = custom_call(
            target,
            list(arrays.values()),
            [jax.ShapeDtypeStruct(typed.shape, typed.dtype) for typed in types.values()],
            batch_rank=rank + 1 if self.can_shard else 0,
            operand_layouts=[layout(name in by_token, a.ndim) for name, a in arrays.items()],
            result_layouts=[layout(t.is_by_token, len(t.shape)) for t in types.values()],
            operands=f"{','.join(arrays)}->{','.join(types)}",
            schedule=schedule,
            portable=settings.forced.portable,
            softcap=np.float32(settings.softcap),
            left=np.int64(-1 if settings.left is None else settings.left),
            right=np.int64(-1 if settings.right is None else settings.right),
            fill=np.float32(np.inf if settings.fill is None else settings.fill),
            mask_is_added=settings.mask_is_added,
        )
        return {
            name: key_heads.from_handler(result) if typed.is_by_token else result
            for (name, typed), result in zip(types.items(), results, strict=True)
        }

    def _options(self, transposes_masks: bool) -> Arrays:
        operands, options = self.operands, {"scale": self.operands["scale"][..., 0]}
        options |= {n: operands[n][..., None] for n in ("query_offset", "lengths") if n in operands}
        if "sink" in operands:
            options["sink"] = self.split_heads(operands["sink"][..., 0, :], self.rank)
        if "bias" in operands:
            options["bias"] = self.split_heads(operands["bias"], self.rank)
        for name in (name for name in ("where", "dropout_mask") if name in operands):
            packed = self._packed(self.split_heads(operands[name], self.rank), transposes_masks)
            if name == "dropout_mask":
                del packed["marks"]
            options |= {f"{name}_{part}": array for part, array in packed.items()}
        return options

    def _packed(self, mask: Array, transposes: bool) -> Arrays:
        """A call of its own, so that layers which share a mask share this too."""
        *heads, queries, keys = mask.shape
        shapes = {
            "marks": (-(-queries // _MARKED_TILE), -(-keys // _MARKED_TILE)),
            "bits": (-(-keys // _WORD_BITS), queries),
        }
        if transposes:
            shapes["transposed"] = (-(-queries // _WORD_BITS), keys)
        layout = tuple(range(mask.ndim))
        results = custom_call(
            "jax_softmax_pack_mask_v1",
            [mask],
            [jax.ShapeDtypeStruct((*heads, *shape), jnp.int32) for shape in shapes.values()],
            batch_rank=len(heads) if self.can_shard else 0,
            operand_layouts=[layout],
            result_layouts=[layout] * len(shapes),
        )
        return dict(zip(shapes, results, strict=True))


def _gradient_types(call: _Call, wanted: tuple[str, ...]) -> dict[str, _Typed]:
    sizes, operands, leading = call.sizes, call.operands, call.leading
    query, rows = operands["query"], (*leading, sizes.queries, sizes.group)
    padded = -(-sizes.queries // _SCRATCH_ROWS) * _SCRATCH_ROWS
    types = {
        "d_query": _Typed((*rows, query.shape[-1]), query.dtype),
        "scratch": _Typed((*leading, sizes.group, 4, padded), is_by_token=False),
    }
    if "key" in wanted or "value" in wanted:
        pieces = plan.group_pieces(call.settings, sizes, call.placement.auto_devices)
        for name in ("key", "value"):
            shape = (*leading, sizes.keys, pieces, operands[name].shape[-1])
            types[f"d_{name}"] = _Typed(shape, query.dtype if pieces == 1 else jnp.float32)
    if "scale" in wanted:
        types["d_scale"] = _Typed(rows)
    if "sink" in wanted:
        types["delta"] = _Typed(rows)
    if "bias" in wanted:
        bias = call.split_heads(operands["bias"], call.rank)
        heads = plan.bias_gradient_heads(bias.shape, (*leading, sizes.group))
        sides = zip(bias.shape[-2:], (sizes.queries, sizes.keys), plan.BIAS_TILE, strict=True)
        shape = call.with_copies((*heads, *(own if own == full else n for own, full, n in sides)))
        is_final = shape == bias.shape
        types["d_bias"] = _Typed(shape, bias.dtype if is_final else jnp.float32, is_by_token=False)
    return types


def _summed_like_bias(terms: Array, call: _Call) -> Array:
    bias, specs = call.operands["bias"], call.placement.specs
    split = call.split_heads(bias, call.rank).shape
    axes = tuple(axis for axis, size in enumerate(split) if size != terms.shape[axis])
    terms = terms.sum(axes, keepdims=True)
    if specs:  # On an Explicit mesh, other devices hold more terms.
        own, all_ = (
            {n for entry in specs[of] for n in spec_names(entry)} for of in ("bias", "query")
        )
        terms = jax.lax.psum(terms, tuple(sorted(all_ - own, key=str)))
    return terms.reshape(bias.shape).astype(bias.dtype)
