"""Recognises softmax, log_softmax and logsumexp by their dataflow, whoever wrote them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.graph import RESHAPES, Node, Value, is_array
from jax_softmax._fuse.ir.terms import Term, Terms, is_widening
from jax_softmax._fuse.ir.views import Axes, Shape, per_row, views_of
from jax_softmax._fuse.match.sixteen_bits import SMALLEST_MASK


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


class Total(NamedTuple):
    """What a sum adds up: `exp(logits - shift)`, among the entries that the distribution keeps."""

    exponentials: Value
    distribution: Distribution
    peak: Value | None = None  # The `reduce_max` of the logits, if that is the whole shift.
    is_peak_frozen: bool = False


class _Total(NamedTuple):
    """`sum(where(mask, exp(exponent), 0), axes)`."""

    terms: Value
    exponentials: Value
    exponent: Value
    axes: Axes
    mask: Value | None


_Shift = tuple[Value, tuple[Value, bool]]  # Logits, and their maximum as `unstopped` has it.


def without_shift(distribution: Distribution, terms: Terms) -> Distribution:
    """The same probabilities, from the logits before `stop_gradient(max)` was subtracted."""
    logits, axes = distribution.logits, distribution.axes
    shift = Matcher((), terms).moved_shift(logits, axes, None)
    is_frozen = shift and shift[1][1] and not (distribution.mask or distribution.sink)
    return Distribution(uncast(shift[0]), axes) if shift and is_frozen else distribution


def uncast(value: Value) -> Value:
    """Looks through casts that lose nothing."""
    while (node := value.made_by("convert_element_type")) and is_widening(
        node.inputs[0].dtype, value.dtype
    ):
        value = node.inputs[0]
    return value


def statistic(value: Value) -> Value:
    """Looks through reshapes, which keep the rows in their order, and through harmless casts."""
    while node := value.made_by("convert_element_type", "pvary", *RESHAPES):
        source = node.inputs[0]
        if not is_array(source) or not jnp.issubdtype(source.dtype, jnp.floating):
            break
        if node.name in RESHAPES and not _keeps_order(node):
            break
        if not is_widening(source.dtype, value.dtype) and not _is_reduced_from(source, value.dtype):
            break
        value = source
    return value


def _is_reduced_from(value: Value, dtype: np.dtype) -> bool:
    """`jnp.sum` widens 16-bit entries, and rounds its result back. The user asked for neither."""
    while node := value.made_by(*RESHAPES):
        value = node.inputs[0]
    reduction = value.made_by("reduce_sum", "reduce_max")
    if reduction is None:
        return False
    masked = reduction.inputs[0].made_by("select_n")  # As by its `where`.
    return uncast(masked.inputs[-1] if masked else reduction.inputs[0]).dtype == dtype


def _keeps_order(node: Node) -> bool:
    views = views_of(node)
    return views is not None and all(view.keeps_order for view in views)


def unstopped(value: Value) -> tuple[Value, bool]:
    """Like `statistic`, and through `stop_gradient` too. Says whether there was one."""
    value, is_stopped = statistic(value), False
    while node := value.made_by("stop_gradient"):
        value, is_stopped = statistic(node.inputs[0]), True
    return value, is_stopped


def _untransposed(value: Value) -> Value:
    while node := value.made_by("transpose"):
        value = node.inputs[0]
    return value


def _unbroadcast(value: Value, like: Value) -> tuple[Value, tuple[int, ...]]:
    """An operand of an elementwise step on `like`, and its shape before it was broadcast."""
    node = value.made_by("broadcast_in_dim")
    if node and (views := views_of(node)) and views[-1].kind == "broadcast":
        return node.inputs[0], views[-1].before
    return value, value.shape or (1,) * len(like.shape)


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
        self._totals: dict[Value, _Total] = {}
        for node in nodes:
            self._visit(node)

    def totals(self) -> dict[Value, Total]:
        """Every sum of exponentials, whether or not anything is divided by it."""
        result = {}
        for value, (_, exponentials, exponent, axes, mask) in self._totals.items():
            distribution = self._distribution(exponent, axes, mask)
            shift = self._shift(exponent, axes, mask)
            result[value] = Total(exponentials, distribution)
            if shift and uncast(shift[0]) is distribution.logits:
                peak, is_frozen = shift[1]
                result[value] = Total(
                    exponentials, distribution, self._behind_guards(peak), is_frozen
                )
        return result

    def _visit(self, node: Node) -> None:
        if node.name == "reduce_sum":
            if total := self._total(node):
                self._totals[node.outputs[0]] = total
        elif self._totals and (match := getattr(self, f"_at_{node.name}", None)):
            normalised = match(*node.inputs) if all(map(is_array, node.inputs)) else None
            if normalised and _fits(node.outputs[0], normalised):
                self.found[node.outputs[0]] = normalised

    def _total(self, node: Node) -> _Total | None:
        terms = uncast(node.inputs[0])
        axes = tuple(sorted(map(int, node.params["axes"])))
        if not axes or not is_array(terms) or not jnp.issubdtype(terms.dtype, jnp.floating):
            return None
        exponentials, mask = self._masked(terms, 0)
        exponentials = uncast(exponentials)
        if not (exp := exponentials.made_by("exp")) or 0 in terms.shape:
            return None
        return _Total(terms, exponentials, exp.inputs[0], axes, mask)

    def _at_div(self, numerator: Value, denominator: Value) -> Normalised | None:
        source, shape = _unbroadcast(denominator, numerator)
        if again := self._renormalised(numerator, statistic(source), shape):
            return again
        total, sink = self._totals.get(statistic(source)), None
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
            node = factor.made_by("div", "integer_pow")
            if node and node.name == "div" and self._terms(node.inputs[0]).number == 1:
                return self._at_div(numerator, node.inputs[1])
            if node and node.params.get("y") == -1:
                return self._at_div(numerator, node.inputs[0])
        return None

    def _at_log(self, operand: Value) -> Normalised | None:
        """Without the shift the sum may overflow, and the code then gives no logsumexp."""
        total = self._logged_total(operand)
        if total is None or self.moved_shift(total.exponent, total.axes, total.mask) is None:
            return None
        return Normalised("logsumexp", Distribution(uncast(total.exponent), total.axes, total.mask))

    def _at_add(self, first: Value, second: Value) -> Normalised | None:
        for logarithm, peak in ((first, second), (second, first)):
            log = statistic(logarithm).made_by("log")
            total = log and self._logged_total(log.inputs[0])
            shift = total and self.moved_shift(total.exponent, total.axes, total.mask)
            # The maximum that was subtracted must return with the same derivative.
            if total and shift and first.shape == second.shape and unstopped(peak) == shift[1]:
                return Normalised("logsumexp", self._kept(shift[0], total.axes, total.mask))
        return None

    def _at_sub(self, logits: Value, normaliser: Value) -> Normalised | None:
        source, shape = _unbroadcast(normaliser, logits)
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
        is_shifted = self.moved_shift(logits, summed.axes, summed.mask) is not None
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
        if self._terms(cases[0]).number == nothing and self._same(choice, found.distribution.mask):
            return found._replace(clears_empty_rows=True)
        return None

    def _behind_log(self, value: Value) -> Value:
        log = statistic(value).made_by("log")
        return statistic(log.inputs[0]) if log else value

    def _logged_total(self, operand: Value) -> _Total | None:
        operand = statistic(operand)
        if absolute := operand.made_by("abs"):
            operand = statistic(absolute.inputs[0])
        return self._totals.get(operand)

    def _with_sink(self, summed: Value, extra: Value) -> tuple[_Total, Distribution] | None:
        """`sum(exp(logits - shift)) + exp(sink - shift)`, where the shift is the larger maximum."""
        total, exp = self._totals.get(statistic(summed)), extra.made_by("exp")
        own = total and total.exponent.made_by("sub")
        other = exp and exp.inputs[0].made_by("sub")
        if not (total and own and other) or own.inputs[1] is not other.inputs[1] or total.mask:
            return None
        (logits, shift), sink = own.inputs, other.inputs[0]
        rows = per_row(total.terms.shape, total.axes)
        if (
            logits.shape != total.terms.shape
            or not shift.shape == summed.shape == extra.shape == rows
        ):
            return None
        return total, Distribution(uncast(logits), total.axes, sink=sink)

    def _distribution(self, exponent: Value, axes: Axes, mask: Value | None) -> Distribution:
        """Drops shifts by the maximum, and an earlier log_softmax. They change no probability."""
        while shift := self.moved_shift(exponent, axes, mask):
            exponent = shift[0]
        kept = self._kept(exponent, axes, mask)
        earlier = self.found.get(kept.logits)
        if earlier and earlier.function == "log_softmax" and mask is None:
            return earlier.distribution if earlier.distribution.axes == axes else kept
        return kept

    def _kept(self, logits: Value, axes: Axes, mask: Value | None) -> Distribution:
        """Drops whatever is put in place of the entries that `mask` leaves out."""
        logits = uncast(logits)
        while mask and (select := logits.made_by("select_n")) and len(select.inputs) == 3:
            if not self._same(select.inputs[0], mask):
                break
            logits = uncast(select.inputs[2])
        return Distribution(logits, axes, mask)

    def _shift(self, value: Value, axes: Axes, mask: Value | None) -> _Shift | None:
        """None unless `value` is some logits less their maximum."""
        sub = uncast(value).made_by("sub")
        if sub is None or sub.inputs[0].shape != value.shape:
            return None
        logits, (source, shape) = sub.inputs[0], _unbroadcast(sub.inputs[1], value)
        peak = unstopped(source)
        reduction = self._behind_guards(peak[0]).made_by("reduce_max")
        if reduction is None or shape != per_row(value.shape, axes):
            return None
        if tuple(sorted(reduction.params["axes"])) != axes:
            return None
        reduced = self._kept(reduction.inputs[0], axes, mask)
        return (logits, peak) if reduced == self._kept(logits, axes, mask) else None

    def moved_shift(self, value: Value, axes: Axes, mask: Value | None) -> _Shift | None:
        """Like `_shift`, and through the transposes that `vmap` puts after the maximum."""
        if shift := self._shift(value, axes, mask):
            return shift
        sub = uncast(value).made_by("sub")
        if sub is None or (sub.inputs[0].shape, sub.inputs[1].shape) != (
            value.shape,
            per_row(value.shape, axes),
        ):
            return None
        logits, peak = _untransposed(sub.inputs[0]), _untransposed(unstopped(sub.inputs[1])[0])
        reduction = self._behind_guards(unstopped(peak)[0]).made_by("reduce_max")
        reduced = reduction and _untransposed(reduction.inputs[0])
        is_moved = reduced is logits and logits is not sub.inputs[0]
        return (sub.inputs[0], unstopped(sub.inputs[1])) if is_moved else None

    def _behind_guards(self, peak: Value) -> Value:
        """Looks through `initial=-inf`, and through the swap of an infinite maximum for 0."""
        kept, is_finite = self._masked(peak, 0)
        test = is_finite and is_finite.made_by("is_finite")
        if test and test.inputs[0] is kept:
            peak = unstopped(kept)[0]
        if larger := peak.made_by("max"):
            for floor, other in (larger.inputs, larger.inputs[::-1]):
                if self._terms(floor).number == -math.inf and other.shape == peak.shape:
                    return unstopped(other)[0]
        return peak

    def _hides_masked(self, total: _Total) -> bool:
        """Whether the exponent is -inf wherever the sum leaves an entry out."""
        if total.mask is None:
            return True
        shift = self._shift(total.exponent, total.axes, total.mask)
        mask = self._masked(uncast(shift[0] if shift else total.exponent), -math.inf)[1]
        return mask is not None and self._same(mask, total.mask)

    def _masked(self, value: Value, fill: float) -> tuple[Value, Value | None]:
        """Takes `where(mask, kept, fill)` apart."""
        select = value.made_by("select_n")
        if select and len(select.inputs) == 3 and select.inputs[0].dtype == bool:
            mask, other, kept = select.inputs
            if self._terms(other).number == fill:
                return kept, mask
        return value, None

    def _same(self, first: Value, second: Value) -> bool:
        terms: list[Term] = [self._terms(first), self._terms(second)]
        return terms[0] == terms[1]
