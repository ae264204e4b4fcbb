"""Decides about every softmax of a jaxpr, and of the jaxprs inside it."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_softmax._backends import choice
from jax_softmax._fuse.engine import order
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Graph, Node, Value, body, is_from
from jax_softmax._fuse.ir.terms import Terms
from jax_softmax._fuse.match import normalisers, readers
from jax_softmax._fuse.match.normalisers import Distribution, Normalised
from jax_softmax._fuse.match.readers import Reader
from jax_softmax._fuse.model import speeds
from jax_softmax._fuse.report import Finding
from jax_softmax._fuse.rules import row_losses, row_sums, stored_softmax
from jax_softmax._fuse.rules.rule import Left, Proposal, Rewrite

# The primitives that are looked into, and their parameters that hold jaxprs.
BODIES = {name: (parameter,) for name, parameter in storage.INLINED_BY_XLA.items()} | {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}

_DIFFERENTIATED = "it is already differentiated: write jax.grad(fuse(f)), not fuse(jax.grad(f))"

Members = dict[Value, Normalised]


class Setting(NamedTuple):
    """What a jaxpr's surroundings mean for its plan."""

    opens_calls: bool  # Outside jit, a user's jitted function must stay compiled.
    origins: tuple[str, ...] = ()
    is_differentiated: bool = False
    has_tangents: bool = False  # A custom JVP rule, which must stay linear in them.


@dataclasses.dataclass(eq=False)
class Plan:
    graph: Graph
    setting: Setting
    findings: list[Finding] = dataclasses.field(default_factory=list)
    steps: list[order.Step] | None = None  # None if nothing changes.
    # For each node with a body that changes, the plans of the jaxprs in each parameter.
    inner: "dict[Node, dict[str, list[Plan]]]" = dataclasses.field(default_factory=dict)


def make_plan(jaxpr: Any, setting: Setting, known: dict[Any, Plan] | None = None) -> Plan:
    known = {} if known is None else known
    key = (body(jaxpr), setting)
    if key in known:
        return known[key]
    plan = known[key] = Plan(Graph(jaxpr, setting.origins, setting.opens_calls), setting)
    decisions = list(_decide(plan.graph, setting))
    findings = []
    for node in plan.graph.nodes:
        if bodies := _inner_plans(node, setting, known):
            plans = [inner for group in bodies.values() for inner in group]
            findings += [(node.index, finding) for inner in plans for finding in inner.findings]
            if any(inner.steps is not None for inner in plans):
                plan.inner[node] = bodies

    rewrites = list(dict.fromkeys(rewrite for _, rewrite in decisions if rewrite))
    for conditional in (rewrite for rewrite in rewrites if rewrite.when != "always"):
        order.keep_as_written(conditional)
    # Our own softmax ends XLA's fusion, so one that does not pay goes back to XLA.
    changed = [
        *plan.inner,
        *(call for call in plan.graph.calls if call.is_ours and not call.has_rule),
    ]
    while plan.steps is None and (rewrites or changed):
        try:
            plan.steps = order.with_rewrites(plan.graph, rewrites, changed)
        except order.CircularError as error:
            rewrites.remove(error.rewrite)
    for finding, rewrite in decisions:
        if rewrite and rewrite not in rewrites:
            finding = _left(finding, "an operand of the kernel would depend on its result")
        findings.append((finding.node.index if finding.node else 0, finding))
    plan.findings = [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]
    return plan


def jaxprs_of(node: Node, parameter: str) -> tuple[Any, ...]:
    held = node.params.get(parameter)
    jaxprs = held if isinstance(held, tuple) else (held,)
    return jaxprs if all(hasattr(body(jaxpr), "eqns") for jaxpr in jaxprs) else ()


def _inner_plans(node: Node, setting: Setting, known: dict[Any, Plan]) -> dict[str, list[Plan]]:
    plans = {}
    for parameter in BODIES.get(node.name, ()):
        jaxprs = jaxprs_of(node, parameter)
        if any(is_from(jaxpr, "jax_softmax") for jaxpr in jaxprs) or not any(
            map(_may_normalise, jaxprs)
        ):
            continue
        inner = setting._replace(
            opens_calls=True,
            origins=storage.origins(node, body(jaxprs[0]).invars),
            is_differentiated=setting.is_differentiated or _is_differentiated(node),
        )
        if node.name == "jit" and not setting.opens_calls:
            inner = inner._replace(origins=())
        plans[parameter] = [make_plan(jaxpr, inner, known) for jaxpr in jaxprs]
    return plans


def _may_normalise(jaxpr: Any) -> bool:
    """Spares a plan for each activation function."""
    return any(
        e.primitive.name in BODIES or e.primitive.name == "reduce_sum" for e in body(jaxpr).eqns
    )


def _is_differentiated(node: Node) -> bool:
    return "jvp(" in str(node.name_stack)


def _hides_a_differentiated_softmax(graph: Graph, setting: Setting) -> bool:
    """Differentiation can leave one in a form that no longer matches, though its steps remain."""
    steps = {"reduce_max", "exp", "reduce_sum"}
    nodes = (node for node in graph.nodes if node.name in steps)
    return steps == {n.name for n in nodes if setting.is_differentiated or _is_differentiated(n)}


