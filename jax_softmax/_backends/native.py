"""Turns a row kernel's call into `jax_softmax_rows_v1` custom calls, for CUDA and the CPU.

Each step removes something that the handlers do not know, and passes the rest to the next.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_softmax._backends import choice, extension
from jax_softmax._backends.axes import MergedAxes, extents, without
from jax_softmax._backends.call import Call, Options
from jax_softmax._backends.custom_call import MovedAxis, custom_call
from jax_softmax._backends.mesh import Arrays, Placement, Types
from jax_softmax._backends.summary import merge_across_devices, merge_along

TARGET = "jax_softmax_rows_v1"

_POSITIONS = ("starts", "lengths", "labels")
_MAX_BROADCAST_SWITCHES = 6
_MAX_SCRATCH_WORDS = 16384
_FORCED_SCRATCH_WORDS = 64
# In bytes of all inputs. Along the last axis, no CUDA plan cuts a shorter row into parts.
SMALLEST_SPLIT_ROW = 16384
_SMALLEST_PIECE = 1024  # Its summary is then under 1% of its bytes.
# Even a narrow axis may be sharded over the devices of one host.
_DEVICES_A_HOST, _NARROWEST_SHARD = 8, 32

_Run = Callable[[Call, Arrays], Arrays]


def run(call: Call, operands: Arrays, placement: Placement) -> Arrays:
    on_device = functools.partial(_with_one_axis, placement=placement)
    first = call.op.inputs[0]
    names = tuple(name for axis in call.axes for name in placement.mesh_axes(first, axis))
    if not names:
        return on_device(call, operands)

    # The row continues on other devices of an Explicit mesh.
    def across_devices(call: Call, operands: Arrays) -> Arrays:
        results = on_device(call, operands)
        summary = {name: results[name] for name in call.fields}
        return results | merge_across_devices(call, summary, operands.get("rate"), names)

    width = extents(operands[first].shape, call.axes)[1]
    return _in_halves(
        across_devices, call, _within_piece(operands, jax.lax.axis_index(names), width)
    )


def may_gather(call: Call, operands: Arrays, placement: Placement) -> bool:
    """Whether the call takes whole rows, which an Auto mesh could have cut."""
    width = extents(operands[call.op.inputs[0]].shape, call.axes)[1]
    return _takes_whole_rows(call, operands) and can_be_cut(width, placement.auto_devices)


def can_be_cut(width: int, devices: int) -> bool:
    """XLA shards an axis evenly, so its number of shards divides both arguments."""
    return math.gcd(width, devices) > 1


def describe(call: Call, types: Types, platform: str) -> tuple[str, str]:
    first, *second = (types[name] for name in call.op.inputs)
    shape = extents(first.shape, call.axes)
    options = [name for name in Options._fields if name in types]
    if call.softcap:
        options.append("softcap")
    if types.keys() & call.op.row_operands:
        options.append("row_data")
    problem: dict[str, Any] = {"op": call.op.name, "phase": call.phase(types), "options": options}
    if call.outputs:
        problem["out_dtype"] = call.dtype_of(call.outputs[0]).name
    if second:
        problem["second_dtype"] = second[0].dtype.name
    if platform == "cpu":
        found = extension.native.describe_cpu(shape, first.dtype.name, **problem)
        return found["schedule"], f"{found['reason']} It uses {found['instruction_set']}."
    plan = extension.native.plan_cuda(
        shape,
        first.dtype.name,
        block_size=call.block_size,
        schedule=call.schedule,
        scratch_words=_scratch_words(call, [first, *second]),
        device=None if choice.has_devices("cuda") else {},
        **problem,
    )
    return plan["schedule"], plan["refusal"] or plan["reason"]


def scratch_words(row_bytes: Any) -> Any:
    """How much scratch a row gets on CUDA."""
    if not jax.export.is_symbolic_dim(row_bytes) and row_bytes < 4096:
        return 0
    return jax.core.min_dim(row_bytes // 512, _MAX_SCRATCH_WORDS)


def _in_halves(run: _Run, call: Call, operands: Arrays) -> Arrays:
    """For a `run` that merges summaries after its kernel, too late for that kernel's outputs."""
    if not call.waits_for_summary(operands):
        return run(call, operands)
    summary = run(call.summarising(), operands)
    taken = {name: summary[name] for name in call.op.finish_takes}
    results = summary | run(call.but(results=call.outputs), operands | taken)
    return {name: results[name] for name in call.results}


