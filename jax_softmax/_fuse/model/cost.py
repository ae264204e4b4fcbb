"""The rule for when a kernel pays: the bytes that each form moves, and what it keeps in memory.

Time is counted in bytes moved at the speed of a copy. Nothing is timed while a program runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.model.speeds import FIGURES, Speed, platform

# A kernel must promise this share of XLA's time or less, since the figures are rough.
_WORTHWHILE = 0.92
_ENTRIES_A_PACK = 8
# An operand under this share of the logits' size is not counted as a temporary.
_NEGLIGIBLE = 1 / 128


class Cost(NamedTuple):
    """Bytes without a gradient, and with one."""

    forward: float = 0
    training: float = 0

    def plus(self, *others: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, *others, strict=True)))

    def times(self, factor: float) -> "Cost":
        return Cost(self.forward * factor, self.training * factor)


class Estimate(NamedTuple):
    stock: Cost
    ours: Cost
    added_memory: Cost  # Beyond what XLA's own program would take.

    def pays(self, mode: str) -> bool:
        stock, ours, added = (getattr(cost, mode) for cost in self)
        return ours <= _WORTHWHILE * stock and added <= 0


class Pass(NamedTuple):
    """One kernel that gives a result a row."""

    logits: tuple[Logits, ...]
    targets: Term | None = None
    function: str = "logsumexp"


class Reading(NamedTuple):
    """How the code as written reads one distribution."""

    logits: Logits
    entries: int  # Fewer than the kernel reads, if they are a slice.
    itemsize: int
    is_gathered: bool
    is_summed: bool
    targets: Sequence[Term]
    shares_gradient: bool = False  # XLA writes the logits' gradient for another reader too.


class Result(NamedTuple):
    """A softmax's result that the program stores."""

    function: str
    itemsize: int
    has_sink: bool
    feeds_product: bool  # Which keeps it for the backward pass in any case.
    further_readers: int


def of_stored_result(
    logits: Logits, result: Result, has_other_gradient: bool, is_masked: bool
) -> Estimate:
    figures, entries, size = FIGURES[platform()], logits.x.size, logits.x.bytes
    read, written = size + _source_bytes(logits.options), entries * result.itemsize
    backward: float = 2 * written + size
    if _is_held(logits) and not result.has_sink:
        forward = (read + written) * figures.held_forward
        has_options = is_masked or logits.bias or logits.cap
        factor = figures.held_masked_training if has_options else figures.held_training
        training = (read + written + backward) * factor + size * _may_move(logits.bias)
        stock = Cost(forward, training).plus(Cost(1, 2).times(figures.xla_launch))
    else:
        forward = 2 * read + written + 8 * entries * result.has_sink
        stock = Cost(forward, forward + backward + read + written).times(_pass_factor(logits))
        stock = stock.plus(Cost(2, 4).times(figures.xla_launch))

    # The gradients of a cap and of a scale need the logits again, and that of a bias a sum.
    keeps_logits = bool(logits.cap) or _may_move(logits.scale)
    forward = size + sum(term.bytes for term in logits.options) + written
    speed = _speed(result.function, logits, is_masked)
    ours = Cost(forward, forward).times(speed.forward)
    backward += size * _may_move(logits.bias) + 2 * written * result.further_readers
    # XLA may have to turn the cotangent into the kernel's layout.
    backward += 2 * written * any(not view.keeps_order for view in logits.views)
    backward *= speed.backward
    preparing, memory = _preparation([logits.x, *logits.options], size)
    launching = Cost(1, 2).times(figures.launch).plus(Cost(0, figures.xla_launch))
    ours = ours.plus(
        Cost(0, backward), launching, preparing, _accumulation(logits, has_other_gradient)
    )

    # For the backward pass XLA keeps the logits, and a kernel keeps its result.
    kept = written * (not result.feeds_product) - size * (
        not keeps_logits and not has_other_gradient
    )
    spare = entries * max(figures.spare_bytes_an_entry, 4 * result.has_sink)
    return Estimate(stock, ours, Cost(memory - spare, memory + kept - spare))


