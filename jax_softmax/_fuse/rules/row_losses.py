"""Softmaxes that are only summed or indexed: losses, log-probabilities, entropies, divergences."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._backends import choice
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import Remembering, narrowest
from jax_softmax._fuse.match import indices, normalisers
from jax_softmax._fuse.match.earlier_steps import candidates
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.match.normalisers import Distribution
from jax_softmax._fuse.match.offsets import with_offset
from jax_softmax._fuse.match.parts import LOG_PROB, Part, Reader, Rows
from jax_softmax._fuse.match.readers import find as find_readers
from jax_softmax._fuse.model import meshes
from jax_softmax._fuse.rules import row_losses_cost, row_values
from jax_softmax._fuse.rules.facts import Facts, Softmaxes
from jax_softmax._fuse.rules.guarded import guarded
from jax_softmax._fuse.rules.row_kernels import DISTRIBUTION_KERNELS, RowPass
from jax_softmax._fuse.rules.rule import Arrays, Candidate, Refusal, Verdict, attempt, cheapest

# As `explain` lists them.
_NAMES = {
    **dict.fromkeys(("logit", "log_prob"), "label"),
    **dict.fromkeys(("log_prob_sum", "other_sum"), "smoothing"),
    "soft_loss": "soft targets",
    "entropy": "entropy",
    "divergence": "divergence",
}


def find(facts: Facts) -> Iterator[Verdict]:
    for members, readers in facts.of(families):
        if readers:
            yield from attempt(facts.subjects(members), _propose, facts, members, readers)


def families(facts: Facts) -> list[tuple[Softmaxes, list[Reader]]]:
    """Groups the distributions that some reader takes together, each group with its readers."""
    groups: dict[Distribution, tuple[Softmaxes, list[Reader]]] = {}
    for value, normalised in facts.softmaxes.items():
        groups.setdefault(normalised.distribution, ({}, []))[0][value] = normalised
    for reader in find_readers(facts.normalisers, facts.terms, reads_sums=not facts.has_tangents):
        read = [rows.distribution for p in reader.parts for rows in (p.rows, p.other) if rows]
        if not all(distribution in groups for distribution in read):
            continue
        members, own = joint = groups[read[0]]
        own.append(reader)
        for distribution in read[1:]:
            if (other := groups[distribution]) is not joint:
                members.update(other[0])
                own += other[1]
                groups.update({normalised.distribution: joint for normalised in other[0].values()})
    place = {value: place for place, value in enumerate(facts.softmaxes)}
    result = []
    for members, own in {id(group): group for group in groups.values()}.values():
        in_order = {value: members[value] for value in sorted(members, key=place.__getitem__)}
        result.append((in_order, _without_lone_logits(_with_logsumexps(in_order, own))))
    return result


def _propose(facts: Facts, members: Softmaxes, readers: Sequence[Reader]) -> Candidate:
    readers = [*readers, *_returned_steps(facts, members, readers)]
    parts = [part for reader in readers for part in reader.parts]
    plan = Passes(facts, parts, ways_to_read(facts, parts))
    read = list(plan.logits.values())
    guards = [(logits.guard, logits.axes) for logits in read if logits.guard]
    exact = None
    if guards:
        written = {rows: s.guard.as_written if s.guard else s for rows, s in plan.logits.items()}
        exact = Passes(facts, parts, written, is_exact=True)

    terms = [t for way in filter(None, (plan, exact)) for k in way.kernels for t in k.operands]
    terms += [term for part in parts for term in row_values.operands(part)]
    inputs = [value for term in terms for value in term.leaves() if value is not LOG_PROB]
    inputs += [value for reader in readers for _, value in reader.rest]
    inputs += [reader.gather.inputs[1] for reader in readers if reader.gather]
    inputs = list(dict.fromkeys(inputs))
    survivors = storage.Survivors(reader.value for reader in readers)
    is_spent = len(plan.kernels) == 1 and all(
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
            results = by(plan)(operands)
        else:
            tests = [test(arrays).all() for guard, _ in guards for test in guard.everywhere]
            tests += [g.in_each_row(arrays).any(axes).all() for g, axes in guards if g.in_each_row]
            results = guarded(jnp.stack(tests).all(), by(plan), by(exact), operands)
        pairs = zip(readers, results, strict=True)
        return [row_values.keeping_index_checks(reader, rows, arrays) for reader, rows in pairs]

    absorbed = [name for logits in read for name in logits.absorbed]
    absorbed += ["cast" for v, n in members.items() if v.dtype != n.distribution.logits.dtype]
    absorbed += [_NAMES[part.quantity] for part in parts if part.quantity in _NAMES]
    return Candidate(
        subjects=facts.subjects(members),
        inputs=inputs,
        outputs=[reader.value for reader in readers],
        build=build,
        estimate=row_losses_cost.estimate(facts.speeds, readers, plan.logits, plan.kernels, inputs),
        interior=[value for value, found in members.items() if found.function != "logsumexp"],
        kernel=" and ".join(dict.fromkeys(kernel.kernel for kernel in plan.kernels)),
        absorbed=absorbed,
    )


def _with_logsumexps(members: Softmaxes, readers: Sequence[Reader]) -> list[Reader]:
    """Adds each logsumexp that is needed for its own sake."""
    readers = list(readers)
    for value, (function, distribution, _) in list(members.items())[::-1]:
        if function == "logsumexp" and storage.Survivors(r.value for r in readers).needs(value):
            part = Part("logsumexp", Rows(distribution))
            readers.append(Reader(value, (part,), distribution.logits.shape))
    return readers


def _without_lone_logits(readers: list[Reader]) -> list[Reader]:
    """XLA gathers a logit faster. A kernel helps only if its gradient cancels a softmax's."""
    quantities = {part.quantity for reader in readers for part in reader.parts}
    if quantities & {"logsumexp", "log_prob"}:
        return readers
    return [reader for reader in readers if any(p.quantity != "logit" for p in reader.parts)]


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


