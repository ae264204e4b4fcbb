"""The kernel that carries a row op, and hands its call to a backend."""

import dataclasses
from collections.abc import Callable, Collection
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp

from jax_softmax._backends import ascend, native
from jax_softmax._backends.axes import extents, row_shape
from jax_softmax._backends.call import Call, Options, Setting
from jax_softmax._backends.choice import arithmetic_dtype
from jax_softmax._backends.mesh import Arrays, Placement, Types
from jax_softmax._backends.summary import MAXIMA, moved_to
from jax_softmax._primitive.kernel import Kernel


class Definition(Protocol):
    """An op with its operands. `_ops/op.py` says what each member means."""

    linear_operands: ClassVar[tuple[str, ...]]
    linear_fields: ClassVar[tuple[str, ...]]
    optional_operands: ClassVar[tuple[str, ...]]
    derived: ClassVar[dict[str, tuple[str, ...]]]

    @classmethod
    def of(cls, setting: Setting, arrays: Arrays) -> Self: ...
    @classmethod
    def is_symmetric(cls, operands: Collection[str]) -> bool: ...
    def evaluate(self, results: tuple[str, ...]) -> Arrays: ...
    def settle(self, results: Arrays) -> Arrays: ...
    def on_ascend(self, results: tuple[str, ...]) -> Arrays: ...
    def shortcuts(self, results: tuple[str, ...]) -> dict[str, str]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowKernel(Kernel):
    """Its results are the op's outputs, fields of its summary, and what follows from those."""

    definition: type[Definition]
    call: Call

    @property
    def results(self) -> tuple[str, ...]:
        return self.call.results

    @property
    def linear(self) -> frozenset[str]:  # type: ignore[override]
        is_linear = all(name in self.definition.linear_fields for name in self.call.fields)
        return frozenset(self.definition.linear_operands if is_linear else ())

    @property
    def optional(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(self.definition.optional_operands)

    @property
    def broadcast(self) -> frozenset[str]:  # type: ignore[override]
        names = {*Options._fields, *self.call.op.row_operands, "labels", "is_counted"}
        return frozenset(names.difference(self.definition.linear_operands, MAXIMA))

    def but(self, **changes: object) -> Self:
        return dataclasses.replace(self, call=self.call.but(**changes))

    def define(self, operands: Arrays) -> Arrays:
        return self.definition.of(self.call, operands).evaluate(self.results)

    def plain_types(self, types: Types) -> Types | None:
        """They are the handlers'."""
        call, first = self.call, types[self.call.op.inputs[0]]
        dtypes = (*call.dtypes, *(aval.dtype for aval in types.values()))
        if arithmetic_dtype(*dtypes) != jnp.float32 or self._composition(types):
            return None
        field = first.update(shape=row_shape(first.shape, call.axes), dtype=jnp.dtype("float32"))
        outputs = {name: first.update(dtype=call.dtype_of(name)) for name in call.outputs}
        return outputs | dict.fromkeys(call.fields, field)

    def xla(self, operands: Arrays) -> Arrays:
        op = self.definition.of(self.call, operands)
        return op.settle(op.evaluate(self.results))

    def composition(self, types: Types, platform: str) -> Callable[[Arrays], Arrays] | None:
        return self._composition(types)

    def _composition(self, operands: Collection[str]) -> Callable[[Arrays], Arrays] | None:
        if any(name in self.definition.derived for name in self.results):
            return self._with_derived_results
        if self.call.op.finish_takes and not self.call.outputs and "max" in operands:
            return self._relative_to_given_max
        return None

    def native(self, operands: Arrays, placement: Placement) -> Arrays:
        if self.call.avoids_gathers and native.may_gather(self.call, operands, placement):
            return self.xla(operands)
        return native.run(self.call, operands, placement)

    def ascend(self, operands: Arrays) -> Arrays:
        return self.definition.of(self.call, operands).on_ascend(self.results)

    def describe(self, types: Types, backend: str) -> tuple[str, str]:
        call, first = self.call, types[self.call.op.inputs[0]]
        if first.size == 0:
            return "none", "The input is empty."
        if backend != "ascend":
            return native.describe(call, types, backend)
        outer, width, inner = extents(first.shape, call.axes)
        is_widened = call.softcap or types.keys() & {"scale", "bias", "fill", "sink"}
        masked = bool(types.keys() & {"where", "starts", "lengths"}) and "fill" not in types
        shape = (outer * inner, width + ("sink" in types))
        return ascend.describe(
            call.op.name, shape, jnp.float32 if is_widened else first.dtype, masked
        )

    def batched(self) -> Self:
        return self.but(axes=tuple(axis + 1 for axis in self.call.axes))

    def without(self, unused: frozenset[str]) -> Self:
        fields = self.call.fields
        if "max" in fields and not unused.issuperset(fields):
            unused = unused.difference(fields)  # They merge together.
        return self.but(results=tuple(name for name in self.results if name not in unused))

    def pinned(self, results: Arrays) -> Arrays:
        # Sums are relative to the maxima, which a kernel may leave below the true ones.
        return {name: results[name] for name in MAXIMA if name in results}

    def transposed(self, fixed: Arrays, cotangents: Arrays, linear: Types) -> Arrays:
        if self.results != self.call.op.outputs or not self.definition.is_symmetric(
            fixed | {**linear}
        ):
            return super().transposed(fixed, cotangents, linear)
        ((operand, aval),), (result,) = linear.items(), self.results
        kernel = self.but(dtypes=(aval.dtype,))
        return {operand: kernel(fixed | {operand: cotangents[result]})[result]}

    def _with_derived_results(self, operands: Arrays) -> Arrays:
        """The handlers give the fields that a derived result needs, and XLA does the rest."""
        derived = self.definition.derived
        shortcuts = self.definition.of(self.call, operands).shortcuts(self.results)
        remaining = tuple(n for n in self.results if n in derived and n not in shortcuts)
        needs = [field for name in remaining for field in derived[name] if field not in operands]
        asked = tuple(dict.fromkeys((*(n for n in self.results if n not in derived), *needs)))
        # XLA may yet read the inputs, and would copy one that the kernel is to overwrite.
        kernel = self.but(results=asked, in_place=self.call.in_place and not remaining)
        found = kernel(operands) if asked else {}
        op = self.definition.of(self.call, operands | {name: found[name] for name in needs})
        dtype_of = jax.eval_shape(self.define, operands)
        taken = {
            name: found[source].astype(dtype_of[name].dtype) for name, source in shortcuts.items()
        }
        return found | taken | op.settle(op.evaluate(remaining))

    def _relative_to_given_max(self, operands: Arrays) -> Arrays:
        """A handler chooses its own maximum."""
        inputs = {name: array for name, array in operands.items() if name != "max"}
        summary = self.but(results=("max", *self.results))(inputs)
        return moved_to(self.call, summary, operands.get("rate"), {"max": operands["max"]})
