"""Applies the rules to a jaxpr and to the jaxprs inside it."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_softmax._backends import choice
from jax_softmax._fuse.engine import order, report, selector
from jax_softmax._fuse.ir import custom_calls, releases, storage
from jax_softmax._fuse.ir.graph import SIMPLE, Graph, Node
from jax_softmax._fuse.ir.releases import body, is_from
from jax_softmax._fuse.model.speeds import SPEEDS
from jax_softmax._fuse.rules import early_slices
from jax_softmax._fuse.rules.all_rules import RULES
from jax_softmax._fuse.rules.facts import Facts
from jax_softmax._fuse.rules.rule import Refusal, Verdict

# The primitives whose bodies can be replaced. In any other's, softmaxes are only reported.
_OPENED = storage.INLINED_BY_XLA | {"scan", "while", "cond"}
# Every rule needs one of these, so a body with none, such as an activation function, is skipped.
_TELLING = ("reduce_sum", "sort", "top_k")

_DIFFERENTIATED = "it is already differentiated: write jax.grad(fuse(f)), not fuse(jax.grad(f))"


class Surroundings(NamedTuple):
    """What a plan depends on, besides its jaxpr."""

    platform: str
    opens_calls: bool = True  # Outside jit, a user's jitted function must stay compiled.
    obstacle: str | None = None  # A reason to leave everything.
    origins: tuple[str, ...] = ()  # Of the arguments, as `Value.origin`.
    unread: frozenset[int] = frozenset()  # The results that the caller drops, by their place.
    has_tangents: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Plan:
    graph: Graph
    surroundings: Surroundings
    moved: list[Node]  # The steps that `early_slices` has replaced in the graph.
    # Findings and inner plans, each with its place in the program.
    parts: "list[tuple[int, report.Finding | Plan]]" = dataclasses.field(default_factory=list)
    steps: list[order.Step] | None = None  # None if nothing changes.
    # For each node with a body that changes, the plans of the jaxprs in each parameter.
    inner: "dict[Node, dict[str, list[Plan]]]" = dataclasses.field(default_factory=dict)

    def findings(self) -> Iterator[report.Finding]:
        for _, part in sorted(self.parts, key=lambda pair: pair[0]):
            yield from part.findings() if isinstance(part, Plan) else [part]


def outermost(platform: str | None, opens_calls: bool) -> Surroundings:
    """Of the user's function. A named `platform` need not be one that this machine has."""
    device = jax.default_device.value
    chosen = platform or getattr(device, "platform", device) or jax.default_backend()
    backend = choice.requested_backend(None, "fuse", has_ascend_kernel=True)
    obstacle = None
    if chosen not in SPEEDS:
        chosen, obstacle = "cpu", f"there are no kernels for the {chosen} platform"
    elif backend in ("xla", "ascend"):
        obstacle = f"{choice.ENVIRONMENT_VARIABLE} is {backend}"
    elif not platform and (why := choice.unavailable_reason(chosen.replace("gpu", "cuda"))):
        obstacle = f"the kernels cannot run. {why}"
    return Surroundings(chosen, opens_calls, obstacle)


