"""sample and filter_logits as kernels: their jax.numpy definitions and custom calls.

The operands are `logits`, `temperature` and optionally `top_k`, `top_p`, `min_p` and `where`. All
have one rank. To draw there is also `random_bits`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_softmax._backends import choice, extension
from jax_softmax._backends.custom_call import custom_call
from jax_softmax._backends.mesh import Arrays, Placement, Types, vary_together, with_sharding
from jax_softmax._ops.operands import capped, finite_or_zero, only
from jax_softmax._primitive.kernel import Kernel

# In the handlers' order, with what turns each off.
_FILTERS = {"top_k": np.int32(0), "top_p": np.float32(1), "min_p": np.float32(0)}
_COLDEST, _HOTTEST = 2.0**-126, 2.0**126
_NEGLIGIBLE_LOG_WEIGHT = -800.0  # Its exponential is 0 in float64 too.
_LEAST_DRAWN = 2.0**-41  # The kernels round a smaller weight to 0.


class _MaskedLogits:
    """The logits with -inf where they are masked, and what follows from them without a draw."""

    def __init__(self, operands: Arrays, softcap: float) -> None:
        self._operands, self._softcap = operands, softcap
        temperature = operands["temperature"]
        logits = operands["logits"].astype(temperature.dtype)
        self.logits = only(operands.get("where"), logits, -jnp.inf)
        # Where no mesh is set, a select can take its sharding from the columns alone.
        columns = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        self.columns = with_sharding(columns, jax.typeof(logits).sharding)
        self.is_greedy = temperature < _COLDEST
        self.temperature = jnp.minimum(jnp.where(temperature >= _COLDEST, temperature, 1), _HOTTEST)
        self.peak = jax.lax.stop_gradient(self.logits).max(-1, keepdims=True, initial=-jnp.inf)
        self.can_draw = (self.peak > -jnp.inf) & ~jnp.isnan(self.logits).any(-1, keepdims=True)
        for name in ("temperature", "top_p", "min_p"):
            if name in operands:
                self.can_draw &= ~jnp.isnan(operands[name])

    def cap(self, logits: Array) -> Array:
        return capped(logits, self._softcap) if self._softcap else logits

    def first(self, condition: Array) -> Array:
        return _least(self.columns, condition, np.iinfo(np.int32).max)

    def log_weights(self, logits: Array, keep: Array) -> Array:
        """`z - max(z)`, or -inf. No infinity reaches a derivative."""
        values, peak = self.cap(jnp.where(keep, logits, 0)), self.cap(self.peak)
        gaps = jnp.where(peak == jnp.inf, jnp.where(values == peak, 0, -jnp.inf), values - peak)
        keep &= gaps / self.temperature > _NEGLIGIBLE_LOG_WEIGHT
        return jnp.where(keep, jnp.where(keep, gaps, 0) / self.temperature, -jnp.inf)

    def kept(self) -> Array:
        """Nothing in a row that cannot be drawn from."""
        logits, operands = jax.lax.stop_gradient((self.logits, self._operands))
        floor = jnp.full_like(self.peak, jnp.finfo(logits.dtype).min)
        ascending = jnp.sort(logits, stable=False)  # XLA drops it if no filter reads it.
        if "top_k" in operands:
            top_k, rank = operands["top_k"], self.columns[..., ::-1]
            floor = jnp.maximum(floor, _least(ascending, (rank < top_k) | (top_k <= 0), self.peak))
        if "top_p" in operands:
            # Summed from the least up, so that a top_p near 1 keeps its digits.
            tails = jnp.cumsum(jnp.exp(self.log_weights(ascending, ascending >= floor)), -1)
            total, top_p = tails.max(-1, keepdims=True, initial=0), operands["top_p"]
            cut = _least(ascending, tails > (1 - top_p) * total, self.peak)
            floor = jnp.where(top_p < 1, cut, floor)
        keep = logits >= floor
        if "min_p" in operands:
            min_p = operands["min_p"]
            is_likely = self.log_weights(logits, keep) >= jnp.log(jnp.maximum(min_p, 0))
            keep &= jnp.where(min_p >= 1, logits == self.peak, is_likely)
        return self.can_draw & jnp.where(
            self.is_greedy, self.columns == self.first(logits == self.peak), keep
        )


def _least(entries: Array, condition: Array, at_most: Any) -> Array:
    entries = jnp.where(condition, entries, at_most)
    top = jnp.inf if jnp.issubdtype(entries.dtype, jnp.floating) else at_most
    return jnp.minimum(entries.min(-1, keepdims=True, initial=top), at_most)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SamplingKernel(Kernel):
    softcap: float

    broadcast = frozenset({"temperature", *_FILTERS, "random_bits", "where"})

    @property
    def target(self) -> str:
        raise NotImplementedError

    def native(self, operands: Arrays, placement: Placement) -> Arrays:
        logits = operands["logits"]
        if logits.size == 0:
            return self.define(operands)
        batch, ones = logits.shape[:-1], (1,) * (logits.ndim - 1)
        given = {name: jnp.full((*ones, 1), off) for name, off in _FILTERS.items()} | operands

        def for_handler(name: str) -> Array:
            # XLA cuts all operands alike, so only a program for one device can share one.
            is_shared = given[name].shape[:-1] == ones and placement.auto_devices == 1
            size = logits.shape[-1] if name in ("logits", "where") else 1
            return jnp.broadcast_to(given[name], (*(ones if is_shared else batch), size))

        order = ("logits", "temperature", *_FILTERS, "random_bits", "where")
        arrays = vary_together({name: for_handler(name) for name in order if name in given})
        types = jax.eval_shape(self.define, operands)
        layout = tuple(range(logits.ndim))
        results = custom_call(
            self.target,
            list(arrays.values()),
            [types[name] for name in self.results],
            batch_rank=len(batch) if all(a.shape[:-1] == batch for a in arrays.values()) else 0,
            operand_layouts=[layout] * len(arrays),
            result_layouts=[layout] * len(types),
            softcap=np.float32(self.softcap),
        )
        return dict(zip(self.results, results, strict=True))

    def describe(self, types: Types, backend: str) -> tuple[str, str]:
        logits = types["logits"]
        if logits.size == 0:
            return "none", "The input is empty."
        if backend == "cpu":
            return "rows", "A thread takes each row, and passes over it a few times in its cache."
        plan = extension.native.plan_sample_cuda(
            math.prod(logits.shape[:-1]),
            logits.shape[-1],
            logits.dtype.name,
            device=None if choice.has_devices("cuda") else {},
        )
        return plan["schedule"], plan["reason"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FilterKernel(_SamplingKernel):
    @property
    def target(self) -> str:
        return "jax_softmax_filter_logits_v1"

    @property
    def results(self) -> tuple[str, ...]:
        return ("filtered",)

    def pinned(self, results: Arrays) -> Arrays:
        """Derivatives use the kernel's kept set, and so need no sort."""
        return {"kept": results["filtered"] > -jnp.inf}

    def define(self, operands: Arrays) -> Arrays:
        rows = _MaskedLogits(operands, self.softcap)
        keep = operands["kept"] if "kept" in operands else rows.kept()
        values = rows.cap(jnp.where(keep & ~rows.is_greedy, rows.logits, 0))
        scaled = jnp.where(jnp.isinf(values), values, finite_or_zero(values) / rows.temperature)
        dropped = jnp.where(rows.can_draw | (rows.logits == -jnp.inf), -jnp.inf, jnp.nan)
        return {"filtered": jnp.where(keep, scaled, dropped.astype(scaled.dtype))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleKernel(_SamplingKernel):
    @property
    def target(self) -> str:
        return "jax_softmax_sample_v1"

    @property
    def results(self) -> tuple[str, ...]:
        return ("token", "log_prob")

    def pinned(self, results: Arrays) -> Arrays:
        return {"token": results["token"]}

    def define(self, operands: Arrays) -> Arrays:
        rows = _MaskedLogits(operands, self.softcap)
        is_drawn = operands.get("token") == rows.columns if "token" in operands else False
        log_weights = rows.log_weights(rows.logits, rows.kept() | is_drawn)
        weights = jnp.exp(log_weights)
        token = operands["token"] if "token" in operands else _draw(rows, weights, operands)
        chosen = jnp.where(rows.columns == token, log_weights, 0).sum(-1, keepdims=True)
        total = jnp.where(rows.can_draw, weights.sum(-1, keepdims=True), 1)
        log_prob = jnp.where(rows.is_greedy, 0, chosen - jnp.log(total))
        return {"token": token, "log_prob": jnp.where(rows.can_draw, log_prob, jnp.nan)}


def _draw(rows: _MaskedLogits, weights: Array, operands: Arrays) -> Array:
    """The first token at which the running weight passes the row's random share of the total."""
    bits = jax.lax.bitcast_convert_type(operands["random_bits"], jnp.uint32)
    share = (bits.astype(weights.dtype) + 0.5) * 2.0**-32
    share = jnp.minimum(share, 1 - jnp.finfo(weights.dtype).epsneg)  # The last bits round to 1.
    # A parallel sum's rounding can lift the running weight at any token, however unlikely.
    running = jnp.where(weights >= _LEAST_DRAWN, jnp.cumsum(weights, -1), 0)
    total = running.max(-1, keepdims=True, initial=0)
    return jnp.where(total > 0, rows.first(running > share * total), -1)
