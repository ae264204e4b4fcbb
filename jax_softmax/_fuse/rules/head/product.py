"""Finds the matrix product that makes a loss's logits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir.graph import MARKS, Node, Value, is_array
from jax_softmax._fuse.ir.terms import Term, Terms, is_portable, is_widening
from jax_softmax._fuse.ir.views import View, views_of
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.rules.rule import Arrays


class Product(NamedTuple):
    """`views(hidden @ kernel + bias)` is the array `x` that a row kernel would read."""

    node: Node
    kernel_place: int  # Among the node's inputs.
    bias: Term | None
    views: tuple[View, ...]
    logits: Logits

    @property
    def hidden(self) -> Value:
        return self.node.inputs[1 - self.kernel_place]

    @property
    def kernel(self) -> Value:
        return self.node.inputs[self.kernel_place]

    @property
    def axis(self) -> int:
        """Of the classes in `x`."""
        return self.logits.axes[0]

    @property
    def features(self) -> int:
        return self.kernel.shape[self._contracted(self.kernel_place)]

    @property
    def splits_classes(self) -> bool:
        """On an Explicit mesh."""
        return bool(self.kernel.aval.sharding.spec[1 - self._contracted(self.kernel_place)])

    @property
    def precision(self) -> Any:
        return self.node.params["precision"] or jax.lax.Precision.DEFAULT

    @property
    def inputs(self) -> list[Value]:
        return [self.hidden, self.kernel, *(self.bias.leaves() if self.bias else ())]

    def operands(self, arrays: Arrays) -> dict[str, jax.Array]:
        """As a `Head` takes them. The tokens have the shape of `x` without the classes."""
        hidden, kernel = (jnp.asarray(arrays[value]) for value in (self.hidden, self.kernel))
        axis = (hidden.ndim - 1) * self.kernel_place
        # The features stand in for the classes, and so follow them through the views.
        hidden = jnp.moveaxis(hidden, self._contracted(1 - self.kernel_place), axis)
        for view in self.views:
            (axis,) = view.moved((axis,)) or ()
            after = (*view.after[:axis], self.features, *view.after[axis + 1 :])
            hidden = dataclasses.replace(view, before=hidden.shape, after=after)(hidden)
        kernel = jnp.moveaxis(kernel, self._contracted(self.kernel_place), 0)
        operands = {
            "hidden": jnp.moveaxis(hidden, axis, -1),
            "kernel": kernel.astype(jnp.result_type(hidden, kernel)),
        }
        if self.bias is not None:
            operands["bias"] = self.bias(arrays).squeeze().astype(self.logits.x.dtype)
        return operands

    def _contracted(self, place: int) -> int:
        return int(self.node.params["dimension_numbers"][0][place][0])


def views_in(x: Term) -> tuple[View, ...] | None:
    """From the term's one leaf to the term, if it does nothing else to the values."""
    if x.op not in ("view", "constraint", "stop_gradient"):
        return () if x.op == "leaf" else None
    earlier = views_in(x.args[0])
    return (*earlier, x.what) if x.op == "view" and earlier is not None else earlier


def product_of(logits: Logits, terms: Terms) -> Product | None:
    value, views, bias = logits.source, views_in(logits.x), None
    if views is None or len(logits.axes) != 1:
        return None
    while not (node := value.made_by("dot_general")):
        step, axis = value.node, _axis_before(views, logits.axes[0])
        if step is None or axis is None or value.dtype not in KERNEL_DTYPES:
            return None
        if not all(map(is_array, step.inputs)):
            return None
        earlier = step.inputs[0]
        if (moves := views_of(step)) is not None:
            if not all(view.kind != "broadcast" and is_portable(view, value) for view in moves):
                return None
            views = (*moves, *views)
        elif step.name == "add" and bias is None:
            addends = [terms.of_operand(addend, len(value.shape)) for addend in step.inputs]
            places = [p for p, t in enumerate(addends) if t.size == t.shape[axis] == logits.width]
            if len(places) != 1:
                return None
            earlier, bias = step.inputs[1 - places[0]], addends[places[0]]
        elif step.name not in (*MARKS, "pvary", "copy", "reshard", "convert_element_type"):
            return None
        value = earlier

    axis, (contracted, (batch, _)) = (
        _axis_before(views, logits.axes[0]),
        node.params["dimension_numbers"],
    )
    if axis is None or batch or len(contracted[0]) != 1:
        return None
    product = Product(node, int(axis >= len(node.inputs[0].shape) - 1), bias, views, logits)
    factors = jnp.result_type(product.hidden.dtype, product.kernel.dtype)
    is_float = all(jnp.issubdtype(factor.dtype, jnp.floating) for factor in node.inputs)
    is_plain = len(product.kernel.shape) == 2 and not product.kernel.aval.sharding.spec.reduced
    if isinstance(product.precision, tuple) and len({*product.precision}) > 1:
        return None  # The gradients' products take the factors in other orders.
    return product if is_float and is_plain and is_widening(factors, logits.x.dtype) else None


def _axis_before(views: tuple[View, ...], axis: int) -> int | None:
    """Where the classes lie before the views, if those keep them whole."""
    for view in reversed(views):
        if (moved := view.inverse().moved((axis,))) is None:
            return None
        (axis,) = moved
    return axis
