"""Orders a graph's nodes, its unopened calls and its rewrites, and keeps only those needed."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from jax_softmax._fuse.engine.selector import Decision
from jax_softmax._fuse.ir.graph import Graph, Node, Value
from jax_softmax._fuse.model.cost import MODES, Mode
from jax_softmax._fuse.rules.rule import Candidate


@dataclasses.dataclass(eq=False)
class Switch:
    """A part of the program that has other steps with a gradient than without."""

    inputs: list[Value]
    outputs: list[Value]
    steps: "dict[Mode, list[Step]]"
    first: Candidate

    @property
    def place(self) -> Node:
        return self.first.place


Step = Node | Candidate | Switch


class CircularError(Exception):
    """A rewrite needs one of its own results, as when labels are drawn from the distribution."""

    def __init__(self, step: Candidate | Switch) -> None:
        self.candidate = step.first if isinstance(step, Switch) else step


def program(graph: Graph, winners: Sequence[Decision], changed: Sequence[Node]) -> list[Step]:
    """The whole program. A call stays whole unless a rewrite or a `changed` node is in it."""
    rewrites: list[Step] = [winner.candidate for winner in winners if len(winner.modes) > 1]
    rewrites += map(_switch, _overlapping([winner for winner in winners if len(winner.modes) == 1]))
    replaced = {value: rewrite for rewrite in rewrites for value in rewrite.outputs}
    read = {value for step in (*rewrites, *changed) for value in step.inputs}
    opened = {call for node in changed for call in (node, *node.calls)}
    for call in graph.calls:
        inside = call.outputs if call.has_rule else call.inner
        hidden = () if call.has_rule else set(call.inner).difference(call.outputs)
        if not (replaced.keys().isdisjoint(inside) and read.isdisjoint(hidden)):
            opened.add(call)

    def producer(value: Value) -> Step | None:
        return replaced.get(value) or _outermost(value, opened)

    effects: list[Step] = [node for node in graph.nodes if node.equation.effects]
    earlier_effect = dict(zip(effects[1:], effects, strict=False))

    def needs(step: Step) -> list[Step]:
        return list(filter(None, (earlier_effect.get(step), *map(producer, step.inputs))))

    needed = _in_order([*effects, *filter(None, map(producer, graph.outputs))], needs)
    # Now from the start, so that the program keeps its order where it can.
    return _in_order(sorted(needed, key=_position), needs)


def _overlapping(winners: Sequence[Decision]) -> list[list[Decision]]:
    """Groups the winners of one mode with those of the other that cover the same code."""
    groups: dict[Decision, list[Decision]] = {}  # Each under its last member.
    group_of: dict[Value, Decision] = {}
    for winner in winners:
        met = {group_of[value] for value in winner.covered if value in group_of}
        met_in_order = sorted(met, key=lambda decision: _position(decision.candidate))
        groups[winner] = [*(member for key in met_in_order for member in groups.pop(key)), winner]
        group_of.update({value: winner for member in groups[winner] for value in member.covered})
    return list(groups.values())


def _switch(group: Sequence[Decision]) -> Switch:
    """A step that others need stays outside: a copy of it would have a gradient of its own."""
    inside = {value for member in group for value in member.covered}
    interior = {v for member in group for v in member.covered.difference(member.candidate.outputs)}
    results = (value for member in group for value in member.candidate.outputs)
    outputs = list(dict.fromkeys(value for value in results if value not in interior))

    def steps_in(mode: Mode) -> list[Step]:
        replaced = {v: m.candidate for m in group if mode in m.modes for v in m.candidate.outputs}

        def producers(values: Iterable[Value]) -> list[Step]:
            found = (replaced.get(v) or _outermost(v, None) for v in values if v in inside)
            return list(filter(None, found))

        return _in_order(producers(outputs), lambda step: producers(step.inputs))

    steps = {mode: steps_in(mode) for mode in MODES}
    read = dict.fromkeys(value for way in steps.values() for step in way for value in step.inputs)
    inputs = [value for value in read if value not in inside and not value.is_concrete]
    return Switch(inputs, outputs, steps, group[0].candidate)


def _outermost(value: Value, opened: Collection[Node] | None) -> Node | None:
    """The node that makes the value, or a call that returns it. None opens all but custom rules."""
    for call in value.node.calls if value.node else ():
        is_whole = call.has_rule if opened is None else call not in opened
        if is_whole and value in call.outputs:
            return call
    return value.node


def _position(step: Step) -> int:
    return step.index if isinstance(step, Node) else step.place.index


def _in_order(roots: Iterable[Step], needs: Callable[[Step], list[Step]]) -> list[Step]:
    """Each root after all that it needs. A program is too long to recurse over."""
    done: dict[Step, None] = {}
    path: dict[Step, Iterator[Step]] = {}
    for root in roots:
        if root not in done:
            path[root] = iter(needs(root))
        while path:
            pending = next(reversed(path.values()))
            following = next((other for other in pending if other not in done), None)
            if following is None:
                done[path.popitem()[0]] = None
            elif following in path:
                raise CircularError(next(s for s in reversed(path) if not isinstance(s, Node)))
            else:
                path[following] = iter(needs(following))
    return list(done)
