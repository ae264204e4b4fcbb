"""Chooses how the kernels read a family's logits, and which of its parts share a call."""

import math
import operator
from collections.abc import Sequence

from jax import Array

from jax_softmax._backends import choice
from jax_softmax._fuse.ir.terms import narrowest
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.earlier_steps import ways_to_fold
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.match.normalisers import without_shift
from jax_softmax._fuse.match.offsets import with_offset
from jax_softmax._fuse.match.parts import Part, Reader, Rows
from jax_softmax._fuse.model import meshes
from jax_softmax._fuse.rules.facts import Facts
from jax_softmax._fuse.rules.row_losses import values
from jax_softmax._fuse.rules.row_losses.row_pass import DISTRIBUTION_KERNELS, RowPass
from jax_softmax._fuse.rules.rule import Arrays, Refusal, cheapest


def ways_to_read(facts: Facts, parts: Sequence[Part]) -> dict[Rows, Logits]:
    parts_of: dict[Rows, list[Part]] = {}
    for part in parts:
        for rows in filter(None, (part.rows, part.other)):
            parts_of.setdefault(rows, []).append(part)
    return {rows: _cheapest(facts, rows, own) for rows, own in parts_of.items()}


def _cheapest(facts: Facts, rows: Rows, parts: Sequence[Part]) -> Logits:
    quantities, distribution = {part.quantity for part in parts}, rows.distribution
    if all(part.is_shifted for part in parts):
        distribution = without_shift(distribution, facts.terms)
    found = list(ways_to_fold(distribution, facts.terms, rows.views, rows.is_frozen, "rows"))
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
            return values.value(part, kernel, results[id(kernel)], arrays)

        return [values.total(r, list(map(value, r.parts)), arrays) for r in readers]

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
