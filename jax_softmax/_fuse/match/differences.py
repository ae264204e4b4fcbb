"""Joins a logsumexp to the logit, or the mean logit, that some sum subtracts from it.

The first gives a log-probability, and the second an entropy. The sum's terms may come in any order.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.terms import Terms, is_widening
from jax_softmax._fuse.ir.views import keeps_order
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.normalisers import Normalised, without_shift
from jax_softmax._fuse.match.parts import Part, Reader

_DEEPEST, _MOST_ANCESTORS = 8, 64


def joined(
    reader: Reader, found: Mapping[Value, Normalised], read: Collection[Value], terms: Terms
) -> Reader | None:
    """The reader of that sum. `read` are the values that a kernel might give."""
    part, *others = reader.parts
    rows, value = part.rows, reader.value
    is_plain = not (others or reader.summed or part.weight or part.gates or part.guards)
    # With a mask, an empty row's difference is -inf, and its entropy 0.
    if not is_plain or (part.quantity == "mean_logit" and rows.distribution.mask is not None):
        return None
    normaliser = Normalised("logsumexp", rows.distribution)
    for _ in range(_DEEPEST):
        user = value.only_user
        if user is None or value not in dict(_operands(user, terms)):
            return None
        value = user.outputs[0]
        addends = _addends(value, reader.value, found, terms)
        factor = addends.pop(reader.value, 0)
        wanted = -factor * part.factor
        partner = next((v for v in addends if found.get(v) == normaliser), None)
        if partner is None or not wanted or addends.pop(partner) != wanted:
            continue
        # A logit needs no partner, and beside an extreme one the order of the terms shows.
        if part.labels and (addends or _depend_on(list(part.labels.columns.leaves()), read)):
            return None
        if _depend_on(addends, read):
            return None
        if part.quantity == "mean_logit":
            part = Part("entropy", rows, factor=wanted)
        else:
            part = dataclasses.replace(
                part,
                quantity="log_prob",
                factor=-wanted,
                is_difference=True,
                is_shifted=_cancels_a_shift(part, terms),
            )
        rest = tuple((factor, addend) for addend, factor in addends.items())
        return reader._replace(value=value, parts=(part,), rest=rest)
    return None


def _cancels_a_shift(logit: Part, terms: Terms) -> bool:
    """It would not for a label out of range that gives a logit of 0, as a one-hot's does."""
    labels, distribution = logit.labels, logit.rows.distribution
    has_a_logit = labels is not None and (labels.outside == "clip" or labels.is_nan_outside)
    return has_a_logit and without_shift(distribution, terms) != distribution


def _addends(
    root: Value, read: Value, found: Mapping[Value, Normalised], terms: Terms
) -> dict[Value, float]:
    """The factor of each term of a sum."""
    addends: dict[Value, float] = {}
    pending = [(root, 1.0, 0)]
    while pending:
        value, factor, depth = pending.pop()
        is_closed = value is read or value in found or depth > _DEEPEST
        operands = _operands(value.node, terms) if value.node and not is_closed else []
        pending += [(operand, factor * more, depth + 1) for operand, more in operands]
        if not operands:
            addends[value] = addends.get(value, 0) + factor
    return addends


def _operands(node: Node, terms: Terms) -> list[tuple[Value, float]]:
    """Those that the step only scales and adds, entry by entry and in order, with their factors."""
    name, inputs, result = node.name, node.inputs, node.outputs[0]
    if name in ("add", "sub") and inputs[0].shape == inputs[1].shape:
        return [(inputs[0], 1), (inputs[1], 1 if name == "add" else -1)]
    if name in ("mul", "div"):
        for operand, other in (inputs, inputs[::-1])[: 1 + (name == "mul")]:
            scale = terms(other).number
            if scale and math.isfinite(scale) and operand.shape == result.shape:
                return [(operand, scale if name == "mul" else 1 / scale)]
        return []
    if name in ("neg", "pvary", "convert_element_type"):
        is_exact = is_widening(inputs[0].dtype, result.dtype)
        return [(inputs[0], -1 if name == "neg" else 1)] if is_exact else []
    return [(inputs[0], 1)] if keeps_order(node) or indices.is_squeeze(node, terms) else []


def _depend_on(values: Collection[Value], read: Collection[Value]) -> bool:
    """As far as a short search shows. The engine refuses a circle that it misses."""
    pending = list(values)
    for _ in range(_MOST_ANCESTORS):
        if not pending:
            break
        value = pending.pop(0)
        if value in read:
            return True
        pending += value.node.inputs if value.node else ()
    return False
