"""Elementwise expressions with their broadcasts undone and their views moved onto the leaves.

JAX expands a mask to the scores' shape before it uses it. A term is that mask at its own size: it
has the rank of the array that it belongs to, and size 1 wherever it broadcasts.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_softmax._fuse.ir.graph import Node, Value, is_array
from jax_softmax._fuse.ir.views import (
    Axes,
    Shape,
    View,
    entry_of_each_row,
    per_row,
    views_of,
    without_ones,
)

FLOAT32, INT32, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")

_TESTS = {name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")}
_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "max")},
    **{name: getattr(lax, name) for name in ("min", "exp", "log", "sqrt", "stop_gradient")},
    **{name: getattr(lax, name) for name in ("tanh", "log1p", "pow")},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "not")},
    **_TESTS,
    "clamp": lambda low, x, high: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "select_n": lambda choice, if_false, if_true: jnp.where(choice, if_true, if_false),
    # Changes nothing, but keeps XLA from folding a later factor into the constant of a mask such as
    # `(1 - keep) * finfo.min`. That may overflow, and 0 times -inf is NaN.
    "settled": lambda x: jnp.where(x == -jnp.inf, -jnp.inf, x),
}
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("cast", "settled", "stop_gradient"), lambda number: number),
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "sqrt": np.sqrt,
}
# These bound the work for one value, so that planning is linear in the program's length.
_DEEPEST, _MOST_STEPS, _HIGHEST_POWER = 20, 96, 5


@dataclasses.dataclass(frozen=True)
class Term:
    """`op` is "cast", one of `_FUNCTIONS`, "iota", or one of these, which say more in `what`.

    | leaf       | the Value                                                             |
    | number     | the number                                                            |
    | view       | the View                                                              |
    | constraint | the Node of the sharding constraint                                   |
    | pick       | the axis along which the second argument indexes the first            |
    | rule       | the Node of an elementwise `custom_jvp`. Such a term cannot be called |
    """

    op: str
    shape: Shape
    dtype: np.dtype
    args: "tuple[Term, ...]" = ()
    what: Any = None
    steps: int = dataclasses.field(default=1, compare=False)

    @property
    def number(self) -> Any:
        return self.what if self.op == "number" else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_per_row(self, axes: Axes) -> bool:
        return all(self.shape[axis] == 1 for axis in axes)

    @property
    def is_elementwise(self) -> bool:
        return bool(self.args) and self.op not in ("view", "constraint", "pick")

    def subterms(self) -> "Iterator[Term]":
        yield self
        for arg in self.args:
            yield from arg.subterms()

    def leaves(self) -> Iterator[Value]:
        return (term.what for term in self.subterms() if term.op == "leaf")

    def with_args(self, *args: "Term") -> "Term":
        """The same elementwise step on other operands."""
        return apply(self.op, *args, dtype=self.dtype, what=self.what)

    def __call__(self, arrays: Mapping[Value, Any]) -> Any:
        """Computes the term from its leaves."""
        if not isinstance(arrays, Remembering):
            return self._computed(arrays)
        if self not in arrays.terms:
            arrays.terms[self] = self._computed(arrays)
        return arrays.terms[self]

    def _computed(self, arrays: Mapping[Value, Any]) -> Any:
        if self.op == "leaf":
            return jnp.asarray(arrays[self.what])
        if self.op == "number":
            return jnp.full(self.shape, self.what, self.dtype)
        if self.op == "iota":
            return lax.broadcasted_iota(self.dtype, self.shape, self.shape.index(self.size))
        args = [arg(arrays) for arg in self.args]
        if self.op == "view":
            return self.what(*args)
        if self.op == "constraint":
            return self.what.bind(args)[0]
        if self.op == "pick":
            return entry_of_each_row(args[0], args[1], self.what)
        return args[0].astype(self.dtype) if self.op == "cast" else _FUNCTIONS[self.op](*args)


class Remembering(dict[Value, Any]):
    """Leaves, with which each term is computed once. Its gradients then add up before any cast."""

    @functools.cached_property
    def terms(self) -> dict[Term, Any]:
        return {}


def leaf(value: Value) -> Term:
    return Term("leaf", value.shape, value.dtype, what=value)


def number(scalar: Any, rank: int, dtype: np.dtype = FLOAT32) -> Term:
    with np.errstate(all="ignore"):
        return Term("number", (1,) * rank, dtype, what=np.asarray(scalar).astype(dtype).item())


def iota(shape: Shape, axis: int, dtype: np.dtype = INT32) -> Term:
    if shape[axis] == 1:
        return number(0, len(shape), dtype)
    return Term("iota", tuple(n if a == axis else 1 for a, n in enumerate(shape)), dtype)


def apply(op: str, *args: Term, dtype: np.dtype | None = None, what: Any = None) -> Term:
    dtype = dtype or (BOOL if op in _TESTS else args[-1].dtype)
    shape = tuple(map(max, zip(*(arg.shape for arg in args), strict=True)))
    is_constant = op in _FOLDS and all(arg.op == "number" for arg in args)
    if is_constant and jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(all="ignore"):
            return number(_FOLDS[op](*(arg.what for arg in args)), len(shape), dtype)
    return Term(op, shape, dtype, args, what, 1 + sum(arg.steps for arg in args))


def cast(term: Term, dtype: np.dtype) -> Term:
    return term if term.dtype == dtype else apply("cast", term, dtype=dtype)


def combined(op: str, first: Term | None, second: Term) -> Term:
    """Float32 arithmetic, where None stands for an operand that changes nothing."""
    if first is None and op in ("add", "mul"):
        return second
    first = first or number(op == "div", len(second.shape))
    return apply(op, cast(first, FLOAT32), cast(second, FLOAT32))


def viewed(term: Term, view: View) -> Term:
    """The term that stands to the view's result as `term` does to its operand."""
    if term.op == "number":
        return dataclasses.replace(term, shape=(1,) * len(view.after))
    if term.is_elementwise and view.kind != "pad":
        return term.with_args(*(viewed(arg, view) for arg in term.args))
    return functools.reduce(_wrapped, view.narrowed(term.shape), term)


