"""The estimate for a row loss."""

import math
from collections.abc import Mapping, Sequence

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.match.logits import Logits
from jax_softmax._fuse.match.look_through import unstopped
from jax_softmax._fuse.match.parts import Reader, Rows
from jax_softmax._fuse.model import passes
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.row_losses.row_pass import RowPass

_ENTRIES_A_PACK = 8
_FROM_THE_NORMALISER = ("logsumexp", "peak", "exp_sum", "frozen_sum")


def estimate(
    speeds: Speeds,
    readers: Sequence[Reader],
    ways: Mapping[Rows, Logits],
    kernels: Sequence[RowPass],
    leaves: Sequence[Value],
) -> Estimate:
    survivors = storage.Survivors(reader.value for reader in readers)
    readings = [_reading(rows, logits, readers, survivors) for rows, logits in ways.items()]
    other_gradients = {s.source: s for s in ways.values() if survivors.other_gradients(s.source)}
    stock, stock_memory = ByMode(), ByMode()
    for reading in readings:
        stock += passes.stock_reading(speeds, reading)
        is_scattered = reading.is_gathered and passes.may_move(reading.logits.x)
        stock_memory += ByMode(0, reading.itemsize * is_scattered) * reading.entries
        stock_memory += both(speeds.spare_bytes_an_entry) * reading.entries

    ours = both(_reads_left_to_xla(readers, ways, leaves, survivors) * speeds.reducing_pass)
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
    shared = [logits for logits in other_gradients.values() if logits.source in sources]
    ours = sum(map(passes.adding_gradients, shared), ours + preparing)
    ours += ByMode(0, 3 * size * repeats)
    our_memory = ByMode(memory, memory + size * (repeats + len(shared)))
    return Estimate(Cost(stock, memory=stock_memory), Cost(ours, memory=our_memory))


def _reads_left_to_xla(
    readers: Sequence[Reader],
    ways: Mapping[Rows, Logits],
    leaves: Sequence[Value],
    survivors: storage.Survivors,
) -> int:
    first = next(iter(ways.values()))
    # Code that shifts by the maximum before all else keeps its pass for that maximum.
    # XLA takes the maximum from an argmax's pass too, as for an accuracy.
    count = sum(unstopped(value)[0].made_by("reduce_max") is not None for value in leaves)
    count += sum(node.name == "argmax" for node in survivors.readers(first.source))
    count += sum(part.quantity == "other_sum" for reader in readers for part in reader.parts)
    count += sum(bool(logits.guard and logits.guard.everywhere) for logits in ways.values())
    return count * first.x.bytes


def _reading(
    rows: Rows, logits: Logits, readers: Sequence[Reader], survivors: storage.Survivors
) -> passes.Reading:
    own = [(r, p) for r in readers for p in r.parts if rows in (p.rows, p.other)]
    gathered = [reader.gather.outputs[0].dtype.itemsize for reader, _ in own if reader.gather]
    return passes.Reading(
        logits,
        entries=math.prod(rows.shape),
        itemsize=max(gathered, default=0),
        # Another gather would keep the array that this one's gradient is scattered into.
        is_gathered=bool(gathered)
        and all(n.name != "gather" for n in survivors.readers(logits.source)),
        shares_gradient=survivors.other_gradients(logits.source),
        is_summed=not all(r.gather or p.quantity in _FROM_THE_NORMALISER for r, p in own),
        targets=[part.targets for _, part in own if part.targets],
    )
