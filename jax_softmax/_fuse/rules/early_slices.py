"""Moves a slice of tokens ahead of the product that makes their logits. XLA does not.

Models make the logits of every token, and then keep those of the answer, or of the last token. This
changes the graph itself, before any rule reads it, so the rules see only the logits that are kept.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax_softmax._fuse.ir.graph import ELEMENTWISE, MARKS, Graph, Node, Value, is_array
from jax_softmax._fuse.model import cost

# The hidden states are copied, so the slice must drop this share of the tokens. A loss's kernel
# skips a shift by one at no cost.
_LEAST_DROPPED_SHARE = 1 / 16
_LEAST_DROPPED_GIGABYTES = 1 / 16


def move(graph: Graph) -> list[Node]:
    """Returns the steps that it has replaced. No call that held one may stay whole."""
    moved = []
    for node in [node for node in graph.nodes if node.name in ("slice", "dynamic_slice")]:
        if steps := _steps_from_a_product(node):
            _move(graph, node, steps)
            moved += [*steps, node]
    return moved


def _steps_from_a_product(cut: Node) -> list[Node] | None:
    """The product and the steps after it, if they treat the tokens alike and serve only `cut`."""
    value, kept = cut.inputs[0], cut.outputs[0]
    if not (is_array(value) and is_array(kept)) or value.shape[-1:] != kept.shape[-1:]:
        return None
    dropped = math.prod(value.shape) - math.prod(kept.shape)
    if (
        dropped < _LEAST_DROPPED_SHARE * math.prod(value.shape)
        or dropped * value.dtype.itemsize < _LEAST_DROPPED_GIGABYTES * cost.GIGABYTE
    ):
        return None
    axes = [axis for axis, size in enumerate(value.shape) if size != kept.shape[axis]]
    steps: list[Node] = []
    while (step := value.node) and value.only_user and not (step.request or step.is_differentiated):
        steps.insert(0, step)
        if step.name == "dot_general":
            rank = len(value.shape)
            numbers = step.params["dimension_numbers"]
            is_a_head = tuple(numbers[0][0]) == (rank - 1,) and not len(numbers[1][0])
            return steps if is_a_head and len(step.inputs[1].shape) == 2 else None
        varying = {v for v in step.inputs if v.shape and any(v.shape[axis] > 1 for axis in axes)}
        if step.name not in ELEMENTWISE | MARKS or [v.shape for v in varying] != [value.shape]:
            return None
        (value,) = varying
    return None


def _move(graph: Graph, cut: Node, steps: Sequence[Node]) -> None:
    """The old steps keep their inputs, in case a call that stays whole still takes one's result."""
    product, (kept,) = steps[0], cut.outputs
    hidden, tokens = product.inputs[0], kept.shape[:-1]
    name = "limit_indices" if cut.name == "slice" else "slice_sizes"
    params = cut.params | {name: (*cut.params[name][:-1], hidden.shape[-1])}

    def copy(old: Node, inputs: list[Value], aval: Any, **changes: Any) -> Node:
        node = dataclasses.replace(old, inputs=inputs, **changes)
        node.outputs = [Value(aval.update(shape=(*tokens, aval.shape[-1])), node)]
        for value in dict.fromkeys(inputs):
            value.users.append(node)
        return node

    equation = cut.equation.replace(params=params)
    early = copy(
        cut, [hidden, *cut.inputs[1:]], hidden.aval, equation=equation, index=product.index
    )
    nodes, replaced = [early], hidden
    for step in steps:
        (earlier,) = nodes[-1].outputs
        inputs = [earlier if value is replaced else value for value in step.inputs]
        if step is product:  # Its two factors may be one array.
            inputs[1] = step.inputs[1]
        nodes.append(copy(step, inputs, step.outputs[0].aval))
        (replaced,) = step.outputs
    nodes[-1].outputs, kept.node = [kept], nodes[-1]

    for old in (*steps, cut):
        for value in dict.fromkeys(old.inputs):
            value.users.remove(old)
    gone = set(steps)
    graph.nodes = [
        n for old in graph.nodes if old not in gone for n in (nodes if old is cut else [old])
    ]
