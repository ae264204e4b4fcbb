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
    entropy,
    kl_divergence,
    log_prob,
    soft_cross_entropy,
)
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.ir.views import per_row
from jax_softmax._fuse.match.logits import Logits, computed, keep
from jax_softmax._fuse.rules.rule import Arrays
from jax_softmax._fuse.rules.tangents import with_tangent_of


@dataclasses.dataclass
class RowPass:
    """One kernel call. `quantities` are those of `readers.Part`."""

    logits: Logits
    quantities: set[str]
    width: int  # As the code sees it, which may have dropped the last columns.
    labels: Term | None = None
    other: Logits | None = None
    targets: Term | None = None
    skips_zero_targets: bool = False
    has_own_mask: bool = False  # Its masks are a `where=`, so they do not touch a gathered logit.

    @property
    def kernel(self) -> str:
        names = {"divergence": "kl_divergence", "soft_loss": "soft_cross_entropy"}
        if self.labels is not None:
            return "log_prob" if "entropy" in self.quantities else "cross_entropy"
        return next((names.get(q, q) for q in self.quantities if q != "log_prob_sum"), "logsumexp")

    @property
    def family(self) -> str:
        """As the speeds of kernels are listed."""
        if self.is_distribution_function:
            return "distribution"
        return "logsumexp" if self.quantities == {"logsumexp"} else "cross_entropy"

    @property
    def is_distribution_function(self) -> bool:
        return not self.quantities.isdisjoint({"entropy", "divergence", "soft_loss"})

    def __call__(self, arrays: Arrays) -> dict[str, Array]:
        x, where = self.logits.x(arrays), computed(keep(self.logits.masks), arrays)
        rows = per_row(x.shape, self.logits.axes)
        labels = None
        if self.labels is not None:
            labels = jnp.broadcast_to(clipped(self.labels(arrays), self.width), rows)
        if self.is_distribution_function:
            softcap, rate = self.logits.cap_then_rate() or (None, None)
            options = {"where": where, "softcap": softcap}
            if rate is not None:
                is_traced = rate.number is None
                options["temperature"] = Rate(rate(arrays)) if is_traced else 1 / rate.number
            results = self._distribution(arrays, x, labels, options)
            return {name: jnp.expand_dims(r, self.logits.axes) for name, r in results.items()}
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
        both = log_prob(x, labels.squeeze(axis), return_entropy=True, **options)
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
            with_mean="log_prob_sum" in self.quantities,
        )
        terms = jax.tree.map(lambda term: jnp.expand_dims(term, axes), terms)
        results = {"max": terms.max, "log_sum": terms.log_sum}
        results["logsumexp"] = terms.max + terms.log_sum
        if labels is not None:
            results["log_prob"] = terms.log_prob
            results["logit"] = with_tangent_of(terms.logit, terms.log_prob + terms.log_sum)
        if terms.mean_log_prob is not None:
            results["log_prob_sum"] = terms.mean_log_prob * terms.classes
        return results if where is None else self._filled(results, terms, where, labels)

    def _filled(
        self, results: dict[str, Array], terms: Any, where: Array, labels: Any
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
            kept_share, one_share, total = own - joint, fill - top - joint, top + joint
            # A share of exactly 1 keeps a confident row's gradient free of cancellation.
            kept_share = jnp.where(kept_share == 0, 0, kept_share)
            results = results | {"max": top, "log_sum": joint}
        filled = {"max": results["max"], "log_sum": results["log_sum"], "logsumexp": total}
        if labels is not None:
            (axis,) = axes
            is_kept = where if where.shape[axis] == 1 else jnp.take_along_axis(where, labels, axis)
            filled["label_is_kept"] = jnp.broadcast_to(is_kept, labels.shape)
            filled["log_prob"] = jnp.where(is_kept, results["log_prob"] + kept_share, one_share)
            filled["logit"] = jnp.where(is_kept | self.has_own_mask, results["logit"], fill)
        if "log_prob_sum" in results:
            filled["kept_sum"] = jnp.where(
                kept == 0, 0, results["log_prob_sum"] + kept * kept_share
            )
            filled["log_prob_sum"] = filled["kept_sum"] + jnp.where(
                masked == 0, 0, masked * one_share
            )
        return filled


def clipped(labels: Array, width: int) -> Array:
    return jnp.clip(labels, 0, min(width - 1, jnp.iinfo(labels.dtype).max)).astype(jnp.int32)
