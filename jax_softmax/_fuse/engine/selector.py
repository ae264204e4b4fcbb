"""Checks the rules' candidates, and picks for each mode the best that do not overlap."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.model import cost
from jax_softmax._fuse.model.cost import MODES, Mode
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.rule import Candidate, Refusal, Verdict


@dataclasses.dataclass(eq=False)
class Decision:
    """What became of one verdict. It has `modes` if it won any, and otherwise a `refusal`."""

    rule: str
    verdict: Verdict
    covered: set[Value] = dataclasses.field(default_factory=set)  # No longer computed as written.
    modes: list[Mode] = dataclasses.field(default_factory=list)
    refusal: Refusal | None = None

    @property
    def candidate(self) -> Candidate:
        assert isinstance(self.verdict, Candidate)
        return self.verdict


def select(verdicts: Iterable[tuple[str, Verdict]], speeds: Speeds) -> list[Decision]:
    """`verdicts` come with their rule's name, in the order of the rules."""
    decisions = [_checked(rule, verdict) for rule, verdict in verdicts]
    sound = [decision for decision in decisions if decision.refusal is None]
    for mode in MODES:
        for decision, reason in _losers(sound, mode, speeds):
            decision.modes.remove(mode)
            decision.refusal = decision.refusal or Refusal(reason)
    return decisions


def _checked(rule: str, verdict: Verdict) -> Decision:
    if isinstance(verdict, Refusal):
        return Decision(rule, verdict, refusal=verdict)
    bypassed = _steps_between(verdict.inputs, verdict.outputs)
    for step in bypassed:
        if request := step.request:
            return Decision(rule, verdict, refusal=Refusal(f"a kernel would drop {request}", step))

    inputs, covered, gone = set(verdict.inputs), set(verdict.outputs), set[Node]()
    for step in bypassed:
        if not step.equation.effects and all(
            value in covered
            or not (value.is_output or value in inputs or not gone.issuperset(value.users))
            for value in step.outputs
        ):
            gone.add(step)
            covered.update(step.outputs)
    for value in reversed(verdict.interior):
        if value not in covered:
            return Decision(rule, verdict, refusal=_other_reader(value, gone, set(bypassed)))
    return Decision(rule, verdict, covered, list(MODES))


def _steps_between(inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Node]:
    """The last comes first."""
    given, pending, steps = set(inputs), list(outputs), set[Node]()
    while pending:
        value = pending.pop()
        if value.node and value not in given and value.node not in steps:
            steps.add(value.node)
            pending += value.node.inputs
    return sorted(steps, key=lambda step: -step.index)


def _other_reader(value: Value, gone: set[Node], bypassed: set[Node]) -> Refusal:
    """Follows the value to the step that keeps it alive."""
    spared = "an array that a kernel would spare"
    while reader := next((user for user in value.users if user not in gone), None):
        if reader not in bypassed:
            return Refusal(f"`{reader.name}` also reads {spared}", reader)
        value = reader.outputs[0]
    if value.is_output:
        return Refusal(f"the function returns {spared}", value.node)
    return Refusal(f"an operand depends on {spared}", value.node)


def _losers(
    decisions: Sequence[Decision], mode: Mode, speeds: Speeds
) -> Iterator[tuple[Decision, str]]:
    holders: dict[Value, Decision] = {}
    for decision in decisions:
        estimate = decision.candidate.estimate
        if objection := cost.objection(estimate, mode, speeds):
            yield decision, objection
            continue
        rivals = {holders[value] for value in decision.covered if value in holders}
        if rivals and not cost.beats(
            estimate, [r.candidate.estimate for r in rivals], mode, speeds
        ):
            yield decision, f"{min(rival.candidate.kernel for rival in rivals)} gains more"
            continue
        for rival in rivals:
            yield rival, f"{decision.candidate.kernel} gains more"
            for value in rival.covered:
                del holders[value]
        holders.update(dict.fromkeys(decision.covered, decision))
