"""Foresees which arrays XLA keeps in memory, and which it computes inside their readers."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jax_softmax._fuse.ir.graph import (
    ELEMENTWISE,
    MARKS,
    SIMPLE,
    VIEWS,
    Graph,
    Node,
    Value,
    is_array,
)
from jax_softmax._fuse.ir.releases import body
from jax_softmax._fuse.ir.terms import Term, is_widening
from jax_softmax._fuse.ir.views import keeps_order

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot")
# These read and write whole arrays in memory. Nothing is assumed of a primitive not named here.
_UNFUSED = frozenset(
    {*_PRODUCTS, "scan", "while", "cond", "sort", "top_k", "ffi_call", "pallas_call"}
    | {"optimization_barrier", "all_gather", "all_to_all", "psum", "psum_invariant"}
    | {"reduce_scatter", "ppermute", "jax_softmax"}
)
_COPIES = frozenset({"slice", "dynamic_slice", "transpose"})
_CALLS = frozenset({"jit", "remat2", "remat3", "shard_map", "closed_call", "xla_metadata_call"})
# XLA puts the bodies of these in their place.
INLINED_BY_XLA = _CALLS | {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_FARTHEST = 64
_MOST_READERS = 8  # More would change no estimate, and make planning quadratic.

# For each body, which of its results are stored, and which of its arguments must be.
_stored_results: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()
_stored_arguments: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


def is_stored(value: Value) -> bool:
    """Whether a kernel can read the value without making XLA write anything more."""
    if value.is_stored is None:
        value.is_stored = _is_stored(value)
    return value.is_stored


def _is_stored(value: Value) -> bool:
    while (node := value.node) and _is_free(node):
        value = node.inputs[0]
    if node is None:
        return value.origin == "stored"
    is_reduction = node.name.startswith(("reduce_", "scatter")) and node.name not in ELEMENTWISE
    if node.name in _UNFUSED or is_reduction or _is_epilogue(node):
        return True
    if node.name == "transpose" and _swaps_factors(node):
        return True
    if node.name in INLINED_BY_XLA:
        if (callee := node.callee) not in _stored_results:
            inner = Graph(callee, ["computed"] * len(node.inputs))
            _stored_results[callee] = list(map(is_stored, inner.outputs))
        return _stored_results[callee][node.outputs.index(value)]
    return any(user.name in _UNFUSED for user in value.users)


def is_stored_or_copied(value: Value) -> bool:
    """A copy of part of a stored array will do too, at a price."""
    while (node := value.node) and (node.name in _COPIES or _is_free(node)):
        value = node.inputs[0]
    return value.origin != "computed" if node is None else is_stored(value)


def origins(node: Node, body_inputs: Sequence[Any]) -> tuple[str, ...]:
    """The `origin` of each argument of a jaxpr that the node runs."""
    if node.name in INLINED_BY_XLA:
        return tuple("stored" if is_stored(value) else "computed" for value in node.inputs)
    if node.name == "scan":
        pairs = zip(node.inputs[::-1], body_inputs[::-1], strict=False)
        return tuple(
            "stored" if not is_array(v) or v.shape == w.aval.shape else "sliced" for v, w in pairs
        )[::-1]
    return ()


def unread_results(node: Node) -> frozenset[int]:
    """The places of the results of a node's body that nothing needs, and that XLA will drop."""
    if node.name not in _CALLS | {"cond", "scan"}:
        return frozenset()
    places = list(range(len(node.outputs)))
    if node.name == "scan":  # The next round reads a carry, which alone keeps the body's shape.
        results = body(node.params["jaxpr"]).outvars
        places = [p for p in places if _rank(node.outputs[p]) != _rank(results[p])]
    return frozenset(p for p in places if not (node.outputs[p].users or node.outputs[p].is_output))


def _rank(typed: Any) -> int:
    return len(getattr(typed.aval, "shape", ()))


def is_free(term: Term) -> bool:
    """Whether the term is a number, or an array that is in memory already."""
    while term.op in ("stop_gradient", "constraint") or (
        term.op == "view" and term.what.keeps_order
    ):
        term = term.args[0]
    return term.op == "number" or (term.op == "leaf" and is_stored(term.what))


def must_be_stored(value: Value, depth: int = 0) -> bool:
    """Whether some reader needs the whole value in memory."""
    if value.is_output:
        return True
    for user in value.users:
        if user.name in _UNFUSED:
            return True
        if user.name in MARKS | VIEWS - {"slice"} and depth < _FARTHEST:
            if must_be_stored(user.outputs[0], depth + 1):
                return True
        elif user.name in INLINED_BY_XLA:
            if (callee := user.callee) not in _stored_arguments:
                _stored_arguments[callee] = list(map(must_be_stored, Graph(callee).inputs))
            if _stored_arguments[callee][user.inputs.index(value) - len(user.inputs)]:
                return True
    return False