def of_row_results(
    readings: Sequence[Reading],
    passes: Sequence[Pass],
    other_gradients: Sequence[Logits],
    repeated_reads: int,
) -> Estimate:
    figures = FIGURES[platform()]
    stock, spare = Cost(), Cost()
    for reading in readings:
        stock = stock.plus(_stock_reading(reading))
        scattered = (
            reading.entries * reading.itemsize * (reading.is_gathered and _moves(reading.logits))
        )
        spare = spare.plus(
            Cost(0, scattered), Cost(1, 1).times(reading.entries * figures.spare_bytes_an_entry)
        )

    ours = Cost(1, 1).times(repeated_reads * figures.reducing_pass)
    ours = ours.plus(Cost(2, 3).times(figures.xla_launch))  # For the work on each row's results.
    operands, differentiated = [], []
    for kernel in passes:
        inputs = [term for logits in kernel.logits for term in (logits.x, *logits.options)]
        inputs = list(dict.fromkeys([*inputs, *filter(None, [kernel.targets])]))
        moving = [logits for logits in kernel.logits if _moves(logits)]
        first = kernel.logits[-1]
        read = sum(term.bytes for term in inputs) + first.x.size // first.width * figures.row
        backward = read + moving[-1].x.bytes if moving else 0
        speed = _speed(kernel.function, first)
        if (kernel.targets or len(kernel.logits) > 1) and first.width % _ENTRIES_A_PACK:
            speed = Speed(*(factor * figures.unaligned_pair for factor in speed))
        ours = ours.plus(Cost(read, read).times(speed.forward), Cost(0, backward * speed.backward))
        ours = ours.plus(Cost(1, 1 + bool(moving)).times(figures.launch))
        operands += inputs
        differentiated += moving[-1:]

    size = max(reading.logits.x.bytes for reading in readings)
    preparing, memory = _preparation(list(dict.fromkeys(operands)), size)
    # Each further gradient for one array is written, and then read to be added.
    sources = [logits.source for logits in differentiated]
    repeats = len(sources) - len(set(sources))
    shared = [logits for logits in other_gradients if logits.source in sources]
    ours = ours.plus(
        preparing, Cost(0, 3 * size * repeats), *(_accumulation(s, True) for s in shared)
    )
    added = Cost(memory, memory + size * (repeats + len(shared)))
    return Estimate(stock, ours, added.plus(spare.times(-1)))


def of_formula(
    read: Sequence[Logits], operands: Sequence[Term], sums: int, is_costly: bool
) -> Estimate:
    """XLA computes the formula on both sides. A costly one it stores, where ours recomputes it."""
    figures, entries = FIGURES[platform()], math.prod(read[0].shape)
    beside = _source_bytes(operands)
    stock = Cost(beside, 2 * beside).plus(Cost(8 * (sums > 1), 16).times(entries * is_costly))
    stock = stock.times(figures.reducing_pass)
    stock = stock.plus(*(_stock_reading(Reading(s, entries, 0, False, True, ())) for s in read))
    inputs = beside + sum(logits.x.dtype.itemsize * entries for logits in read)
    gradient = min((logits.x.bytes for logits in read if _moves(logits)), default=0)
    passes = Cost(sums, 2 * sums + 1) if is_costly else Cost(1, 2)
    ours = passes.times(inputs).plus(Cost(0, gradient))
    ours = ours.times(figures.costly_pass if is_costly else figures.reducing_pass)
    ours = ours.plus(passes.times(2 * figures.xla_launch))
    memory = 0
    for logits in read:
        preparing, written = _preparation([logits.x, *logits.options], logits.x.bytes)
        kernel = logits.x.bytes * _speed("logsumexp", logits).forward + figures.launch
        ours, memory = ours.plus(preparing, Cost(kernel, kernel)), memory + written
    return Estimate(stock, ours, Cost(memory, memory))


def reading_cost(logits: Logits) -> float:
    """Ranks the ways to read one set of logits."""
    terms = [logits.x, *logits.options]
    moved = sum(term.bytes for term in terms) + logits.x.bytes / 64 * len(logits.options)
    return (
        moved * _speed("cross_entropy", logits).forward
        + _preparation(terms, logits.x.bytes)[0].forward
    )


