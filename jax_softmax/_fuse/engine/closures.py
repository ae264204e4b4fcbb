"""Keeps alive the arrays that a custom derivative closes over.

JAX calls such a rule long after `fuse` has traced the function, when the tracers in the rule's
closure are dead. So the jaxpr gets steps that note each one's real array, and rules that use it.
"""

import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util

from jax_softmax._fuse.engine.interpreter import RULE_PARAMETERS, deferred_equation
from jax_softmax._fuse.ir import releases, trees
from jax_softmax._fuse.ir.releases import body

_RULES = (*RULE_PARAMETERS.values(), "bwd")
_NEVER_SEARCHED = (type, types.ModuleType, types.FrameType, jax.core.Trace, core.Jaxpr, jax.Array)


def kept_alive(jaxpr: Any, trace: Any) -> Any:
    """`jaxpr` is what `trace` recorded."""
    calls = _custom_calls(body(jaxpr).eqns, set())
    rules = (call.params[name] for call in calls for name in call.params.keys() & _RULES)
    tracers = [tracer for tracer in _reachable_tracers(rules) if tracer._trace is trace]
    if not tracers:
        return jaxpr
    arrays = {id(tracer): tracer.get_referent() for tracer in tracers}  # Right for constants.
    by_variable: dict[int, list[Any]] = {}
    for tracer in tracers:
        releases.revive(tracer)
        by_variable.setdefault(id(tracer.val), []).append(tracer)

    def note(held: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        arrays.update({id(tracer): arguments[0] for tracer in held})
        return []

    def notes(variables: Iterable[Any]) -> Iterator[Any]:
        for variable in variables:
            if held := by_variable.get(id(variable)):
                yield deferred_equation(functools.partial(note, held), [variable], [], is_kept=True)

    equations = list(notes(releases.variables(jaxpr)))
    for equation in body(_with_live_rules(jaxpr, arrays)).eqns:
        equations += [equation, *notes(equation.outvars)]
    return releases.with_changes(jaxpr, eqns=equations)


def _custom_calls(equations: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """The equations with a custom derivative that is neither JAX's nor ours, at any depth."""
    for equation in equations:
        for jaxprs in releases.bodies(equation).values():
            for inner in jaxprs:
                if id(inner) in seen or releases.is_from(inner, "jax_softmax"):
                    continue
                seen.add(id(inner))
                if equation.primitive.name in RULE_PARAMETERS and not releases.is_from(
                    inner, "jax"
                ):
                    yield equation
                yield from _custom_calls(body(inner).eqns, seen)


def _reachable_tracers(roots: Iterable[Any]) -> Iterator[Any]:
    pending, seen = list(roots), set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, jax.core.Tracer):
            yield current
        elif isinstance(current, types.FunctionType):  # Not its globals, which reach everything.
            pending += (current.__closure__, current.__defaults__, current.__kwdefaults__)
        elif not isinstance(current, _NEVER_SEARCHED):
            pending += gc.get_referents(current)


def _with_live_rules(jaxpr: Any, arrays: dict[int, Any]) -> Any:
    def live(constants: Sequence[Any]) -> list[Any]:
        return [arrays.get(id(constant), constant) for constant in constants]

    def traced_rule(rule: Callable[..., Any], *zeros: Any) -> Any:
        inner, constants, *rest = rule(*zeros)
        return _with_live_rules(inner, arrays), live(constants), *rest

    def backward_rule(rule: Callable[..., Any], *arguments: Any) -> Any:
        inner, rebuild = trees.traced(lambda: rule(*arguments))
        inner, constants = _with_live_rules(inner, arrays), live(releases.constants(inner))
        return rebuild(jax.core.eval_jaxpr(body(inner), constants))

    def changed(equation: Any) -> Any:
        if next(_custom_calls([equation], set()), None) is None:
            return equation
        inner = {
            parameter: [_with_live_rules(jaxpr, arrays) for jaxpr in jaxprs]
            for parameter, jaxprs in releases.bodies(equation).items()
        }
        params = equation.params | releases.with_bodies(equation, inner)
        for name in params.keys() & _RULES:
            wrapper = backward_rule if name == "bwd" else traced_rule
            function = functools.partial(wrapper, params[name].call_wrapped)
            params[name] = linear_util.wrap_init(function, debug_info=params[name].debug_info)
        return equation.replace(params=params)

    return releases.with_changes(jaxpr, eqns=list(map(changed, body(jaxpr).eqns)))
