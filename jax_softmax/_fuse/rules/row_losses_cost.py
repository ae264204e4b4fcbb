"""The estimate for `row_losses.py`."""

from collections.abc import Sequence

from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.model import passes
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.row_kernels import RowPass

_ENTRIES_A_PACK = 8


def estimate(
    speeds: Speeds,
    readings: Sequence[passes.Reading],
    kernels: Sequence[RowPass],
    other_gradients: Sequence[Logits],
    repeated_reads: int,
) -> Estimate:
    stock, stock_memory = ByMode(), ByMode()
    for reading in readings:
        stock += passes.stock_reading(speeds, reading)
        is_scattered = reading.is_gathered and passes.may_move(reading.logits.x)
        stock_memory += ByMode(0, reading.itemsize * is_scattered) * reading.entries
        stock_memory += both(speeds.spare_bytes_an_entry) * reading.entries

    ours = both(repeated_reads * speeds.reducing_pass)
    ours += ByMode(2, 3) * speeds.xla_launch  # For the work on each row's results.
    operands, differentiated = [], []
    for kernel in kernels:
        read = [kernel.logits, *filter(None, [kernel.other])]
        inputs = [term for logits in read for term in (logits.x, *logits.options)]
        inputs = list(dict.fromkeys([*inputs, *filter(None, [kernel.targets])]))
        moving = [logits for logits in read if passes.may_move(logits.x)]
        last = read[-1]
        forward = sum(term.bytes for term in inputs) + last.x.size // last.width * speeds.row
        backward = forward + moving[-1].x.bytes if moving else 0
        slowdown = passes.kernel_slowdown(speeds, kernel.family, last)
        moved = both(forward * slowdown.forward) + ByMode(0, backward * slowdown.backward)
        if (kernel.targets or kernel.other) and last.width % _ENTRIES_A_PACK:
            moved *= speeds.unaligned_pair
        ours += moved + ByMode(1, 1 + bool(moving)) * speeds.launch
        operands += inputs
        differentiated += moving[-1:]

    size = max(reading.logits.x.bytes for reading in readings)
    preparing, memory = passes.preparation(speeds, list(dict.fromkeys(operands)), size)
    # Each further gradient for one array is written, and then read to be added.
    sources = [logits.source for logits in differentiated]
    repeats = len(sources) - len(set(sources))
    shared = [logits for logits in other_gradients if logits.source in sources]
    ours = sum(map(passes.adding_gradients, shared), ours + preparing)
    ours += ByMode(0, 3 * size * repeats)
    our_memory = ByMode(memory, memory + size * (repeats + len(shared)))
    return Estimate(Cost(stock, memory=stock_memory), Cost(ours, memory=our_memory))
