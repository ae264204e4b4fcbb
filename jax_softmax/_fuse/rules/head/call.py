"""Computes the values of a loss's readers, their total and any guesses, from the hidden states."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_softmax._backends import mesh
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.tangents import with_tangent_of
from jax_softmax._fuse.ir.views import pushed
from jax_softmax._fuse.match.parts import Reader
from jax_softmax._fuse.rules.head.chunk import SQUARE, Chunk, results_of
from jax_softmax._fuse.rules.head.product import Product
from jax_softmax._fuse.rules.head.total import Total
from jax_softmax._fuse.rules.row_losses import values as row_values
from jax_softmax._fuse.rules.row_losses.passes import Passes
from jax_softmax._fuse.rules.row_losses.row_pass import RowPass
from jax_softmax._fuse.rules.rule import Arrays, conformed
from jax_softmax._ops.linear import tokens
from jax_softmax._ops.linear.derivatives import counted
from jax_softmax._ops.linear.head import weight_name


@dataclasses.dataclass(frozen=True)
class HeadCall:
    product: Product
    chunk: Chunk
    passes: Passes
    readers: Sequence[Reader]
    total: Total | None
    needed: Sequence[Reader]  # Those that something reads besides the total.

    @property
    def inputs(self) -> list[Value]:
        others = self.total.others if self.total else ()
        own = [*self.product.inputs, *self.chunk.inputs, *others]
        return list(dict.fromkeys([*own, *row_values.inputs(self.readers)]))

    @property
    def outputs(self) -> list[Value]:
        values = [reader.value for reader in self.readers]
        values += [guess.node.outputs[0] for guess in self.chunk.guesses]
        return list(dict.fromkeys([*values, *([self.total.value] if self.total else [])]))

    def __call__(self, arrays: Arrays) -> list[jax.Array]:
        head = self.chunk.head
        operands = tokens.sharded_alike(
            head, self.product.operands(arrays) | self.chunk.operands(arrays)
        )
        if self.total is None:
            results = tokens.each(head, operands)
            found = self._values(results, arrays)
        else:
            total, results = self._totalled(self.total, operands, arrays)
            found = self._values(results, arrays)
            if self.needed:  # This sweep is dead code unless something differentiates one of them.
                moving = self._values(tokens.each(head, operands), arrays)
                found |= {
                    r.value: with_tangent_of(found[r.value], moving[r.value]) for r in self.needed
                }
            found[self.total.value] = total
        for place, guess in enumerate(self.chunk.guesses):
            columns = jnp.expand_dims(results[f"guess{place}"], self.product.axis)
            found[guess.node.outputs[0]] = pushed(columns, guess.views)
        return [found[value] for value in self.outputs]

    def _totalled(
        self, total: Total, operands: mesh.Arrays, arrays: Arrays
    ) -> tuple[jax.Array, mesh.Arrays]:
        """The total with its derivatives, and the head's results with none."""

        def as_written(results: mesh.Arrays) -> jax.Array:
            known = self._values(results, arrays)
            for value, reader in total.squares.items():
                row_pass = self.passes.kernel_of[reader.parts[0]]
                known[value] = conformed(
                    row_pass.logits.push(self._of(row_pass, results)[SQUARE]), value
                )
            for step in total.steps:
                inputs = [known[v] if v in known else arrays[v] for v in step.inputs]
                (known[step.outputs[0]],) = step.bind(inputs)
            return known[total.value]

        head = self.chunk.head
        like = mesh.vary_together(operands)["hidden"][..., 0]
        zeros = dict.fromkeys(head.results, jnp.zeros_like(like, jnp.float32))
        number, pullback = jax.vjp(as_written, zeros)
        (weights,) = pullback(jnp.ones_like(number))
        weighted, results = tokens.total(
            head, operands | {weight_name(n): w for n, w in weights.items()}
        )
        # Its value is 0. The total is linear, so this holds all that it owes to the logits.
        change = weighted - sum((w * counted(results[n], w)).sum() for n, w in weights.items())
        number = as_written(results)
        return with_tangent_of(number, number + change.astype(number.dtype)), results

    def _values(self, results: mesh.Arrays, arrays: Arrays) -> dict[Value, jax.Array]:
        found = {}
        for reader in self.readers:
            passes = [self.passes.kernel_of[part] for part in reader.parts]
            values = [
                row_values.value(part, row_pass, self._of(row_pass, results), arrays)
                for part, row_pass in zip(reader.parts, passes, strict=True)
            ]
            rows = row_values.total(reader, values, arrays)
            found[reader.value] = conformed(
                row_values.keeping_index_checks(reader, rows, arrays), reader.value
            )
        return found

    def _of(self, row_pass: RowPass, results: mesh.Arrays) -> mesh.Arrays:
        """One pass's results, as it would give them on all the logits."""
        place = self.passes.kernels.index(row_pass)
        own = {name: results[f"{name}{place}"] for name in results_of(row_pass)}
        return {name: jnp.expand_dims(result, self.product.axis) for name, result in own.items()}
