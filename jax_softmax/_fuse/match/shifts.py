"""Recognises logits less their maximum, which code subtracts so that no exponential overflows."""

import math
from typing import NamedTuple

from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import Terms
from jax_softmax._fuse.ir.views import Axes, per_row
from jax_softmax._fuse.match.look_through import unbroadcast, uncast, unstopped, untransposed


class Shift(NamedTuple):
    """`logits - peak`."""

    logits: Value
    peak: Value
    is_frozen: bool  # The peak has passed through `stop_gradient`.


def shift_of(value: Value, axes: Axes, mask: Value | None, terms: Terms) -> Shift | None:
    """None unless `value` is some logits less the maximum of those that `mask` keeps."""
    sub = uncast(value).made_by("sub")
    if sub is None or sub.inputs[0].shape != value.shape:
        return None
    logits, (source, shape) = sub.inputs[0], unbroadcast(sub.inputs[1], value)
    shift = Shift(logits, *unstopped(source))
    reduction = unguarded(shift.peak, terms).made_by("reduce_max")
    if reduction is None or shape != per_row(value.shape, axes):
        return None
    if tuple(sorted(reduction.params["axes"])) != axes:
        return None
    is_own = unmasked(reduction.inputs[0], mask, terms) is unmasked(logits, mask, terms)
    return shift if is_own else None


def moved_shift_of(value: Value, axes: Axes, mask: Value | None, terms: Terms) -> Shift | None:
    """Like `shift_of`, and through the transposes that `vmap` puts after the maximum."""
    if shift := shift_of(value, axes, mask, terms):
        return shift
    sub = uncast(value).made_by("sub")
    if sub is None or [v.shape for v in sub.inputs] != [value.shape, per_row(value.shape, axes)]:
        return None
    shift = Shift(sub.inputs[0], *unstopped(sub.inputs[1]))
    logits, peak = untransposed(shift.logits), unstopped(untransposed(shift.peak))[0]
    reduction = unguarded(peak, terms).made_by("reduce_max")
    reduced = reduction and untransposed(reduction.inputs[0])
    return shift if reduced is logits and logits is not shift.logits else None


def unguarded(peak: Value, terms: Terms) -> Value:
    """Looks through `initial=-inf`, and through the swap of an infinite maximum for 0."""
    kept, is_finite = kept_and_mask(peak, 0, terms)
    test = is_finite and is_finite.made_by("is_finite")
    if test and test.inputs[0] is kept:
        peak = unstopped(kept)[0]
    if larger := peak.made_by("max"):
        for floor, other in (larger.inputs, larger.inputs[::-1]):
            if terms(floor).number == -math.inf and other.shape == peak.shape:
                return unstopped(other)[0]
    return peak


def unmasked(logits: Value, mask: Value | None, terms: Terms) -> Value:
    """Drops whatever is put in place of the entries that `mask` leaves out."""
    logits = uncast(logits)
    while mask and (select := logits.made_by("select_n")) and len(select.inputs) == 3:
        if terms(select.inputs[0]) != terms(mask):
            break
        logits = uncast(select.inputs[2])
    return logits


def kept_and_mask(value: Value, fill: float, terms: Terms) -> tuple[Value, Value | None]:
    """Takes `where(mask, kept, fill)` apart. Any other value has no mask."""
    select = value.made_by("select_n")
    if select and len(select.inputs) == 3 and select.inputs[0].dtype == bool:
        mask, other, kept = select.inputs
        if terms(other).number == fill:
            return kept, mask
    return value, None
