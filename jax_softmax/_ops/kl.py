"""The KL divergence of two rows: `rate * cross / exp_sum - log(exp_sum / other_exp_sum)`."""

import dataclasses
from functools import cached_property
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_softmax._backends.call import Declaration, Shift
from jax_softmax._backends.mesh import Arrays
from jax_softmax._ops.function import RowFunction
from jax_softmax._ops.kl_grad import KlGrad, TwoRows
from jax_softmax._ops.op import scaled
from jax_softmax._ops.operands import only, times
from jax_softmax._ops.weights import SUM_SCALE, at_least_zero, or_one
from jax_softmax._primitive.multiplication import weighed


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Kl(TwoRows):
    declaration = Declaration(
        "kl",
        inputs=("logits", "other_logits"),
        row_operands=("rate",),
        summary=("max", "other_max", "exp_sum", "other_exp_sum", "scaled_cross", "uncovered"),
    )
    weighted_fields = ("exp_sum", "uncovered")

    @cached_property
    def other_exp_sum(self) -> Array:
        return self.sum(self.other_weights)

    @cached_property
    def scaled_cross(self) -> Array:
        """`cross` weighs the gaps between the shifted logits, which are small for close rows."""
        return self.sum(self.weights * (self.gap * SUM_SCALE))

    @cached_property
    def uncovered(self) -> Array:
        """The weight of the entries that the other row rules out."""
        return self.sum(only(self.other_value == -jnp.inf, self.weights))

    def rescaled(self, *shifts: Shift) -> Arrays:
        own, other = shifts
        steps = [shift.origin * SUM_SCALE - shift.target * SUM_SCALE for shift in shifts]
        moved = scaled(self.exp_sum, own) * (steps[0] - steps[1])
        return {
            "other_exp_sum": scaled(self.other_exp_sum, other),
            "scaled_cross": scaled(self.scaled_cross, own) + moved,
        }


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KlFunction(RowFunction):
    other_logits: Array
    rate: Array | None = None

    def forward(self, wanted: tuple[str, ...], *_: Any) -> tuple[Array, Arrays]:
        row = Kl(
            setting=self.setting,
            options=self.options,
            logits=self.logits,
            other_logits=self.other_logits,
            rate=self.rate,
        ).run(*Kl.declaration.summary)
        own, other = or_one(row.exp_sum), or_one(row.other_exp_sum)
        # Equal sums give exactly 0, which a quotient need not on a GPU.
        sign = jnp.where(own < other, -1, 1).astype(own.dtype)
        log_ratio = sign * jnp.log1p(sign * (own - other) / jnp.where(own < other, own, other))
        divergence = at_least_zero(self._mean_gap(row) - log_ratio)
        return only(row.exp_sum != 0, divergence), row.held

    def pullback(self, saved: Arrays, cotangent: Array, wanted: tuple[str, ...]) -> Arrays:
        row = Kl.holding(saved)
        share = self.own_share(only(row.exp_sum != 0, cotangent))
        op = KlGrad(
            setting=self.backward_setting(self.logits, self.other_logits),
            options=self.options,
            logits=self.logits,
            other_logits=self.other_logits,
            rate=self.rate,
            max=row.max,
            other_max=row.other_max,
            factor=weighed(share, 1 / or_one(row.exp_sum)),
            other_factor=weighed(share, 1 / or_one(row.other_exp_sum)),
            mean_gap=self._mean_gap(row),
        )
        return self.gradients(op, wanted)

    def _mean_gap(self, row: Kl) -> Array:
        mean = row.scaled_cross / or_one(row.exp_sum) / SUM_SCALE
        return jnp.where(row.uncovered > 0, jnp.inf, times(mean, self.rate))
