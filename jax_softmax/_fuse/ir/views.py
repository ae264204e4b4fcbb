"""Steps that move entries without changing them, and where they take a row."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp

from jax_softmax._fuse.ir.graph import Node
from jax_softmax._ops.label_mask import mask_at_labels

Shape = tuple[int, ...]
Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class View:
    kind: str  # "transpose", "reshape", "slice", "pad" or "broadcast".
    before: Shape
    after: Shape
    numbers: tuple[int, ...] = ()  # The permutation, or where the smaller array starts.

    def __call__(self, array: jax.Array) -> jax.Array:
        if self.kind == "transpose":
            return array.transpose(self.numbers)
        if self.kind == "reshape":
            return _reshape(array, self.after)
        if self.kind == "broadcast":
            return jnp.broadcast_to(array, self.after)
        if self.kind == "slice":
            return jax.lax.slice(
                array, self.numbers, tuple(map(operator.add, self.numbers, self.after))
            )
        # 1 is harmless as a label, a scale, a bias and a mask.
        sizes = zip(self.numbers, self.before, self.after, strict=True)
        margins = [(start, whole - part - start, 0) for start, part, whole in sizes]
        return jax.lax.pad(array, jnp.ones((), array.dtype), margins)

    def inverse(self) -> "View":
        if self.kind == "transpose":
            order = tuple(map(self.numbers.index, range(len(self.numbers))))
            return View("transpose", self.after, self.before, order)
        kind = {"reshape": "reshape", "slice": "pad", "pad": "slice"}[self.kind]
        return View(kind, self.after, self.before, self.numbers)

    def moved(self, axes: Axes) -> Axes | None:
        """Where rows along `axes` lie afterwards, if they stay whole."""
        if self.kind == "transpose":
            return tuple(sorted(map(self.numbers.index, axes)))
        if self.kind in ("slice", "pad"):
            return axes if all(self.before[a] == self.after[a] for a in axes) else None
        if self.kind == "broadcast":
            return None
        places = {place: axis for axis, place in enumerate(_places(self.after))}
        moved = [places.get(_places(self.before)[axis]) for axis in axes]
        return None if None in moved else tuple(axis for axis in moved if axis is not None)

    def narrowed(self, shape: Shape) -> Iterator["View"]:
        """The same move for an array of `shape`, which broadcasts to `before`."""
        if self.kind == "transpose":
            yield View("transpose", shape, tuple(shape[a] for a in self.numbers), self.numbers)
        elif self.kind == "reshape":
            # Axes that are merged or split together must be whole, or all broadcast.
            old, new = _runs(self.before, self.after), _runs(self.after, self.before)
            whole = {run for run, size in zip(old, shape, strict=True) if size != 1}
            filled = tuple(n if r in whole else 1 for r, n in zip(old, self.before, strict=True))
            yield View("broadcast", shape, filled)
            after = tuple(n if r in whole else 1 for r, n in zip(new, self.after, strict=True))
            yield View("reshape", filled, after)
        elif self.kind != "broadcast":
            is_whole = list(map(operator.eq, shape, self.before))
            after = tuple(n if whole else 1 for n, whole in zip(self.after, is_whole, strict=True))
            yield View(self.kind, shape, after, tuple(map(operator.mul, self.numbers, is_whole)))

    @property
    def is_idle(self) -> bool:
        is_sorted = self.kind != "transpose" or list(self.numbers) == sorted(self.numbers)
        return self.before == self.after and is_sorted

    @property
    def keeps_order(self) -> bool:
        """Whether memory holds the same entries in the same order before and after."""
        if self.kind == "transpose":
            order = [axis for axis in self.numbers if self.before[axis] != 1]
            return order == sorted(order)
        return math.prod(self.before) == math.prod(self.after)


def views_of(node: Node) -> list[View] | None:
    """What the node does to its first input, if that is all it does."""
    if node.name not in ("transpose", "reshape", "squeeze", "slice", "broadcast_in_dim"):
        return None
    before, after, params = node.inputs[0].shape, node.outputs[0].shape, node.params
    if node.name == "transpose":
        return [View("transpose", before, after, tuple(map(int, params["permutation"])))]
    if node.name == "slice":
        if any(stride != 1 for stride in params["strides"] or ()):
            return None
        return [View("slice", before, after, tuple(map(int, params["start_indices"])))]
    if node.name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        if axes != sorted(axes):
            return None
        placed = tuple(before[axes.index(a)] if a in axes else 1 for a in range(len(after)))
        views = [View("reshape", before, placed), View("broadcast", placed, after)]
        return [view for view in views if not view.is_idle]
    if node.name == "reshape" and params["dimensions"] is not None:
        return None
    return [View("reshape", before, after)]


def keeps_order(node: Node) -> bool:
    """Whether the node is a view that leaves memory as it is."""
    views = views_of(node)
    return views is not None and all(view.keeps_order for view in views)


def pushed(array: jax.Array, views: Iterable[View]) -> jax.Array:
    """The views of an array that may only broadcast to their operand, such as one entry a row."""
    for view in views:
        for narrowed in view.narrowed(array.shape):
            array = narrowed(array)
    return array


def clipped(columns: jax.Array, width: int) -> jax.Array:
    return jnp.clip(columns, 0, min(width - 1, jnp.iinfo(columns.dtype).max)).astype(jnp.int32)


def entry_of_each_row(array: jax.Array, columns: jax.Array, axis: int) -> jax.Array:
    """`take_along_axis`, with the columns clipped. On an Explicit mesh it names its sharding."""

    def take(array: jax.Array, columns: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array, clipped(columns, array.shape[axis]), axis, mode="clip")

    if array.dtype == bool:
        return mask_at_labels(array, clipped(columns, array.shape[axis]), axis)
    if not any(
        entry for operand in (array, columns) for entry in jax.typeof(operand).sharding.spec
    ):
        return take(array, columns)
    rows = jax.eval_shape(lambda a, c: a.max(axis, keepdims=True) == c, array, columns).sharding
    with jax.sharding.use_abstract_mesh(rows.mesh):
        return jax.sharding.auto_axes(take, axes=rows.mesh.explicit_axes, out_sharding=rows)(
            array, columns
        )


def per_row(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _reshape(array: jax.Array, shape: Shape) -> jax.Array:
    """On an Explicit mesh, `reshape` cannot always tell where axes of size 1 have gone."""
    if without_ones(array.shape) != without_ones(shape) or not any(jax.typeof(array).sharding.spec):
        return array.reshape(shape)
    return jnp.expand_dims(array.squeeze(), [axis for axis, size in enumerate(shape) if size == 1])


def _places(shape: Shape) -> list[tuple[int, int]]:
    """Each axis's number of entries outside it, and its size."""
    return list(zip(itertools.accumulate(shape, operator.mul, initial=1), shape, strict=False))


def _runs(shape: Shape, other: Shape) -> list[int]:
    """Numbers the axes so that those of one run hold the same entries as a run of `other`."""
    cuts = {outside for outside, _ in _places(shape)} & {outside for outside, _ in _places(other)}
    return [sum(cut <= outside for cut in cuts) for outside, _ in _places(shape)]
