"""Finds the weighted sum that a function makes of a loss's rows.

Its weights are the rows' cotangents but for one factor, and do not depend on the logits. So each
chunk's gradient can be computed in the forward pass, while its logits are still there.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_softmax._fuse.ir.graph import MARKS, VIEWS, Graph, Node, Value, is_array
from jax_softmax._fuse.match.look_through import statistic
from jax_softmax._fuse.match.parts import Part, Reader
from jax_softmax._fuse.rules.head.product import Product
from jax_softmax._fuse.rules.rule import Refusal
from jax_softmax._ops.linear.head import needs_loss_scale

_LINEAR_IN_ALL = frozenset(
    {*VIEWS, *MARKS, "add", "add_any", "sub", "neg", "select_n", "convert_element_type", "copy"}
    | {"reduce_sum", "cumsum", "concatenate", "pad", "rev", "reshard", "pvary"}
)
_LINEAR_IN_EITHER = frozenset({"mul", "dot_general"})
_LINEAR_IN_THE_FIRST = frozenset({"div", "gather", "dynamic_slice"})
_SCALINGS = frozenset({"mul", "div", "neg", "convert_element_type"})


class Total(NamedTuple):
    """`steps` compute one number, which is linear in the readers' values and in the `squares`."""

    value: Value
    steps: list[Node]
    squares: dict[Value, Reader]  # Of a logsumexp, as a z-loss has.
    others: list[Value]  # The steps' other inputs.


def find_total(graph: Graph, product: Product, readers: Sequence[Reader]) -> Total | None:
    """The total through which the graph's first result gets all its gradient from the readers.

    JAX differentiates the first result, and takes any others for auxiliary. None if no result has
    such a gradient.
    """
    live = [r for r in readers if not all(part.rows.is_frozen for part in r.parts)]
    moving = _reached((reader.value for reader in live), _passes_gradient)
    goal = next((value for value in graph.outputs if value.is_output and value in moving), None)
    if goal is None:
        return None
    logsumexps = {r.value: r for r in live if r.parts == (Part("logsumexp", r.parts[0].rows),)}
    squares = {
        value: logsumexps[root]
        for value in moving
        if (base := _squared(value)) and (root := _among(base, logsumexps))
    }
    sources = {reader.value for reader in live} | squares.keys()
    steps, used = _steps_to(goal, moving, sources)
    for reader in live:
        if reader.value in used and any(p.formula or p.hides_nan for p in reader.parts):
            raise Refusal("its loss is not linear in the log-probability", reader.value.node)

    dependent = _reached(product.node.outputs, lambda _: True)
    value, steps = _first_number(steps, used, moving, dependent)
    between = [product.kernel, product.logits.source, *used, *(step.outputs[0] for step in steps)]
    if any(needs_loss_scale(each.dtype) for each in between):
        raise Refusal("in float16 a loss scale must reach the logits' gradient", value.node)
    if _varying(value) != _varying(product.logits.source):
        raise Refusal("its weights differ between devices that share its logits", value.node)
    others = [v for step in steps for v in step.inputs if v not in moving]
    return Total(value, steps, {v: r for v, r in squares.items() if v in used}, others)


def _steps_to(
    goal: Value, moving: set[Value], sources: set[Value]
) -> tuple[list[Node], set[Value]]:
    """The steps from the sources to the goal, in order, and the sources that they read."""
    steps, used, pending = set[Node](), set[Value](), [goal]
    while pending:
        value = pending.pop()
        if value in sources:
            used.add(value)
        elif value.node and value.node not in steps:
            steps.add(value.node)
            pending += [operand for operand in value.node.inputs if operand in moving]
    return sorted(steps, key=lambda step: step.index), used


def _first_number(
    steps: list[Node], sources: set[Value], moving: set[Value], dependent: set[Value]
) -> tuple[Value, list[Node]]:
    """The first single number that all the steps lead through, and the steps up to it.

    It takes in any scalings that follow, so that the gradients are rounded only once.
    """
    unread = collections.Counter(v for step in steps for v in {*step.inputs} if v in moving)
    live = set(sources)

    def is_one_number() -> bool:
        return len(live) == 1 and math.prod(next(iter(live)).shape) == 1

    for count, step in enumerate(steps):
        obstacle = _obstacle(step, moving, dependent)
        is_scaling = step.name in _SCALINGS and math.prod(step.outputs[0].shape) == 1
        if is_one_number() and (obstacle or not is_scaling or unread[next(iter(live))] > 1):
            return live.pop(), steps[:count]
        if obstacle:
            raise Refusal(obstacle, step)
        unread.subtract({*step.inputs})
        live = {value for value in live if unread[value] > 0} | {step.outputs[0]}
    if not is_one_number():
        raise Refusal("the function returns its losses, and not their sum")
    return live.pop(), steps


def _obstacle(step: Node, moving: set[Value], dependent: set[Value]) -> str | None:
    places = [place for place, value in enumerate(step.inputs) if value in moving]
    is_linear = (
        step.name in _LINEAR_IN_ALL
        or (step.name in _LINEAR_IN_EITHER and len(places) == 1)
        or (step.name in _LINEAR_IN_THE_FIRST and places == [0])
    )
    if not is_linear:
        return f"`{step.name}` follows its loss, which is then no weighted sum"
    if any(value in dependent and value not in moving for value in step.inputs):
        return "the weights of its sum depend on the logits"
    return None


def _reached(values: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
    reached = set(values)
    pending = list(reached)
    while pending:
        results = {value for user in pending.pop().users for value in user.outputs}
        new = set(filter(passes, results - reached))
        reached |= new
        pending += new
    return reached


def _passes_gradient(value: Value) -> bool:
    is_float = is_array(value) and jnp.issubdtype(value.dtype, jnp.inexact)
    return is_float and not value.made_by("stop_gradient")


def _squared(value: Value) -> Value | None:
    node = value.made_by("square", "integer_pow", "mul")
    is_square = node and len({*node.inputs}) == 1 and node.params.get("y", 2) == 2
    return node.inputs[0] if node and is_square else None


def _among(value: Value, known: Iterable[Value]) -> Value | None:
    """The known value that this is, but for its shape or a cast."""
    return next((other for other in known if statistic(other) is statistic(value)), None)


def _varying(value: Value) -> frozenset[object]:
    return value.aval.manual_axis_type.varying
