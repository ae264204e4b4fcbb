"""Softmaxes that are only summed or indexed: losses, log-probabilities, entropies, divergences."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_softmax._backends import choice
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import Term, narrowest
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.logits import Logits, candidates, keep
from jax_softmax._fuse.match.normalisers import Distribution, unstopped
from jax_softmax._fuse.match.readers import Part, Reader, Rows
from jax_softmax._fuse.match.readers import find as find_readers
from jax_softmax._fuse.model import meshes
from jax_softmax._fuse.model.passes import Reading
from jax_softmax._fuse.rules import row_losses_cost
from jax_softmax._fuse.rules.facts import Facts, Softmaxes
from jax_softmax._fuse.rules.row_kernels import RowPass, clipped
from jax_softmax._fuse.rules.rule import Arrays, Candidate, Refusal, Verdict, attempt, cheapest

_DISTRIBUTION_QUANTITIES = ("entropy", "divergence", "soft_loss")
_NAMES = {
    "logit": "label",
    "log_prob": "label",
    "log_prob_sum": "smoothing",
    "soft_loss": "soft targets",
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
        result.append((in_order, _with_logsumexps(in_order, own)))
    return result


def _propose(facts: Facts, members: Softmaxes, readers: Sequence[Reader]) -> Candidate:
    parts = [part for reader in readers for part in reader.parts]
    planner = _Planner(parts, facts)
    passes = {part: planner.pass_for(part) for part in sorted(parts, key=_labels_first)}
    kernels = planner.passes
    operands = [term for k in kernels for term in _operands(k)]
    operands += [term for part in parts for term in _own_operands(part)]
    inputs = list(dict.fromkeys(value for term in operands for value in term.leaves()))
    outputs = [reader.value for reader in readers]

    survivors = storage.Survivors(outputs)
    read = list(planner.logits.values())
    shared = list({s.source: s for s in read if survivors.other_gradients(s.source)}.values())
    # Code that shifts by the maximum before all else keeps its pass for that maximum.
    # XLA takes the maximum from an argmax's pass too, as for an accuracy.
    maxima = _count_maxima(inputs) + sum(
        n.name == "argmax" for n in survivors.readers(read[0].source)
    )
    estimate = row_losses_cost.estimate(
        facts.speeds,
        [_reading(rows, logits, readers, survivors) for rows, logits in planner.logits.items()],
        kernels,
        shared,
        read[0].x.bytes * maxima,
    )
    is_spent = (
        len(kernels) == 1 and not shared and all(storage.is_temporary(s.source) for s in read)
    )

    def build(arrays: Arrays) -> list[Array]:
        results = {}
        for kernel in kernels:
            with choice.in_place(is_spent), meshes.never_gathering(kernel.logits):
                results[id(kernel)] = kernel(arrays)

        def value_of(part: Part) -> Array:
            return _value(part, passes[part], results[id(passes[part])], arrays)

        return [_total(reader, list(map(value_of, reader.parts))) for reader in readers]

    absorbed = [name for logits in read for name in logits.absorbed]
    absorbed += ["cast" for v, n in members.items() if v.dtype != n.distribution.logits.dtype]
    absorbed += [_NAMES.get(part.quantity, part.quantity) for part in parts]
    return Candidate(
        subjects=facts.subjects(members),
        inputs=inputs,
        outputs=outputs,
        build=build,
        estimate=estimate,
        interior=[value for value, found in members.items() if found.function != "logsumexp"],
        kernel=" and ".join(dict.fromkeys(kernel.kernel for kernel in kernels)),
        absorbed=[name for name in absorbed if name != "logsumexp"],
    )


def _with_logsumexps(members: Softmaxes, readers: Sequence[Reader]) -> list[Reader]:
    """Adds each logsumexp that is needed for its own sake."""
    readers = list(readers)
    for value, (function, distribution, _) in list(members.items())[::-1]:
        if function == "logsumexp" and storage.Survivors(r.value for r in readers).needs(value):
            part = Part("logsumexp", Rows(distribution))
            readers.append(Reader(value, (part,), distribution.logits.shape))
    return readers


def _labels_first(part: Part) -> bool:
    """A pass is made for a label, and whatever else can then joins it."""
    return part.labels is None


def _count_maxima(inputs: Sequence[Value]) -> int:
    return sum(unstopped(value)[0].made_by("reduce_max") is not None for value in inputs)


class _Planner:
    """Chooses how to read each distribution, and shares kernels among the parts."""

    def __init__(self, parts: Sequence[Part], facts: Facts) -> None:
        self.passes: list[RowPass] = []
        self.logits: dict[Rows, Logits] = {}
        self._facts, self._terms = facts, facts.terms
        self._quantities: dict[Rows, set[str]] = {}
        for part in parts:
            for rows in filter(None, (part.rows, part.other)):
                self._quantities.setdefault(rows, set()).add(part.quantity)
        for rows, quantities in self._quantities.items():
            self.logits[rows] = self._cheapest(rows, quantities)

    def pass_for(self, part: Part) -> RowPass:
        logits, quantity = self.logits[part.rows], part.quantity
        wanted = RowPass(logits, {quantity}, _width(part.rows))
        wanted.has_own_mask = self._has_only_own_mask(part.rows)
        self._check_masks(part, wanted)
        if part.labels is not None:
            wanted.labels = logits.pull(part.labels.columns)
            if self._quantities[part.rows] == {"log_prob", "entropy"} and not logits.masks:
                is_first = not any(known.logits == logits for known in self.passes)
                wanted.quantities |= {"entropy"} if is_first else set()
        if part.other is not None:
            wanted.other = self.logits[part.other]
            if _all_but_x(wanted.other) != _all_but_x(logits):
                raise Refusal("the two distributions differ in temperature, mask or layout")
        if quantity == "soft_loss" and part.targets is not None:
            if (
                part.targets.shape != _shape(part.rows)
                or part.targets.dtype not in choice.KERNEL_DTYPES
            ):
                raise Refusal("the targets are not an array of the logits' shape")
            wanted.targets, wanted.skips_zero_targets = (
                logits.pull(narrowest(part.targets)),
                part.skips_zero_targets,
            )
        for known in self.passes:
            if _can_share(known, wanted):
                known.quantities |= {quantity}
                return known
        self.passes.append(wanted)
        return wanted

    def _cheapest(self, rows: Rows, quantities: set[str]) -> Logits:
        found = list(candidates(rows.distribution, self._terms, rows.views, rows.is_frozen))
        usable = found
        if not quantities.isdisjoint(_DISTRIBUTION_QUANTITIES):
            usable = [c for c in usable if c.cap_then_rate() and not c.bias]
            usable = [c for c in usable if not c.masks or c.fill == -math.inf]
        if not quantities <= {*_DISTRIBUTION_QUANTITIES}:
            usable = [c for c in usable if c.scale_then_cap()]
        if found and not usable:
            raise Refusal("no kernel for these readers takes this bias, fill or cap")
        return cheapest(self._facts, usable, gives_rows=True)

    def _has_only_own_mask(self, rows: Rows) -> bool:
        mask, logits = rows.distribution.mask, self.logits[rows]
        if mask is None or rows.views:
            return False
        return set(logits.masks) == set(map(logits.pull, indices.conditions(self._terms(mask))))

    def _check_masks(self, part: Part, wanted: RowPass) -> None:
        """A kernel has one mask, and leaves the entries that it masks out of every sum."""
        if not wanted.logits.masks:
            return
        has_two = part.rows.distribution.mask is not None and not wanted.has_own_mask
        if has_two and (
            part.skips_masked or part.quantity in ("logit", "log_prob", "log_prob_sum")
        ):
            raise Refusal("its `where` follows another mask, which its readers treat differently")
        if part.quantity == "soft_loss" and not part.skips_masked:
            raise Refusal("the targets of masked classes count in this sum")
        if part.labels is not None and meshes.is_row_sharded(wanted.logits):
            raise Refusal("the mask at each label would cross devices")


def _can_share(known: RowPass, wanted: RowPass) -> bool:
    fields = operator.attrgetter("logits", "other", "targets", "skips_zero_targets", "has_own_mask")
    if fields(known) != fields(wanted) or wanted.labels not in (None, known.labels):
        return False
    if known.is_distribution_function or wanted.is_distribution_function:
        return wanted.quantities <= known.quantities
    return True


def _all_but_x(logits: Logits) -> tuple[object, ...]:
    return logits.x.shape, logits.axes, logits.views, logits.scale, logits.cap, set(logits.masks)


def _shape(rows: Rows) -> tuple[int, ...]:
    return rows.views[-1].after if rows.views else rows.distribution.logits.shape


def _width(rows: Rows) -> int:
    return math.prod(_shape(rows)[axis] for axis in rows.axes)


def _operands(kernel: RowPass) -> Iterator[Term]:
    for logits in filter(None, (kernel.logits, kernel.other)):
        yield from (logits.x, *logits.options)
    yield from filter(None, (kernel.labels, kernel.targets))


def _own_operands(part: Part) -> Iterator[Term]:
    yield from filter(None, (part.weight, part.targets, *part.gates))
    if part.labels is not None:
        yield part.labels.columns


def _reading(
    rows: Rows, logits: Logits, readers: Sequence[Reader], survivors: storage.Survivors
) -> Reading:
    own = [(r, p) for r in readers for p in r.parts if rows in (p.rows, p.other)]
    is_gather = [reader.value.made_by("gather") is not None for reader, _ in own]
    is_lse = [part.quantity == "logsumexp" for _, part in own]
    gathered = [r.value.dtype.itemsize for (r, _), g in zip(own, is_gather, strict=True) if g]
    return Reading(
        logits,
        entries=math.prod(_shape(rows)),
        itemsize=max(gathered, default=0),
        # Another gather would keep the array that this one's gradient is scattered into.
        is_gathered=bool(gathered)
        and all(n.name != "gather" for n in survivors.readers(logits.source)),
        shares_gradient=survivors.other_gradients(logits.source),
        is_summed=not all(map(operator.or_, is_gather, is_lse)),
        targets=[part.targets for _, part in own if part.quantity == "soft_loss" and part.targets],
    )


def _value(part: Part, kernel: RowPass, results: Mapping[str, Array], arrays: Arrays) -> Array:
    """One part, lined up with its reader."""
    push, name = kernel.logits.push, part.quantity
    if name == "log_prob_sum" and part.skips_masked and "kept_sum" in results:
        name = "kept_sum"
    value = push(results[name])
    if part.labels is not None:
        if part.skips_masked and "label_is_kept" in results:
            value = jnp.where(push(results["label_is_kept"]), value, 0)
        value = _at_labels(part, value, kernel.width, arrays)
    if part.weight is not None:
        value = value * part.weight(arrays).astype(value.dtype)
    if part.factor != 1:
        value = value * part.factor
    return jnp.where(gate(arrays), value, 0) if (gate := keep(part.gates)) else value


def _at_labels(part: Part, value: Array, width: int, arrays: Arrays) -> Array:
    """Applies the class's weight, and what the code does with a label that is out of range."""
    assert part.labels is not None
    labels = part.labels.columns(arrays)
    inside = clipped(labels, width)
    if part.targets is not None:
        value = value * jnp.take_along_axis(part.targets(arrays), inside, part.rows.axes[0]).astype(
            value.dtype
        )
    if part.labels.outside == "clip":
        return value
    is_inside = (labels >= 0) & (labels <= min(width - 1, jnp.iinfo(labels.dtype).max))
    is_filled = part.labels.outside == "fill"
    return jnp.where(
        is_inside, value, part.labels.fill if is_filled else jax.lax.stop_gradient(value)
    )


def _total(reader: Reader, values: Sequence[Array]) -> Array:
    total = functools.reduce(operator.add, values)
    return total.sum(reader.summed) if reader.summed else total
