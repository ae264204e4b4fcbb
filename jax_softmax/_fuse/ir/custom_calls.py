"""Moves the elementwise steps before a custom derivative into it, where the rules can see them.

The new call's derivative is that of the steps followed by the user's rule, which so stays in force.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.interpreters import ad

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import ELEMENTWISE, VIEWS, Graph, Node, Value, is_array
from jax_softmax._fuse.ir.releases import body, constants, with_changes
from jax_softmax._fuse.ir.tangents import jvp_along, moving, of_some

_CHEAP = ELEMENTWISE | VIEWS | {"iota", "sharding_constraint"}
_DEEPEST = 16

Function = Callable[..., list[Any]]


def widened(call: Node) -> Node | None:
    """The call with the steps that lead to its largest inputs, if XLA does not store those."""
    if call.name not in ("custom_jvp_call", "custom_vjp_call") or call.equation.effects:
        return None
    if not call.inputs or not all(map(is_array, call.inputs)):
        return None
    call = dataclasses.replace(call)  # The caller may put the result in its place.
    largest = max(math.prod(value.shape) for value in call.inputs)

    def is_kept(value: Value) -> bool:
        return math.prod(value.shape) >= largest and storage.is_stored(value)

    large = [value for value in call.inputs if math.prod(value.shape) == largest]
    steps = _cheap_steps(large, is_kept)
    if all(map(storage.is_stored, large)) or not steps:
        return None
    inputs = _inputs(steps, call.inputs)
    # Inside `shard_map` a function can be traced only while that runs.
    if any(not is_array(value) or value.aval.sharding.mesh.manual_axes for value in inputs):
        return None

    def arguments(arrays: Sequence[Any]) -> list[Any]:
        return _run(steps, dict(zip(inputs, arrays, strict=True)), call.inputs)

    def plain(*arrays: Any) -> list[Any]:
        callee = call.params["call_jaxpr"]
        return list(jax.core.eval_jaxpr(body(callee), constants(callee), *arguments(arrays)))

    def with_rule(*arrays: Any) -> list[Any]:
        return list(call.bind(arguments(arrays)))

    wrap = _with_jvp if call.name == "custom_jvp_call" else _with_vjp
    with call.equation.ctx.manager:
        traced = jax.make_jaxpr(wrap(plain, with_rule))(*(value.aval for value in inputs))
    equation, *others = body(traced).eqns
    if others or equation.primitive.name != call.name or len(equation.invars) != len(inputs):
        return None
    callee = _attributed(equation.params["call_jaxpr"], call.params["call_jaxpr"])
    equation = equation.replace(
        params=equation.params | {"call_jaxpr": callee},
        source_info=call.equation.source_info,
        ctx=call.equation.ctx,
    )
    return dataclasses.replace(call, equation=equation, inputs=inputs)


def _attributed(jaxpr: Any, like: Any) -> Any:
    """With the source of the user's function, since `fuse` does not look into one of ours."""
    source = body(like).debug_info.func_src_info
    return with_changes(jaxpr, debug_info=body(jaxpr).debug_info._replace(func_src_info=source))


def _with_jvp(plain: Function, with_rule: Function) -> Function:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        differentiated = functools.partial(jvp_along, with_rule)
        graph, arrays, structure = _traced(differentiated, primals, moving(tangents))
        return structure.unflatten(_run(graph.nodes, arrays, graph.outputs))

    function = jax.custom_jvp(plain)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(plain: Function, with_rule: Function) -> Function:
    """It saves only what is costly, such as a row's sum. The pullback computes the rest again."""

    def forward(*given: Any) -> Any:
        def differentiated(primals: Sequence[Any]) -> Any:
            at = {place: primals[place] for place, each in enumerate(given) if each.perturbed}
            return jax.vjp(of_some(with_rule, primals), at)

        graph, arrays, structure = _traced(differentiated, [each.value for each in given])
        of_results, of_pullback = structure.children()
        results = graph.outputs[: of_results.num_leaves]
        residuals, count = graph.outputs[len(results) :], len(given)
        steps = _cheap_steps(residuals, is_kept=lambda _: False)
        needed = _inputs(steps, residuals)

        def pullback(saved: Sequence[Any], cotangents: list[Any]) -> tuple[Any, ...]:
            leaves = _run(steps, dict(zip(needed, saved, strict=True)), residuals)
            (gradients,) = of_pullback.unflatten(leaves)(cotangents)
            return tuple(map(gradients.get, range(count)))

        computed = _run(graph.nodes, arrays, [*results, *needed])
        return computed[: len(results)], jax.tree_util.Partial(pullback, computed[len(results) :])

    def backward(pullback: Any, cotangents: Sequence[Any]) -> Any:
        return pullback(
            [ad.zeros_like_aval(c.aval) if type(c) is SymbolicZero else c for c in cotangents]
        )

    function = jax.custom_vjp(plain)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _traced(function: Callable[..., Any], *args: Any) -> tuple[Graph, dict[Value, Any], Any]:
    """Running this graph leaves no sign of differentiation, which would keep the rules away."""
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
    graph = Graph(jaxpr)
    arrays = dict(zip(graph.inputs, [*constants(jaxpr), *jax.tree.leaves(args)], strict=True))
    return graph, arrays, jax.tree.structure(results)


def _cheap_steps(values: Iterable[Value], is_kept: Callable[[Value], bool]) -> list[Node]:
    """Those that lead to the values, in order."""
    steps, layer = set[Node](), list(values)
    for _ in range(_DEEPEST):
        nodes = {value.node for value in layer if value.node and not is_kept(value)} - steps
        nodes = {
            node
            for node in nodes
            if node.name in _CHEAP and not node.request and not any(c.has_rule for c in node.calls)
        }
        steps |= nodes
        layer = [value for node in nodes for value in node.inputs]
    return sorted(steps, key=lambda node: node.index)


def _inputs(steps: Sequence[Node], results: Sequence[Value]) -> list[Value]:
    """What the steps need to give the results. Plain numbers are left for the rules to see."""
    made = {value for step in steps for value in step.outputs}
    read = dict.fromkeys([*(value for step in steps for value in step.inputs), *results])
    return [v for v in read if v not in made and not (v.is_concrete and not v.shape)]


def _run(steps: Sequence[Node], given: Mapping[Value, Any], results: Sequence[Value]) -> list[Any]:
    arrays = dict(given)
    for step in steps:
        traceback = step.equation.source_info.traceback
        with source_info_util.user_context(traceback), step.equation.ctx.manager:
            outputs = step.bind([arrays.get(value, value.data) for value in step.inputs])
        arrays.update(zip(step.outputs, outputs, strict=True))
    return [arrays.get(value, value.data) for value in results]
