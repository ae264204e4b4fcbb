"""What is computed from each token's logits, apart from how the tokens are cut up."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_softmax._backends.choice import in_place
from jax_softmax._backends.mesh import Arrays, vary_over


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head:
    """A subclass says what becomes of the logits.

    Its operands are `hidden`, `kernel`, perhaps `bias`, and the subclass's own. Each has one row a
    token, unless it is `shared`: then it is the kernel, a scalar, or has one entry a class.
    """

    chunk_size: int | None = None
    precision: Any = None
    product_dtype: jnp.dtype | None = None  # None for the kernel's.
    axis_names: tuple[Hashable, ...] = ()  # The mesh axes that split the classes.

    @property
    def results(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def shared(self) -> frozenset[str]:
        return frozenset({"kernel", "bias"})

    def of_logits(self, logits: jax.Array, operands: Arrays) -> Arrays:
        """The results, each with one float a token."""
        raise NotImplementedError

    def with_gradients(
        self, logits: jax.Array, operands: Arrays, weights: Arrays, wanted: tuple[str, ...]
    ) -> tuple[Arrays, Arrays]:
        """`pullback` for code that is never transformed, and has no more use for the logits."""
        with in_place(True):
            return self.pullback(logits, operands, weights, wanted)

    # No subclass replaces the rest.

    def pullback(
        self, logits: jax.Array, operands: Arrays, weights: Arrays, wanted: tuple[str, ...]
    ) -> tuple[Arrays, Arrays]:
        """The results, and their weighted sum's gradients for "logits" and the `wanted` operands.

        It is linear in the weights, which have their results' names.
        """
        names = self.axis_names

        def weighed_results(moving: Arrays) -> tuple[Arrays, Arrays]:
            results = self.of_logits(moving["logits"], operands | moving)
            return {name: vary_over(results[name], names) for name in weights}, results

        moving = {"logits": logits} | {name: operands[name] for name in wanted}
        _, pull, results = jax.vjp(weighed_results, moving, has_aux=True)
        return results, pull({name: self.on_first_device(w) for name, w in weights.items()})[0]

    def on_first_device(self, array: jax.Array) -> jax.Array:
        """The devices that split the classes have the same results, which must count once."""
        names = self.axis_names
        return jnp.where(jax.lax.axis_index(names) == 0, array, 0) if names else array

    def logits(self, operands: Arrays) -> jax.Array:
        logits = jnp.matmul(
            operands["hidden"],
            operands["kernel"],
            precision=self.precision,
            preferred_element_type=self.product_dtype,
        )
        return logits + operands["bias"][None] if "bias" in operands else logits

    def logits_dtype(self, operands: Mapping[str, Any]) -> jnp.dtype:
        product = operands["kernel"].dtype if self.product_dtype is None else self.product_dtype
        return jnp.result_type(product, operands["bias"].dtype if "bias" in operands else product)


def weight_name(result: str) -> str:
    """The operand that multiplies the result's gradients, and not the result."""
    return f"{result}_weight"


def needs_loss_scale(dtype: jnp.dtype) -> bool:
    """In float16 a small gradient survives only if the caller's loss scale has reached it."""
    return jnp.finfo(dtype).minexp > jnp.finfo(jnp.float32).minexp