def make_plan(jaxpr: Any, around: Surroundings, known: dict[Any, Plan] | None = None) -> Plan:
    known = {} if known is None else known
    key = (body(jaxpr), around)
    if key in known:
        return known[key]
    graph = Graph(jaxpr, around.origins, around.opens_calls, around.unread)
    plan = known[key] = Plan(graph, around, [] if around.obstacle else early_slices.move(graph))
    for node in graph.nodes:
        bodies = _inner_plans(node, around, known)
        wider = custom_calls.widened(node) if any(inner.parts for inner in _all(bodies)) else None
        if wider and _change(wider_bodies := _inner_plans(wider, around, known)):
            node.equation, node.inputs, bodies = wider.equation, wider.inputs, wider_bodies
        plan.parts += [(node.index, inner) for inner in _all(bodies) if inner.parts]
        if node.name in _OPENED and _change(bodies):
            plan.inner[node] = bodies
    if plan.inner:
        graph.link_live_nodes()

    facts = Facts(graph, around.platform, around.has_tangents)
    reasons = {
        s: _obstacle(s.value.node, around) or why for s, why in facts.default_reasons.items()
    }
    verdicts = [
        (name, verdict)
        for name, rule in RULES.items()
        for verdict in ([] if around.obstacle else rule(facts))
        if not any(_obstacle(subject.value.node, around) for subject in verdict.subjects)
    ]
    if _DIFFERENTIATED in reasons.values() or _hides_a_differentiated_softmax(graph, around):
        warnings.warn(f"fuse left a softmax to XLA, because {_DIFFERENTIATED}", stacklevel=2)
    plan.parts += report.findings(reasons, _decide(plan, facts, verdicts))
    return plan


def _decide(
    plan: Plan, facts: Facts, verdicts: Sequence[tuple[str, Verdict]]
) -> list[selector.Decision]:
    """Picks the winners and sets the plan's steps. Only ordering them shows a circle."""
    # Our own softmax ends XLA's fusion, so one that does not pay goes back to XLA.
    own_calls = [call for call in plan.graph.calls if call.is_ours and not call.has_rule]
    changed = [*plan.inner, *plan.moved, *own_calls]
    while True:
        decisions = selector.select(verdicts, facts.speeds)
        winners = [decision for decision in decisions if decision.modes]
        try:
            if winners or changed:
                plan.steps = order.program(plan.graph, winners, changed)
            return decisions
        except order.CircularError as error:
            reason = "an operand of the kernel would depend on its result"
            verdicts = [
                (rule, Refusal(reason, subjects=v.subjects) if v is error.candidate else v)
                for rule, v in verdicts
            ]


def _inner_plans(node: Node, around: Surroundings, known: dict[Any, Plan]) -> dict[str, list[Plan]]:
    if node.name in SIMPLE or node.name == "pallas_call":
        return {}
    plans = {}
    for parameter, jaxprs in releases.bodies(node.equation).items():
        if any(is_from(jaxpr, "jax_softmax") for jaxpr in jaxprs) or not any(map(_tells, jaxprs)):
            continue
        obstacle = _obstacle(node, around)
        if node.name not in _OPENED:
            obstacle = obstacle or f"it lies inside `{node.name}`, which fuse does not open"
        elif node.request:
            obstacle = obstacle or f"a kernel would drop {node.request}"
        is_compiled_alone = node.name == "jit" and not around.opens_calls
        inner = around._replace(
            opens_calls=True,
            obstacle=obstacle,
            origins=() if is_compiled_alone else storage.origins(node, body(jaxprs[0]).invars),
            unread=storage.unread_results(node) if around.opens_calls else frozenset(),
        )
        plans[parameter] = [make_plan(jaxpr, inner, known) for jaxpr in jaxprs]
    return plans


def _all(bodies: dict[str, list[Plan]]) -> list[Plan]:
    return [plan for plans in bodies.values() for plan in plans]


def _change(bodies: dict[str, list[Plan]]) -> bool:
    return any(plan.steps is not None for plan in _all(bodies))


def _tells(jaxpr: Any) -> bool:
    return any(e.primitive.name in _TELLING or releases.bodies(e) for e in body(jaxpr).eqns)


def _obstacle(node: Node | None, around: Surroundings) -> str | None:
    return _DIFFERENTIATED if node and node.is_differentiated else around.obstacle


def _hides_a_differentiated_softmax(graph: Graph, around: Surroundings) -> bool:
    """Differentiation can leave one in a form that no longer matches, though its steps remain."""
    steps = {"reduce_max", "exp", "reduce_sum"}
    nodes = (node for node in graph.nodes if node.name in steps)
    return steps == {node.name for node in nodes if _obstacle(node, around) == _DIFFERENTIATED}