def _returned_totals(facts: Facts) -> dict[Distribution, list[tuple[Value, normalisers.Total]]]:
    returned = {normalisers.unstopped(value)[0] for value in facts.graph.outputs}
    result: dict[Distribution, list[tuple[Value, normalisers.Total]]] = {}
    if any(value.made_by("reduce_max") for value in returned):
        for value, total in facts.totals.items():
            if {value, total.peak} <= returned and total.distribution.mask is None:
                result.setdefault(total.distribution, []).append((value, total))
    return result


def ways_to_read(facts: Facts, parts: Sequence[Part]) -> dict[Rows, Logits]:
    parts_of: dict[Rows, list[Part]] = {}
    for part in parts:
        for rows in filter(None, (part.rows, part.other)):
            parts_of.setdefault(rows, []).append(part)
    return {rows: _cheapest(facts, rows, own) for rows, own in parts_of.items()}


def _cheapest(facts: Facts, rows: Rows, parts: Sequence[Part]) -> Logits:
    quantities, distribution = {part.quantity for part in parts}, rows.distribution
    if all(part.is_shifted for part in parts):
        distribution = normalisers.without_shift(distribution, facts.terms)
    found = list(candidates(distribution, facts.terms, rows.views, rows.is_frozen, "rows"))
    usable = [with_offset(c, facts.terms) for c in found] if quantities == {"logsumexp"} else found
    if not quantities.isdisjoint(DISTRIBUTION_KERNELS):
        usable = [c for c in usable if c.cap_then_rate() and not c.bias]
        usable = [c for c in usable if not c.masks or c.fill == -math.inf]
    if not quantities <= DISTRIBUTION_KERNELS.keys():
        usable = [c for c in usable if c.scale_then_cap()]
    if found and not usable:
        raise Refusal("no kernel for these readers takes this bias, fill or cap")
    return cheapest(facts, usable, gives_rows=True, gives_logs=quantities != {"logsumexp"})


