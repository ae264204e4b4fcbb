"""What a rule is: a function from the facts of a graph to candidates and refusals."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jax_softmax._backends.mesh import with_sharding
from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.views import View
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.model import meshes, passes
from jax_softmax._fuse.model.cost import Estimate
from jax_softmax._fuse.rules.facts import Facts, Subject

Arrays = Mapping[Value, Any]


@dataclasses.dataclass(eq=False, kw_only=True)
class Candidate:
    """Another way to compute `outputs` from `inputs`. It covers the steps that only they need."""

    subjects: Sequence[Subject]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    # The engine reshapes, casts and shards each result to the type of its output.
    build: Callable[[Arrays], Sequence[jax.Array]]
    estimate: Estimate
    # The estimate assumes that these vanish. The selector checks that nothing else reads them.
    interior: Sequence[Value] = ()
    kernel: str
    absorbed: Sequence[str] = ()

    @property
    def place(self) -> Node:
        """The step whose source line, names and position the new steps take."""
        node = self.subjects[0].value.node
        assert node is not None
        return node


@dataclasses.dataclass(eq=False)
class Refusal(Exception):
    """Why a rule leaves code that it applies to. `explain` adds the line of the `step` at fault."""

    reason: str
    step: Node | None = None
    cure: str | None = None
    subjects: Sequence[Subject] = ()


Verdict = Candidate | Refusal
Rule = Callable[[Facts], Iterable[Verdict]]


def attempt(
    subjects: Sequence[Subject], propose: Callable[..., Candidate | None], *arguments: Any
) -> Iterator[Verdict]:
    """The candidate of `propose(*arguments)`, the refusal that it raises, or nothing for None."""
    try:
        yield from filter(None, [propose(*arguments)])
    except Refusal as refusal:
        yield dataclasses.replace(refusal, subjects=subjects)


def conformed(array: jax.Array, like: Value) -> jax.Array:
    """Gives a kernel's result the type of the value that it replaces."""
    aval = like.aval
    array = View("reshape", array.shape, aval.shape)(array).astype(aval.dtype)
    if missing := aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying:
        array = jax.lax.pcast(array, tuple(missing), to="varying")
    return with_sharding(array, aval.sharding)


def cheapest(facts: Facts, ways: Iterable[Logits], gives_rows: bool, gives_logs: bool) -> Logits:
    """The best of the ways in which a kernel could read a softmax's logits.

    A kernel that `gives_logs` has results that depend on a masked entry's logit, such as a loss.
    """
    logits = min(ways, key=lambda way: passes.kernel_reading(facts.speeds, way), default=None)
    if logits is None:
        raise Refusal(
            "XLA computes these logits as it goes, and a kernel would need them in memory"
        )
    if gives_logs and passes.may_move(logits.late_bias):
        reason = "a bias that follows a mask gets a gradient from masked entries, unlike a kernel's"
        raise Refusal(reason, cure="add it before the mask")
    if meshes.may_gather(logits, gives_rows):
        raise Refusal("on an Auto mesh the rows may be cut, and a kernel would gather them")
    return logits
