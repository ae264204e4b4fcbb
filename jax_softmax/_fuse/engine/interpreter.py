"""Runs a plan in place of its jaxpr, under whatever transformations are active."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util, source_info_util

from jax_softmax._backends import choice
from jax_softmax._fuse.engine import order
from jax_softmax._fuse.engine.plan import Plan, make_plan
from jax_softmax._fuse.ir import releases
from jax_softmax._fuse.ir.graph import SIMPLE, Node, Value
from jax_softmax._fuse.ir.releases import body, constants, variables
from jax_softmax._fuse.ir.tangents import switched_by_differentiation
from jax_softmax._fuse.model.cost import Mode
from jax_softmax._fuse.rules.rule import Candidate, conformed

# These trace their bodies again when they are bound, in a context of their own.
_BOUND_AS_FUNCTIONS = ("shard_map", "custom_jvp_call", "custom_vjp_call", "closed_call")
RULE_PARAMETERS = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "fwd_jaxpr_thunk"}

# Steps that mean the same inside a jit, and that each layer of a model repeats.
_COMMON = SIMPLE - {"pvary", "stop_gradient"} | {"dot_general", "split", "unstack"}

# JAX compiles a jaxpr once, so an eager caller must get the same one each time.
_retraced: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run(jaxpr: Any, plan: Plan, arguments: Sequence[Any]) -> list[Any]:
    """`arguments` begin with the jaxpr's constants."""
    if plan.steps is None:
        count = len(body(jaxpr).constvars)
        return list(jax.core.eval_jaxpr(body(jaxpr), arguments[:count], *arguments[count:]))
    arrays = _Arrays(zip(plan.graph.inputs, arguments, strict=True))
    return _run_steps(plan.steps, arrays, plan.graph.outputs, plan)


class _Arrays(dict[Value, Any]):
    def __missing__(self, constant: Value) -> Any:
        assert constant.data is not None
        return constant.data


def _run_steps(
    steps: Sequence[order.Step], arrays: _Arrays, results: Sequence[Value], plan: Plan
) -> list[Any]:
    readers = collections.Counter(results)
    readers.update(value for step in steps for value in step.inputs)
    for step in steps:
        inputs = [arrays[value] for value in step.inputs]
        with _in_place_of(step if isinstance(step, Node) else step.place):
            if isinstance(step, Candidate):
                outputs = _run_candidate(step, inputs)
            elif isinstance(step, order.Switch):
                outputs = _run_switch(step, inputs, plan)
            elif step in plan.inner:
                outputs = step.bind(inputs, **_changed_params(step, plan))
            else:
                outputs = _bind_cached(step, inputs)
        for value, output in zip(step.outputs, outputs, strict=True):
            arrays.setdefault(value, output)
        for value in step.inputs:  # Outside jit, these are real memory.
            readers[value] -= 1
            if not readers[value]:
                arrays.pop(value, None)
    return [arrays[value] for value in results]


@contextlib.contextmanager
def _in_place_of(node: Node) -> Iterator[None]:
    names = source_info_util.current_name_stack() + node.name_stack
    traceback = node.equation.source_info.traceback
    with source_info_util.user_context(traceback, name_stack=names), node.equation.ctx.manager:
        yield


def _bind_cached(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    """JAX differentiates a jitted function once for all layers, but a bare primitive each time."""
    params = tuple(node.params.items())
    is_common = node.name in _COMMON and all(isinstance(p, Hashable) for _, p in params)
    if is_common and any(map(_is_transformed, inputs)):
        outputs = _apply(node.equation.primitive, params, *inputs)
        return outputs if node.equation.primitive.multiple_results else [outputs]
    return node.bind(inputs)


def _is_transformed(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) and type(array) is not _staging_tracer()


@functools.cache
def _staging_tracer() -> type:
    """The class of the tracers that only record their steps, as `jit`'s do."""
    classes: list[type] = []
    jax.make_jaxpr(lambda array: classes.append(type(array)))(0)
    return classes[0]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=releases.INLINE_WHILE_TRACING)
