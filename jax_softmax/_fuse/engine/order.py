"""Orders a graph's nodes, its unopened calls and its rewrites, and keeps only those needed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import jax

from jax_softmax._fuse.ir.graph import Graph, Node, Value
from jax_softmax._fuse.ir.storage import Survivors
from jax_softmax._fuse.rules.rule import Rewrite

Step = Node | Rewrite


class CircularError(Exception):
    """A rewrite needs one of its own results, as when labels are drawn from the distribution."""

    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite = rewrite


def with_rewrites(graph: Graph, rewrites: Sequence[Rewrite], changed: Iterable[Node]) -> list[Step]:
    """The whole program. A call stays whole unless a rewrite or a `changed` node is in it."""
    replaced = {value: rewrite for rewrite in rewrites for value in rewrite.outputs}
    read = {value for rewrite in rewrites for value in rewrite.inputs}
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


def keep_as_written(rewrite: Rewrite) -> None:
    """Gives a rewrite the steps that it replaces, and any more inputs that those read.

    A step that others need stays outside: a copy of it would have a gradient of its own.
    """
    given, survivors = set(rewrite.inputs), Survivors(rewrite.outputs)

    def is_outside(value: Value) -> bool:
        is_own = value in survivors.replaced
        return not is_own and (value in given or value.node is None or survivors.needs(value))

    def producers(values: Iterable[Value]) -> list[Step]:
        return [step for v in values if not is_outside(v) and (step := _outermost(v, None))]

    rewrite.as_written = _in_order(producers(rewrite.outputs), lambda step: producers(step.inputs))
    read = (value for step in rewrite.as_written for value in step.inputs)
    more = (value for value in read if is_outside(value) and not _is_concrete(value))
    rewrite.inputs = list(dict.fromkeys([*rewrite.inputs, *more]))


def _outermost(value: Value, opened: Collection[Node] | None) -> Node | None:
    """The node that makes the value, or a call that returns it. None opens all but custom rules."""
    for call in value.node.calls if value.node else ():
        is_whole = call.has_rule if opened is None else call not in opened
        if is_whole and value in call.outputs:
            return call
    return value.node


def _is_concrete(value: Value) -> bool:
    return value.data is not None and not isinstance(value.data, jax.core.Tracer)


def _position(step: Step) -> int:
    return step.place.index if isinstance(step, Rewrite) else step.index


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
                raise CircularError(next(s for s in reversed(path) if isinstance(s, Rewrite)))
            else:
                path[following] = iter(needs(following))
    return list(done)
