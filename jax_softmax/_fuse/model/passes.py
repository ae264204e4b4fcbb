"""What one pass over rows costs, for a kernel and for XLA. Estimates are made of these."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.model.cost import ByMode, both
from jax_softmax._fuse.model.speeds import Slowdown, Speeds

# An operand under this share of the logits' size is not counted as a temporary.
_NEGLIGIBLE = 1 / 128


class Reading(NamedTuple):
    """How the code as written reads one distribution."""

    logits: Logits
    entries: int  # Fewer than the kernel reads, if they are a slice.
    itemsize: int = 0  # Of what is gathered.
    is_gathered: bool = False
    is_summed: bool = True
    targets: Sequence[Term] = ()
    shares_gradient: bool = False  # XLA writes the logits' gradient for another reader too.


def stock_reading(speeds: Speeds, reading: Reading) -> ByMode:
    """A pass each for the maximum, the sum, the sums that follow, and the gradient."""
    logits = reading.logits
    read = (logits.x.bytes + source_bytes(logits.options)) * reading.entries / logits.x.size
    targets = source_bytes(reading.targets)
    if is_held(speeds, logits):
        forward, launches = (1 + reading.is_summed / 2) * read + targets, 2
    else:
        forward, launches = (2 + reading.is_summed) * read + targets, 3 + reading.is_summed
    moved, launching = both(forward), both(launches)
    if may_move(logits.x):
        # The last sum shares its pass with the gradient. A gather's gradient fills an array.
        training = 3 * read + logits.x.bytes * (not reading.shares_gradient) + 2 * targets
        training += 2 * reading.entries * reading.itemsize * reading.is_gathered
        moved = ByMode(forward, training)
        launching += ByMode(0, 1 + 2 * reading.is_gathered)
    return moved * xla_slowdown(speeds, logits) + launching * speeds.xla_launch


def kernel_reading(speeds: Speeds, logits: Logits) -> float:
    """Ranks the ways in which a kernel could read one set of logits."""
    terms = [logits.x, *logits.options]
    moved = sum(term.bytes for term in terms) + logits.x.bytes / 64 * len(logits.options)
    slowdown = kernel_slowdown(speeds, "cross_entropy", logits)
    return moved * slowdown.forward + preparation(speeds, terms, logits.x.bytes)[0].forward


def preparation(speeds: Speeds, operands: Sequence[Term], logits_bytes: int) -> tuple[ByMode, int]:
    """The time and the memory to write the operands that XLA would compute as it went."""
    written = [term for term in operands if not storage.is_free(term)]
    large = [term for term in written if term.bytes > _NEGLIGIBLE * logits_bytes]
    memory = sum(term.bytes for term in large)
    time = memory + source_bytes(large) + bool(written) * speeds.xla_launch
    return ByMode(time, time + sum(2 * term.bytes for term in large if may_move(term))), memory


def adding_gradients(logits: Logits) -> ByMode:
    """One more read if XLA writes the logits' other gradient, or three that two kernels share."""
    return ByMode(0, 1.5 * logits.x.bytes)


def kernel_slowdown(
    speeds: Speeds, function: str, logits: Logits, is_masked: bool = False
) -> Slowdown:
    is_stored = function in ("softmax", "log_softmax")
    # A distribution function takes a known temperature as it is, and any other as a scale too.
    is_scaled = logits.scale and (function != "distribution" or logits.scale.number is None)
    options = "masked" if is_masked or logits.masks or is_scaled else "plain"
    if logits.bias:
        options = "general" if logits.bias.is_per_row(logits.axes) else "biased"
    options = "capped" if logits.cap else options
    listed = speeds.kernels[function]
    if options == "masked" and not (is_masked or logits.masks) and "scaled" in listed:
        options = "scaled"
    slowdown, least = listed.get(options, listed["general"]), 0.0
    if not _is_last_axis(logits):
        least = speeds.other_axis_stored if is_stored else speeds.other_axis
        least = least if options == "plain" else max(least, speeds.other_axis_with_options)
        least = max(least, speeds.other_axis_with_bias) if logits.bias else least
    elif options != "plain" and logits.width < speeds.shortest_packed_row:
        least = speeds.short_with_options
    elif is_stored and (logits.bias or logits.cap) and not is_held(speeds, logits):
        least = speeds.wide_with_bias_or_cap
    scale_gradient = speeds.scale_gradient * (may_move(logits.scale) or may_move(logits.cap))
    return Slowdown(max(slowdown.forward, least), max(slowdown.backward, least, scale_gradient))


def xla_slowdown(speeds: Speeds, logits: Logits) -> float:
    plain = speeds.float32_pass if logits.x.dtype.itemsize == 4 else speeds.reducing_pass
    if logits.cap:
        return speeds.costly_pass
    widest = speeds.widest_unshared_row
    if _is_last_axis(logits) or logits.width > widest:
        return plain
    is_idle = logits.width > widest / 2 and logits.x.size <= widest * logits.width
    return speeds.idle_pass if is_idle else speeds.other_axis_pass


def is_held(speeds: Speeds, logits: Logits) -> bool:
    """Whether XLA keeps a row on the chip, and so reads it once."""
    return logits.width <= speeds.widest_held_row and _is_last_axis(logits)


def may_move(term: Term | None) -> bool:
    """Whether the term may have a gradient."""
    if term is None or term.op == "stop_gradient" or not jnp.issubdtype(term.dtype, jnp.floating):
        return False
    return (term.op == "leaf" and term.what.data is None) or any(map(may_move, term.args))


def source_bytes(terms: Iterable[Term]) -> int:
    """What XLA reads to compute the terms."""
    leaves = {value for term in terms for value in term.leaves()}
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in leaves)


def _is_last_axis(logits: Logits) -> bool:
    return math.prod(logits.x.shape[min(logits.axes) :]) == logits.width
