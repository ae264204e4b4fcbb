"""What an expression with a one-hot in it comes to at the label, and at the other classes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.graph import Graph, Node
from jax_softmax._fuse.ir.releases import body
from jax_softmax._fuse.ir.terms import BOOL, Term, Terms, leaf, number
from jax_softmax._fuse.match import indices

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "cast": lambda scalar: scalar,
    "max": np.maximum,
    "min": np.minimum,
    "log": np.log,
}


class ByLabel(NamedTuple):
    labels: indices.Labels
    at_label: Term
    elsewhere: Term


def split(term: Term, axis: int, width: int) -> ByLabel | None:
    """None unless the term has exactly one one-hot along the axis."""
    found = {
        t: labels for t in _reachable(term) if (labels := indices.one_hot_labels(t, axis, width))
    }
    if len(set(found.values())) != 1:
        return None
    on, off = (
        _replaced(term, dict.fromkeys(found, number(flag, len(term.shape), BOOL)))
        for flag in (True, False)
    )
    return ByLabel(next(iter(found.values())), on, off)


def _reachable(term: Term) -> list[Term]:
    return [term, *(t for arg in term.args if term.is_elementwise for t in _reachable(arg))]


def _replaced(term: Term, changes: Mapping[Term, Term]) -> Term:
    if term in changes or not term.is_elementwise:
        return changes.get(term, term)
    return _simplified(term.with_args(*(_replaced(arg, changes) for arg in term.args)))


def _simplified(term: Term) -> Term:
    """It takes 0 times anything for 0. Where the code has NaN, this is the value that was meant."""
    op, args, rank = term.op, term.args, len(term.shape)
    numbers = [arg.number for arg in args]
    if op == "rule":
        return _linear_form(term) or term
    if op == "select_n" and numbers[0] is not None:
        return args[1 + numbers[0]]
    if op == "select_n" and args[1] == args[2]:
        return args[1]
    if op in _ON_NUMBERS and None not in numbers:
        with np.errstate(all="ignore"):
            return number(_ON_NUMBERS[op](*numbers), rank, term.dtype)
    if op == "not" and term.dtype == BOOL and numbers[0] is not None:
        return number(not numbers[0], rank, BOOL)
    if (op == "mul" and 0 in numbers) or (op == "div" and numbers[0] == 0):
        return number(0, rank, term.dtype)
    if op in ("and", "or") and term.dtype == BOOL and (op == "or") in numbers:
        return number(op == "or", rank, BOOL)
    idle = {"add": 0, "mul": 1, "and": True, "or": False}.get(op)
    if idle is not None and idle in numbers and (op in ("add", "mul") or term.dtype == BOOL):
        return args[1 - numbers.index(idle)]
    return term


def _linear_form(call: Term) -> Term | None:
    """0 or the one operand that is no number, if both the function and its rule come to that."""
    node: Node = call.what
    places = [place for place, arg in enumerate(call.args) if arg.number is None]
    if len(places) != 1 or node.equation.effects or node.inputs[places[0]].dtype != call.dtype:
        return None
    (place,), like = places, node.outputs[0].aval
    if node.inputs[place].shape != like.shape or like.manual_axis_type.varying:
        return None
    if not jnp.issubdtype(call.dtype, jnp.floating):
        return None

    def with_rule(operands: list[Any], direction: jax.Array) -> Any:
        def function(x: jax.Array) -> Any:
            return node.bind([*operands[:place], x, *operands[place + 1 :]])[0]

        return jax.jvp(function, (operands[place],), (direction,))

    try:
        with node.equation.ctx.manager:
            traced = jax.make_jaxpr(with_rule)([v.aval for v in node.inputs], like)
    except Exception:  # The program may never call the rule, so its errors are not ours to raise.
        return None
    (value,), (x,) = _results(Graph(node.params["call_jaxpr"]), call, place)
    (ruled_value, tangent), (ruled_x, direction) = _results(Graph(traced), call, place)
    is_zero = value.number == 0 and tangent.number == 0
    if not is_zero and (value, tangent) != (x, direction):
        return None
    # A rule usually calls its own function for the value.
    inner = ruled_value.what.made_by(node.name) if ruled_value.op == "leaf" else None
    if not (inner and _is_same_call(inner, node, ruled_x, place)) and ruled_value != (
        value if is_zero else ruled_x
    ):
        return None
    return number(0, len(call.shape), call.dtype) if is_zero else call.args[place]


def _results(graph: Graph, call: Term, place: int) -> tuple[list[Term], list[Term]]:
    """A graph's results given the call's numbers, and the inputs that remain."""
    extra = len(graph.outputs) - 1  # The tangent, which is the last input.
    inputs = graph.inputs[len(graph.inputs) - len(call.args) - extra :]
    terms, rank = Terms(opens_floats=True), len(call.what.outputs[0].shape)
    changes = {
        terms.of_operand(value, rank): number(arg.number, rank, arg.dtype)
        for value, arg in zip(inputs, call.args, strict=False)
        if arg.number is not None
    }
    results = [_replaced(terms(value), changes) for value in graph.outputs]
    return results, [leaf(value) for value in (inputs[place], *inputs[len(call.args) :])]


def _is_same_call(inner: Node, outer: Node, x: Term, place: int) -> bool:
    sources = [body(node.params["call_jaxpr"]).debug_info.func_src_info for node in (inner, outer)]
    is_on_inputs = all(value.node is None for value in inner.inputs)
    return sources[0] == sources[1] and is_on_inputs and inner.inputs[place] is x.what
