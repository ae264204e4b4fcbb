"""Softmaxes that are only summed or indexed: losses, log-probabilities, entropies, divergences.

families  groups the softmaxes that are read together, with their readers
passes    chooses the kernel calls that a family needs
row_pass  one such call, with the meaning of the code that it replaces
values    the readers' values, from the calls' results
guarded   goes back to the code as written, on data that a clip or a NaN guard would change
cost      what all that gains
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._backends import choice
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import Remembering
from jax_softmax._fuse.match.look_through import unstopped
from jax_softmax._fuse.match.normalisers import Distribution, ExpSum
from jax_softmax._fuse.match.parts import Part, Reader, Rows
from jax_softmax._fuse.rules.facts import Facts, Softmaxes
from jax_softmax._fuse.rules.row_losses import cost, values
from jax_softmax._fuse.rules.row_losses.families import find_families
from jax_softmax._fuse.rules.row_losses.guarded import guarded
from jax_softmax._fuse.rules.row_losses.passes import Passes, ways_to_read
from jax_softmax._fuse.rules.rule import Arrays, Candidate, Verdict, attempt

# As `explain` lists them.
_NAMES = {
    **dict.fromkeys(("logit", "log_prob"), "label"),
    **dict.fromkeys(("log_prob_sum", "other_sum"), "smoothing"),
    "soft_loss": "soft targets",
    "entropy": "entropy",
    "divergence": "divergence",
}


def find(facts: Facts) -> Iterator[Verdict]:
    for members, readers in facts.of(find_families):
        if readers:
            yield from attempt(facts.subjects(members), _propose, facts, members, readers)


def _propose(facts: Facts, members: Softmaxes, readers: Sequence[Reader]) -> Candidate:
    readers = [*readers, *_returned_steps(facts, members, readers)]
    parts = [part for reader in readers for part in reader.parts]
    fast = Passes(facts, parts, ways_to_read(facts, parts))
    read = list(fast.logits.values())
    guards = [(logits.guard, logits.axes) for logits in read if logits.guard]
    exact = None
    if guards:
        written = {rows: s.guard.as_written if s.guard else s for rows, s in fast.logits.items()}
        exact = Passes(facts, parts, written, is_exact=True)

    terms = [t for way in filter(None, (fast, exact)) for k in way.kernels for t in k.operands]
    leaves = (value for term in terms for value in term.leaves())
    inputs = list(dict.fromkeys([*leaves, *values.inputs(readers)]))
    survivors = storage.Survivors(reader.value for reader in readers)
    is_spent = len(fast.kernels) == 1 and all(
        storage.is_temporary(s.source) and not survivors.other_gradients(s.source) for s in read
    )

    def by(passes: Passes) -> Any:
        def rows(operands: Sequence[Any]) -> list[Array]:
            with jax.numpy_dtype_promotion("standard"), choice.in_place(is_spent):
                return passes(Remembering(zip(inputs, operands, strict=True)), readers)

        return rows

    def build(arrays: Arrays) -> list[Array]:
        operands = [arrays[value] for value in inputs]
        if exact is None:
            results = by(fast)(operands)
        else:
            tests = [test(arrays).all() for guard, _ in guards for test in guard.everywhere]
            tests += [g.in_each_row(arrays).any(axes).all() for g, axes in guards if g.in_each_row]
            results = guarded(jnp.stack(tests).all(), by(fast), by(exact), operands)
        pairs = zip(readers, results, strict=True)
        return [values.keeping_index_checks(reader, rows, arrays) for reader, rows in pairs]

    absorbed = [name for logits in read for name in logits.absorbed]
    absorbed += ["cast" for v, n in members.items() if v.dtype != n.distribution.logits.dtype]
    absorbed += [_NAMES[part.quantity] for part in parts if part.quantity in _NAMES]
    return Candidate(
        subjects=facts.subjects(members),
        inputs=inputs,
        outputs=[reader.value for reader in readers],
        build=build,
        estimate=cost.estimate(facts.speeds, readers, fast.logits, fast.kernels, inputs),
        interior=[value for value, found in members.items() if found.function != "logsumexp"],
        kernel=" and ".join(dict.fromkeys(kernel.kernel for kernel in fast.kernels)),
        absorbed=absorbed,
    )


def _returned_steps(facts: Facts, members: Softmaxes, readers: Sequence[Reader]) -> list[Reader]:
    """A maximum and a sum of exponentials that are both returned, as a custom rule's residuals."""
    result = []
    for distribution in dict.fromkeys(found.distribution for found in members.values()):
        rows = Rows(distribution)
        is_read = any(part.rows == rows for reader in readers for part in reader.parts)
        for value, total in facts.of(_returned_totals).get(distribution, ()) if is_read else ():
            quantity = "frozen_sum" if total.is_peak_frozen else "exp_sum"
            assert total.peak is not None
            result += [Reader(total.peak, (Part("peak", rows),), rows.shape)]
            result += [Reader(value, (Part(quantity, rows),), rows.shape)]
    return list(dict.fromkeys(result))


def _returned_totals(facts: Facts) -> dict[Distribution, list[tuple[Value, ExpSum]]]:
    returned = {unstopped(value)[0] for value in facts.graph.outputs}
    result: dict[Distribution, list[tuple[Value, ExpSum]]] = {}
    if any(value.made_by("reduce_max") for value in returned):
        for value, total in facts.exp_sums.items():
            if {value, total.peak} <= returned and total.distribution.mask is None:
                result.setdefault(total.distribution, []).append((value, total))
    return result
