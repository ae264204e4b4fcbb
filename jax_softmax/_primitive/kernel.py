"""The one JAX primitive. It takes every rule that it needs from the `Kernel` that it carries."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jax_softmax._backends import choice
from jax_softmax._backends.mesh import (
    Arrays,
    Placement,
    Types,
    on_each_shard,
    on_one_mesh,
    partitioned_devices,
    vary_together,
    with_sharding,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """A computation from named arrays to named arrays. A subclass's fields are its static options.

    `define` is the specification. It also gives the results' types, the derivatives that no
    kernel computes, and the code for platforms and dtypes that have no kernel.
    """

    backend: str  # As requested, so possibly "auto".

    # Operands in which it is jointly linear. If it has any, no result shares an operand's name.
    linear: ClassVar[frozenset[str]] = frozenset()
    optional: ClassVar[frozenset[str]] = frozenset()  # Linear operands that are 0 when absent.
    broadcast: ClassVar[frozenset[str]] = frozenset()  # Operands that may have axes of size 1.

    def __call__(self, operands: Arrays) -> Arrays:
        operands = vary_together(on_one_mesh(operands))
        results = kernel_p.bind(*operands.values(), kernel=self, names=tuple(operands))
        return _named(self.results, results)

    @property
    def results(self) -> tuple[str, ...]:
        raise NotImplementedError

    def define(self, operands: Arrays) -> Arrays:
        """The results in jax.numpy."""
        raise NotImplementedError

    def plain_types(self, types: Types) -> Types | None:
        """The results' types where there is no mesh, if they are known without tracing `define`."""
        return None

    def xla(self, operands: Arrays) -> Arrays:
        """What runs where there is no kernel, or no entry. It is never differentiated."""
        return self.define(operands)

    def lowered(self, operands: Arrays, placement: Placement, /) -> Arrays:
        """`xla`, for a kernel that suits it to the platform and the number of devices."""
        return self.xla(operands)

    def is_empty(self, types: Types) -> bool:
        """Whether these operands leave a backend nothing to do."""
        return any(aval.size == 0 for aval in types.values())

    def composition(self, types: Types, platform: str, /) -> Callable[[Arrays], Arrays] | None:
        """For a kernel that no handler has, a function that builds it from one that they have."""
        return None

    def native(self, operands: Arrays, placement: Placement, /) -> Arrays:
        """The results by custom calls. It is traced during lowering, and never transformed."""
        raise NotImplementedError

    def ascend(self, operands: Arrays) -> Arrays:
        """Like `native`, for the kernels that Ascend has."""
        raise NotImplementedError

    def describe(self, types: Types, backend: str, /) -> tuple[str, str]:
        """The schedule that a kernel backend picks for these operands, and why."""
        return "none", "There is no schedule to choose."

    def batched(self) -> Self:
        """The same computation on operands with one more leading axis."""
        return self

    def without(self, unused: frozenset[str]) -> Self:
        """A kernel that may leave out the `unused` results."""
        return self

    def pinned(self, results: Arrays) -> Arrays:
        """Extra operands that make `define` agree with `results` where a backend has a choice."""
        return {}

    def transposed(self, fixed: Arrays, cotangents: Arrays, linear: Types) -> Arrays:
        """The cotangents of the `linear` operands, given those of the results."""
        transpose = _Transposed(backend="xla", kernel=self, types=tuple(linear.items()))
        return transpose(fixed | cotangents)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Transposed(Kernel):
    """Forward mode runs this in XLA. Reverse mode transposes it again, back into the kernel.

    A cotangent has the name of what it belongs to.
    """

    kernel: Kernel
    types: tuple[tuple[str, Any], ...]  # Of the kernel's linear operands.

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.types)

    @property
    def linear(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(self.kernel.results)

    @property
    def broadcast(self) -> frozenset[str]:  # type: ignore[override]
        return self.kernel.broadcast

    def define(self, operands: Arrays) -> Arrays:
        fixed = {name: array for name, array in operands.items() if name not in self.linear}
        cotangents = {name: operands[name] for name in self.kernel.results}
        zeros = {name: _conform(ad.Zero(aval), aval) for name, aval in self.types}
        varied = vary_together(operands | zeros)
        like = {name: varied[name] for name in zeros}
        (results,) = jax.linear_transpose(lambda x: self.kernel.define(fixed | x), like)(cotangents)
        return {name: _conform(results[name], aval) for name, aval in self.types}

    def plain_types(self, types: Types) -> Types:
        return dict(self.types)

    def transposed(self, fixed: Arrays, cotangents: Arrays, linear: Types) -> Arrays:
        return self.kernel(fixed | cotangents)

    def mapped(self, size: int, mesh_axis: Any) -> Self:
        types = tuple((name, unmapped_aval(size, 0, aval, mesh_axis)) for name, aval in self.types)
        return dataclasses.replace(self, kernel=self.kernel.batched(), types=types)


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _positional(function: Any, kernel: Kernel, names: Sequence[str]) -> Any:
    def call(*arrays: jax.Array) -> list[jax.Array]:
        results = function(_named(names, arrays))
        return [results[name] for name in kernel.results]

    return call


def _conform(tangent: Any, aval: Any) -> jax.Array:
    """Where no mesh is set, JAX lets a tangent or cotangent be sharded unlike its primal."""
    return with_sharding(ad.instantiate_zeros(tangent), aval.sharding)


def _abstract_eval(*avals: ShapedArray, kernel: Kernel, names: Sequence[str]) -> list[Any]:
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    if all(mesh.empty for mesh in meshes) and (known := kernel.plain_types(_named(names, avals))):
        return [known[name].strip_weak_type() for name in kernel.results]
    traced = jax.make_jaxpr(_definition(kernel, tuple(names)))(*avals)
    return [aval.strip_weak_type() for aval in traced.out_avals]


@functools.lru_cache(maxsize=256)
def _definition(kernel: Kernel, names: tuple[str, ...]) -> Any:
    """One function for each kernel, so that JAX remembers its trace."""
    return _positional(kernel.define, kernel, names)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, kernel: Kernel, names: Sequence[str]
) -> tuple[list[jax.Array], list[Any]]:
    """Uses the kernel itself for its linear operands, and its definition for the others."""
    operands, tangent_of = _named(names, primals), _named(names, tangents)
    results = kernel(operands)
    moving = {name for name in names if type(tangent_of[name]) is not ad.Zero}
    terms = []
    if moving & kernel.linear:
        linear = {
            name: _conform(tangent_of[name], jax.typeof(operands[name]))
            for name in names
            if name in kernel.linear
        }
        terms.append(kernel(operands | linear))
    if others := [name for name in names if name in moving - kernel.linear]:
        constants = operands | kernel.pinned(results)
        at, along = ({name: source[name] for name in others} for source in (operands, tangent_of))
        terms.append(jax.jvp(lambda x: kernel.define(constants | x), (at,), (along,))[1])
    sums = [functools.reduce(jnp.add, (term[name] for term in terms)) for name in results]
    return list(results.values()), sums


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, kernel: Kernel, names: Sequence[str]
) -> list[jax.Array | None]:
    operands = _named(names, arrays)
    unknown = {name for name in names if ad.is_undefined_primal(operands[name])}
    if not unknown <= kernel.linear:
        raise NotImplementedError(f"{kernel} is not linear in {sorted(unknown - kernel.linear)}")
    zeros = {name for name, c in _named(kernel.results, cotangents).items() if type(c) is ad.Zero}
    if len(zeros) == len(cotangents):
        return [None] * len(names)
    types = {name: a.aval if name in unknown else jax.typeof(a) for name, a in operands.items()}
    linear = {name: aval for name, aval in types.items() if name in kernel.linear}
    fixed = {name: array for name, array in operands.items() if name not in linear}
    result_types = _abstract_eval(*types.values(), kernel=kernel, names=names)
    given = _named(kernel.results, list(map(_conform, cotangents, result_types)))
    if isinstance(kernel, _Transposed):
        given = {n: array for n, array in given.items() if n not in zeros & kernel.kernel.optional}
    results = kernel.transposed(fixed, given, linear)
    return [results[name] if name in unknown else None for name in names]