def _apply(primitive: Any, params: Any, *inputs: Any) -> Any:
    return primitive.bind(*inputs, **dict(params))


def _changed_params(node: Node, plan: Plan) -> dict[str, Any]:
    replacement = _deferred if node.name in _BOUND_AS_FUNCTIONS else _traced_again
    old, new = releases.bodies(node.equation), {}
    for parameter, plans in plan.inner[node].items():
        pairs = zip(old[parameter], plans, strict=True)
        new[parameter] = [j if inner.steps is None else replacement(j, inner) for j, inner in pairs]
    changed = releases.with_bodies(node.equation, new)
    if (rule := node.params.get(RULE_PARAMETERS.get(node.name, ""))) is not None:
        has_tangents = node.name == "custom_jvp_call" or plan.surroundings.has_tangents
        around = plans[0].surroundings._replace(origins=(), has_tangents=has_tangents)

        def fused_rule(*zeros: Any) -> tuple[Any, ...]:
            jaxpr, *rest = rule.call_wrapped(*zeros)
            inner = make_plan(jaxpr, around)
            return jaxpr if inner.steps is None else _deferred(jaxpr, inner), *rest

        changed[RULE_PARAMETERS[node.name]] = linear_util.wrap_init(
            fused_rule, debug_info=rule.debug_info
        )
    return changed


def _traced_again(jaxpr: Any, plan: Plan) -> Any:
    backend = choice.requested_backend(None, "fuse", has_ascend_kernel=False)
    key = (plan.surroundings, backend, jax.sharding.get_abstract_mesh())
    known = _retraced.setdefault(jaxpr, {})
    if key not in known:
        closed_over = list(constants(jaxpr))
        types = [variable.aval for variable in variables(jaxpr)[len(closed_over) :]]

        def function(*arguments: Any) -> list[Any]:
            return run(jaxpr, plan, [*closed_over, *arguments])

        traced = jax.make_jaxpr(function)(*types)
        if constants(traced) and not closed_over:
            # They come from a call that was opened. A checkpoint can hold them only inside one.
            traced = jax.make_jaxpr(jax.jit(function))(*types)
        known[key] = releases.in_form_of(jaxpr, traced)
    return known[key]


class _Deferred(core.Primitive):
    """Calls a function when its equation is evaluated, and so is never itself traced."""

    multiple_results = True

    def bind(self, *arguments: Any, function: Callable[..., Any]) -> Any:  # type: ignore[override]
        return function(arguments)


_deferred_p = _Deferred("jax_softmax_fused")
_KEPT = core.Effect()


def deferred_equation(
    function: Callable[..., Any], inputs: list[Any], outputs: list[Any], is_kept: bool = False
) -> Any:
    """One that `is_kept` runs in its place, even if nothing reads its outputs."""
    effects = {_KEPT} if is_kept else core.no_effects
    return core.new_jaxpr_eqn(inputs, outputs, _deferred_p, {"function": function}, effects)


def _deferred(jaxpr: Any, plan: Plan) -> Any:
    """A jaxpr of the same type, whose one equation runs the plan."""
    results = [core.Var(atom.aval) for atom in body(jaxpr).outvars]
    equation = deferred_equation(functools.partial(run, jaxpr, plan), variables(jaxpr), results)
    return releases.with_changes(jaxpr, eqns=[equation], outvars=results)


def _run_candidate(candidate: Candidate, inputs: Sequence[Any]) -> Sequence[Any]:
    with jax.numpy_dtype_promotion("standard"):
        results = candidate.build(_Arrays(zip(candidate.inputs, inputs, strict=True)))
    return [conformed(*pair) for pair in zip(results, candidate.outputs, strict=True)]


def _run_switch(switch: order.Switch, inputs: Sequence[Any], plan: Plan) -> Sequence[Any]:
    def way(mode: Mode) -> Callable[..., list[Any]]:
        return lambda *inputs: _run_steps(
            switch.steps[mode],
            _Arrays(zip(switch.inputs, inputs, strict=True)),
            switch.outputs,
            plan,
        )

    return switched_by_differentiation(way("forward"), way("training"))(*inputs)
