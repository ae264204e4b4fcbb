"""A row's entropy, and its label's log-probability."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_softmax._backends.call import Declaration, Shift
from jax_softmax._backends.mesh import Arrays
from jax_softmax._ops.function import RowFunction
from jax_softmax._ops.loss_grad import LossGrad
from jax_softmax._ops.op import scaled
from jax_softmax._ops.operands import finite_or_zero, only, times
from jax_softmax._ops.weights import (
    ApartFromLabel,
    at_least_zero,
    label_log_prob,
    normaliser,
    or_one,
)
from jax_softmax._primitive.multiplication import weighed


class LogProbAndEntropy(NamedTuple):
    log_prob: Array | None
    entropy: Array | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Entropy(ApartFromLabel):
    declaration = Declaration(
        "entropy",
        inputs=("logits",),
        row_operands=("rate",),
        takes_labels=True,
        summary=("max", "others", "own", "picked", "moment", "exp_sum"),
    )
    weighted_fields = ("others", "own", "exp_sum")

    @cached_property
    def picked(self) -> Array:
        return self.at_the_label(self.value)

    @cached_property
    def moment(self) -> Array:
        """The sum of each weight times its logarithm."""
        return self.sum(self.weights * finite_or_zero(self.exponent))

    def rescaled(self, *shifts: Shift) -> Arrays:
        (shift,) = shifts
        if not self.has("moment"):
            return {}
        return {"moment": scaled(self.moment + self.exp_sum * shift.exponent, shift)}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EntropyFunction(RowFunction):
    """Called with `with_entropy` and `is_difference`. With labels it gives the log-probability.

    As the difference `logit - logsumexp`, that is -inf beside a +inf, and otherwise NaN.
    """

    labels: Array | None = None
    rate: Array | None = None

    def forward(self, wanted: tuple[str, ...], *static: Any) -> tuple[LogProbAndEntropy, Arrays]:
        with_entropy, is_difference = static
        fields = ["max", "exp_sum"]
        if self.labels is not None:
            fields += ["others", "own", "picked"]
        if with_entropy:
            fields.append("moment")
        row = Entropy(
            setting=self.setting,
            options=self.options,
            logits=self.logits,
            labels=self.labels,
            rate=self.rate,
        ).run(*fields)

        log_prob = entropy = None
        if self.labels is not None:
            is_live = self._depends_on_the_row(row)
            others = row.others if is_difference else normaliser(row.others)
            own, others = only(is_live, row.own, 1), only(is_live, others)
            log_prob = only(is_live, label_log_prob(own, others, self._exponent(row)), -jnp.inf)
        if with_entropy:
            exp_sum = or_one(row.exp_sum)
            entropy = at_least_zero(jnp.log(exp_sum) - row.moment / exp_sum)
        return LogProbAndEntropy(log_prob, entropy), row.held

    def pullback(self, saved: Arrays, given: LogProbAndEntropy, wanted: tuple[str, ...]) -> Arrays:
        row, labels = Entropy.holding(saved), self.labels
        exp_sum = or_one(row.exp_sum)
        factors, at_labels, tilt = [], [], None
        if given.entropy is not None:
            d_entropy, mean = self.own_share(given.entropy), row.moment / exp_sum
            factors.append(weighed(d_entropy, mean))
            tilt = -d_entropy
            if labels is not None:
                at_labels.append(
                    weighed(d_entropy, row.own / exp_sum * (mean - self._exponent(row)))
                )
        if labels is not None and given.log_prob is not None:
            d_log_prob = self.own_share(only(self._depends_on_the_row(row), given.log_prob))
            # A masked label's entry may hold NaN.
            labels = jnp.where(self._is_possible(row), labels, -1)
            factors.append(-d_log_prob)
            at_labels.append(weighed(d_log_prob, row.others / exp_sum))
        op = LossGrad(
            setting=self.backward_setting(self.logits),
            options=self.options,
            logits=self.logits,
            labels=labels,
            rate=self.rate,
            max=row.max,
            exp_sum=exp_sum,
            factor=sum(factors[1:], factors[0]),
            tilt=tilt,
            at_label=sum(at_labels[1:], at_labels[0]) if at_labels else None,
        )
        return self.gradients(op, wanted)

    def _is_possible(self, row: Entropy) -> Array:
        return row.picked != -jnp.inf

    def _depends_on_the_row(self, row: Entropy) -> Array:
        """A label of probability 0 gives a constant -inf, unless that would hide a NaN or +inf."""
        return self._is_possible(row) | ~jnp.isfinite(row.exp_sum)

    def _exponent(self, row: Entropy) -> Array:
        """The label's. It is 0 for one that is not possible."""
        return times(
            only(self._is_possible(row) & (row.exp_sum != 0), row.picked - row.max), self.rate
        )