def picked(term: Term, columns: Term, axis: int) -> Term:
    """Each row's entry at its column, which is clipped into the row."""
    if term.shape[axis] == 1:
        return term
    if term.is_elementwise:
        return term.with_args(*(picked(arg, columns, axis) for arg in term.args))
    shape = tuple(map(max, per_row(term.shape, (axis,)), columns.shape))
    return Term("pick", shape, term.dtype, (term, columns), axis, term.steps + columns.steps + 1)


def _wrapped(term: Term, view: View) -> Term:
    if view.is_idle:
        return term
    if term.op == "iota" and without_ones(view.after) == (term.size,):
        return dataclasses.replace(term, shape=view.after)
    return Term("view", view.after, term.dtype, (term,), view, term.steps + 1)


def is_widening(source: np.dtype, target: np.dtype) -> bool:
    return jnp.issubdtype(source, jnp.floating) and (
        target == source or (target == FLOAT32 and source.itemsize == 2)
    )


def narrowest(term: Term) -> Term:
    """Without the widening casts, which a kernel does as it reads."""
    while term.op == "cast" and is_widening(term.args[0].dtype, term.dtype):
        term = term.args[0]
    return term


class Terms:
    """The term of each value. It looks into none of `opaque`.

    Unless `opens_floats`, float arithmetic is opened only where that makes it smaller. With it, a
    sharding constraint on a function of `opaque` is dropped, since that array is never made.
    """

    def __init__(self, opaque: Container[Value] = (), opens_floats: bool = False) -> None:
        self._opaque, self._opens_floats = opaque, opens_floats
        self._known: dict[Value, Term] = {}

    def __call__(self, value: Value, depth: int = 0) -> Term:
        if value not in self._known:
            is_closed = depth >= _DEEPEST or value in self._opaque
            term = None if is_closed else self._opened(value, depth + 1)
            self._known[value] = term if term and term.steps <= _MOST_STEPS else leaf(value)
        return self._known[value]

    def of_operand(self, value: Value, rank: int, depth: int = 0) -> Term:
        """An elementwise primitive also takes scalars."""
        term = self(value, depth)
        return term if len(term.shape) == rank else viewed(term, View("reshape", (), (1,) * rank))

    def _opened(self, value: Value, depth: int) -> Term | None:
        node, rank = value.node, len(value.shape)
        if node is None:
            return number(value.data, 0, value.dtype) if value.is_concrete and not rank else None
        if not all(is_array(v) and 0 not in v.shape for v in (*node.inputs, value)):
            return None
        if node.name == "iota":
            return iota(value.shape, node.params["dimension"], value.dtype)
        if node.name in ("pvary", "copy") and len(node.inputs) == 1:
            return self(node.inputs[0], depth)
        if (views := views_of(node)) is not None:
            if not all(map(is_portable, views, [value] * len(views))):
                return None
            return functools.reduce(viewed, views, self(node.inputs[0], depth))
        if self._opens_floats and (term := self._opened_further(node, depth)):
            return term
        op = "cast" if node.name == "convert_element_type" else node.name
        if op == "select_n" and (len(node.inputs) != 3 or node.inputs[0].dtype != BOOL):
            return None
        if op != "cast" and op not in _FUNCTIONS:
            return None
        if op in ("add", "sub", "mul") and node.inputs[0].dtype != value.dtype:
            return None
        args = [self.of_operand(operand, rank, depth) for operand in node.inputs]
        term = apply(op, *args, dtype=value.dtype)
        is_arithmetic = jnp.issubdtype(value.dtype, jnp.inexact) and args[0].dtype != BOOL
        is_arithmetic &= not (op == "cast" and is_widening(args[0].dtype, value.dtype))
        is_needless = is_arithmetic and term.shape == value.shape and term.op != "number"
        return None if is_needless and not self._opens_floats else term

    def _opened_further(self, node: Node, depth: int) -> Term | None:
        result = node.outputs[0]
        if node.name not in ("square", "integer_pow", "sharding_constraint", "custom_jvp_call"):
            return None
        if len(node.outputs) > 1 or any(v.shape not in ((), result.shape) for v in node.inputs):
            return None
        args = [self.of_operand(operand, len(result.shape), depth) for operand in node.inputs]
        if node.name in ("square", "integer_pow"):
            factors = args * power if (power := node.params.get("y", 2)) <= _HIGHEST_POWER else []
            return functools.reduce(functools.partial(apply, "mul"), factors) if factors else None
        if not any(value in self._opaque for arg in args for value in arg.leaves()):
            return None
        if node.name == "custom_jvp_call":
            return apply("rule", *args, dtype=result.dtype, what=node)
        return args[0]


def is_portable(view: View, value: Value) -> bool:
    """On an Explicit mesh, merging or splitting axes needs the sharding that its author gave."""
    is_regrouping = view.kind == "reshape" and without_ones(view.before) != without_ones(view.after)
    return not (is_regrouping and value.aval.sharding.mesh.explicit_axes)
