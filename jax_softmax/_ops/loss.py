"""What cross-entropy and logsumexp need of a row."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_softmax._backends.call import Declaration, Shift
from jax_softmax._backends.mesh import Arrays
from jax_softmax._ops.function import RowFunction
from jax_softmax._ops.loss_grad import LossGrad
from jax_softmax._ops.operands import only
from jax_softmax._ops.softmax import Softmax
from jax_softmax._ops.weights import SUM_SCALE, ApartFromLabel, label_log_prob, normaliser, or_one
from jax_softmax._primitive.multiplication import weighed

FINISH = ("max", "others", "own", "picked", "total", "count")


class LogTerms(NamedTuple):
    """One a row. `max` counts as a constant: only its sum with `log_sum` has a meaning."""

    max: Array
    log_sum: Array
    log_prob: Array | None = None  # Of the label, even one that `where` masks.
    mean_log_prob: Array | None = None  # Over the classes that are kept,
    classes: Array | None = None  # and their number.
    logit: Array | None = None  # At the label. Like `max`, it counts as a constant.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Loss(ApartFromLabel):
    """Its output is the gradient of `weight * loss`, for a caller that knows the weights early."""

    weight: Array | None = None
    smoothing: Array | None = None
    z_loss: Array | None = None

    declaration = Declaration(
        "loss",
        inputs=("logits",),
        outputs=("d_logits",),
        row_operands=("weight", "smoothing", "z_loss"),
        takes_labels=True,
        summary=(*FINISH, "exp_sum", "plain_total"),
        finish_takes=FINISH,
    )
    weighted_fields = ("others", "own", "exp_sum")
    overwrites = ("logits",)
    splits_rather_than_gathers = True

    @cached_property
    def picked(self) -> Array:
        return self.at_the_label(self.unmasked.value)

    @cached_property
    def total(self) -> Array:
        """The sum of the shifted logits, times SUM_SCALE."""
        peak = self.max.astype(self.dtype)
        return self.sum(only(self.keep, self.value * SUM_SCALE - peak * SUM_SCALE))

    @cached_property
    def count(self) -> Array:
        return self.sum(only(self.keep, jnp.ones_like(self.value)))

    @cached_property
    def plain_total(self) -> Array:
        return self.sum(only(self.keep, self.value))

    def rescaled(self, *shifts: Shift) -> Arrays:
        if not self.has("total"):
            return {}
        (shift,) = shifts
        step = (shift.origin * SUM_SCALE - shift.target * SUM_SCALE).astype(self.total.dtype)
        return {"total": self.total + self.count * step}

    @cached_property
    def d_logits(self) -> Array:
        exp_sum = self.others + self.own
        smoothing = 0 if self.smoothing is None else self.smoothing
        z_slope: Any = 0
        if self.z_loss is not None:
            log_sum = jnp.log(or_one(exp_sum))
            z_slope = only(self.z_loss != 0, 2 * self.z_loss * (self.max + log_sum))
        spread = smoothing / or_one(self.count)
        gradient = self.weights * (1 + z_slope) / normaliser(exp_sum)
        if self.labels is not None:
            at_label = self.own * (z_slope + smoothing) - self.others * (1 - smoothing)
            gradient = jnp.where(self.is_label, at_label / normaliser(exp_sum), gradient)
        gradient = only(self.readable, gradient - only(self.keep, spread))
        gradient = self.to_input(only(self.count != 0, gradient), self.unmasked)
        return gradient if self.weight is None else gradient * self.weight

    @property
    def is_active(self) -> Array | None:
        return None if self.weight is None else (self.weight != 0) & (self.count != 0)

    def terms(self, is_counted: Array | None) -> LogTerms:
        """From a summary. A row that is not counted, or has no class, gets zeros."""
        if self.has("count"):
            is_counted = (self.count != 0) & (True if is_counted is None else is_counted)
        own, others = only(is_counted, self.own, 1), only(is_counted, self.others)
        peak, log_sum = only(is_counted, self.max), jnp.log(own + others)
        gap = only(is_counted, self.picked) - peak.astype(own.dtype)
        terms = LogTerms(peak, log_sum, label_log_prob(own, others, gap), logit=self.picked)
        if self.has("count"):
            terms = terms._replace(classes=self.count)
        if self.has("total"):
            mean = only(is_counted, self.total) / or_one(self.count) / SUM_SCALE
            terms = terms._replace(mean_log_prob=mean - log_sum)
        return terms


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LogTermsFunction(RowFunction):
    """Called with `with_mean`. It gives `classes` with the mean, or with labels under a mask."""

    labels: Array | None = None

    def forward(self, wanted: tuple[str, ...], *static: Any) -> tuple[LogTerms, Arrays]:
        (with_mean,) = static
        setting, options = self.setting, self.options
        if self.labels is None and not with_mean:
            found = Softmax(setting=setting, options=options, logits=self.logits).run(
                "max", "exp_sum"
            )
            return LogTerms(found.max, jnp.log(found.exp_sum)), found.held
        fields = ["max", "others", "own", "picked"]
        if with_mean:
            fields.append("total")
        if with_mean or options.where is not None:
            fields.append("count")
        summary = Loss(
            setting=setting,
            options=options,
            logits=self.logits,
            labels=self.labels,
            is_counted=self.is_counted,
        ).run(*fields)
        terms = summary.terms(self.is_counted)
        return terms._replace(log_prob=None) if self.labels is None else terms, summary.held

    def pullback(self, saved: Arrays, cotangents: LogTerms, wanted: tuple[str, ...]) -> Arrays:
        summary, is_counted = Loss.holding(saved), self.is_counted
        if summary.has("count"):
            is_counted = (summary.count != 0) & (True if is_counted is None else is_counted)
        exp_sum = summary.exp_sum if summary.has("exp_sum") else summary.own + summary.others
        exp_sum = only(is_counted, exp_sum, 1)

        def share(cotangent: Array) -> Array:
            return self.own_share(only(is_counted, cotangent))

        factor, constant, at_label, label_as_class = share(cotangents.log_sum), None, None, None
        if cotangents.mean_log_prob is not None:
            d_mean = share(cotangents.mean_log_prob)
            factor, constant = factor - d_mean, d_mean / or_one(summary.count)
        if cotangents.log_prob is not None:
            d_log_prob = share(cotangents.log_prob)
            own, others = (part / normaliser(exp_sum) for part in (summary.own, summary.others))
            at_label = weighed(factor, own) + weighed(d_log_prob, others)
            factor -= d_log_prob
            if constant is not None and self.options.where is not None:
                # A label with no weight may be masked. The kernel knows, and nothing cancels there.
                label_as_class = (summary.own == 0).astype(exp_sum.dtype)
                at_label += only(summary.own != 0, constant)
            elif constant is not None:
                at_label += constant
        op = LossGrad(
            setting=self.backward_setting(self.logits),
            options=self.options,
            logits=self.logits,
            labels=self.labels,
            is_counted=is_counted,
            max=summary.max,
            exp_sum=exp_sum,
            factor=factor,
            constant=constant,
            at_label=at_label,
            label_as_class=label_as_class,
        )
        return self.gradients(op, wanted)
