"""Lines up integer labels with their logits, and marks the rows whose label is out of range."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._api import arguments
from jax_softmax._api.arguments import INDEX_LIMIT
from jax_softmax._backends.axes import MergedAxes, without
from jax_softmax._backends.call import Options
from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._ops.label_mask import mask_at_labels
from jax_softmax._ops.operands import one_or_nan
from jax_softmax._primitive.multiplication import multiplied

_IGNORED = -INDEX_LIMIT - 1


def host_labels(labels: Any, ignore_index: Any = None) -> tuple[Any, int | None]:
    """The labels for `jit`, and the index to ignore among them. It runs outside `jit`.

    Wide labels from the host are compared before they are narrowed.
    """
    narrowed = arguments.as_indices("labels", labels)
    if ignore_index is None:
        return narrowed, None
    ignore_index = arguments.static_integer("ignore_index", ignore_index)
    if narrowed is labels or not isinstance(narrowed, np.ndarray | np.generic):
        return narrowed, ignore_index
    return np.where(labels == ignore_index, np.int32(_IGNORED), np.maximum(narrowed, -1)), _IGNORED


class Labelled(NamedTuple):
    """Logits with one class axis. The labels have size 1 along it."""

    logits: jax.Array
    options: Options
    merged: MergedAxes
    labels: jax.Array  # As given.
    local_labels: jax.Array  # Counted from this device's first class.
    is_valid: jax.Array

    @property
    def axis(self) -> int:
        return self.merged.axis

    def are_not(self, ignore_index: int | None) -> jax.Array | None:
        return are_not(self.labels, ignore_index)

    def are_masked(self, axis_names: tuple[Hashable, ...]) -> jax.Array | None:
        """Whether `where` leaves the label's class out. None if there is no such mask."""
        if (where := self.options.where) is None:
            return None
        labels = self.local_labels
        is_here = (labels >= 0) & (labels < self.logits.shape[self.axis])
        is_masked = is_here & ~mask_at_labels(where, labels, self.axis)
        return jax.lax.psum(is_masked.astype(jnp.int32), axis_names) > 0


def are_not(labels: jax.Array, ignore_index: int | None) -> jax.Array | None:
    """None if no label can be ignored."""
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return None
    return labels != np.array(ignore_index, labels.dtype)


def labelled(
    logits: jax.Array,
    options: Options,
    labels: Any,
    axis: tuple[int, ...] | None,
    axis_names: tuple[Hashable, ...],
) -> Labelled:
    """As in optax, logits with a batch axis of size 1 serve all the labels along it."""
    axes = arguments.canonical_axes(axis, logits.ndim)
    labels, rows = arguments.as_integers("labels", labels), without(logits.shape, axes)
    if labels.ndim > len(rows) or arguments.joint_shape(rows, labels.shape) is None:
        raise ValueError(
            f"labels of shape {labels.shape} do not broadcast against {rows}, "
            "the logits' shape without the classes"
        )
    labels = jnp.expand_dims(arguments.with_rank(labels, len(rows)), axes)
    logits = arguments.broadcast_against(logits, labels=labels)

    merged = MergedAxes(logits.shape, axes)
    if len(axes) > 1:
        # Merging may copy these, and each copy's gradient would be rounded before their sum.
        scale, bias = jax.tree.map(
            lambda weight: weight.astype(arithmetic_dtype(weight.dtype)),
            (options.scale, options.bias),
        )
        options = options._replace(scale=scale, bias=bias)
    logits, options, labels = jax.tree.map(merged.merge, (logits, options, labels))
    classes = logits.shape[merged.axis]
    local_labels = arguments.local_indices("labels", labels, classes, axis_names)
    clamped = arguments.clamp_to_int32(labels)
    is_valid = (clamped >= 0) & (clamped < classes * jax.lax.psum(1, axis_names))
    return Labelled(logits, options, merged, labels, local_labels, is_valid)


def nan_unless(is_valid: jax.Array, result: jax.Array) -> jax.Array:
    """The NaN shows in the row's gradient too, unless its cotangent is 0."""
    return multiplied(result, one_or_nan(is_valid, result.dtype))
