"""Row sums of any elementwise formula in probabilities, such as a Jensen-Shannon divergence.

A kernel finds each row's normaliser in one pass, and XLA computes the formula from the logits. For
the gradient it computes the formula again, where it would otherwise store float32 arrays.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import ELEMENTWISE, Node, Value
from jax_softmax._fuse.ir.releases import body, is_from
from jax_softmax._fuse.ir.tangents import jvp_along, moving
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.match.earlier_steps import ways_to_fold
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.match.normalisers import Distribution, Normalised
from jax_softmax._fuse.model import meshes, passes
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.facts import Facts
from jax_softmax._fuse.rules.row_losses.row_pass import RowPass
from jax_softmax._fuse.rules.rule import Arrays, Candidate, Verdict, attempt, cheapest

_LONGEST_FORMULA = 128
_COSTLY = ("log", "log1p", "pow", "sqrt", "tanh", "logistic", "custom_jvp_call")


class Formula(NamedTuple):
    """Elementwise `steps` from some softmaxes, whose results only `sums` read."""

    members: dict[Value, Normalised]
    steps: list[Node]
    sums: list[Node]


def find(facts: Facts) -> Iterator[Verdict]:
    unstored = {
        value: found
        for value, found in facts.softmaxes.items()
        if found.function != "logsumexp" and not storage.must_be_stored(value)
    }
    for whole in () if facts.has_tangents else _formulas(unstored):
        # A softmax that no kernel can read is just another operand of the formula.
        readable = {v: n for v, n in whole.members.items() if _ways(facts, n.distribution)}
        for formula in _formulas(readable) if readable else [whole]:
            if subjects := facts.subjects(formula.members):
                yield from attempt(subjects, _propose, facts, formula)


def _formulas(softmaxes: Mapping[Value, Normalised]) -> Iterator[Formula]:
    """Groups the softmaxes that share steps or logits, and yields those that qualify."""
    groups: list[tuple[dict[Value, Normalised], set[Any]]] = []
    group_of: dict[Any, int] = {}
    survivors = storage.Survivors(softmaxes)
    for value, normalised in softmaxes.items():
        members = {value: normalised}
        reached = {normalised.distribution, *_reached(value, survivors)}
        for index in {group_of[key] for key in reached if key in group_of}:
            members, reached = groups[index][0] | members, groups[index][1] | reached
            groups[index] = {}, set()
        group_of.update(dict.fromkeys(reached, len(groups)))
        groups.append((members, reached))
    for members, reached in groups:
        nodes = sorted((key for key in reached if isinstance(key, Node)), key=lambda n: n.index)
        steps = [node for node in nodes if node.name != "reduce_sum"]
        formula = Formula(members, steps, [node for node in nodes if node.name == "reduce_sum"])
        if formula.sums and _qualifies(formula):
            yield formula


def _reached(value: Value, survivors: storage.Survivors) -> list[Node]:
    """Without the steps that only normalise the value again."""
    reached: dict[Node, None] = {}
    pending = [value]
    while pending and len(reached) <= _LONGEST_FORMULA:
        for user in filter(survivors.keeps, pending.pop().users):
            if user not in reached and _is_elementwise(user):
                pending += user.outputs
            reached[user] = None
    return list(reached)


def _is_elementwise(node: Node) -> bool:
    if node.name != "custom_jvp_call":
        return node.name in ELEMENTWISE and len(node.outputs) == 1
    callee = node.params["call_jaxpr"]
    return len(node.outputs) == 1 and is_from(callee, "jax") and _has_only_elementwise(callee)


def _has_only_elementwise(jaxpr: Any) -> bool:
    def is_elementwise(equation: Any) -> bool:
        if equation.primitive.name == "jit":
            return _has_only_elementwise(equation.params["jaxpr"])
        if equation.primitive.name == "broadcast_in_dim":
            return not equation.invars[0].aval.shape
        return equation.primitive.name in ELEMENTWISE

    return all(map(is_elementwise, body(jaxpr).eqns))


def _qualifies(formula: Formula) -> bool:
    kinds = {(v.shape, normalised.distribution.axes) for v, normalised in formula.members.items()}
    (shape, axes), *others = kinds
    inside = [*formula.members, *(value for step in formula.steps for value in step.outputs)]
    return (
        not others
        and len(formula.steps) < _LONGEST_FORMULA
        and all(_is_elementwise(step) for step in formula.steps)
        and not any(call.has_rule for step in formula.steps for call in step.calls)
        and all(value.shape == shape and not value.is_output for value in inside)
        and all(set(axes) <= set(node.params["axes"]) for node in formula.sums)
        and all(jnp.issubdtype(node.outputs[0].dtype, jnp.floating) for node in formula.sums)
        and all(
            distribution.mask is None and distribution.sink is None
            for _, distribution, _ in formula.members.values()
        )
    )


def _propose(facts: Facts, formula: Formula) -> Candidate:
    distributions = list(dict.fromkeys(n.distribution for n in formula.members.values()))
    read = [
        cheapest(facts, _ways(facts, each), gives_rows=True, gives_logs=True)
        for each in distributions
    ]
    axes = distributions[0].axes
    inside = {*formula.members, *(value for step in formula.steps for value in step.outputs)}
    others = list(
        dict.fromkeys(v for step in formula.steps for v in step.inputs if v not in inside)
    )
    outputs = [node.outputs[0] for node in formula.sums]
    is_costly = any(step.name in _COSTLY for step in formula.steps)
    estimate = _estimate(
        facts.speeds, read, list(map(facts.terms, others)), len(outputs), is_costly
    )

    def summands(log_probs: Sequence[Array], operands: Sequence[Any]) -> list[Array]:
        arrays = dict(zip(others, operands, strict=True))
        for value, (function, distribution, _) in formula.members.items():
            log_prob = log_probs[distributions.index(distribution)]
            entries = jnp.exp(log_prob) if function == "softmax" else log_prob
            arrays[value] = entries.astype(value.dtype)
        for step in formula.steps:
            (arrays[step.outputs[0]],) = step.bind([arrays[value] for value in step.inputs])
        return [arrays[node.inputs[0]].astype(jnp.float32) for node in formula.sums]

    def build(arrays: Arrays) -> list[Array]:
        entries = [logits.push(logits.entries()(arrays)) for logits in read]
        normalisers = [_normaliser(logits, arrays) for logits in read]
        totals = _recomputing(summands, axes, is_costly)(
            entries, normalisers, [arrays[v] for v in others]
        )
        return [t.sum(node.params["axes"]) for t, node in zip(totals, formula.sums, strict=True)]

    leaves = (value for s in read for term in (s.x, *s.options) for value in term.leaves())
    return Candidate(
        subjects=facts.subjects(formula.members),
        inputs=list(dict.fromkeys([*leaves, *others])),
        outputs=outputs,
        build=build,
        estimate=estimate,
        kernel="logsumexp",
        absorbed=[*(name for s in read for name in s.absorbed), "a sum that XLA finishes"],
    )


def _estimate(
    speeds: Speeds, read: Sequence[Logits], operands: Sequence[Term], sums: int, is_costly: bool
) -> Estimate:
    """XLA computes the formula on both sides. A costly one it stores, where ours recomputes it."""
    entries, beside = math.prod(read[0].shape), passes.source_bytes(operands)
    stock = ByMode(1, 2) * beside + ByMode(8 * (sums > 1), 16) * entries * is_costly
    stock *= speeds.reducing_pass
    inputs = beside + sum(logits.x.dtype.itemsize * entries for logits in read)
    gradient = min((logits.x.bytes for logits in read if passes.may_move(logits.x)), default=0)
    count = ByMode(sums, 2 * sums + 1) if is_costly else ByMode(1, 2)
    ours = count * inputs + ByMode(0, gradient)
    ours *= speeds.costly_pass if is_costly else speeds.reducing_pass
    ours += count * 2 * speeds.xla_launch
    memory = 0
    for logits in read:
        stock += passes.stock_reading(speeds, passes.Reading(logits, entries))
        preparing, written = passes.preparation(speeds, [logits.x, *logits.options], logits.x.bytes)
        slowdown = passes.kernel_slowdown(speeds, "logsumexp", logits)
        ours += preparing + both(logits.x.bytes * slowdown.forward + speeds.launch)
        memory += written
    spare = both(speeds.spare_bytes_an_entry * entries * len(read))
    return Estimate(Cost(stock, memory=spare), Cost(ours, memory=both(memory)))


def _ways(facts: Facts, distribution: Distribution) -> list[Logits]:
    ways = ways_to_fold(distribution, facts.terms, gives="log_softmax")
    return [way for way in ways if way.scale_then_cap()]


def _normaliser(logits: Logits, arrays: Arrays) -> tuple[Array, Array]:
    """The maximum and the logarithm of the sum, apart, since their sum would round."""
    frozen = {
        v: jax.lax.stop_gradient(arrays[v]) for t in (logits.x, *logits.options) for v in t.leaves()
    }
    with meshes.never_gathering(logits):
        results = RowPass(logits, {"logsumexp"}, logits.width)(frozen)
    return logits.push(results["max"]), logits.push(results["log_sum"])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_softmax(axes: Any, entries: Array, normaliser: tuple[Array, Array]) -> Array:
    peak, log_sum = normaliser
    return entries - peak - jnp.where(log_sum == jnp.inf, jnp.nan, log_sum)


@_log_softmax.defjvp
def _(axes: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    log_probs, direction = _log_softmax(axes, *primals), tangents[0]
    return log_probs, direction - (jnp.exp(log_probs) * direction).sum(axes, keepdims=True)


def _recomputing(summands: Callable[..., list[Array]], axes: Any, is_costly: bool) -> Any:
    """The row sums of `summands`. XLA stores a costly result that it needs twice, so here each use
    gets a computation of its own, behind a barrier that keeps XLA from merging them."""

    def log_probs(entries: Any, normalisers: Any) -> list[Array]:
        return list(map(functools.partial(_log_softmax, axes), entries, normalisers))

    def row_sums(terms: Callable[[list[Array]], Any], entries: Any, normalisers: Any) -> Any:
        found, totals = terms(log_probs(entries, normalisers)), []
        for place in range(len(found)):
            totals.append(found[place].sum(axes, keepdims=True))
            if is_costly:
                normalisers, totals = jax.lax.optimization_barrier((normalisers, totals))
                found = terms(log_probs(entries, normalisers))
        return totals, found, normalisers

    def values(entries: Any, normalisers: Any, operands: Any) -> list[Array]:
        return row_sums(lambda logs: summands(logs, operands), entries, normalisers)[0]

    def tangents(primals: Any, directions: Any) -> tuple[list[Array], list[Array]]:
        entries, normalisers, operands = primals
        moved = moving(directions[0])

        def with_slopes(logs: list[Array]) -> list[Array]:
            """The summands, and then their slopes along each log-probability that moves."""
            terms = summands(logs, operands)
            for place in moved:
                ones = {place: jnp.ones_like(logs[place])}
                slopes = jvp_along(lambda *logs: summands(logs, operands), logs, ones)[1]
                # At a probability of 0, reverse mode may avoid a 0 * inf that this meets.
                terms += [jnp.where(jnp.isnan(s) & (logs[place] == -jnp.inf), 0, s) for s in slopes]
            return terms

        totals, terms, normalisers = row_sums(with_slopes, entries, normalisers)
        logs, count = log_probs(entries, normalisers), len(totals) // (1 + len(moved))
        changes = [jnp.zeros_like(total) for total in totals[:count]]
        for at, (place, number) in enumerate(itertools.product(moved, range(count)), count):
            # A sum that does not read this softmax must not pass its NaN on.
            _, log_sum = normalisers[place]
            is_unread = (totals[at] == 0) & ~jnp.isfinite(log_sum)
            weights = jnp.where(is_unread, 0, jnp.exp(logs[place]))
            change = (terms[at] - weights * totals[at]) * moved[place]
            changes[number] += jnp.where(is_unread, 0, change.sum(axes, keepdims=True))
        if others := moving(directions[2]):
            _, more = jvp_along(lambda *arrays: summands(logs, arrays), operands, others)
            changes = [a + b.sum(axes, keepdims=True) for a, b in zip(changes, more, strict=True)]
        return totals[:count], changes

    function = jax.custom_jvp(values)
    function.defjvp(tangents, symbolic_zeros=True)
    return function
