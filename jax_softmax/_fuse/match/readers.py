"""Recognises the gathers and sums that reduce a softmax to one number a row.

A summed expression is multiplied out, so that it does not matter how its author grouped it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jax_softmax._fuse.ir.graph import ELEMENTWISE, VIEWS, Node, Value, is_array
from jax_softmax._fuse.ir.terms import BOOL, Term, Terms, apply, combined, is_widening
from jax_softmax._fuse.ir.views import Axes, Shape, View
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.indices import Labels
from jax_softmax._fuse.match.normalisers import Distribution, Normalised, statistic, uncast

_FARTHEST, _MOST_PRODUCTS = 12, 8


class Rows(NamedTuple):
    """A distribution as a reader sees it."""

    distribution: Distribution
    views: tuple[View, ...] = ()
    is_frozen: bool = False  # It has passed through `stop_gradient`.

    @property
    def axes(self) -> Axes:
        axes = self.distribution.axes
        for view in self.views:
            axes = view.moved(axes) or axes
        return axes


@dataclasses.dataclass(frozen=True)
class Part:
    """`where(gates, factor * weight * quantity, 0)`, for each row.

    | quantity      | operand | is                                  |
    | logsumexp     |         | logsumexp(logits)                   |
    | logit         | labels  | logits[label]                       |
    | log_prob      | labels  | log p[label]                        |
    | log_prob_sum  |         | sum(log p)                          |
    | entropy       |         | -sum(p log p)                       |
    | divergence    | q       | sum(p (log p - log q))              |
    | soft_loss     | targets | -sum(targets * log p)               |
    | mean_logit    |         | sum(p * logits)                     |
    """

    quantity: str
    rows: Rows
    labels: Labels | None = None
    other: Rows | None = None
    targets: Term | None = None  # With labels, a weight for each class.
    factor: float = 1.0
    weight: Term | None = None
    gates: tuple[Term, ...] = ()
    skips_masked: bool = False  # The sum leaves out the entries that the distribution masks.
    skips_zero_targets: bool = False


class Reader(NamedTuple):
    """`value` is the sum of the parts, summed again over the axes `summed`."""

    value: Value
    parts: tuple[Part, ...]
    shape: Shape  # Of the array that it reduces.
    summed: Axes = ()


class _Entries(NamedTuple):
    function: str  # "softmax", "log_softmax", "logits", or "log_of_softmax", which may underflow.
    rows: Rows


class _Product(NamedTuple):
    factors: tuple[_Entries | Labels | Term, ...] = ()
    number: float = 1.0
    weight: Term | None = None
    gates: tuple[Term, ...] = ()  # Conditions on rows.
    guards: tuple[Term, ...] = ()  # Conditions on entries.

    def times(self, other: "_Product") -> "_Product":
        weight = combined("mul", self.weight, other.weight) if other.weight else self.weight
        return _Product(
            self.factors + other.factors,
            self.number * other.number,
            weight,
            self.gates + other.gates,
            self.guards + other.guards,
        )


def find(found: Mapping[Value, Normalised], terms: Terms, reads_sums: bool) -> list[Reader]:
    sources = {
        normalised.distribution.logits: Normalised("logits", normalised.distribution)
        for normalised in found.values()
        if normalised.function == "logsumexp"
    }
    sources |= {
        v: normalised for v, normalised in found.items() if normalised.function != "logsumexp"
    }
    parser = _Parser(sources, terms)
    reductions = dict.fromkeys(node for value in sources for node in _reductions_after(value))
    readers = [
        parser.gather(node) if node.name == "gather" else reads_sums and parser.sum(node)
        for node in reductions
        if all(map(is_array, node.inputs))
    ]
    folded = (_as_entropy(reader, found) for reader in readers if reader)
    return [reader for reader in folded if reader]


def _reductions_after(value: Value) -> Iterator[Node]:
    layer = [value]
    for _ in range(_FARTHEST):
        users = dict.fromkeys(user for value in layer for user in value.users)
        yield from (user for user in users if user.name in ("gather", "reduce_sum", "dot_general"))
        layer = [
            user.outputs[0] for user in users if user.name in ELEMENTWISE or user.name in VIEWS
        ]


def _as_entropy(reader: Reader, found: Mapping[Value, Normalised]) -> Reader | None:
    """`sum(p * logits)` is of use only as part of `logsumexp(logits) - sum(p * logits)`."""
    part = reader.parts[0]
    if all(part.quantity != "mean_logit" for part in reader.parts):
        return reader
    if reader.parts != (Part("mean_logit", Rows(part.rows.distribution)),) or reader.summed:
        return None
    if part.rows.distribution.mask is not None:  # An empty row then gives -inf, and not 0.
        return None
    value = reader.value
    while (user := value.only_user) and statistic(user.outputs[0]) is reader.value:
        value = user.outputs[0]
    for user in value.users:
        if user.name != "sub" or user.inputs[1] is not value or user.inputs[0].shape != value.shape:
            continue
        if found.get(statistic(user.inputs[0])) == Normalised("logsumexp", part.rows.distribution):
            return reader._replace(value=user.outputs[0], parts=(Part("entropy", part.rows),))
    return None


class _Parser:
    def __init__(self, sources: Mapping[Value, Normalised], terms: Terms) -> None:
        self._sources = sources
        self._small = terms
        self._terms = Terms(sources, opens_floats=True)

    def gather(self, node: Node) -> Reader | None:
        operand = node.inputs[0]
        term = self._terms(operand)
        axis = self._axis(term, operand.shape)
        labels = None if axis is None else indices.gathered_labels(node, axis, self._small)
        if axis is None or labels is None:
            return None
        # Only a gather's own result may be filled in, so nothing else may scale it.
        entries = self._entries(term, operand.shape)
        factor = -1.0 if term.op == "neg" else 1.0
        entries = entries or (self._entries(term.args[0], operand.shape) if factor < 0 else None)
        quantity = entries and {"log_softmax": "log_prob", "logits": "logit"}.get(entries.function)
        if not entries or not quantity:
            return None
        labels = labels._replace(fill=labels.fill * factor)
        part = Part(quantity, entries.rows, labels, factor=factor)
        return Reader(node.outputs[0], (part,), operand.shape)

    def sum(self, node: Node) -> Reader | None:
        shape = node.inputs[0].shape
        if node.name == "reduce_sum":
            term, axes = self._terms(node.inputs[0]), tuple(map(int, node.params["axes"]))
        else:
            (axes, other_axes), (batch, other_batch) = node.params["dimension_numbers"]
            is_aligned = (tuple(axes), tuple(batch)) == (tuple(other_axes), tuple(other_batch))
            has_no_free_axis = (
                len(axes) + len(batch) == len(shape) and shape == node.inputs[1].shape
            )
            if not (is_aligned and has_no_free_axis and list(batch) == sorted(batch)):
                return None
            term = apply("mul", *map(self._terms, node.inputs))
        axis = self._axis(term, shape)
        if (
            axis not in axes
            or axis is None
            or not jnp.issubdtype(node.outputs[0].dtype, jnp.floating)
        ):
            return None
        products = self._multiplied_out(term, shape, axis, False)
        parts = [self._part(product, axis) for product in products or ()]
        if not parts or None in parts:
            return None
        source = uncast(node.inputs[0]).node
        if source and any(call.has_rule for call in source.calls):
            # optax's safe loss gives a target of 0 its gradient all the same.
            parts = [p and dataclasses.replace(p, skips_zero_targets=False) for p in parts]
        summed = tuple(int(a) for a in axes if a != axis)
        return Reader(node.outputs[0], _with_divergences([p for p in parts if p]), shape, summed)

    def _axis(self, term: Term, shape: Shape) -> int | None:
        """The axis along which the first distribution in the term is normalised."""
        if entries := self._entries(term, shape):
            return entries.rows.axes[0]
        axes = (self._axis(arg, shape) for arg in term.args if term.op != "view")
        return next((axis for axis in axes if axis is not None), None)

    def _entries(self, term: Term, shape: Shape, is_frozen: bool = False) -> _Entries | None:
        if term.shape != shape:
            return None
        if term.op == "leaf":
            source = self._sources.get(term.what)
            if not source or len(source.distribution.axes) != 1 or source.distribution.sink:
                return None
            return _Entries(source.function, Rows(source.distribution, (), is_frozen))
        if term.op == "view":
            inner = self._entries(term.args[0], term.what.before, is_frozen)
            if inner is None or term.what.moved(inner.rows.axes) is None:
                return None
            return inner._replace(rows=inner.rows._replace(views=(*inner.rows.views, term.what)))
        if term.op == "stop_gradient":
            return self._entries(term.args[0], shape, True)
        if term.op == "cast" and is_widening(term.args[0].dtype, term.dtype):
            return self._entries(term.args[0], shape, is_frozen)
        if term.op in ("exp", "log") and (inner := self._entries(term.args[0], shape, is_frozen)):
            results = {("exp", "log_softmax"): "softmax", ("log", "softmax"): "log_of_softmax"}
            function = results.get((term.op, inner.function))
            return inner._replace(function=function) if function else None
        return None

    def _multiplied_out(
        self, term: Term, shape: Shape, axis: int, is_frozen: bool
    ) -> list[_Product] | None:
        op, args = term.op, term.args
        held = apply("stop_gradient", term) if is_frozen else term
        if term.number is not None:
            return [_Product(number=term.number)] if term.number else []
        if term.is_per_row((axis,)):
            return [_Product(weight=held)]
        if entries := self._entries(term, shape, is_frozen):
            return [_Product((entries,))] if entries.rows.axes == (axis,) else None
        if op == "cast" and (labels := indices.one_hot_labels(args[0], axis, shape[axis])):
            return [_Product((labels,))]
        if not self._is_structured(term, axis, shape[axis]):
            return [_Product((held,))]

        def inner(arg: Term) -> list[_Product] | None:
            return self._multiplied_out(arg, shape, axis, is_frozen or op == "stop_gradient")

        if op == "stop_gradient" or (op == "cast" and self._is_harmless(term)):
            return inner(args[0])
        if op == "neg":
            return _times(inner(args[0]), _MINUS)
        if op in ("add", "sub"):
            second = inner(args[1])
            return _plus(inner(args[0]), _times(second, _MINUS) if op == "sub" else second)
        if op == "mul":
            return _times(inner(args[0]), inner(args[1]))
        if op == "div" and args[1].is_per_row((axis,)):
            return _times(inner(args[0]), inner(combined("div", None, args[1])))
        if op != "select_n":
            return None
        choice, if_false, if_true = args
        if labels := indices.one_hot_labels(choice, axis, shape[axis]):
            if not if_false.is_per_row((axis,)):
                return None
            step = inner(if_true if if_false.number == 0 else combined("sub", if_true, if_false))
            return _plus(_times([_Product((labels,))], step), inner(if_false))
        if 0 not in (if_false.number, if_true.number):
            return None
        wanted = if_false.number == 0
        conditions = list(indices.conditions(choice, wanted))
        gates = tuple(c for c in conditions if c.is_per_row((axis,)))
        guards = tuple(c for c in conditions if c not in gates)
        return _times(
            [_Product(gates=gates, guards=guards)], inner(if_true if wanted else if_false)
        )

    def _is_structured(self, term: Term, axis: int, width: int) -> bool:
        """Whether a distribution or a one-hot is in it."""
        if term.op == "view":
            return any(value in self._sources for value in term.leaves())
        return (
            (term.op == "leaf" and term.what in self._sources)
            or indices.one_hot_labels(term, axis, width) is not None
            or any(self._is_structured(arg, axis, width) for arg in term.args)
        )

    def _is_harmless(self, cast: Term) -> bool:
        """It widens, or it rounds a one-hot's two values, which are then rounded no further."""
        source = cast.args[0]
        is_exact = source.op == "select_n" and {arg.number for arg in source.args[1:]} == {0, 1}
        return is_exact or is_widening(source.dtype, cast.dtype)

    def _part(self, product: _Product, axis: int) -> Part | None:
        entries = sorted(
            (f for f in product.factors if isinstance(f, _Entries)), key=lambda f: f.function
        )
        labels = [f for f in product.factors if isinstance(f, Labels)]
        dense = [f for f in product.factors if isinstance(f, Term)]
        if not entries or len(labels) > 1 or len(dense) > 1:
            return None
        logs, *others = entries
        rows, functions = logs.rows, tuple(entry.function for entry in entries)
        mask = rows.distribution.mask
        masks = set(indices.conditions(self._small(mask))) if mask and not rows.views else set()
        guards = [guard for guard in product.guards if guard not in masks]
        skips_zero_targets = bool(dense and guards)
        weighing = dense or others
        if not all(weighing and self._is_nonzero_test(guard, weighing[0]) for guard in guards):
            return None
        skips_masked = bool(masks) and masks <= {*product.guards, *product.gates}
        if len(guards) < len(product.guards) and not skips_masked:
            return None
        part = functools.partial(
            Part,
            rows=rows,
            factor=product.number,
            weight=product.weight,
            gates=product.gates,
            skips_masked=skips_masked,
        )
        if functions in (("log_softmax",), ("logits",)) and labels and not guards:
            quantity = "log_prob" if functions == ("log_softmax",) else "logit"
            return part(quantity, labels=labels[0], targets=dense[0] if dense else None)
        if labels:
            return None
        if functions == ("log_softmax",) and dense:
            return part(
                "soft_loss",
                targets=dense[0],
                factor=-product.number,
                skips_zero_targets=skips_zero_targets,
            )
        if functions == ("log_softmax",):
            return part("log_prob_sum")
        if dense or len(entries) != 2 or functions[1] != "softmax":
            return None
        if others[0].rows != rows:
            return (
                part("cross", rows=others[0].rows, other=rows)
                if functions[0] == "log_softmax"
                else None
            )
        if functions[0] == "logits":
            return part("mean_logit")
        return None if functions[0] == "softmax" else part("entropy", factor=-product.number)

    def _is_nonzero_test(self, guard: Term, weights: _Entries | Term) -> bool:
        """Whether the guard only leaves out entries that are weighed by 0."""
        test, op = (
            (guard.args[0], "not " + guard.args[0].op) if guard.op == "not" else (guard, guard.op)
        )
        if test.dtype != BOOL or len(test.args) != 2 or test.args[1].number != 0:
            return False
        if isinstance(weights, Term):
            return op in ("ne", "not eq") and test.args[0] == weights
        tested = self._entries(test.args[0], test.shape)
        is_same = tested is not None and tested.function == weights.function == "softmax"
        return (
            is_same
            and tested is not None
            and tested.rows[:2] == weights.rows[:2]
            and op in ("ne", "not eq", "gt")
        )


_MINUS = [_Product(number=-1.0)]


def _plus(first: list[_Product] | None, second: list[_Product] | None) -> list[_Product] | None:
    return None if first is None or second is None else first + second


def _times(first: list[_Product] | None, second: list[_Product] | None) -> list[_Product] | None:
    if first is None or second is None or len(first) * len(second) > _MOST_PRODUCTS:
        return None
    return [a.times(b) for a, b in itertools.product(first, second)]


def _with_divergences(parts: list[Part]) -> tuple[Part, ...]:
    """`sum(p log q)` is `-divergence - entropy`, and that entropy often cancels another."""
    result = [part for part in parts if part.quantity != "cross"]
    for cross in (part for part in parts if part.quantity == "cross"):
        entropy = dataclasses.replace(cross, quantity="entropy", other=None)
        alike = [
            p for p in result if dataclasses.replace(p, skips_masked=cross.skips_masked) == entropy
        ]
        if alike:
            result.remove(alike[0])
        else:
            result.append(dataclasses.replace(entropy, factor=-cross.factor))
        result.append(dataclasses.replace(cross, quantity="divergence", factor=-cross.factor))
    return tuple(result)
