"""Follows a sort or a top_k forward, and finds what is computed from it that needs no order."""

import math
from collections.abc import Mapping

import jax.numpy as jnp

from jax_softmax._fuse.ir.graph import Graph, Node, Value, is_array
from jax_softmax._fuse.ir.terms import (
    FLOAT32,
    INT32,
    Term,
    Terms,
    apply,
    cast,
    is_widening,
    number,
    viewed,
)
from jax_softmax._fuse.ir.views import View, keeps_order, views_of
from jax_softmax._fuse.match import addresses, indices
from jax_softmax._fuse.match.indices import Labels
from jax_softmax._fuse.match.look_through import uncast
from jax_softmax._fuse.match.normalisers import Normalised
from jax_softmax._fuse.match.rankings import (
    Count,
    Entry,
    Nucleus,
    Ranking,
    Sorted,
    Unsorted,
    nucleus_ending_at,
)

_COMPARISONS = {"lt": (True, True), "le": (True, False), "gt": (False, True), "ge": (False, False)}


def find(graph: Graph, terms: Terms, normalisers: Mapping[Value, Normalised]) -> list[Ranking]:
    follower = _Follower(terms, normalisers)
    for node in graph.nodes:
        if follower.rankings or node.name in ("sort", "top_k"):
            follower.visit(node)
    return follower.rankings