class Passes:
    """The kernel calls that some parts need. Parts share a call where it gives them all."""

    def __init__(
        self,
        facts: Facts,
        parts: Sequence[Part],
        logits: dict[Rows, Logits],
        is_exact: bool = False,
    ) -> None:
        self.logits, self.kernels = logits, list[RowPass]()
        self._terms, self._parts, self._is_exact = facts.terms, parts, is_exact
        # A call is made for a label, and whatever else can then joins it.
        in_order = sorted(parts, key=lambda part: part.labels is None)
        self.kernel_of = {part: self._shared(self._wanted(part)) for part in in_order}

    def __call__(self, arrays: Arrays, readers: Sequence[Reader]) -> list[Array]:
        results = {}
        for kernel in self.kernels:
            with meshes.never_gathering(kernel.logits):
                results[id(kernel)] = kernel(arrays)

        def value(part: Part) -> Array:
            kernel = self.kernel_of[part]
            return row_values.value(part, kernel, results[id(kernel)], arrays)

        return [row_values.total(r, list(map(value, r.parts)), arrays) for r in readers]

    def _wanted(self, part: Part) -> RowPass:
        logits = self.logits[part.rows]
        wanted = RowPass(logits, {part.quantity}, part.rows.width)
        wanted.backend = "xla" if self._is_exact else None
        wanted.has_own_mask = self._has_only_own_mask(part.rows)
        _check_masks(part, wanted)
        if part.labels is not None:
            wanted.labels = logits.pull(part.labels.columns)
            if self._takes_entropy_along(part):
                wanted.quantities.add("entropy")
            is_unclipped = "entropy" in wanted.quantities and part.labels.outside != "clip"
            if part.is_difference and (logits.unwritten or is_unclipped):
                wanted.quantities.add("logit")
        if part.other is not None:
            wanted.other = self.logits[part.other]
            if _all_but_x(wanted.other) != _all_but_x(logits):
                raise Refusal("the two distributions differ in temperature, mask or layout")
        if (targets := part.targets) is not None:
            if targets.shape != part.rows.shape or targets.dtype not in choice.KERNEL_DTYPES:
                raise Refusal("the targets are not an array of the logits' shape")
            wanted.targets = logits.pull(narrowest(targets))
            wanted.skips_zero_targets = part.skips_zero_targets
        return wanted

    def _shared(self, wanted: RowPass) -> RowPass:
        for known in self.kernels:
            if _can_share(known, wanted):
                known.quantities |= wanted.quantities
                return known
        self.kernels.append(wanted)
        return wanted

    def _takes_entropy_along(self, part: Part) -> bool:
        """That kernel has no logsumexp, which a difference needs if its label is out of range."""
        logits, own = self.logits[part.rows], [p for p in self._parts if p.rows == part.rows]
        labels = [p.labels for p in own if p.is_difference and p.labels]
        needs_logsumexp = any(
            self._is_exact or not (each.outside == "clip" or each.is_nan_outside) for each in labels
        )
        return (
            {p.quantity for p in own} == {"log_prob", "entropy"}
            and not (logits.masks or needs_logsumexp)
            and not any(known.logits == logits for known in self.kernels)
        )

    def _has_only_own_mask(self, rows: Rows) -> bool:
        mask, logits = rows.distribution.mask, self.logits[rows]
        if mask is None or rows.views:
            return False
        return set(logits.masks) == set(map(logits.pull, indices.conditions(self._terms(mask))))


def _check_masks(part: Part, wanted: RowPass) -> None:
    """A kernel has one mask, and leaves the entries that it masks out of every sum."""
    logits, skips_masked = wanted.logits, wanted.skips_masked(part)
    if part.guards and not (skips_masked and {*map(logits.pull, part.guards)} <= {*logits.masks}):
        raise Refusal("its sum leaves out other entries than its softmax does")
    has_two = logits.masks and part.rows.distribution.mask is not None and not wanted.has_own_mask
    is_of_logs = part.quantity in ("log_prob", "log_prob_sum", "other_sum")
    if has_two and is_of_logs and not part.is_difference:
        raise Refusal("its `where` follows another mask, which its readers treat differently")
    if part.quantity == "soft_loss" and not skips_masked:
        raise Refusal("the targets of masked classes count in this sum")


def _can_share(known: RowPass, wanted: RowPass) -> bool:
    fields = operator.attrgetter("logits", "other", "targets", "skips_zero_targets", "has_own_mask")
    if fields(known) != fields(wanted) or wanted.labels not in (None, known.labels):
        return False
    if known.is_distribution_function or wanted.is_distribution_function:
        return wanted.quantities <= known.quantities
    return True


def _all_but_x(logits: Logits) -> tuple[object, ...]:
    return logits.x.shape, logits.axes, logits.views, logits.scale, logits.cap, set(logits.masks)
