"""Reads what is summed along a row as a sum of known quantities.

The expression is multiplied out, so that it does not matter how its author grouped it. That stops
short of any two sums that could cancel, since one extreme logit would then round the rest away.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import (
    FLOAT32,
    Term,
    apply,
    cast,
    combined,
    is_widening,
    picked,
)
from jax_softmax._fuse.ir.views import Shape, per_row
from jax_softmax._fuse.match import indices, one_hots
from jax_softmax._fuse.match.indices import Labels
from jax_softmax._fuse.match.normalisers import Normalised
from jax_softmax._fuse.match.parts import LOG_PROB, Part, Rows

_MOST_MONOMIALS = 8
_UNDERFLOW = -104  # The exponential of anything less is 0 in float32.
_COMPOSITIONS = {
    ("exp", "log_softmax"): "softmax",
    ("exp", "log_of_softmax"): "softmax",
    ("log", "softmax"): "log_of_softmax",
}
# Tests that fail where a probability is 0, and whether each fails for NaN too.
_TESTS_OF_WEIGHT = {"ne": False, "not eq": False, "not le": False, "gt": True}


class Entries(NamedTuple):
    """`function` is "softmax", "log_softmax" or "logits", or one that is log_softmax only where
    the softmax is not 0: "log_of_softmax" or "floored_log"."""

    function: str
    rows: Rows


class _Monomial(NamedTuple):
    """One term of the multiplied-out sum, as its factors."""

    entries: tuple[Entries, ...] = ()
    dense: tuple[Term, ...] = ()  # Other factors that change along a row.
    number: float = 1.0
    weight: Term | None = None
    gates: tuple[Term, ...] = ()  # Conditions on rows.
    guards: tuple[Term, ...] = ()  # Conditions on entries,
    shields: tuple[Term, ...] = ()  # and those of them that enclose a weight and its logarithm.

    def times(self, other: "_Monomial") -> "_Monomial":
        return _Monomial(
            tuple(sorted(self.entries + other.entries, key=lambda entries: entries.function)),
            self.dense + other.dense,
            self.number * other.number,
            combined("mul", self.weight, other.weight) if other.weight else self.weight,
            self.gates + other.gates,
            self.guards + other.guards,
            self.shields + other.shields,
        )


Monomials = list[_Monomial] | None


def entries_of(
    term: Term, shape: Shape, sources: Mapping[Value, Normalised], is_frozen: bool = False
) -> Entries | None:
    """What the term holds, if that is one function of one distribution."""
    op, args = term.op, term.args
    if term.shape != shape:
        return None
    if op == "leaf":
        source = sources.get(term.what)
        if not source or len(source.distribution.axes) != 1 or source.distribution.sink:
            return None
        return Entries(source.function, Rows(source.distribution, (), is_frozen))
    if op == "view":
        inner = entries_of(args[0], term.what.before, sources, is_frozen)
        if inner is None or term.what.moved(inner.rows.axes) is None:
            return None
        return inner._replace(rows=inner.rows._replace(views=(*inner.rows.views, term.what)))
    if op == "stop_gradient" or (op == "cast" and is_widening(args[0].dtype, term.dtype)):
        return entries_of(args[0], shape, sources, is_frozen or op == "stop_gradient")
    if op in ("exp", "log") and (inner := entries_of(args[0], shape, sources, is_frozen)):
        function = _COMPOSITIONS.get((op, inner.function))
        return inner._replace(function=function) if function else None
    return None


@dataclasses.dataclass
class Summands:
    """Reads terms of one `shape`, whose rows lie along `axis`."""

    sources: Mapping[Value, Normalised]
    shape: Shape
    axis: int

    def parts(self, term: Term) -> list[Part] | None:
        split = one_hots.split(term, self.axis, self.shape[self.axis])
        return (split and self._with_labels(split)) or self._whole_rows(self._monomials(term))

    def at_label(self, term: Term, labels: Labels) -> list[Part] | None:
        """The term's entry at each row's label."""
        monomials = self._monomials(term)
        parts = [self._linear_at_label(monomial, labels) for monomial in monomials or ()]
        if monomials is not None and None not in parts:
            return list(filter(None, parts))
        return self.formula(term, labels)

    def formula(self, term: Term, labels: Labels) -> list[Part] | None:
        """Any function of the label's probability, such as a focal loss."""
        read: set[Rows] = set()
        log_prob = Term("leaf", per_row(self.shape, (self.axis,)), FLOAT32, what=LOG_PROB)

        def for_each_row(term: Term) -> Term | None:
            entries = self._entries(term)
            if (
                entries
                and entries.function in ("softmax", "log_softmax")
                and not term.is_elementwise
            ):
                read.add(entries.rows)
                is_log = entries.function == "log_softmax"
                return cast(log_prob if is_log else apply("exp", log_prob), term.dtype)
            if not self._is_structured(term):
                return picked(term, labels.columns, self.axis)
            args = list(map(for_each_row, term.args))
            if term.op == "rule" or not term.is_elementwise or None in args:
                return None
            return term.with_args(*filter(None, args))

        formula = for_each_row(term)
        if formula is None or [rows.axes for rows in read] != [(self.axis,)]:
            return None
        return [Part("log_prob", read.pop(), labels, formula=formula)]

    def _with_labels(self, split: one_hots.ByLabel) -> list[Part] | None:
        labels, others = split.labels, self._monomials(split.elsewhere)
        if not others:
            return None if others is None else self.at_label(split.at_label, labels)
        whole = self._whole_rows(others)
        if whole is None or [part.quantity for part in whole] != ["log_prob_sum"]:
            return None
        # Label smoothing. If the label weighs most, the whole row's sum cancels nothing.
        (other,), own = others, self._monomials(split.at_label)
        if (
            own
            and own == [other._replace(number=own[0].number)]
            and own[0].number / other.number >= 1
        ):
            excess = other._replace(number=own[0].number - other.number)
            part = self._linear_at_label(excess, labels) if excess.number else None
            return [part, *whole] if part else whole
        parts = self.at_label(split.at_label, labels)
        rest = dataclasses.replace(whole[0], quantity="other_sum", labels=labels)
        return None if parts is None else [*parts, rest]

    def _linear_at_label(self, monomial: _Monomial, labels: Labels) -> Part | None:
        functions = [entries.function for entries in monomial.entries]
        if functions not in (["log_softmax"], ["logits"]):
            return None
        if any(map(self._is_structured, monomial.guards)):
            return None
        weight = monomial.weight
        for factor in monomial.dense:
            weight = combined("mul", weight, picked(factor, labels.columns, self.axis))
        guards = (picked(guard, labels.columns, self.axis) for guard in monomial.guards)
        return Part(
            "logit" if functions == ["logits"] else "log_prob",
            monomial.entries[0].rows,
            labels,
            factor=monomial.number,
            weight=weight,
            gates=(*monomial.gates, *guards),
        )

    def _whole_rows(self, monomials: Monomials) -> list[Part] | None:
        parts = [self._whole_row(monomial) for monomial in monomials or ()]
        if not parts or None in parts:
            return None
        joined = _with_divergences(list(filter(None, parts)))
        # An entropy is small. Divergences are never negative, so like multiples of them add up.
        large = [part for part in joined if part.quantity != "entropy"]
        kinds = {(p.quantity, p.factor > 0, p.weight) for p in large}
        return joined if len(large) < 2 or (len(kinds) == 1 and large[0].other) else None

    def _whole_row(self, monomial: _Monomial) -> Part | None:
        if not monomial.entries or len(monomial.entries) + len(monomial.dense) > 2:
            return None
        function, rows = monomial.entries[0]
        factors: list[Entries | Term] = [*monomial.entries[1:], *monomial.dense]
        weights = factors[0] if factors else None
        tests = {guard: self._fails_for_nan(guard, weights) for guard in monomial.guards}
        guards = tuple(guard for guard, fails in tests.items() if fails is None)
        if any(map(self._is_structured, guards)):
            return None
        part = functools.partial(
            Part,
            rows=rows,
            factor=monomial.number,
            weight=monomial.weight,
            gates=monomial.gates,
            guards=guards,
            hides_nan=any(tests[guard] for guard in monomial.shields),
        )
        if not isinstance(weights, Entries):
            if function != "log_softmax" or weights is None:
                return part("log_prob_sum") if function == "log_softmax" else None
            is_tested = len(guards) < len(tests)
            loss = part("soft_loss", targets=weights, factor=-monomial.number)
            return dataclasses.replace(loss, skips_zero_targets=is_tested, hides_nan=is_tested)
        if weights.function != "softmax" or function == "softmax":
            return None
        if weights.rows != rows:
            return (
                part("cross", rows=weights.rows, other=rows) if function == "log_softmax" else None
            )
        return (
            part("mean_logit") if function == "logits" else part("entropy", factor=-monomial.number)
        )

    def _fails_for_nan(self, guard: Term, weights: Entries | Term | None) -> bool | None:
        """None unless the guard leaves out only the entries that are weighed by 0."""
        test = guard.args[0] if guard.op == "not" else guard
        op = test.op if test is guard else f"not {test.op}"
        if weights is None or not test.is_elementwise:
            return None
        tested, bound = test.args[0], test.args[-1].number
        if isinstance(weights, Term):
            return False if op in ("ne", "not eq") and (tested, bound) == (weights, 0) else None
        if tested.op == "abs" and bound == math.inf and op in ("ne", "not eq"):
            tested, bound = tested.args[0], -math.inf  # As `isinf` spells it.
        entries = self._entries(tested)
        if entries is None or entries.rows[:2] != weights.rows[:2] or entries.function == "logits":
            return None
        if entries.function == "softmax":
            return _TESTS_OF_WEIGHT.get(op) if bound == 0 else None
        return (
            True if op == "is_finite" else _TESTS_OF_WEIGHT.get(op) if bound == -math.inf else None
        )

    def _monomials(self, term: Term) -> Monomials:
        """With like monomials added up."""
        if (monomials := self._multiplied_out(term, False)) is None:
            return None
        numbers: dict[_Monomial, float] = {}
        for monomial in monomials:
            like = monomial._replace(number=1.0)
            numbers[like] = numbers.get(like, 0) + monomial.number
        return [like._replace(number=number) for like, number in numbers.items() if number]

    def _multiplied_out(self, term: Term, is_frozen: bool) -> Monomials:
        op, args = term.op, term.args
        held = apply("stop_gradient", term) if is_frozen else term
        if term.number is not None:
            return [_Monomial(number=term.number)] if term.number else []
        if term.is_per_row((self.axis,)):
            return [_Monomial(weight=held)]
        if entries := self._entries(term, is_frozen) or self._floored(term, is_frozen):
            return [_Monomial((entries,))] if entries.rows.axes == (self.axis,) else None
        if not self._is_structured(term):
            return [_Monomial(dense=(held,))]

        def inner(arg: Term) -> Monomials:
            return self._multiplied_out(arg, is_frozen or op == "stop_gradient")

        if op == "stop_gradient" or (op == "cast" and is_widening(args[0].dtype, term.dtype)):
            return inner(args[0])
        if op == "neg":
            return _times(inner(args[0]), _MINUS)
        if op in ("add", "sub"):
            first, second = inner(args[0]), inner(args[1])
            second = _times(second, _MINUS) if op == "sub" else second
            return None if first is None or second is None else first + second
        if op == "mul":
            return _times(inner(args[0]), inner(args[1]))
        if op == "div" and args[1].is_per_row((self.axis,)):
            return _times(inner(args[0]), inner(combined("div", None, args[1])))
        if op != "select_n" or 0 not in (args[1].number, args[2].number):
            return None
        wanted = args[1].number == 0
        monomials = inner(args[1 + wanted])
        return monomials and self._only_where(indices.conditions(args[0], wanted), monomials)

    def _only_where(
        self, conditions: Iterable[Term], monomials: list[_Monomial]
    ) -> list[_Monomial]:
        conditions = list(conditions)
        gates = tuple(c for c in conditions if c.is_per_row((self.axis,)))
        guards = tuple(c for c in conditions if c not in gates)
        return [
            p.times(_Monomial(gates=gates, guards=guards, shields=guards * (len(p.entries) > 1)))
            for p in monomials
        ]

    def _floored(self, term: Term, is_frozen: bool) -> Entries | None:
        for floor, logs in (term.args, term.args[::-1]) if term.op == "max" else ():
            entries = self._entries(logs, is_frozen)
            if entries and entries.function == "log_softmax" and (floor.number or 0) <= _UNDERFLOW:
                return entries._replace(function="floored_log")
        return None

    def _entries(self, term: Term, is_frozen: bool = False) -> Entries | None:
        return entries_of(term, self.shape, self.sources, is_frozen)

    def _is_structured(self, term: Term) -> bool:
        """Whether a distribution is in it."""
        return any(value in self.sources for value in term.leaves())


_MINUS = [_Monomial(number=-1.0)]


def _times(first: Monomials, second: Monomials) -> Monomials:
    if first is None or second is None or len(first) * len(second) > _MOST_MONOMIALS:
        return None
    return [a.times(b) for a, b in itertools.product(first, second)]


def _with_divergences(parts: list[Part]) -> list[Part]:
    """`sum(p log q)` is `-divergence - entropy`, and that entropy often cancels another."""
    result = [part for part in parts if part.quantity != "cross"]
    for cross in (part for part in parts if part.quantity == "cross"):
        entropy = dataclasses.replace(cross, quantity="entropy", other=None)
        if entropy in result:
            result.remove(entropy)
        else:
            result.append(dataclasses.replace(entropy, factor=-cross.factor))
        result.append(dataclasses.replace(cross, quantity="divergence", factor=-cross.factor))
    return result