class _Follower:
    def __init__(self, terms: Terms, normalisers: Mapping[Value, Normalised]) -> None:
        self.rankings: list[Ranking] = []
        self._terms, self._normalisers = terms, normalisers
        self._sorted: dict[Value, Sorted] = {}

    def visit(self, node: Node) -> None:
        if not node.outputs or not all(map(is_array, (*node.inputs, *node.outputs))):
            return
        result = node.outputs[0]
        if result in self._normalisers:
            self._note(result, self._probability(self._normalisers[result]))
        elif node.name in _COMPARISONS:
            self._note(result, self._comparison(node))
        elif follow := getattr(self, f"_at_{node.name}", None):
            self._note(result, follow(node))

    def _note(self, value: Value, found: Sorted | None) -> None:
        if found:
            self._sorted[value] = found
            found.ranking.values.append(value)

    def _get(self, value: Value, *kinds: str) -> Sorted | None:
        """Only if the value still has its rows' shape."""
        found = self._sorted.get(value)
        is_fit = found and value.shape == found.ranking.shape and found.kind in kinds
        return found if is_fit else None

    def _plain(self, value: Value, *kinds: str) -> Sorted | None:
        found = self._get(value, *kinds)
        return found if found and found.is_plain else None

    def _number(self, value: Value) -> float | None:
        return self._terms(value).number

    # Sorts.

    def _at_top_k(self, node: Node) -> None:
        (x,) = node.inputs
        if _is_float_rows(x, node.params["axis"]) and node.params["k"]:
            self.rankings.append(ranking := Ranking(x, node, node.params["k"], True, True))
            for value, kind in zip(node.outputs, ("entries", "columns"), strict=True):
                self._note(value, Sorted(kind, ranking, is_descending=True))

    def _at_sort(self, node: Node) -> None:
        x, *carried = node.inputs
        if node.params["num_keys"] != 1 or node.params["dimension"] != len(x.shape) - 1:
            return
        if columns := self._get(x, "columns"):
            for source, value in zip(carried, node.outputs[1:], strict=True):
                if columns.ranking.is_whole and self._is_columns(source, is_reversed=False):
                    self._note(value, columns._replace(kind="ranks"))
                elif columns.ranking.is_whole:
                    self._unsort(value, source, columns)
            return
        if not _is_float_rows(x, len(x.shape) - 1):
            return
        is_reversed = is_negated = False
        while step := x.made_by("neg") or _reversal(x):
            is_reversed ^= step.name == "rev"
            is_negated ^= step.name == "neg"
            x = step.inputs[0]
        ranking = Ranking(x, node, x.shape[-1], is_reversed != is_negated, not is_negated)
        self.rankings.append(ranking)
        self._note(
            node.outputs[0], Sorted("negated" if is_negated else "entries", ranking, is_negated)
        )
        for source, value in zip(carried, node.outputs[1:], strict=True):
            if self._is_columns(source, is_reversed):
                self._note(value, Sorted("columns", ranking, is_negated))

    def _is_columns(self, value: Value, is_reversed: bool) -> bool:
        if is_reversed:
            reversal = _reversal(value)
            return reversal is not None and self._is_columns(reversal.inputs[0], False)
        return addresses.is_column_numbers(self._terms(value), value.shape[-1])

    # Steps in sorted order.

    def _at_rev(self, node: Node) -> Sorted | None:
        found = self._sorted.get(node.inputs[0])
        if not found or found.kind == "ranks" or node.inputs[0].shape != found.ranking.shape:
            return None
        is_along_rows = _reversal(node.outputs[0]) is not None
        return found._replace(is_descending=not found.is_descending) if is_along_rows else None

    def _at_reshape(self, node: Node) -> Sorted | None:
        found = self._sorted.get(node.inputs[0])
        return found if found and keeps_order(node) else None

    _at_squeeze = _at_broadcast_in_dim = _at_reshape

    def _at_convert_element_type(self, node: Node) -> Sorted | None:
        (source,), dtype = node.inputs, node.outputs[0].dtype
        found = self._sorted.get(source)
        is_share = found and found.kind in ("probability", "mass") and _is_float(dtype)
        return (
            found if is_share or source.dtype == dtype or is_widening(source.dtype, dtype) else None
        )

    def _at_neg(self, node: Node) -> Sorted | None:
        found = self._get(node.inputs[0], "negated")
        return found and found._replace(kind="entries")

    def _at_div(self, node: Node) -> Sorted | None:
        found, divisor = self._plain(node.inputs[0], "entries"), self._number(node.inputs[1])
        is_moderate = divisor is not None and 2**-30 < divisor < 2**30
        return found._replace(temperature=divisor) if found and is_moderate else None

    def _probability(self, normalised: Normalised) -> Sorted | None:
        distribution = normalised.distribution
        found = self._get(distribution.logits, "entries")
        is_plain = _is_row_softmax(normalised) and distribution.mask is None
        return found._replace(kind="probability") if found and is_plain else None

    def _shares(self, value: Value) -> Sorted | None:
        """Sorted probabilities, whether the softmax came before the sort or after it."""
        if (found := self._plain(value, "entries")) and found.ranking.is_whole:
            source = self._normalisers.get(uncast(found.ranking.x))
            is_softmax = source and _is_row_softmax(source)
            return found._replace(kind="probability", temperature=None) if is_softmax else None
        return self._get(value, "probability")

    def _at_cumsum(self, node: Node) -> Sorted | None:
        found = self._shares(node.inputs[0])
        if not found or node.params["axis"] != len(found.ranking.shape) - 1:
            return None
        return found._replace(
            kind="mass", is_from_top=found.is_descending != node.params["reverse"]
        )

    def _at_sub(self, node: Node) -> Sorted | None:
        mass, own = self._get(node.inputs[0], "mass"), self._shares(node.inputs[1])
        if (
            mass
            and own
            and mass.has_own
            and mass.order == own.order
            and mass.temperature == own.temperature
        ):
            return mass._replace(has_own=False)
        return None

    def _comparison(self, node: Node) -> Sorted | None:
        is_less, is_strict = _COMPARISONS[node.name]
        for side, (value, bound) in enumerate((node.inputs, node.inputs[::-1])):
            if not (mass := self._get(value, "mass")):
                continue
            rank = len(value.shape)
            top_p = cast(self._terms.of_operand(bound, rank), FLOAT32)
            if not top_p.is_per_row((rank - 1,)):
                return None
            inside = (is_less != bool(side)) == mass.is_from_top
            top_p = top_p if mass.is_from_top else apply("sub", number(1, rank), top_p)
            has_last = mass.has_own != mass.is_from_top
            nucleus = Nucleus(top_p, mass.temperature, is_strict == inside, has_last)
            return Sorted("mask", mass.ranking, mass.is_descending, nucleus=nucleus, inside=inside)
        return None

    def _at_not(self, node: Node) -> Sorted | None:
        mask = self._get(node.inputs[0], "mask")
        return mask and mask._replace(inside=not mask.inside)

    def _at_or(self, node: Node) -> Sorted | None:
        """The union of two masks that differ only in the first ranks."""
        masks = [self._get(value, "mask") for value in node.inputs]
        for first, second in (masks, masks[::-1]):
            if first and second and first.nucleus and first.inside == (node.name == "or"):
                least = first.nucleus.least
                if least and second.with_first(least) == first:
                    return first
        return None

    _at_and = _at_or

    def _at_concatenate(self, node: Node) -> Sorted | None:
        """A mask that is shifted by one rank, behind a constant or behind its own last entry."""
        if len(node.inputs) != 2 or node.params["dimension"] != len(node.outputs[0].shape) - 1:
            return None
        first, rest = node.inputs
        mask = self._shifted(rest) if first.shape[-1] == 1 else None
        is_inside = (
            mask and self._number(first) == mask.inside and rest.shape[-1] < mask.ranking.length
        )
        return mask.with_first(1) if mask and is_inside else mask

    def _shifted(self, value: Value) -> Sorted | None:
        """If the value is a mask without its last entry: that mask, one rank later."""
        step = value.made_by("slice")
        mask = step and self._sorted.get(step.inputs[0])
        if not (step and mask and mask.kind == "mask" and mask.is_descending and mask.nucleus):
            return None
        shape = step.inputs[0].shape
        cut = View("slice", shape, (*shape[:-1], shape[-1] - 1), (0,) * len(shape))
        if views_of(step) != [cut] or shape[-1] % mask.ranking.length:
            return None
        if mask.nucleus.has_last or mask.nucleus.least:
            return None
        return mask._replace(nucleus=mask.nucleus._replace(has_last=True), lacks_first=True)

    def _at_select_n(self, node: Node) -> Sorted | None:
        mask = self._plain(node.inputs[0], "mask")
        if not mask:
            return None
        other, kept = node.inputs[1:][:: 1 if mask.inside else -1]
        entries, fill = self._plain(kept, "entries"), self._number(other)
        if not entries or entries.order != mask.order or fill is None:
            return None
        return entries._replace(kind="masked", nucleus=mask.nucleus, fill=fill)

    # Steps that leave the sorted order.

    def _at_reduce_sum(self, node: Node) -> None:
        step = node.inputs[0].made_by("convert_element_type")
        while step and (earlier := step.inputs[0].made_by("convert_element_type")):
            step = earlier
        self._count(node, step.inputs[0] if step else node.inputs[0])

    def _at_argmax(self, node: Node) -> None:
        self._count(node, node.inputs[0])

    def _count(self, node: Node, value: Value) -> None:
        mask, dtype = self._plain(value, "mask"), node.outputs[0].dtype
        if mask and _reduces_rows(node) and dtype.kind == "i" and dtype.itemsize >= 4:
            mask.ranking.results[node.outputs[0]] = Count(mask, node.name == "argmax")

    def _at_reduce_min(self, node: Node) -> None:
        found = self._plain(node.inputs[0], "entries", "masked")
        if (
            not found
            or not _reduces_rows(node)
            or (found.kind == "entries" and found.ranking.is_whole)
        ):
            return
        nucleus, results = found.nucleus, found.ranking.results
        if nucleus is None:
            last = number(found.ranking.length - 1, len(found.ranking.shape), INT32)
            results[node.outputs[0]] = Entry(True, Labels(last, "clip"), is_minimum=True)
        elif (
            nucleus.has_last
            and nucleus.least <= 1
            and found.fill >= float(jnp.finfo(node.inputs[0].dtype).max)
        ):
            results[node.outputs[0]] = Entry(True, None, nucleus, is_minimum=True)

    def _at_slice(self, node: Node) -> None:
        found = self._plain(node.inputs[0], "entries")
        if found and node.outputs[0].shape == (*found.ranking.shape[:-1], 1):
            rank = len(found.ranking.shape)
            if node.name == "slice":
                place = number(node.params["start_indices"][-1], rank, INT32)
            else:
                place = self._terms.of_operand(node.inputs[-1], rank)
            found.ranking.results[node.outputs[0]] = Entry(
                found.is_descending, Labels(place, "clip")
            )

    _at_dynamic_slice = _at_slice

    def _at_gather(self, node: Node) -> Sorted | None:
        source, result = node.inputs[0], node.outputs[0]
        found = self._plain(source, "entries")
        if found and (place := indices.gathered_labels(node, len(source.shape) - 1, self._terms)):
            nucleus = nucleus_ending_at(place, found)
            found.ranking.results[result] = Entry(found.is_descending, place, nucleus)
            return None
        if found and (place := indices.gathered_column(node, self._terms)):
            found.ranking.results[result] = Entry(found.is_descending, place)
            return None
        order = self._addressed(node)
        if order and order.kind == "columns" and uncast(source) is uncast(order.ranking.x):
            return order._replace(kind="entries")
        if order and order.kind == "ranks":
            self._unsort(result, source, order)
        return None

    def _at_scatter(self, node: Node) -> Sorted | None:
        background, _, updates = node.inputs
        if node.params["update_jaxpr"] is not None:
            return None
        if (order := self._addressed(node)) and order.kind == "columns":
            as_rows = View("reshape", background.shape, order.ranking.x.shape)
            self._unsort(node.outputs[0], updates, order, viewed(self._terms(background), as_rows))
            return None
        mask = self._get(background, "mask")
        places = mask and _columns_set(node, self._number(node.inputs[1]))
        if not mask or not places:
            return None
        length = mask.ranking.length
        if self._number(updates) == mask.inside:
            is_first = places.start == 0 if mask.is_descending else places.stop == length
            return mask.with_first(len(places)) if is_first else None
        shifted = self._shifted(updates) if places == range(1, length) else None
        return shifted if shifted and shifted.order == mask.order else None

    def _addressed(self, node: Node) -> Sorted | None:
        def width_of(value: Value) -> int | None:
            found = self._sorted.get(value)
            is_order = found and found.kind in ("columns", "ranks")
            is_alike = found and math.prod(found.ranking.x.shape) == math.prod(node.inputs[0].shape)
            return found.ranking.x.shape[-1] if found and is_order and is_alike else None

        columns = addresses.columns_of(node, self._terms, width_of)
        return self._sorted[columns] if columns else None

    def _unsort(
        self, result: Value, source: Value, order: Sorted, background: Term | None = None
    ) -> None:
        found, constant = self._sorted.get(source), self._number(source)
        background = None if order.ranking.is_whole else background
        if found and found.kind in ("entries", "mask", "masked") and found.is_plain:
            if found.order == order.order:
                order.ranking.results[result] = Unsorted(found, background)
        elif constant is not None and background:
            order.ranking.results[result] = Unsorted(constant, background)


