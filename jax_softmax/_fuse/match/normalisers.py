"""Recognises softmax, log_softmax and logsumexp by their dataflow, whoever wrote them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.graph import Node, Value, is_array
from jax_softmax._fuse.ir.terms import Term, Terms
from jax_softmax._fuse.ir.views import Axes, Shape, per_row
from jax_softmax._fuse.match.look_through import (
    is_reciprocal,
    statistic,
    unbroadcast,
    uncast,
    unstopped,
)
from jax_softmax._fuse.match.shifts import (
    kept_and_mask,
    moved_shift_of,
    shift_of,
    unguarded,
    unmasked,
)
from jax_softmax._fuse.match.sixteen_bits import SMALLEST_MASK

_ZERO = Value(jax.core.ShapedArray((), np.float32), data=np.float32(0))


@dataclasses.dataclass(frozen=True)
class Distribution:
    """The softmax of `logits` along `axes`, among the entries that `mask` keeps and a `sink`."""

    logits: Value
    axes: Axes
    mask: Value | None = None
    sink: Value | None = None


class Normalised(NamedTuple):
    function: str  # "softmax", "log_softmax" or "logsumexp".
    distribution: Distribution
    clears_empty_rows: bool = False  # As `where=` does. Otherwise a row with no entry kept is NaN.


class ExpSum(NamedTuple):
    """What a sum adds up: `exp(logits - shift)`, among the entries that the distribution keeps."""

    exponentials: Value
    distribution: Distribution
    peak: Value | None = None  # The `reduce_max` of the logits, if that is the whole shift.
    is_peak_frozen: bool = False


class _Sum(NamedTuple):
    """`sum(where(mask, exp(exponent), 0), axes)`."""

    terms: Value
    exponentials: Value
    exponent: Value
    axes: Axes
    mask: Value | None


def without_shift(distribution: Distribution, terms: Terms) -> Distribution:
    """The same probabilities, from the logits before `stop_gradient(max)` was subtracted."""
    shift = moved_shift_of(distribution.logits, distribution.axes, None, terms)
    if shift and shift.is_frozen and not (distribution.mask or distribution.sink):
        return Distribution(uncast(shift.logits), distribution.axes)
    return distribution


def _fits(value: Value, normalised: Normalised) -> bool:
    """A normaliser that was broadcast further would repeat the result."""
    shape = normalised.distribution.logits.shape
    return normalised.function == "logsumexp" or value.shape == shape


def _holds_a_finite_fill(term: Term) -> bool:
    is_fill = SMALLEST_MASK <= abs(term.number or 0) < math.inf
    return is_fill or any(map(_holds_a_finite_fill, term.args))


class Matcher:
    """Passes once over a graph's nodes. `found` then has every match."""

    def __init__(self, nodes: Iterable[Node], terms: Terms) -> None:
        self.found: dict[Value, Normalised] = {}
        self._terms, self._opened = terms, Terms(opens_floats=True)
        self._totals: dict[Value, _Sum] = {}
        for node in nodes:
            self._visit(node)

    def exp_sums(self) -> dict[Value, ExpSum]:
        """Every sum of exponentials, whether or not anything is divided by it."""
        result = {}
        for value, (_, exponentials, exponent, axes, mask) in self._totals.items():
            distribution = self._distribution(exponent, axes, mask)
            shift = shift_of(exponent, axes, mask, self._terms)
            result[value] = ExpSum(exponentials, distribution)
            if shift and uncast(shift.logits) is distribution.logits:
                peak = unguarded(shift.peak, self._terms)
                result[value] = ExpSum(exponentials, distribution, peak, shift.is_frozen)
        return result

    def _visit(self, node: Node) -> None:
        if node.name == "reduce_sum":
            if total := self._total(node):
                self._totals[node.outputs[0]] = total
        elif self._totals and (match := getattr(self, f"_at_{node.name}", None)):
            normalised = match(*node.inputs) if all(map(is_array, node.inputs)) else None
            if normalised and _fits(node.outputs[0], normalised):
                self.found[node.outputs[0]] = normalised

    def _total(self, node: Node) -> _Sum | None:
        terms = uncast(node.inputs[0])
        axes = tuple(sorted(map(int, node.params["axes"])))
        if not axes or not is_array(terms) or not jnp.issubdtype(terms.dtype, jnp.floating):
            return None
        exponentials, mask = kept_and_mask(terms, 0, self._terms)
        exponentials = uncast(exponentials)
        if not (exp := exponentials.made_by("exp")) or 0 in terms.shape:
            return None
        return _Sum(terms, exponentials, exp.inputs[0], axes, mask)

    def _at_div(self, numerator: Value, denominator: Value) -> Normalised | None:
        source, shape = unbroadcast(denominator, numerator)
        if again := self._renormalised(numerator, statistic(source), shape):
            return again
        total, sink = self._total_in(source), None
        if total is None and (add := statistic(source).made_by("add")):
            total, sink = (
                self._with_sink(*add.inputs) or self._with_sink(*add.inputs[::-1]) or (None, None)
            )
        if total is None or shape != per_row(total.terms.shape, total.axes):
            return None
        is_masked_too = uncast(numerator) is total.terms or self._hides_masked(total)
        if not is_masked_too or uncast(numerator) not in (total.terms, total.exponentials):
            return None
        if sink is not None:
            return Normalised("softmax", sink)
        return Normalised("softmax", self._distribution(total.exponent, total.axes, total.mask))

    def _renormalised(self, weights: Value, total: Value, shape: Shape) -> Normalised | None:
        """A softmax that is divided by its sum is the same softmax."""
        found, summed = self.found.get(uncast(weights)), total.made_by("reduce_sum")
        if not (found and summed) or found.function != "softmax" or found.distribution.sink:
            return None
        axes = found.distribution.axes
        is_own = uncast(summed.inputs[0]) is uncast(weights) and shape == per_row(
            weights.shape, axes
        )
        is_along_rows = tuple(sorted(summed.params["axes"])) == axes
        return Normalised("softmax", found.distribution) if is_own and is_along_rows else None

    def _at_mul(self, first: Value, second: Value) -> Normalised | None:
        for numerator, factor in ((first, second), (second, first)):
            if factor.node and is_reciprocal(factor.node, self._terms):
                return self._at_div(numerator, factor.node.inputs[-1])
        return None

    def _at_log(self, operand: Value) -> Normalised | None:
        """Without the shift the sum may overflow, and the code then gives no logsumexp."""
        total = self._logged_total(operand)
        if (
            total is None
            or moved_shift_of(total.exponent, total.axes, total.mask, self._terms) is None
        ):
            return None
        return Normalised("logsumexp", Distribution(uncast(total.exponent), total.axes, total.mask))

    def _at_add(self, first: Value, second: Value) -> Normalised | None:
        for logarithm, peak in ((first, second), (second, first)):
            log = statistic(logarithm).made_by("log")
            total = log and self._logged_total(log.inputs[0])
            shift = total and moved_shift_of(total.exponent, total.axes, total.mask, self._terms)
            # The maximum that was subtracted must return with the same derivative.
            if total and shift and first.shape == second.shape and unstopped(peak) == shift[1:]:
                logits = unmasked(shift.logits, total.mask, self._terms)
                return Normalised("logsumexp", Distribution(logits, total.axes, total.mask))
        return None

    def _at_sub(self, logits: Value, normaliser: Value) -> Normalised | None:
        source, shape = unbroadcast(normaliser, logits)
        found = self.found.get(statistic(source))
        if found is None or found.function != "logsumexp":
            return None
        summed = found.distribution
        if logits.shape != summed.logits.shape or shape != per_row(logits.shape, summed.axes):
            return None
        if summed.mask is None:
            is_same = uncast(logits) is summed.logits
        else:
            total = self._totals.get(self._behind_log(source))
            is_same = (
                total is not None and uncast(logits) is total.exponent and self._hides_masked(total)
            )
        if not is_same:
            return None
        # On a row of fills, a logsumexp that holds the maximum rounds to the fill. The difference
        # is then 0, where a log_softmax is minus the logarithm of the width.
        is_shifted = moved_shift_of(logits, summed.axes, summed.mask, self._terms) is not None
        if not is_shifted and _holds_a_finite_fill(self._opened(logits)):
            return None
        return Normalised("log_softmax", self._distribution(logits, summed.axes, summed.mask))

    def _at_exp(self, operand: Value) -> Normalised | None:
        found = self.found.get(uncast(operand))
        return (
            found._replace(function="softmax")
            if found and found.function == "log_softmax"
            else None
        )

    def _at_select_n(self, choice: Value, *cases: Value) -> Normalised | None:
        found = self.found.get(cases[-1]) if len(cases) == 2 else None
        if found is None or found.function == "logsumexp" or found.distribution.mask is None:
            return None
        nothing = 0 if found.function == "softmax" else -math.inf
        is_own_mask = self._terms(choice) == self._terms(found.distribution.mask)
        if is_own_mask and self._terms(cases[0]).number == nothing:
            return found._replace(clears_empty_rows=True)
        return None

    def _behind_log(self, value: Value) -> Value:
        log = statistic(value).made_by("log")
        return statistic(log.inputs[0]) if log else value

    def _logged_total(self, operand: Value) -> _Sum | None:
        operand = statistic(operand)
        if absolute := operand.made_by("abs"):
            operand = statistic(absolute.inputs[0])
        return self._total_in(operand)

    def _total_in(self, value: Value) -> _Sum | None:
        """Also behind an epsilon or a floor that is idle, because the largest term is 1."""
        value = statistic(value)
        if (guard := value.made_by("add", "max")) is None:
            return self._totals.get(value)
        for summed, other in (guard.inputs, guard.inputs[::-1]):
            total = self._totals.get(statistic(summed))
            if total and summed.shape == value.shape and self._holds_a_one(total):
                number = self._terms(other).number
                most = 0.5 if guard.name == "max" else float(jnp.finfo(value.dtype).eps)
                return total if number is not None and 0 <= number <= most else None
        return None

    def _holds_a_one(self, total: _Sum) -> bool:
        """A mask, or a shift that swaps an infinite maximum for 0, lets an empty row sum to 0."""
        shift = shift_of(total.exponent, total.axes, None, self._terms)
        return bool(shift and shift.peak.made_by("reduce_max") and not total.mask)

    def _with_sink(self, summed: Value, extra: Value) -> tuple[_Sum, Distribution] | None:
        """`sum(exp(logits - shift)) + exp(sink - shift)`, where the shift is the larger maximum."""
        total, exp = self._totals.get(statistic(summed)), extra.made_by("exp")
        own = total and total.exponent.made_by("sub")
        other = exp and exp.inputs[0].made_by("sub", "neg")
        if not (total and own and other) or own.inputs[1] is not other.inputs[-1] or total.mask:
            return None
        (logits, shift), sink = own.inputs, other.inputs[0] if other.name == "sub" else _ZERO
        rows = per_row(total.terms.shape, total.axes)
        if (
            logits.shape != total.terms.shape
            or not shift.shape == summed.shape == extra.shape == rows
        ):
            return None
        return total, Distribution(uncast(logits), total.axes, sink=sink)

    def _distribution(self, exponent: Value, axes: Axes, mask: Value | None) -> Distribution:
        """Drops shifts by the maximum, and an earlier log_softmax. They change no probability."""
        while shift := moved_shift_of(exponent, axes, mask, self._terms):
            exponent = shift.logits
        kept = Distribution(unmasked(exponent, mask, self._terms), axes, mask)
        earlier = self.found.get(kept.logits)
        if earlier and earlier.function == "log_softmax" and mask is None:
            return earlier.distribution if earlier.distribution.axes == axes else kept
        return kept

    def _hides_masked(self, total: _Sum) -> bool:
        """Whether the exponent is -inf wherever the sum leaves an entry out."""
        if total.mask is None:
            return True
        shift = shift_of(total.exponent, total.axes, total.mask, self._terms)
        logits = uncast(shift.logits if shift else total.exponent)
        _, mask = kept_and_mask(logits, -math.inf, self._terms)
        return mask is not None and self._terms(mask) == self._terms(total.mask)
