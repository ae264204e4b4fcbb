"""Steps that leave ordinary logits as they are: a wide clip, or a swap of NaN or infinity."""

from collections.abc import Sequence

from jax_softmax._fuse.ir.graph import Node
from jax_softmax._fuse.ir.terms import Term, Terms, apply

# A bound that is nearer to 0 is likely to cut some logits in every batch.
_NEAREST_BOUND = 50


def is_guard(node: Node, position: int, others: Sequence[Term]) -> bool:
    """Of a step whose input at `position` is the logits."""
    if node.name == "select_n":
        return position > 0 and len(others) == 2 and _tests_for_extremes(others[0])
    signs = {"max": (-1,), "min": (1,), "clamp": (-1, 1)}.get(node.name, ())
    bounds = [sign * (other.number or 0) for sign, other in zip(signs, others, strict=False)]
    return bool(bounds) and min(bounds) >= _NEAREST_BOUND


def idleness(node: Node, position: int, terms: Terms) -> Term:
    """True where the guard changes neither an entry nor its gradient."""
    args = [terms.of_operand(value, len(node.outputs[0].shape)) for value in node.inputs]
    if node.name == "select_n":
        return args[0] if position == 2 else apply("not", args[0])
    if node.name == "clamp":
        return apply("and", apply("gt", args[1], args[0]), apply("lt", args[1], args[2]))
    return apply("gt" if node.name == "max" else "lt", args[position], args[1 - position])


def _tests_for_extremes(test: Term) -> bool:
    if test.op in ("not", "and", "or"):
        return all(map(_tests_for_extremes, test.args))
    if test.op not in ("eq", "ne", "lt", "le", "gt", "ge"):
        return test.op == "is_finite"
    is_far = any(abs(arg.number or 0) >= _NEAREST_BOUND for arg in test.args)
    return is_far or test.args[0] == test.args[1]
