"""linear_log_prob."""

import dataclasses
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jax_softmax._api import arguments, typed
from jax_softmax._api.arguments import AxisName
from jax_softmax._api.distributions import checked_temperature, log_prob
from jax_softmax._api.labels import host_labels
from jax_softmax._api.linear_arguments import (
    checked_operands,
    for_each_token,
    given_arrays,
    head_fields,
)
from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._backends.mesh import Arrays
from jax_softmax._ops.linear import tokens
from jax_softmax._ops.linear.head import Head


@overload
def linear_log_prob(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    temperature: ArrayLike = ...,
    softcap: float | None = ...,
    return_entropy: Literal[False] = ...,
    chunk_size: int | None = ...,
    precision: jax.lax.PrecisionLike = ...,
    axis_name: AxisName = ...,
    backend: str | None = ...,
) -> jax.Array: ...


@overload
def linear_log_prob(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    temperature: ArrayLike = ...,
    softcap: float | None = ...,
    return_entropy: Literal[True],
    chunk_size: int | None = ...,
    precision: jax.lax.PrecisionLike = ...,
    axis_name: AxisName = ...,
    backend: str | None = ...,
) -> tuple[jax.Array, jax.Array]: ...


def linear_log_prob(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    axis_name: AxisName = None,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`log_prob(hidden @ kernel + bias, labels)`, with the logits of one chunk at a time.

    It gives one float32 for each token. The backward pass computes the logits again.

    Args:
      hidden: As in `linear_cross_entropy`.
      kernel: As in `linear_cross_entropy`.
      labels: Integers that broadcast to the tokens. One out of range gives NaN.
      bias: `[classes]`.
      temperature: Positive and differentiable: a scalar, or one for each token, with or without a
        last axis of size 1. It applies after the softcap.
      softcap: As in `log_prob`.
      return_entropy: Returns the pair of this and each token's entropy, from the same pass.
      chunk_size: As in `linear_cross_entropy`.
      precision: As in `linear_cross_entropy`.
      axis_name: As in `linear_cross_entropy`.
      backend: As in `linear_cross_entropy`.
    """
    fields = head_fields("linear_log_prob", softcap, chunk_size, precision, axis_name, backend)
    others = given_arrays(kernel, bias=bias, temperature=checked_temperature(temperature))
    results = _linear_log_prob(
        _LogProb(with_entropy=bool(return_entropy), **fields),
        arguments.as_array("hidden", hidden),
        others | {"labels": host_labels(labels)[0]},
    )
    return (results["log_prob"], results["entropy"]) if return_entropy else results["log_prob"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LogProb(Head):
    with_entropy: bool
    softcap: float | None
    backend: str

    @property
    def results(self) -> tuple[str, ...]:
        return ("log_prob", "entropy") if self.with_entropy else ("log_prob",)

    def of_logits(self, logits: jax.Array, operands: Arrays) -> Arrays:
        keywords: dict[str, Any] = {
            "temperature": operands.get("temperature", 1.0),
            "softcap": self.softcap,
            "axis_name": self.axis_names or None,
            "backend": self.backend,
            "return_entropy": self.with_entropy,
        }
        found = jax.tree.leaves(log_prob(logits, operands["labels"], **keywords))
        return dict(zip(self.results, found, strict=True))


@typed.jit
def _linear_log_prob(head: _LogProb, hidden: Any, others: dict[str, Any]) -> Arrays:
    operands = checked_operands(hidden, others)
    if "temperature" in operands:
        hidden, wide = operands["hidden"], arithmetic_dtype(head.logits_dtype(operands))
        temperature = arguments.row_setting(
            "temperature", operands["temperature"].astype(wide), hidden.shape, [hidden.ndim - 1]
        )
        operands["temperature"] = for_each_token(hidden, "temperature", temperature, 1)
    return tokens.each(head, operands)
