"""Looks through steps that change no number, such as casts, to the value behind them."""

import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.graph import RESHAPES, Node, Value, is_array
from jax_softmax._fuse.ir.terms import Terms, is_widening
from jax_softmax._fuse.ir.views import keeps_order, views_of


def uncast(value: Value) -> Value:
    """Looks through casts that lose nothing."""
    while (node := value.made_by("convert_element_type")) and is_widening(
        node.inputs[0].dtype, value.dtype
    ):
        value = node.inputs[0]
    return value


def statistic(value: Value) -> Value:
    """Looks through reshapes, which keep the rows in their order, and through harmless casts."""
    while node := value.made_by("convert_element_type", "pvary", *RESHAPES):
        source = node.inputs[0]
        if not is_array(source) or not jnp.issubdtype(source.dtype, jnp.floating):
            break
        if node.name in RESHAPES and not keeps_order(node):
            break
        if not is_widening(source.dtype, value.dtype) and not _is_reduced_from(source, value.dtype):
            break
        value = source
    return value


def _is_reduced_from(value: Value, dtype: np.dtype) -> bool:
    """`jnp.sum` widens 16-bit entries, and rounds its result back. The user asked for neither."""
    while node := value.made_by(*RESHAPES):
        value = node.inputs[0]
    reduction = value.made_by("reduce_sum", "reduce_max")
    if reduction is None:
        return False
    masked = reduction.inputs[0].made_by("select_n")  # As by its `where`.
    return uncast(masked.inputs[-1] if masked else reduction.inputs[0]).dtype == dtype


def unstopped(value: Value) -> tuple[Value, bool]:
    """Like `statistic`, and through `stop_gradient` too. Says whether there was one."""
    value, is_stopped = statistic(value), False
    while node := value.made_by("stop_gradient"):
        value, is_stopped = statistic(node.inputs[0]), True
    return value, is_stopped


def untransposed(value: Value) -> Value:
    while node := value.made_by("transpose"):
        value = node.inputs[0]
    return value


def is_reciprocal(node: Node, terms: Terms) -> bool:
    """Of its last input."""
    if node.name == "div":
        return terms(node.inputs[0]).number == 1
    return node.name == "integer_pow" and node.params["y"] == -1


def unbroadcast(value: Value, like: Value) -> tuple[Value, tuple[int, ...]]:
    """An operand of an elementwise step on `like`, and its shape before it was broadcast."""
    node = value.made_by("broadcast_in_dim")
    if node and (views := views_of(node)) and views[-1].kind == "broadcast":
        return node.inputs[0], views[-1].before
    return value, value.shape or (1,) * len(like.shape)
