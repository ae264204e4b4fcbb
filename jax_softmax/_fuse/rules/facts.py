"""What is known about one graph. Each analysis runs once, however many rules ask for it."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Graph, Value
from jax_softmax._fuse.ir.terms import Terms
from jax_softmax._fuse.match import normalisers
from jax_softmax._fuse.match.look_through import statistic, uncast
from jax_softmax._fuse.match.normalisers import ExpSum, Normalised
from jax_softmax._fuse.model.speeds import SPEEDS

_Result = TypeVar("_Result")

Softmaxes = dict[Value, Normalised]  # With log_softmaxes and logsumexps, in the program's order.


class Subject(NamedTuple):
    """What a line of `explain` is about. Rules that name the same `value` share that line."""

    value: Value
    function: str
    shape: tuple[int, ...]


class Facts:
    def __init__(self, graph: Graph, platform: str, has_tangents: bool) -> None:
        self.graph, self.platform, self.speeds = graph, platform, SPEEDS[platform]
        self.has_tangents = has_tangents  # The graph is a JVP rule, and must stay linear in them.
        self.terms = Terms()
        self._matcher = normalisers.Matcher(graph.nodes, self.terms)
        # Every match, including the logsumexp that is only a step of a log_softmax.
        self.normalisers = self._matcher.found
        whole = {v: n for v, n in self.normalisers.items() if not _is_step(v, self.normalisers)}
        unfit = {n.distribution: why for v, n in whole.items() if (why := _unfitness(v, n))}
        # Those that are no mere step, and that a kernel could compute. Rules start from these.
        self.softmaxes = {v: n for v, n in whole.items() if n.distribution not in unfit}
        self._subjects = {
            value: Subject(value, found.function, found.distribution.logits.shape)
            for value, found in _as_written(whole).items()
        }
        # What `explain` says of each softmax if no rule speaks of it.
        self.default_reasons = {
            subject: unfit.get(whole[value].distribution)
            or "XLA computes the result inside readers that no kernel has"
            for value, subject in self._subjects.items()
        }
        self._analyses: dict[Any, Any] = {}

    @functools.cached_property
    def exp_sums(self) -> dict[Value, ExpSum]:
        return self._matcher.exp_sums()

    def subjects(self, values: Iterable[Value]) -> list[Subject]:
        """Those of the softmaxes among `values`."""
        return [self._subjects[value] for value in values if value in self._subjects]

    def of(self, analysis: "Callable[[Facts], _Result]") -> _Result:
        """The result of a further analysis that several rules share."""
        if analysis not in self._analyses:
            self._analyses[analysis] = analysis(self)
        return self._analyses[analysis]


def _is_step(value: Value, found: Softmaxes) -> bool:
    """Whether every reader is on the way to a fuller form of the same normaliser."""
    pending = [value]
    while pending:
        current = pending.pop()
        if current.is_output:
            return False
        for user in current.users:
            if not user.outputs:
                return False
            result = user.outputs[0]
            if statistic(result) is statistic(current):
                pending.append(result)
            elif result not in found or user.name == "exp":
                return False
    return True


def _as_written(found: Softmaxes) -> Softmaxes:
    """One for each softmax that the user wrote: `exp(log_softmax(x))` is not a second one."""
    powers = {value: exp.inputs[0] for value in found if (exp := value.made_by("exp"))}
    hidden = {value for value in powers if not storage.must_be_stored(value)}
    for power in set(powers) - hidden:
        logarithm = uncast(powers[power])
        if len(logarithm.users) == 1 and not logarithm.is_output:
            hidden.add(logarithm)
    return {value: normalised for value, normalised in found.items() if value not in hidden}


def _unfitness(value: Value, normalised: Normalised) -> str | None:
    logits, axes = normalised.distribution.logits, normalised.distribution.axes
    if value.dtype not in KERNEL_DTYPES:
        return f"there is no kernel for {value.dtype}"
    if logits.aval.sharding.spec.reduced:
        return "its type has `reduced` mesh axes"
    if math.prod(logits.shape[axis] for axis in axes) < 2:
        return "its rows have one entry"
    return None
