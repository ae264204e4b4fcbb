"""linear_cross_entropy."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.arguments import AxisName
from jax_softmax._api.cross_entropy import coefficients, cross_entropy, loss_and_gradient
from jax_softmax._api.labels import are_not, host_labels
from jax_softmax._api.linear_arguments import (
    checked_operands,
    for_each_token,
    given_arrays,
    head_fields,
)
from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._backends.mesh import Arrays
from jax_softmax._ops.linear import tokens
from jax_softmax._ops.linear.derivatives import counted
from jax_softmax._ops.linear.head import Head, needs_loss_scale, weight_name
from jax_softmax._ops.operands import only
from jax_softmax._primitive.multiplication import multiplied

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    bias: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array:
    """`cross_entropy(hidden @ kernel + bias, labels)`, with the logits of one chunk at a time.

    The gradients of `kernel` and `bias` add up over the chunks in float32.

    Args:
      hidden: `[..., features]`. The leading axes are the tokens.
      kernel: `[features, classes]`, as in Flax. For tied embeddings, pass `embedding.T`.
      labels: Integers that broadcast to the tokens. One out of range gives NaN.
      weights: Factors for the tokens' losses. A token of weight 0 adds nothing, whatever it holds.
      reduction: "sum" adds up the weighted losses of the tokens that are not ignored. "mean"
        divides that by the sum of `abs(weights)` over them, and is 0 if that is 0. "none" returns
        each one, and its gradient takes four matrix products in place of three.
      bias: `[classes]`.
      ignore_index: As in `cross_entropy`.
      label_smoothing: As in `cross_entropy`.
      z_loss: As in `cross_entropy`.
      scale: Multiplies the logits: a scalar, `[classes]`, or `[..., 1]` with one for each token.
      softcap: As in `softmax`.
      chunk_size: The most tokens of one device in a chunk. The default keeps it within 1 GiB.
      precision: Of the matrix products, as in `jnp.matmul`.
      axis_name: Under `shard_map`, the mesh axes that split the classes of `kernel` and `bias`.
      backend: As in `softmax`. The matrix products are always XLA's.
    """
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    labels, ignore_index = host_labels(labels, ignore_index)
    fields = head_fields("linear_cross_entropy", softcap, chunk_size, precision, axis_name, backend)
    smoothing, z_loss = coefficients(label_smoothing, z_loss)
    others = given_arrays(
        kernel, weights=weights, bias=bias, scale=scale, label_smoothing=smoothing, z_loss=z_loss
    )
    return _linear_cross_entropy(
        _Loss(ignore_index=ignore_index, **fields),
        reduction,
        arguments.as_array("hidden", hidden),
        others | {"labels": labels},
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Loss(Head):
    ignore_index: int | None
    softcap: float | None
    backend: str

    @property
    def results(self) -> tuple[str, ...]:
        return ("loss",)

    @property
    def shared(self) -> frozenset[str]:
        return super().shared | {"scale", "label_smoothing", "z_loss"}

    def of_logits(self, logits: jax.Array, operands: Arrays) -> Arrays:
        return {"loss": cross_entropy(logits, operands["labels"], **self._keywords(operands))}

    def with_gradients(
        self, logits: jax.Array, operands: Arrays, weights: Arrays, wanted: tuple[str, ...]
    ) -> tuple[Arrays, Arrays]:
        if wanted:
            return super().with_gradients(logits, operands, weights, wanted)
        labels, keywords = operands["labels"], self._keywords(operands)
        loss, d_logits = loss_and_gradient(logits, labels, weights["loss"], **keywords)
        return {"loss": loss}, {"logits": d_logits}

    def _keywords(self, operands: Arrays) -> dict[str, Any]:
        return {
            "ignore_index": self.ignore_index,
            "label_smoothing": operands.get("label_smoothing", 0.0),
            "z_loss": operands.get("z_loss", 0.0),
            "scale": operands.get("scale", operands.get("token_scale")),
            "softcap": self.softcap,
            "axis_name": self.axis_names or None,
            "backend": self.backend,
        }


@functools.partial(typed.jit, static=2)
def _linear_cross_entropy(
    head: _Loss, reduction: str, hidden: Any, others: dict[str, Any]
) -> jax.Array:
    operands = checked_operands(hidden, others)
    hidden, kernel = operands["hidden"], operands["kernel"]
    wide = arithmetic_dtype(head.logits_dtype(operands))
    weights = operands.get("weights", jnp.ones((), wide))
    operands["weights"] = for_each_token(hidden, "weights", weights.astype(wide))
    if (scale := operands.pop("scale", None)) is not None:
        if scale.shape in ((), kernel.shape[1:]):
            operands["scale"] = scale.astype(wide)
        else:
            operands["token_scale"] = for_each_token(hidden, "scale", scale.astype(wide), 1)

    operands = tokens.sharded_alike(head, operands)
    weights = only(are_not(operands["labels"], head.ignore_index), operands.pop("weights"))
    if reduction == "mean":  # Before the gradients are rounded, so that they are rounded once.
        size = jnp.abs(weights).sum()
        weights = jnp.where(size == 0, 0, weights / jnp.where(size == 0, 1, size))
    if reduction != "none" and not needs_loss_scale(kernel.dtype):
        return tokens.total(head, operands | {weight_name("loss"): weights})[0]
    losses = multiplied(counted(tokens.each(head, operands)["loss"], weights), weights)
    return losses if reduction == "none" else losses.sum()
