"""Finds the products on either side of a softmax, and lines up the axes of all that lies between.

The search passes any step that keeps the scores' size, so that a later check can name the one that
no kernel has.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_softmax._fuse.ir import factors
from jax_softmax._fuse.ir.factors import Factors, Layout
from jax_softmax._fuse.ir.graph import MARKS, Node, Value, is_array
from jax_softmax._fuse.ir.terms import Terms
from jax_softmax._fuse.ir.views import views_of
from jax_softmax._fuse.match.look_through import is_reciprocal
from jax_softmax._fuse.match.sink_columns import SinkColumn
from jax_softmax._fuse.rules.rule import Refusal

# These change no entry, or only its rounding.
NEUTRAL = MARKS | {"convert_element_type", "copy", "pvary"}
_MOST_VALUES_VISITED = 48


class Link(NamedTuple):
    """A step, and the input through which the scores or the weights enter it."""

    node: Node
    position: int


class Operand(NamedTuple):
    value: Value
    layout: Layout


class Step(NamedTuple):
    """A link that is no view, with its other inputs."""

    node: Node
    position: int
    others: tuple[Operand, ...]
    layout: Layout  # Of its result.

    @property
    def name(self) -> str:
        return "mul" if self.node.name == "dot_general" else self.node.name


class Product(NamedTuple):
    """Of queries and keys."""

    query: Operand
    key: Operand
    node: Node
    depth: Factors  # What it sums over.


class Path(NamedTuple):
    """From the queries and keys, through the softmax, to the product with the values."""

    products: tuple[Product, ...]  # The scores start as their sum.
    before: list[Step]
    logits: Operand
    after: list[Step]
    second: Node
    value: Operand
    result: Operand
    keys: Factors  # What the softmax sums over.
    value_depth: Factors

    @property
    def first(self) -> Node:
        return self.products[0].node

    @property
    def depth(self) -> int:
        return sum(factors.extent(product.depth) for product in self.products)


def ways_back(logits: Value) -> Iterator[tuple[Node, list[Link]]]:
    """Each product that could give the scores, and the links from it to `logits`."""
    pending: list[tuple[Value, list[Link]]] = [(logits, [])]
    for _ in range(_MOST_VALUES_VISITED):
        if not pending:
            return
        value, links = pending.pop(0)
        if (node := value.node) and _is_product(node):
            yield node, links
        elif node:
            pending += [
                (source, [Link(node, position), *links])
                for position, source in enumerate(node.inputs)
                if _carries(node, source, value)
            ]


def way_on(weights: Value) -> list[Link] | None:
    """The links from `weights` to the nearest product, which is the last of them."""
    pending: list[tuple[Value, list[Link]]] = [(weights, [])]
    for _ in range(_MOST_VALUES_VISITED):
        if not pending:
            break
        value, links = pending.pop(0)
        for user in value.users:
            further = [*links, Link(user, user.inputs.index(value))]
            if _is_product(user):
                return further
            pending += [(r, further) for r in user.outputs if _carries(user, value, r)]
    return None


def _carries(node: Node, source: Value, result: Value) -> bool:
    if not all(is_array(v) and jnp.issubdtype(v.dtype, jnp.floating) for v in (source, result)):
        return False
    is_resizing = node.name in ("slice", "dynamic_slice", "concatenate", "pad")
    return is_resizing or math.prod(source.shape) == math.prod(result.shape)


def without_slice(links: list[Link], column: SinkColumn) -> list[Link]:
    """The links, but for the slice that drops a sink's column."""
    for place, (node, _) in enumerate(links):
        if column.is_dropped_by(node):
            return [*links[:place], *links[place + 1 :]]
        if node.name not in NEUTRAL:
            break
    raise Refusal("the column that is joined to the scores is not sliced off next", node)


def line_up(
    first: Node, earlier: Sequence[Link], logits: Value, axes: Sequence[int], later: Sequence[Link]
) -> Path | None:
    """None unless one factor of the first product gives the keys, and the second sums over them."""
    if any(0 in value.shape for value in (*first.inputs, *later[-1].node.inputs)):
        return None
    start = factors.new_layout(logits.shape)
    keys = factors.finest(*(start[axis] for axis in axes))
    scores, before = _followed(start, earlier[::-1], is_backward=True)
    weights, after = _followed(start, later[:-1], is_backward=False)

    if (product := _product(first, scores, keys)) is None:
        return None

    second, position = later[-1]
    values, result, summed, value_depth = _other_operand(second, position, weights)
    if set(factors.finest(summed)) != set(factors.finest(keys)):
        return None
    return Path(
        products=(product,),
        before=before[::-1],
        logits=Operand(logits, start),
        after=after,
        second=second,
        value=values,
        result=result,
        keys=keys,
        value_depth=value_depth,
    )


def with_added_product(path: Path) -> Path | None:
    """If the first thing done to the scores is to add another product, as in latent attention."""
    step = next((step for step in path.before if step.name not in NEUTRAL), None)
    if step is None or step.name != "add":
        return None
    ((addend, layout),) = step.others
    node, links = next(ways_back(addend), (None, []))
    is_bare = all(n.name == "convert_element_type" or views_of(n) is not None for n, _ in links)
    is_shared = not all(v.only_user for v in (addend, *(n.inputs[at] for n, at in links)))
    if node is None or is_shared or not is_bare or addend.shape != step.node.outputs[0].shape:
        return None
    if any(0 in value.shape for value in node.inputs):
        return None
    product = _product(node, _followed(layout, links[::-1], is_backward=True)[0], path.keys)
    before = [other for other in path.before if other is not step]
    return product and path._replace(products=(*path.products, product), before=before)


