"""The decorator."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, Self, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_softmax._fuse import nnx_state
from jax_softmax._fuse.engine import closures, interpreter
from jax_softmax._fuse.engine.plan import make_plan, outermost
from jax_softmax._fuse.engine.report import Finding, Report
from jax_softmax._fuse.ir.releases import constants
from jax_softmax._fuse.ir.trees import taken_out, traced
from jax_softmax._fuse.model.speeds import SPEEDS

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result", covariant=True)

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Fused(Protocol[_Params, _Result]):
    def __call__(self, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result: ...

    def explain(self, *args: Any, **kwargs: Any) -> Report: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "Fused[..., _Result]": ...


def fuse(
    function: Callable[_Params, _Result], *, platform: str | None = None
) -> Fused[_Params, _Result]:
    """`function`, with its softmaxes run by our kernels wherever that is faster.

    It finds softmax, log_softmax and logsumexp in whatever the function calls, moves the steps
    around them into the kernels, and leaves to XLA those that would not gain. Put it inside
    differentiation and `jit` outside: `jax.jit(jax.grad(fuse(loss)))`.

    `fuse(function).explain(*args)` says what became of each softmax, and why. It runs nothing,
    and takes a `jax.ShapeDtypeStruct` for any array.

    Args:
      function: Any function that `jax.jit` could trace. Arguments that are not arrays stay as
        they are. An nnx or Equinox module stays part of a model that holds the result.
      platform: "gpu" or "cpu", whose speeds decide what is rewritten. The default is that of JAX's
        default device. The results are right wherever they run.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    if platform not in (None, *SPEEDS):
        raise ValueError(f'platform must be "gpu", "cpu" or None, not {platform!r}')

    if nnx_state.is_object(function):  # Otherwise nnx takes such an attribute for a static one.
        sys.modules["flax.nnx"].register_data_type(_FusedModule)
    holds_state = nnx_state.is_object(function) or not jax.tree_util.all_leaves([function])
    return cast(
        Fused[_Params, _Result], (_FusedModule if holds_state else _Fused)(function, platform)
    )


class _Fused:
    def __init__(self, function: Callable[..., Any], platform: str | None) -> None:
        # A callable object's attributes, such as a model's weights, are not the wrapper's.
        functools.update_wrapper(self, function, updated=())
        self.function, self._platform = function, platform
        # As an attribute, it is copied to the wrappers that `jit` and `grad` make.
        self.explain = functools.partial(_explain, function, platform)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(args, kwargs)
        except jax.errors.TracerArrayConversionError:
            # A computed index cannot subscript a NumPy argument, which `jit` would have converted.
            # Converting at once would break code that needs such an argument's values.
            converted = _without_numpy((args, kwargs))
            if converted is None:
                raise
        return self._call(*converted)

    def _call(self, args: Any, kwargs: Any) -> Any:
        with nnx_state.isolated(self.function, args, kwargs) as (call, finish):
            jaxpr, rebuild = _trace(call)
            plan = make_plan(jaxpr, outermost(self._platform, opens_calls=_is_under_jit()))
            return finish(rebuild(interpreter.run(jaxpr, plan, list(constants(jaxpr)))))

    def __get__(self, instance: Any, owner: type | None = None) -> "_Fused":
        if instance is None:
            return self
        return _Fused(types.MethodType(self.function, instance), self._platform)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, since that name now belongs to the wrapper."""
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        is_decorated = getattr(module, name, None) is self
        return name if is_decorated else (type(self), (self.function, self._platform))


@jax.tree_util.register_pytree_with_keys_class
class _FusedModule(_Fused):
    """A pytree, so that a model which holds a fused layer still holds the layer's weights."""

    def tree_flatten_with_keys(self) -> tuple[list[Any], str | None]:
        return [(jax.tree_util.GetAttrKey("function"), self.function)], self._platform

    @classmethod
    def tree_unflatten(cls, platform: str | None, children: Sequence[Any]) -> "_FusedModule":
        return cls(children[0], platform)


def _explain(
    function: Callable[..., Any], platform: str | None, /, *args: Any, **kwargs: Any
) -> Report:
    arrays, with_arrays = taken_out((args, kwargs), lambda leaf: isinstance(leaf, _ARRAYS))
    findings: list[Finding] = []

    def with_tracers(tracers: list[Any]) -> None:
        with nnx_state.isolated(function, *with_arrays(tracers)) as (call, _):
            findings.extend(make_plan(_trace(call)[0], outermost(platform, True)).findings())

    jax.make_jaxpr(with_tracers)(arrays)
    return Report(findings)


def _trace(call: Callable[[], Any]) -> tuple[Any, Callable[[list[Any]], Any]]:
    traces = []

    def noting_the_trace() -> Any:
        traces.append(core.find_top_trace(()))
        return call()

    jaxpr, rebuild = traced(noting_the_trace)
    return closures.kept_alive(jaxpr, traces.pop()), rebuild


def _without_numpy(arguments: Any) -> Any:
    """None if they hold no NumPy array."""

    def is_taken(leaf: Any) -> bool:
        is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
        return is_numbers or nnx_state.is_object(leaf)

    taken, with_others = taken_out(arguments, is_taken)
    if all(map(nnx_state.is_object, taken)):
        return None
    return with_others(leaf if nnx_state.is_object(leaf) else jnp.asarray(leaf) for leaf in taken)


def _is_under_jit() -> bool:
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
