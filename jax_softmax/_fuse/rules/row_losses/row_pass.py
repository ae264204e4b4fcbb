"""The kernels that give one result a row, each with the meaning of the code that it replaces.

Everything here lines up with the array that the kernel reads, and has size 1 along its rows.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._api.cross_entropy import log_terms
from jax_softmax._api.distributions import (
    Rate,
    difference_and_entropy,
    entropy,
    kl_divergence,
    soft_cross_entropy,
)
from jax_softmax._fuse.ir.tangents import with_tangent_of
from jax_softmax._fuse.ir.terms import Term, apply, number, picked
from jax_softmax._fuse.ir.views import clipped, entry_of_each_row, per_row
from jax_softmax._fuse.match.logits import Logits, computed, keep
from jax_softmax._fuse.match.parts import Part
from jax_softmax._fuse.rules.rule import Arrays

# The quantities that take a temperature in place of a scale and a bias.
DISTRIBUTION_KERNELS = {
    "entropy": "entropy",
    "divergence": "kl_divergence",
    "soft_loss": "soft_cross_entropy",
}


@dataclasses.dataclass
class RowPass:
    """One kernel call. `quantities` are those of a `Part`."""

    logits: Logits
    quantities: set[str]
    width: int  # As the code sees it, which may have dropped the last columns.
    labels: Term | None = None
    other: Logits | None = None
    targets: Term | None = None
    skips_zero_targets: bool = False
    has_own_mask: bool = False  # Its masks are a `where=`, so a masked entry has no gradient.
    backend: str | None = None
    axis_name: Any = None  # The mesh axes that split the classes of a head's chunk.

    @property
    def kernel(self) -> str:
        if self.labels is not None:
            return "log_prob" if "entropy" in self.quantities else "cross_entropy"
        return next(
            (DISTRIBUTION_KERNELS[q] for q in self.quantities if q in DISTRIBUTION_KERNELS),
            "logsumexp",
        )

    @property
    def family(self) -> str:
        """As the speeds of kernels are listed."""
        if self.is_distribution_function:
            return "distribution"
        is_plain = self.labels is None and "log_prob_sum" not in self.quantities
        return "logsumexp" if is_plain else "cross_entropy"

    @property
    def is_distribution_function(self) -> bool:
        return not self.quantities.isdisjoint(DISTRIBUTION_KERNELS)

    @property
    def operands(self) -> list[Term]:
        read = filter(None, (self.logits, self.other))
        terms = [term for logits in read for term in (logits.x, *logits.options)]
        return [*terms, *filter(None, (self.labels, self.targets))]

    def skips_masked(self, part: Part) -> bool:
        """Whether the part's sum leaves out every entry that the kernel masks."""
        return set(self.logits.masks) <= set(map(self.logits.pull, (*part.guards, *part.gates)))

    def __call__(self, arrays: Arrays) -> dict[str, Array]:
        x, where = self.logits.x(arrays), computed(keep(self.logits.masks), arrays)
        rows = per_row(x.shape, self.logits.axes)
        labels = None
        if self.labels is not None:
            labels = jnp.broadcast_to(clipped(self.labels(arrays), self.width), rows)
        if self.is_distribution_function:
            softcap, rate = self.logits.cap_then_rate() or (None, None)
            options = {"where": where, "softcap": softcap, "backend": self.backend}
            options["axis_name"] = self.axis_name
            if rate is not None:
                is_traced = rate.number is None
                options["temperature"] = Rate(rate(arrays)) if is_traced else 1 / rate.number
            results = self._distribution(arrays, x, labels, options)
            results = {name: jnp.expand_dims(r, self.logits.axes) for name, r in results.items()}
            return results | (
                {"logit": self._gathered(arrays)} if "logit" in self.quantities else {}
            )
        return self._statistics(arrays, x, where, labels)

    def _distribution(
        self, arrays: Arrays, x: Array, labels: Any, options: dict[str, Any]
    ) -> dict[str, Array]:
        (axis,) = self.logits.axes
        options = options | {"axis": axis}
        if self.other is not None:
            return {"divergence": kl_divergence(x, self.other.x(arrays), **options)}
        if self.targets is not None:
            targets = jnp.broadcast_to(self.targets(arrays), x.shape)
            if self.skips_zero_targets:
                targets = with_tangent_of(targets, jnp.where(targets == 0, 0, targets))
            return {"soft_loss": soft_cross_entropy(x, targets, **options)}
        if labels is None:
            return {"entropy": entropy(x, **options)}
        both = difference_and_entropy(x, labels.squeeze(axis), **options)
        return dict(zip(("log_prob", "entropy"), both, strict=True))

    def _statistics(self, arrays: Arrays, x: Array, where: Any, labels: Any) -> dict[str, Array]:
        logits, axes = self.logits, self.logits.axes
        scale, softcap = logits.scale_then_cap() or (None, None)
        terms = log_terms(
            x,
            None if labels is None else labels.squeeze(axes),
            axes,
            where,
            scale=computed(scale, arrays),
            softcap=softcap,
            bias=computed(logits.bias, arrays),
            with_mean=not self.quantities.isdisjoint({"log_prob_sum", "other_sum"}),
            axis_name=self.axis_name,
            backend=self.backend,
        )
        terms = jax.tree.map(lambda term: jnp.expand_dims(term, axes), terms)
        results = {"max": terms.max, "log_sum": terms.log_sum}
        results["logsumexp"] = terms.max + terms.log_sum
        if labels is not None:
            results["log_prob"] = terms.log_prob
            results["logit"] = with_tangent_of(terms.logit, terms.log_prob + terms.log_sum)
        if terms.mean_log_prob is not None:
            results["mean"] = terms.mean_log_prob
        if where is not None:
            results = self._filled(results, terms, where, labels, arrays)
        if logits.offset is not None:
            results["logsumexp"] += logits.offset(arrays)
        if "logit" in self.quantities:
            results["logit"] = self._logit(results, arrays, terms.log_sum)
        return (
            results | self._shifted_sum(results, arrays) if "peak" in self.quantities else results
        )

    def _logit(self, results: dict[str, Array], arrays: Arrays, log_sum: Array) -> Array:
        """The kernel's gradient for it comes by way of the softmax, which some rows do not have."""
        is_ordinary = jnp.isfinite(log_sum) & results.get("label_is_kept", True)
        return jnp.where(is_ordinary, results["logit"], self._gathered(arrays))

    def _gathered(self, arrays: Arrays) -> Array:
        """The label's logit, from XLA. It scatters the gradient into the kernel's, in place."""
        labels = self.labels
        assert labels is not None
        highest = min(self.width - 1, jnp.iinfo(labels.dtype).max)
        columns = apply("min", labels, number(highest, len(labels.shape), labels.dtype))
        return picked(self.logits.entries(), columns, *self.logits.axes)(arrays)

    def _shifted_sum(self, results: dict[str, Array], arrays: Arrays) -> dict[str, Array]:
        """The maximum and the sum, as code that returns both has them."""
        peak, log_sum = results["max"], results["log_sum"]
        moving = self.logits.entries()(arrays).max(self.logits.axes, keepdims=True)
        peak = with_tangent_of(jnp.where(jnp.isfinite(log_sum), peak, log_sum), moving)
        exp_sum = jnp.exp(log_sum)
        moved = exp_sum - jax.lax.stop_gradient(exp_sum) * peak
        return {"peak": peak, "exp_sum": with_tangent_of(exp_sum, moved), "frozen_sum": exp_sum}

    def _filled(
        self, results: dict[str, Array], terms: Any, where: Array, labels: Any, arrays: Arrays
    ) -> dict[str, Array]:
        """The kernel leaves masked entries out. Here they join the row as one entry."""
        axes, fill = self.logits.axes, self.logits.fill
        repeats = self.logits.width // math.prod(where.shape[axis] for axis in axes)
        kept = where.sum(axes, jnp.int32, keepdims=True) * repeats
        masked = (self.width - kept).astype(jnp.float32)
        # The logarithms of the kept entries' share of the mass, and of one masked entry's.
        if fill == -math.inf:
            kept_share, one_share = jnp.zeros_like(masked), jnp.full_like(masked, -jnp.inf)
            if not self.has_own_mask:
                # The code subtracts the normaliser even from -inf, and an empty row's is -inf.
                one_share -= jnp.where(kept == 0, -jnp.inf, terms.log_sum)
            total = jnp.where(kept == 0, -jnp.inf, results["logsumexp"])
        else:
            has_mass = (kept > 0) & (terms.log_sum != -jnp.inf)
            peak, log_sum = (jnp.where(has_mass, term, 0) for term in (terms.max, terms.log_sum))
            top = jnp.where(has_mass & ((masked == 0) | (peak > fill)), peak, fill)
            own = jnp.where(has_mass, peak - top + log_sum, -jnp.inf)
            joint = jnp.logaddexp(
                own, jnp.where(masked == 0, -jnp.inf, fill - top + jnp.log(masked))
            )
            one_share, total = fill - top - joint, top + joint
            # A share of exactly 1 keeps a confident row's gradient free of cancellation, and is
            # also that of a row with +inf.
            kept_share = jnp.where(own == joint, 0, own - joint)
            results = results | {"max": top, "log_sum": joint}
            # If every kept logit is -inf the kernel has no softmax, but with the fill the row has.
            kept_share = jnp.where(has_mass, kept_share, -joint)
            for name in filter(results.__contains__, ("logit", "log_prob", "mean")):
                lowest = -jnp.inf if name == "mean" else self._gathered(arrays)
                results[name] = jnp.where(has_mass, results[name], lowest)
        filled = {"max": results["max"], "log_sum": results["log_sum"], "logsumexp": total}
        if labels is not None:
            is_kept = jnp.broadcast_to(entry_of_each_row(where, labels, *axes), labels.shape)
            filled["label_is_kept"] = is_kept
            filled["log_prob"] = jnp.where(is_kept, results["log_prob"] + kept_share, one_share)
            filled["logit"] = jnp.where(is_kept, results["logit"], fill)
        if "mean" in results:
            kept_mean = jnp.where(kept == 0, 0, kept / self.width * (results["mean"] + kept_share))
            masked_mean = jnp.where(masked == 0, 0, masked / self.width * one_share)
            filled |= {"kept_mean": kept_mean, "mean": kept_mean + masked_mean}
        return filled