def _decide(graph: Graph, setting: Setting) -> list[tuple[Finding, Rewrite | None]]:
    """Tries the three forms in turn: kernels for the readers, a stored result, and any sum."""
    terms = Terms()
    found = normalisers.find(graph, terms)
    all_readers = readers.find(found, terms, reads_sums=not setting.has_tangents)
    verdicts: dict[Value, Proposal | str] = {}
    unread: Members = {}
    for members, own_readers in _families(_outermost(found), all_readers):
        visible = _visible(members)
        if obstacle := _obstacle(visible, setting):
            verdicts |= dict.fromkeys(visible, obstacle)
            continue
        verdict = _attempt(row_losses.propose, members, own_readers, terms)
        verdicts |= dict.fromkeys(visible, verdict)
        for value, normalised in visible.items() if isinstance(verdict, str) else ():
            if normalised.function != "logsumexp" and (
                stored := _attempt(stored_softmax.propose, value, normalised, terms)
            ):
                verdicts[value] = stored
            else:
                unread[value] = normalised
    for formula in () if setting.has_tangents else row_sums.formulas(unread):
        if isinstance(verdict := _attempt(row_sums.propose, formula, terms), Proposal):
            verdicts |= dict.fromkeys(formula.members, verdict)
    if _DIFFERENTIATED in verdicts.values() or _hides_a_differentiated_softmax(graph, setting):
        warnings.warn(f"fuse left a softmax to XLA, because {_DIFFERENTIATED}", stacklevel=2)

    findings = {value: _finding(value, found[value]) for value in verdicts}
    return [
        (_left(findings[v], verdict), None)
        if isinstance(verdict, str)
        else _taken(findings[v], verdict)
        for v, verdict in verdicts.items()
    ]


def _attempt(propose: Callable[..., Any], *arguments: Any) -> Any:
    """The proposal, or the reason that there is none."""
    try:
        return propose(*arguments)
    except Left as left:
        return str(left)


def _outermost(found: Members) -> Members:
    """Drops what exists only as a step of another, such as the logarithm inside a log_softmax."""
    return {value: normalised for value, normalised in found.items() if not _is_step(value, found)}


def _is_step(value: Value, found: Members) -> bool:
    """Whether every reader is on the way to a fuller form of the same normaliser."""
    pending = [value]
    while pending:
        current = pending.pop()
        if current.is_output:
            return False
        for user in current.users:
            result = user.outputs[0] if user.outputs else current
            if result is not current and normalisers.statistic(result) is normalisers.statistic(
                current
            ):
                pending.append(result)
            elif result is current or result not in found or (user.name == "exp"):
                return False
    return True


def _visible(members: Members) -> Members:
    """One for each softmax that the user wrote: `exp(log_softmax(x))` is not a second one."""
    powers = {value: exp.inputs[0] for value in members if (exp := value.made_by("exp"))}
    hidden = {value for value in powers if not storage.must_be_stored(value)}
    for power in set(powers) - hidden:
        logarithm = normalisers.uncast(powers[power])
        if len(logarithm.users) == 1 and not logarithm.is_output:
            hidden.add(logarithm)
    return {value: normalised for value, normalised in members.items() if value not in hidden}


def _families(found: Members, all_readers: Sequence[Reader]) -> list[tuple[Members, list[Reader]]]:
    """Groups the distributions that some reader takes together."""
    order = {value: place for place, value in enumerate(found)}
    families: dict[Distribution, tuple[Members, list[Reader]]] = {}
    for value, normalised in found.items():
        families.setdefault(normalised.distribution, ({}, []))[0][value] = normalised
    for reader in all_readers:
        read = [rows.distribution for p in reader.parts for rows in (p.rows, p.other) if rows]
        if not all(distribution in families for distribution in read):
            continue
        members, own = joint = families[read[0]]
        own.append(reader)
        for distribution in read[1:]:
            if (other := families[distribution]) is not joint:
                members.update(other[0])
                own += other[1]
                families.update(
                    {normalised.distribution: joint for normalised in other[0].values()}
                )
    return [
        (dict(sorted(members.items(), key=lambda item: order[item[0]])), own)
        for members, own in {id(family): family for family in families.values()}.values()
    ]


def _obstacle(members: Members, setting: Setting) -> str | None:
    if setting.is_differentiated or any(v.node and _is_differentiated(v.node) for v in members):
        return _DIFFERENTIATED
    if (platform := speeds.platform()) not in speeds.FIGURES:
        return f"there are no kernels for the {platform} platform"
    if (backend := choice.requested_backend(None, "fuse", has_ascend_kernel=True)) in (
        "xla",
        "ascend",
    ):
        return f"{choice.ENVIRONMENT_VARIABLE} is {backend}"
    if not speeds.assumed_platform.value and (
        reason := choice.unavailable_reason("cuda" if platform == "gpu" else platform)
    ):
        return f"the kernels cannot run. {reason}"
    for value, (_, distribution, _) in members.items():
        if value.dtype not in choice.KERNEL_DTYPES:
            return f"there is no kernel for {value.dtype}"
        if distribution.logits.aval.sharding.spec.reduced:
            return "its type has `reduced` mesh axes"
        if math.prod(distribution.logits.shape[axis] for axis in distribution.axes) < 2:
            return "its rows have one entry"
    return None


def _finding(value: Value, normalised: Normalised) -> Finding:
    shape = normalised.distribution.logits.shape
    return Finding(normalised.function, shape, str(value.dtype), node=value.node)


def _taken(finding: Finding, proposal: Proposal) -> tuple[Finding, Rewrite]:
    rewrite, kernel, absorbed = proposal
    return dataclasses.replace(
        finding, kernel=kernel, absorbed=absorbed, when=rewrite.when
    ), rewrite


def _left(finding: Finding, reason: str) -> Finding:
    return dataclasses.replace(finding, kernel=None, absorbed=(), reason=reason, when="always")