def _batch(
    mapped: Any, arrays: Sequence[Any], axes: Sequence[Any], *, kernel: Kernel, names: Sequence[str]
) -> tuple[list[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return list(kernel(_named(names, arrays)).values()), [None] * len(kernel.results)
    size, mesh_axis = mapped.size, mapped.explicit_mesh_axis
    operands = {
        name: jnp.expand_dims(array, 0)
        if axis is None and name in kernel.broadcast
        else batching.bdim_at_front(array, axis, size, mesh_axis)
        for name, array, axis in zip(names, arrays, axes, strict=True)
    }
    wider = kernel.mapped(size, mesh_axis) if isinstance(kernel, _Transposed) else kernel.batched()
    return list(wider(operands).values()), [0] * len(kernel.results)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(equation.invars), None
    kernel = equation.params["kernel"]
    variables, is_used = _named(kernel.results, equation.outvars), _named(kernel.results, used)
    kernel = kernel.without(frozenset(name for name in is_used if not is_used[name]))
    outvars = [variables[name] for name in kernel.results]
    narrowed = equation.replace(outvars=outvars, params=equation.params | {"kernel": kernel})
    return [True] * len(equation.invars), narrowed


def _lower(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    kernel: Kernel,
    names: Sequence[str],
) -> Any:
    operands, results = _named(names, ctx.avals_in), _named(kernel.results, ctx.avals_out)
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    dtypes = [aval.dtype for aval in (*operands.values(), *results.values())]
    chosen = choice.choose(kernel.backend, platform, dtypes)
    if chosen.is_degraded:
        choice.warn_once(chosen.reason)
    if chosen.backend == "xla" or kernel.is_empty(operands):
        placement = Placement(platform, partitioned_devices(ctx.module_context.axis_context))
        function: Any = lambda arrays: kernel.lowered(arrays, placement)  # noqa: E731
    elif chosen.backend == "ascend":
        function = kernel.ascend
    elif (function := kernel.composition(operands, platform)) is None:
        function = on_each_shard(kernel.native, ctx, platform, operands, results)
    return mlir.lower_fun(_positional(function, kernel, names))(ctx, *values)


kernel_p = Primitive("jax_softmax")
kernel_p.multiple_results = True
kernel_p.def_impl(functools.partial(xla.apply_primitive, kernel_p))
kernel_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
batching.fancy_primitive_batchers[kernel_p] = _batch
partial_eval.dce_rules[kernel_p] = _drop_unused
for _platform in (None, *choice.NATIVE_PLATFORMS):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