def how_read(value: Value) -> tuple[bool, int]:
    """Whether a product reads the value, and how many other readers add to its gradient."""
    readers = [node for node in Survivors(()).readers(value) if _passes_gradient(node)]
    products = [node for node in readers if node.name in _PRODUCTS]
    return bool(products), max(len(readers) - 1, 0)


class Survivors:
    """What XLA must still compute once some values come from a kernel."""

    def __init__(self, replaced: Iterable[Value]) -> None:
        self.replaced = set(replaced)
        self._needed: dict[Value, bool] = {}
        self._readers: dict[Value, list[Node]] = {}

    def needs(self, value: Value, depth: int = 0) -> bool:
        if value not in self._needed:
            self._needed[value] = (
                value.is_output
                or depth >= _FARTHEST
                or any(self.keeps(user, depth + 1) for user in value.users)
            )
        return self._needed[value]

    def readers(self, value: Value) -> list[Node]:
        """The surviving steps that read the value, or read something elementwise of it."""
        if value in self._readers:
            return self._readers[value]
        found, pending, seen = self._readers.setdefault(value, []), [value], set[Node]()
        while pending and len(seen) < _FARTHEST:
            for user in pending.pop().users[:_MOST_READERS]:
                if user in seen or not self.keeps(user):
                    continue
                seen.add(user)
                if user.name in ELEMENTWISE | VIEWS | MARKS and _passes_gradient(user):
                    pending += user.outputs
                else:
                    found.append(user)
        return found

    def other_gradients(self, value: Value) -> bool:
        """Whether something besides the kernel adds to the value's gradient."""
        return any(map(_passes_gradient, self.readers(value)))

    def keeps(self, node: Node, depth: int = 0) -> bool:
        outputs = [value for value in node.outputs if value not in self.replaced]
        is_pure_call = node.name == "custom_jvp_call"
        if node.equation.effects or (outputs and node.name not in SIMPLE and not is_pure_call):
            return True
        return any(self.needs(value, depth) for value in outputs)


def _passes_gradient(node: Node) -> bool:
    floats = [v for v in node.outputs if is_array(v) and jnp.issubdtype(v.dtype, jnp.floating)]
    is_only_stopped = all(
        not v.is_output and all(user.name == "stop_gradient" for user in v.users) for v in floats
    )
    return (
        node.name != "stop_gradient"
        and not (
            is_only_stopped and node.name.startswith("reduce") and node.name not in ELEMENTWISE
        )
        and bool(floats)
    )


def _is_free(node: Node) -> bool:
    if node.name == "convert_element_type":
        return node.inputs[0].dtype == node.outputs[0].dtype
    if node.name in VIEWS:
        return is_array(node.inputs[0]) and is_array(node.outputs[0]) and keeps_order(node)
    return node.name in MARKS or node.name in ("stop_gradient", "pvary")


def _is_epilogue(node: Node) -> bool:
    """A matrix product adds a vector, and rounds its result, as it writes."""
    if node.name == "convert_element_type":
        source = node.inputs[0]
        return not is_widening(source.dtype, node.outputs[0].dtype) and _is_product(source)
    if node.name == "add":
        for product, vector in (node.inputs, node.inputs[::-1]):
            if _is_product(product) and all(size == 1 for size in vector.shape[:-1]):
                return True
    return False


def _is_product(value: Value) -> bool:
    return value.made_by(*_PRODUCTS) is not None and len(value.users) == 1


def _swaps_factors(transpose: Node) -> bool:
    """Whether a product writes its transpose for free, by taking its factors the other way."""
    source = transpose.inputs[0]
    if not (product := source.made_by("dot_general")) or not _is_product(source):
        return False
    (contracted, _), (batch, _) = product.params["dimension_numbers"]
    middle = len(product.inputs[0].shape) - len(contracted)
    swapped = [*range(len(batch)), *range(middle, len(source.shape)), *range(len(batch), middle)]
    orders = (swapped, transpose.params["permutation"])
    first, second = ([axis for axis in order if source.shape[axis] != 1] for order in orders)
    return first == second


def is_temporary(value: Value) -> bool:
    """Whether the program itself writes the value, and does not return it."""
    while (node := value.node) and _is_free(node) and not value.is_output:
        value = node.inputs[0]
    return node is not None and not value.is_output