def _with_one_axis(call: Call, operands: Arrays, placement: Placement) -> Arrays:
    axes = MergedAxes(operands[call.op.inputs[0]].shape, sorted(call.axes))
    merged = {name: axes.merge(array) for name, array in operands.items()}
    results = _in_pieces(call.but(axes=(axes.axis,)), merged, placement)
    return {name: axes.restore(r, is_per_row=name in call.fields) for name, r in results.items()}


def _in_pieces(call: Call, operands: Arrays, placement: Placement) -> Arrays:
    """Lets XLA shard the reduced axis on an Auto mesh, by making a batch axis of a row's pieces.

    For a call that waits for its summary, that would cost a second read of the input even where
    XLA then leaves the axis in one piece.
    """
    (axis,) = call.axes
    shape = operands[call.op.inputs[0]].shape
    count = _piece_count(shape[axis], placement.auto_devices, call.avoids_gathers)
    if count == 1 or _takes_whole_rows(call, operands):
        return _call(call, operands, placement)
    width = shape[axis] // count
    numbers_shape = [count if at == axis else 1 for at in range(len(shape) + 1)]
    numbers = jax.lax.broadcasted_iota(jnp.int32, numbers_shape, axis)

    def cut(array: jax.Array) -> jax.Array:
        own = (1, 1) if array.shape[axis] == 1 else (count, width)
        return array.reshape(array.shape[:axis] + own + array.shape[axis + 1 :])

    def across_pieces(call: Call, operands: Arrays) -> Arrays:
        pieces = _within_piece(jax.tree.map(cut, operands), numbers, width)
        results = _call(call.but(axes=(axis + 1,)), pieces, placement)
        summary = {name: results[name] for name in call.fields}
        outputs = {name: results[name].reshape(shape) for name in call.outputs}
        return outputs | merge_along(call, summary, pieces.get("rate"), axis)

    return _in_halves(across_pieces, call, operands)


def _within_piece(operands: Arrays, number: jax.Array, width: int) -> Arrays:
    """Makes positions in the row count from the start of the piece with that `number`."""
    return operands | {n: operands[n] - number * width for n in _POSITIONS if n in operands}


def _takes_whole_rows(call: Call, operands: Arrays) -> bool:
    return call.waits_for_summary(operands) and not call.splits_rather_than_gathers


