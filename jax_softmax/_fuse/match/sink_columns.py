"""Recognises a sink that is one more column of the logits, and is sliced off after the softmax."""

from typing import NamedTuple

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.views import View, per_row, views_of
from jax_softmax._fuse.match.look_through import uncast
from jax_softmax._fuse.match.normalisers import Distribution


class SinkColumn(NamedTuple):
    logits: Value  # Without the column.
    sink: Value  # One for each row, or a scalar.
    starts: tuple[int, ...]  # Of the logits, in the joined array.

    def is_dropped_by(self, node: Node) -> bool:
        wanted = View("slice", node.inputs[0].shape, self.logits.shape, self.starts)
        return views_of(node) == [wanted]


def sink_column(distribution: Distribution) -> SinkColumn | None:
    """If the distribution's logits are others with a column concatenated or padded on."""
    join, axes = distribution.logits.made_by("concatenate", "pad"), distribution.axes
    if join is None or len(join.inputs) != 2 or len(axes) != 1:
        return None
    shape = distribution.logits.shape
    for start in (0, 1):
        starts = tuple(start * (axis in axes) for axis in range(len(shape)))
        if join.name == "pad":
            logits, sink = join.inputs
            margins = [(n, (axis in axes) - n, 0) for axis, n in enumerate(starts)]
            fits = list(map(tuple, join.params["padding_config"])) == margins
        else:
            logits, sink = join.inputs[start], join.inputs[1 - start]
            fits = axes == (join.params["dimension"],) and sink.shape == per_row(shape, axes)
        if fits and logits.shape[axes[0]] > 1:
            return SinkColumn(uncast(logits), sink, starts)
    return None