def _columns_set(scatter: Node, start: float | None) -> range | None:
    """If the scatter is `x.at[..., start:stop].set(...)`."""
    (operand, starts, updates), numbers = scatter.inputs, scatter.params["dimension_numbers"]
    rows, rank = math.prod(operand.shape[:-1]), len(operand.shape)
    is_block = starts.shape == (1,) and tuple(numbers.scatter_dims_to_operand_dims) == (rank - 1,)
    if start is None or not is_block or updates.shape[: rank - 1] != operand.shape[:-1]:
        return None
    places = range(int(start), int(start) + math.prod(updates.shape) // rows)
    return places if places.start >= 0 and places.stop <= operand.shape[-1] else None


def _is_float(dtype: jnp.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _is_float_rows(value: Value, axis: int) -> bool:
    return _is_float(value.dtype) and axis == len(value.shape) - 1 and 0 not in value.shape


def _is_row_softmax(normalised: Normalised) -> bool:
    distribution = normalised.distribution
    is_along_rows = distribution.axes == (len(distribution.logits.shape) - 1,)
    return normalised.function == "softmax" and is_along_rows and distribution.sink is None


def _reduces_rows(node: Node) -> bool:
    return tuple(node.params["axes"]) == (len(node.inputs[0].shape) - 1,)


def _reversal(value: Value) -> Node | None:
    step = value.made_by("rev")
    return step if step and tuple(step.params["dimensions"]) == (len(value.shape) - 1,) else None
