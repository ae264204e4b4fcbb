"""Folds the steps between the two products into the options of `attention`."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir.graph import Node
from jax_softmax._fuse.ir.terms import BOOL, Term, apply, cast, combined, narrowest, number
from jax_softmax._fuse.match import indices, sixteen_bits
from jax_softmax._fuse.rules.attention import levels
from jax_softmax._fuse.rules.attention.paths import NEUTRAL
from jax_softmax._fuse.rules.rule import Refusal


class Select(NamedTuple):
    """`where(all(conditions), scores, fill)`."""

    conditions: tuple[Term, ...]
    fill: float
    node: Node


@dataclasses.dataclass
class Scores:
    """`selects(cap * tanh(scale * product) + bias + added)`, or without `cap` and `tanh`.

    All terms have the axes `[..., H, T, S]`.
    """

    rank: int
    scale: Term | None = None
    cap: Term | None = None
    bias: Term | None = None
    added: Term | None = None  # The sum of the additive masks.
    selects: tuple[Select, ...] = ()
    magnified_for: np.dtype | None = None  # See `sixteen_bits`.
    last_sum: Node | None = None

    def then(self, node: Node, position: int, others: Sequence[Term]) -> None:
        """Takes in one more step, whose input at `position` is the scores so far."""
        name, dtype = node.name, node.outputs[0].dtype
        _check_dtype(node)
        if name == "convert_element_type" and dtype.itemsize == 2:
            self._round(node)
        elif name in ("mul", "neg") or (name, position) == ("div", 0):
            factor = others[0] if others else number(-1, self.rank, dtype)
            self.multiply("div" if name == "div" else "mul", narrowest(factor), node)
        elif name == "add" or (name, position) == ("sub", 0):
            self._add(others[0] if name == "add" else apply("neg", *others), node)
        elif name == "tanh":
            if self.cap or self.bias or self.added or self.selects:
                raise Refusal("the softcap follows a bias, a mask or another softcap", node)
            self.cap = number(1, self.rank)
        elif name == "select_n" and len(others) == 2 and others[0].dtype == BOOL:
            fill = others[1].number
            if fill is None or not fill < math.inf:
                raise Refusal("the masked scores are not given a constant", node)
            self.select(tuple(indices.conditions(others[0], position == 2)), fill, node)
        elif name not in NEUTRAL:
            raise Refusal(f"no option of the kernel stands for `{name}` on the scores", node)

    def select(self, conditions: tuple[Term, ...], fill: float, node: Node) -> None:
        if conditions:
            self.selects += (Select(conditions, fill, node),)

    def multiply(self, op: str, factor: Term, node: Node) -> None:
        if factor.shape[-1] != 1:
            raise Refusal("the scale differs from key to key", node)
        if (self.selects or self.added) and not 0 < (factor.number or 0) < math.inf:
            cure = "scale before masking"
            raise Refusal("masked scores are scaled by what is no positive constant", node, cure)
        # In the code's own dtype, where a fill may overflow.
        own = cast(factor, node.outputs[0].dtype)
        self.selects = tuple(
            s._replace(fill=apply(op, number(s.fill, self.rank, own.dtype), own).number)
            for s in self.selects
        )
        self.added = self.added and apply(op, apply("settled", cast(self.added, own.dtype)), own)
        self.bias = self.bias and combined(op, apply("settled", self.bias), factor)
        if self.cap is None:
            self.scale = combined(op, self.scale, factor)
        else:
            self.cap = combined(op, self.cap, factor)

    def _add(self, addend: Term, node: Node) -> None:
        if addend.number == 0:
            return
        if any(select.fill != -math.inf for select in self.selects):
            cure = "add it before the mask, or fill with -inf"
            raise Refusal("a bias is added to the finite fill of a mask", node, cure)
        dtype = node.outputs[0].dtype
        for part in levels.addends(addend):
            if levels.is_mask(part, dtype):
                part = cast(part, dtype)
                self.added = apply("add", cast(self.added, dtype), part) if self.added else part
            else:
                self.add_bias(narrowest(part), dtype)
        self.last_sum = node

    def add_bias(self, bias: Term, dtype: np.dtype) -> None:
        """For a sum that the code computes in that dtype."""
        if dtype.itemsize == 2 and sixteen_bits.may_absorb(bias):
            bias, self.magnified_for = sixteen_bits.magnified(bias, dtype), dtype
        self.bias = combined("add", self.bias, bias)

    def _round(self, cast_node: Node) -> None:
        """The kernel keeps the scores' digits, but what overflows must still do so."""
        dtype = cast_node.outputs[0].dtype
        self.selects = tuple(s._replace(fill=number(s.fill, 0, dtype).number) for s in self.selects)
        self.added = self.added and cast(self.added, dtype)
        if self.bias:
            bias, self.bias = cast(self.bias, dtype), None
            self.add_bias(bias, dtype)


@dataclasses.dataclass
class Weights:
    """The steps after the softmax: a mask, and a factor for each row."""

    conditions: tuple[Term, ...] = ()
    factor: Term | None = None

    def then(self, node: Node, position: int, others: Sequence[Term]) -> None:
        name = node.name
        _check_dtype(node)
        if name == "mul" or (name, position) == ("div", 0):
            self._multiply(name, others[0], node)
        elif name == "select_n" and [other.number for other in others[1:]] == [0]:
            self.conditions += tuple(indices.conditions(others[0], position == 2))
        elif name not in NEUTRAL:
            raise Refusal(f"no option of the kernel stands for `{name}` on the weights", node)

    def _multiply(self, op: str, term: Term, node: Node) -> None:
        for own_op, part in _multipliers(op, term):
            if part.shape[-1] == 1:
                self.factor = combined(own_op, self.factor, part)
                continue
            found = levels.levels(part) or set()
            if own_op == "div" or len(found) != 2 or 0 not in found:
                raise Refusal("the weights are scaled by what differs from key to key", node)
            is_zero = functools.reduce(
                functools.partial(apply, "and"), levels.conditions_for_zero(part)
            )
            self.conditions += tuple(indices.conditions(is_zero, False))
            self.factor = combined("mul", self.factor, number(sum(found), len(part.shape)))


def _multipliers(op: str, term: Term) -> Iterator[tuple[str, Term]]:
    """Takes a product such as dropout's `keep / rate` apart."""
    term = narrowest(term)
    if op == "mul" and term.op in ("mul", "div") and jnp.issubdtype(term.dtype, jnp.floating):
        yield from _multipliers("mul", term.args[0])
        yield from _multipliers(term.op, term.args[1])
    else:
        yield op, term


def _check_dtype(node: Node) -> None:
    if (dtype := node.outputs[0].dtype) not in KERNEL_DTYPES:
        raise Refusal(f"a step between the products gives {dtype}", node)