def _piece_count(width: Any, devices: int, avoids_gathers: bool) -> int:
    """As many as the axis could have shards, unless those would be too narrow to be likely."""
    if jax.export.is_symbolic_dim(width):
        return 1
    common = math.gcd(width, devices)
    most = width // _SMALLEST_PIECE
    if avoids_gathers:
        most = max(2 * width // _SMALLEST_PIECE, min(_DEVICES_A_HOST, width // _NARROWEST_SHARD))
    most = min(most, common)
    return max((count for count in range(1, most + 1) if common % count == 0), default=1)


def _call(call: Call, operands: Arrays, placement: Placement) -> Arrays:
    op, (axis,) = call.op, call.axes
    first, devices = operands[op.inputs[0]], placement.auto_devices
    arrays = {
        name: _expand_batch(operands[name], first.shape, axis, name in Options._fields, devices)
        for name in (*op.inputs, *Options._fields, "labels", *op.row_operands, *op.finish_takes)
        if name in operands
    }

    batch, width = without(first.shape, call.axes), first.shape[axis]
    types = {n: jax.ShapeDtypeStruct((*batch, width), call.dtype_of(n)) for n in call.outputs}
    types |= dict.fromkeys(call.fields, jax.ShapeDtypeStruct((*batch, 1), jnp.float32))
    # Scratch holds the summaries of a row's parts, and a call that only finishes has none.
    needs_scratch = placement.platform == "cuda" and (
        call.phase(operands) != "finish" or call.schedule
    )
    words = _scratch_words(call, [operands[name] for name in op.inputs]) if needs_scratch else 0
    if words != 0:
        types["scratch"] = jax.ShapeDtypeStruct((*batch, words), jnp.float32)

    reduced = MovedAxis(in_memory=axis, in_shape=len(batch), transposes=devices > 1)
    layout = reduced.layout(first.ndim)
    # Even a program for one device can be sharded, once exported. A reshape must not be, nor must
    # a broadcast operand with a single copy.
    can_shard = reduced.transposes or (
        axis == len(batch) and all(a.shape[:-1] == batch for a in arrays.values())
    )
    results = custom_call(
        TARGET,
        [reduced.to_handler(array) for array in arrays.values()],
        list(types.values()),
        batch_rank=len(batch) if can_shard else 0,
        operand_layouts=[layout] * len(arrays),
        result_layouts=[layout] * len(types),
        aliases=_aliases(call, arrays),
        op=op.name,
        phase=call.phase(operands),
        operands=f"{','.join(arrays)}->{','.join(types)}",
        axis=np.int64(axis),
        softcap=np.float32(call.softcap),
        block_size=np.int64(call.block_size),
        schedule=call.schedule,
    )
    named = dict(zip(types, results, strict=True))
    return {name: reduced.from_handler(named[name]) for name in call.results}


def _aliases(call: Call, arrays: Arrays) -> tuple[tuple[int, int], ...]:
    if not call.in_place:
        return ()
    return tuple(
        (list(arrays).index(given_up), call.outputs.index(output))
        for given_up, output in zip(call.overwrites, call.op.outputs, strict=False)
        if output in call.outputs and arrays[given_up].dtype == call.dtype_of(output)
    )


def _expand_batch(
    array: jax.Array, shape: tuple[int, ...], axis: int, may_broadcast: bool, devices: int
) -> jax.Array:
    """Expands the batch axes in full, or if the handlers can broadcast, to one copy a device.

    XLA cuts a broadcast axis as it cuts the input's, so each shard needs a copy of its own.
    """
    shape = (*shape[:axis], array.shape[axis], *shape[axis + 1 :])
    if may_broadcast:
        pairs = zip(array.shape, shape, strict=True)
        copies = [own if own == full else jax.core.min_dim(full, devices) for own, full in pairs]
        batch = zip(without(copies, [axis]), without(shape, [axis]), strict=True)
        is_broadcast = [own != full for own, full in batch if full != 1]
        switches = sum(a != b for a, b in itertools.pairwise(is_broadcast))
        if switches + 1 <= _MAX_BROADCAST_SWITCHES:  # Crossing the reduced axis may add one.
            return jnp.broadcast_to(array, copies)
    return jnp.broadcast_to(array, shape)


def _scratch_words(call: Call, inputs: list[Any]) -> Any:
    if call.schedule.endswith(("split", "two_pass")):
        return _FORCED_SCRATCH_WORDS
    shape, dtype = inputs[0].shape, inputs[0].dtype
    width = extents(shape, call.axes)[1]
    row_bytes = width * sum(array.dtype.itemsize for array in inputs)
    is_last_axis, is_known = call.axes[-1] == len(shape) - 1, not jax.export.is_symbolic_dim(width)
    if is_last_axis and is_known and row_bytes < SMALLEST_SPLIT_ROW:
        return 0
    # The narrowest dtype, since a gradient reads the result and has the dtype of the input.
    return scratch_words(
        width * min(d.itemsize for d in (dtype, *map(call.dtype_of, call.outputs)))
    )
