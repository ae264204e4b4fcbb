"""The decorator."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import jax
import numpy as np

from jax_softmax._fuse import nnx_state
from jax_softmax._fuse.engine import interpreter
from jax_softmax._fuse.engine.plan import make_plan, outermost
from jax_softmax._fuse.engine.report import Report
from jax_softmax._fuse.ir.graph import constants
from jax_softmax._fuse.model.speeds import SPEEDS
from jax_softmax._fuse.trees import taken_out

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result", covariant=True)

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Fused(Protocol[_Params, _Result]):
    def __call__(self, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result: ...

    def explain(self, *args: Any, **kwargs: Any) -> Report: ...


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
        they are.
      platform: "gpu" or "cpu", whose speeds decide what is rewritten. The default is that of JAX's
        default device. The results are right wherever they run.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    if platform not in (None, *SPEEDS):
        raise ValueError(f'platform must be "gpu", "cpu" or None, not {platform!r}')

    # A callable object's attributes, such as a model's weights, are not the wrapper's.
    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        with nnx_state.isolated(function, args, kwargs) as (call, finish):
            jaxpr, rebuild = _trace(call)
            plan = make_plan(jaxpr, outermost(platform, opens_calls=_is_under_jit()))
            return finish(rebuild(interpreter.run(jaxpr, plan, list(constants(jaxpr)))))

    def explain(*args: Any, **kwargs: Any) -> Report:
        arrays, with_arrays = taken_out((args, kwargs), lambda leaf: isinstance(leaf, _ARRAYS))
        findings = []

        def with_tracers(tracers: list[Any]) -> None:
            with nnx_state.isolated(function, *with_arrays(tracers)) as (call, _):
                around = outermost(platform, opens_calls=True)
                findings.extend(make_plan(_trace(call)[0], around).findings)

        jax.make_jaxpr(with_tracers)(arrays)
        return Report(findings)

    vars(fused)["explain"] = explain
    return cast(Fused[_Params, _Result], fused)


def _trace(call: Callable[[], Any]) -> tuple[Any, Callable[[list[Any]], Any]]:
    """The call's jaxpr, with the arrays that it reads as constants, and a way to its result."""
    ways = []

    def traced_results() -> list[Any]:
        tracers, rebuild = taken_out(call(), lambda leaf: isinstance(leaf, jax.core.Tracer))
        ways.append(rebuild)
        return tracers

    return jax.make_jaxpr(traced_results)(), ways[0]


def _is_under_jit() -> bool:
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
