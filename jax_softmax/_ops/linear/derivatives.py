"""The two differentiable forms of one device's results: their weighted total, and each one."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_softmax._backends.mesh import Arrays, own_share, vary_together
from jax_softmax._ops.linear.head import Head, weight_name
from jax_softmax._ops.linear.products import Products, Pullback
from jax_softmax._primitive.multiplication import weighed


@dataclasses.dataclass(frozen=True)
class Total:
    """One number's cotangent can only scale the gradients, so the forward pass makes them.

    It gives "total", and the head's results too, but those with no derivative.
    """

    head: Head

    def forward(self, inputs: Arrays, wanted: tuple[str, ...], /) -> tuple[Arrays, object]:
        weights = set(map(weight_name, self.head.results))
        results, gradients = _sweep(self.head, inputs, [n for n in wanted if n not in weights])
        terms = {
            weight_name(name): counted(result, inputs[weight_name(name)])
            for name, result in results.items()
            if weight_name(name) in inputs
        }
        total = sum((inputs[name] * term).sum() for name, term in terms.items())
        return results | {"total": jnp.asarray(total)}, (inputs["kernel"], gradients, terms)

    def pullback(self, residuals: tuple, cotangents: Arrays, wanted: tuple[str, ...], /) -> Arrays:
        kernel, gradients, terms = residuals
        cotangent = cotangents["total"]
        share = own_share(cotangent, kernel, self.head.axis_names)
        return {
            name: _scaled(share, gradients[name])
            if name in gradients
            else _scaled(cotangent, terms[name])
            for name in wanted
        }


@dataclasses.dataclass(frozen=True)
class Each:
    """A sum over tokens cannot be weighed afterwards, so the pullback makes the logits again."""

    head: Head

    def forward(self, inputs: Arrays, wanted: tuple[str, ...], /) -> tuple[Arrays, Arrays]:
        return _sweep(self.head, inputs, [])[0], inputs

    def pullback(self, inputs: Arrays, cotangents: Arrays, wanted: tuple[str, ...], /) -> Arrays:
        weights = {
            weight_name(name): own_share(cotangent, inputs["kernel"], self.head.axis_names)
            for name, cotangent in cotangents.items()
        }
        kernel = Pullback(head=self.head, wanted=tuple(f"d_{name}" for name in wanted))
        found = _run(kernel, inputs | weights)
        return {name: found[f"d_{name}"] for name in wanted}


def counted(results: jax.Array, weights: jax.Array) -> jax.Array:
    """A token of weight 0 adds nothing, even if its result is not finite."""
    return jnp.where((weights == 0) & ~jnp.isfinite(results), 0, results)


def _scaled(cotangent: jax.Array, gradient: jax.Array) -> jax.Array:
    return weighed(jnp.broadcast_to(cotangent, gradient.shape), gradient)


def _sweep(head: Head, inputs: Arrays, moving: list[str]) -> tuple[Arrays, Arrays]:
    """The head's results, and the gradients of the `moving` inputs."""
    wanted = (*head.results, *(f"d_{name}" for name in moving))
    found = _run(Products(head=head, wanted=wanted), inputs)
    # Every device along the classes has the same results, but only a sum's type says so.
    results = {
        n: jax.lax.psum(head.on_first_device(found[n]), head.axis_names) for n in head.results
    }
    return results, {name: found[f"d_{name}"] for name in moving}


def _run(kernel: Products, operands: Arrays) -> Arrays:
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    if all(name in mesh_axes for name in kernel.head.axis_names):
        return kernel(operands)
    return kernel.define(vary_together(operands))  # `vmap` must see the sums over its named axis.
