"""Finds the gathers and sums that reduce a softmax to one number a row."""

import dataclasses
from collections.abc import Iterator, Mapping

import jax.numpy as jnp

from jax_softmax._fuse.ir.graph import ELEMENTWISE, VIEWS, Node, Value, is_array
from jax_softmax._fuse.ir.terms import Term, Terms, apply
from jax_softmax._fuse.ir.views import Shape
from jax_softmax._fuse.match import differences, indices
from jax_softmax._fuse.match.look_through import uncast
from jax_softmax._fuse.match.normalisers import Normalised
from jax_softmax._fuse.match.parts import Part, Reader, Rows
from jax_softmax._fuse.match.summands import Summands, entries_of

_FARTHEST = 12
_ON_THE_WAY = ELEMENTWISE | VIEWS | {"custom_jvp_call", "sharding_constraint"}


def find(found: Mapping[Value, Normalised], terms: Terms, reads_sums: bool) -> list[Reader]:
    sources = {
        normalised.distribution.logits: Normalised("logits", normalised.distribution)
        for normalised in found.values()
        if normalised.function == "logsumexp"
    }
    sources |= {
        v: normalised for v, normalised in found.items() if normalised.function != "logsumexp"
    }
    parser = _Parser(sources, terms)
    reductions = dict.fromkeys(node for value in sources for node in _reductions_after(value))
    parsed = [
        parser.gather(node) if node.name == "gather" else reads_sums and parser.sum(node)
        for node in reductions
        if all(map(is_array, node.inputs)) and jnp.issubdtype(node.outputs[0].dtype, jnp.floating)
    ]
    readers = [reader for reader in parsed if reader]
    read = {*found, *(reader.value for reader in readers)}
    result = []
    for reader in readers:
        of_logits = [part for part in reader.parts if part.quantity in ("logit", "mean_logit")]
        if any(part.rows != Rows(part.rows.distribution) for part in of_logits):
            continue  # It would need a pass of its own.
        reader = (of_logits and differences.joined(reader, found, read, terms)) or reader
        if all(part.quantity != "mean_logit" for part in reader.parts):
            result.append(reader)
    return result


def _reductions_after(value: Value) -> Iterator[Node]:
    layer = [value]
    for _ in range(_FARTHEST):
        users = dict.fromkeys(user for value in layer for user in value.users)
        yield from (user for user in users if user.name in ("gather", "reduce_sum", "dot_general"))
        layer = [output for user in users if user.name in _ON_THE_WAY for output in user.outputs]


class _Parser:
    def __init__(self, sources: Mapping[Value, Normalised], terms: Terms) -> None:
        self._sources = sources
        self._small = terms
        self._terms = Terms(sources, opens_floats=True)

    def gather(self, node: Node) -> Reader | None:
        shape, term = node.inputs[0].shape, self._terms(node.inputs[0])
        axis = self._axis(term, shape)
        labels = None if axis is None else indices.gathered_labels(node, axis, self._small)
        if axis is None or labels is None:
            return None
        summands = Summands(self._sources, shape, axis)
        parts = summands.at_label(term, labels)
        # The gather fills in its own result, so only a sign may come after that.
        if parts and parts == [Part(parts[0].quantity, parts[0].rows, labels, factor=-1)]:
            parts = [dataclasses.replace(parts[0], labels=labels._replace(fill=-labels.fill))]
        elif parts and parts != [Part(parts[0].quantity, parts[0].rows, labels)]:
            parts = summands.formula(term, labels)
        return Reader(node.outputs[0], tuple(parts), shape, gather=node) if parts else None

    def sum(self, node: Node) -> Reader | None:
        shape = node.inputs[0].shape
        if node.name == "reduce_sum":
            term, axes = self._terms(node.inputs[0]), tuple(map(int, node.params["axes"]))
        else:
            (axes, other_axes), (batch, other_batch) = node.params["dimension_numbers"]
            is_aligned = (tuple(axes), tuple(batch)) == (tuple(other_axes), tuple(other_batch))
            has_no_free_axis = (
                len(axes) + len(batch) == len(shape) and shape == node.inputs[1].shape
            )
            if not (is_aligned and has_no_free_axis and list(batch) == sorted(batch)):
                return None
            term = apply("mul", *map(self._terms, node.inputs))
        axis = self._axis(term, shape)
        if axis is None or axis not in axes:
            return None
        # optax's safe loss tests its targets for 0, and its rule ignores that test.
        source = uncast(node.inputs[0])
        select = source.made_by("select_n")
        is_safe = select is not None and any(call.has_rule for call in select.calls)
        if select and is_safe and source not in self._sources:
            term = self._terms(select.inputs[2])
        if not (parts := Summands(self._sources, shape, axis).parts(term)):
            return None
        parts = [dataclasses.replace(p, hides_nan=p.hides_nan or is_safe) for p in parts]
        summed = tuple(int(a) for a in axes if a != axis)
        return Reader(node.outputs[0], tuple(parts), shape, summed)

    def _axis(self, term: Term, shape: Shape) -> int | None:
        """The axis along which the first distribution in the term is normalised."""
        if entries := entries_of(term, shape, self._sources):
            return entries.rows.axes[0]
        axes = (self._axis(arg, shape) for arg in term.args if term.is_elementwise)
        return next((axis for axis in axes if axis is not None), None)