def _product(node: Node, scores: Layout, keys: Factors) -> Product | None:
    """None if both factors vary along the keys."""
    (contracted, _), _ = node.params["dimension_numbers"]
    depth = factors.new_layout(tuple(node.inputs[0].shape[axis] for axis in contracted))
    sides = _operands_of(node, scores, depth)
    has_keys = [set(factors.finest(keys)) & set(factors.finest(*side.layout)) for side in sides]
    if all(has_keys):
        return None
    query, key = sides if has_keys[1] else sides[::-1]
    return Product(query, key, node, factors.finest(*depth))


def _followed(
    layout: Layout, links: Sequence[Link], is_backward: bool
) -> tuple[Layout, list[Step]]:
    """The layout at the far end of the links, and those of them that are no views."""
    steps = []
    for node, position in links:
        moved: Layout | None = None
        if (views := views_of(node)) is not None:
            moved = (factors.before if is_backward else factors.after)(layout, views)
        elif node.name == "dot_general" and is_backward:
            sides = _operands_of(node, layout, ())
            steps.append(Step(node, position, (sides[1 - position],), layout))
            moved = sides[position].layout
        elif node.name == "dot_general":
            other, (_, moved), *_ = _other_operand(node, position, layout)
            steps.append(Step(node, position, (other,), moved))
        elif node.inputs[position].shape == node.outputs[0].shape:
            others = (*node.inputs[:position], *node.inputs[position + 1 :])
            steps.append(Step(node, position, tuple(Operand(v, layout) for v in others), layout))
            moved = layout
        if moved is None:
            raise Refusal(f"`{node.name}` cuts or reorders the scores", node)
        layout = moved
    return layout, steps


def _is_product(node: Node) -> bool:
    """One that sums over nothing only multiplies, as `einsum("bhqk,h->bhqk")` does."""
    return node.name == "dot_general" and bool(node.params["dimension_numbers"][0][0])


def _free_axes(product: Node, side: int) -> list[int]:
    contracted, batch = (axes[side] for axes in product.params["dimension_numbers"])
    return [a for a in range(len(product.inputs[side].shape)) if a not in (*contracted, *batch)]


def _operand(product: Node, side: int, batch: Layout, free: Layout, summed: Layout) -> Operand:
    contracted, batched = (axes[side] for axes in product.params["dimension_numbers"])
    places = (*batched, *_free_axes(product, side), *contracted)
    by_axis = dict(zip(places, (*batch, *free, *summed), strict=True))
    return Operand(product.inputs[side], tuple(by_axis[axis] for axis in sorted(places)))


def _operands_of(product: Node, result: Layout, summed: Layout) -> list[Operand]:
    """A product's result has the batch axes, then the left's free ones, then the right's."""
    shared = len(product.params["dimension_numbers"][1][0])
    middle = shared + len(_free_axes(product, 0))
    free = result[shared:middle], result[middle:]
    return [_operand(product, side, result[:shared], free[side], summed) for side in (0, 1)]


def _other_operand(
    product: Node, side: int, layout: Layout
) -> tuple[Operand, Operand, Factors, Factors]:
    """Given one side's layout: the other side, the result, what is summed, and the new factors."""
    summed, batch = (
        tuple(layout[axis] for axis in axes[side]) for axes in product.params["dimension_numbers"]
    )
    other = product.inputs[1 - side]
    new = factors.new_layout(tuple(other.shape[axis] for axis in _free_axes(product, 1 - side)))
    own = tuple(layout[axis] for axis in _free_axes(product, side))
    result = Operand(product.outputs[0], (*batch, *((*new, *own) if side else (*own, *new))))
    operand = _operand(product, 1 - side, batch, new, summed)
    return operand, result, factors.finest(*summed), factors.finest(*new)


def divides_result(path: Path, total: Value, terms: Terms) -> bool:
    """Whether `total`, the sum of each row of weights, only divides the second product."""
    value, layout = path.result.value, path.result.layout
    while (user := value.only_user) and user.name not in ("div", "mul"):
        moved = layout if user.name in NEUTRAL else factors.after(layout, views_of(user) or ())
        if moved is None or (user.name not in NEUTRAL and views_of(user) is None):
            return False
        value, layout = user.outputs[0], moved
    if user is None or value.shape != user.outputs[0].shape:
        return False
    divisor = user.inputs[user.inputs[0] is value]
    is_inverted = user.name == "mul"
    if not is_inverted and user.inputs[0] is not value:
        return False

    own: Layout | None = factors.restricted(layout, divisor.shape)
    while own is not None and divisor.only_user and (node := divisor.node) and divisor is not total:
        if is_inverted and is_reciprocal(node, terms):
            is_inverted = False
        elif (views := views_of(node)) is not None:
            own = factors.before(own, views)
        elif node.name not in NEUTRAL:
            return False
        divisor = node.inputs[-1]
    if own is None or divisor is not total or is_inverted or not total.only_user:
        return False
    keys = factors.finest(path.keys)
    rows = [factor for factor in factors.finest(*path.logits.layout) if factor not in keys]
    return list(factors.finest(*own)) == rows
