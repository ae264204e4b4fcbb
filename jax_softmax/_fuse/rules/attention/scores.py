"""Folds the steps between the two products into the options of `attention`."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir.graph import Node
from jax_softmax._fuse.ir.terms import BOOL, FLOAT32, Term, apply, cast, combined, narrowest, number
from jax_softmax._fuse.match import indices, sixteen_bits
from jax_softmax._fuse.match.logits import keep
from jax_softmax._fuse.rules.attention import levels
from jax_softmax._fuse.rules.attention.paths import NEUTRAL, Step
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
    fills: Term | None = None  # What the masks alone, in their order, make of a score of 0.
    # Steps that add to a mask's finite fill, which the formula above leaves out.
    late_bias: Node | None = None
    late_mask: Node | None = None
    magnified_for: np.dtype | None = None  # See `sixteen_bits`.
    bias_holds_a_fill: bool = False

    @property
    def bias_may_mask(self) -> bool:
        """A bias that differs from head to head, and shows no fill, is taken to be no mask."""
        return self.bias is not None and (self.bias.shape[-3] == 1 or self.bias_holds_a_fill)

    def then(self, step: Step, others: Sequence[Term]) -> None:
        node, name, dtype = step.node, step.name, step.node.outputs[0].dtype
        _check_dtype(node)
        if name == "convert_element_type" and dtype.itemsize == 2:
            self._round(dtype)
        elif name == "mul" and narrowest(others[0]).shape[-1] > 1 and _is_switch(others[0]):
            self.select(levels.conditions(others[0], is_zero=False), 0, node)
        elif name in ("mul", "neg") or (name, step.position) == ("div", 0):
            factor = others[0] if others else number(-1, self.rank, dtype)
            self.multiply("div" if name == "div" else "mul", narrowest(factor), node)
        elif name == "add" or (name, step.position) == ("sub", 0):
            self._add(others[0] if name == "add" else apply("neg", *others), node)
        elif name == "tanh":
            if self.cap or self.bias or self.fills:
                raise Refusal("the softcap follows a bias, a mask or another softcap", node)
            self.cap = number(1, self.rank)
        elif name == "select_n" and len(others) == 2 and others[0].dtype == BOOL:
            fill = others[1].number
            if fill is None or not fill < math.inf:
                cure = "make the fill a Python number"
                raise Refusal("the masked scores are not given a constant", node, cure)
            self.select(tuple(indices.conditions(others[0], step.position == 2)), fill, node)
        elif name not in NEUTRAL:
            raise Refusal(f"no option of the kernel stands for `{name}` on the scores", node)

    def select(self, conditions: tuple[Term, ...], fill: float, node: Node) -> None:
        if condition := keep(conditions):
            self.selects += (Select(conditions, fill, node),)
            earlier = cast(self.fills or number(0, self.rank), FLOAT32)
            self.fills = apply("select_n", condition, number(fill, self.rank), earlier)

    def multiply(self, op: str, factor: Term, node: Node) -> None:
        if factor.shape[-1] != 1:
            raise Refusal("the scale differs from key to key", node)
        if self.fills and not 0 < (factor.number or 0) < math.inf:
            cure = "scale before masking"
            raise Refusal("masked scores are scaled by what is no positive constant", node, cure)
        dtype = node.outputs[0].dtype
        self._change_masks(
            lambda masks: apply(op, apply("settled", cast(masks, dtype)), cast(factor, dtype))
        )
        self.bias = self.bias and combined(op, apply("settled", self.bias), factor)
        if self.cap is None:
            self.scale = combined(op, self.scale, factor)
        else:
            self.cap = combined(op, self.cap, factor)

    def add_bias(self, bias: Term, dtype: np.dtype) -> None:
        """For a sum that the code computes in that dtype."""
        if dtype.itemsize == 2 and sixteen_bits.may_absorb(bias):
            bias, self.magnified_for = sixteen_bits.magnified(bias, dtype), dtype
        self.bias = combined("add", self.bias, bias)

    def _add(self, addend: Term, node: Node) -> None:
        dtype = node.outputs[0].dtype
        late = node if any(select.fill != -math.inf for select in self.selects) else None
        masks, biases = levels.masks_and_biases(addend, dtype)
        for mask in masks:
            if self._deepens_last_fill(mask):
                continue
            self.added, self.fills = (
                apply("add", cast(total, dtype), mask) if total else mask
                for total in (self.added, self.fills)
            )
            self.late_mask = self.late_mask or late
        for bias in biases:
            self.bias_holds_a_fill |= levels.holds_a_fill(bias)
            self.add_bias(bias, dtype)
            self.late_bias = self.late_bias or late or (None if self._absorbs_in(dtype) else node)

    def _absorbs_in(self, dtype: np.dtype) -> bool:
        """A mask that absorbed a score in 16 bits may not absorb a bias in float32."""
        found = levels.levels(self.added) if self.added else {0.0}
        return found is not None and all(n == 0 or n <= levels.absorbing(dtype) for n in found)

    def _deepens_last_fill(self, mask: Term) -> bool:
        """Makes one select of `scores * kept - 1e10 * (1 - kept)`, if this is its second half."""
        found = levels.levels(mask) or set()
        if len(self.selects) != 1 or self.added or len(found) != 2:
            return False
        ((conditions, fill, node),) = self.selects
        if fill != 0 or set(conditions) != set(levels.conditions(mask)):
            return False
        self.selects, self.fills = (), None
        self.select(conditions, min(found), node)
        return True

    def _round(self, dtype: np.dtype) -> None:
        """The kernel keeps the scores' digits, but what overflows must still do so."""
        self._change_masks(lambda masks: cast(masks, dtype))
        if self.bias:
            bias, self.bias = cast(self.bias, dtype), None
            self.add_bias(bias, dtype)

    def _change_masks(self, change: Callable[[Term], Term]) -> None:
        """In the code's own dtype, where a fill may overflow."""
        self.selects = tuple(
            s._replace(fill=change(number(s.fill, self.rank)).number) for s in self.selects
        )
        self.added, self.fills = (term and change(term) for term in (self.added, self.fills))


@dataclasses.dataclass
class Weights:
    """The steps after the softmax: a mask, and a factor for each row."""

    conditions: tuple[Term, ...] = ()
    factor: Term | None = None

    def then(self, step: Step, others: Sequence[Term]) -> None:
        node, name, position = step.node, step.name, step.position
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
            self.conditions += levels.conditions(part, is_zero=False)
            self.factor = combined("mul", self.factor, number(sum(found), len(part.shape)))


def _is_switch(factor: Term) -> bool:
    return levels.levels(factor) == {0, 1}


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