def _stock_reading(reading: Reading) -> Cost:
    """A pass each for the maximum, the sum, the sums that follow, and the gradient."""
    figures, logits = FIGURES[platform()], reading.logits
    read = (logits.x.bytes + _source_bytes(logits.options)) * reading.entries / logits.x.size
    targets = _source_bytes(reading.targets)
    if _is_held(logits):
        forward, launches = (1 + reading.is_summed / 2) * read + targets, 2
    else:
        forward, launches = (2 + reading.is_summed) * read + targets, 3 + reading.is_summed
    if not _moves(logits):
        return (
            Cost(forward, forward)
            .times(_pass_factor(logits))
            .plus(Cost(1, 1).times(launches * figures.xla_launch))
        )
    # The last sum shares its pass with the gradient. A gather's gradient fills an array.
    training = 3 * read + logits.x.bytes * (not reading.shares_gradient) + 2 * targets
    training += 2 * reading.entries * reading.itemsize * reading.is_gathered
    launching = Cost(launches, launches + 1 + 2 * reading.is_gathered).times(figures.xla_launch)
    return Cost(forward, training).times(_pass_factor(logits)).plus(launching)


def _preparation(operands: Sequence[Term], logits_bytes: int) -> tuple[Cost, int]:
    """The time and the memory to write the operands that XLA would compute as it went."""
    figures = FIGURES[platform()]
    written = [term for term in operands if not storage.is_free(term)]
    large = [term for term in written if term.bytes > _NEGLIGIBLE * logits_bytes]
    time = (
        sum(term.bytes for term in large)
        + _source_bytes(large)
        + bool(written) * figures.xla_launch
    )
    again = sum(2 * term.bytes for term in large if _may_move(term))
    return Cost(time, time + again), sum(term.bytes for term in large)


def _accumulation(logits: Logits, has_other_gradient: bool) -> Cost:
    """One more read if XLA writes the other gradient, or three that two kernels share."""
    return Cost(0, 1.5 * logits.x.bytes * has_other_gradient)


def _speed(function: str, logits: Logits, is_masked: bool = False) -> Speed:
    figures, is_stored = FIGURES[platform()], function in ("softmax", "log_softmax")
    # A distribution function takes a known temperature as it is, and any other as a scale too.
    is_scaled = logits.scale and (function != "distribution" or logits.scale.number is None)
    options = "masked" if is_masked or logits.masks or is_scaled else "plain"
    if logits.bias:
        options = "general" if logits.bias.is_per_row(logits.axes) else "biased"
    options = "capped" if logits.cap else options
    speeds = figures.kernels[function]
    speed, least = speeds.get(options, speeds["general"]), 0.0
    if not _is_last_axis(logits):
        least = figures.other_axis_stored if is_stored else figures.other_axis
        least = least if options == "plain" else max(least, figures.other_axis_with_options)
    elif options != "plain" and logits.width < figures.shortest_packed_row:
        least = figures.short_with_options
    elif is_stored and (logits.bias or logits.cap) and not _is_held(logits):
        least = figures.wide_with_bias_or_cap
    scale_gradient = figures.scale_gradient * (_may_move(logits.scale) or _may_move(logits.cap))
    return Speed(max(speed.forward, least), max(speed.backward, least, scale_gradient))


def _pass_factor(logits: Logits) -> float:
    figures = FIGURES[platform()]
    plain = figures.float32_pass if logits.x.dtype.itemsize == 4 else figures.reducing_pass
    if logits.cap:
        return figures.costly_pass
    return plain if _is_last_axis(logits) else figures.other_axis_pass


def _is_last_axis(logits: Logits) -> bool:
    return math.prod(logits.x.shape[min(logits.axes) :]) == logits.width


def _is_held(logits: Logits) -> bool:
    is_narrow = logits.width <= FIGURES[platform()].widest_held_row
    return is_narrow and _is_last_axis(logits)


def _moves(logits: Logits) -> bool:
    """Whether the logits may have a gradient."""
    return _may_move(logits.x)


def _may_move(term: Term | None) -> bool:
    if (
        term is None
        or term.op == "stop_gradient"
        or not jax.numpy.issubdtype(term.dtype, jax.numpy.floating)
    ):
        return False
    return (term.op == "leaf" and term.what.data is None) or any(map(_may_move, term.args))


def _source_bytes(terms: Sequence[Term]) -> int:
    """What XLA reads to compute the terms."""
    leaves = {value for term in terms for value in term.leaves()}
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in leaves)
