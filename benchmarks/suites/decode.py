"""`attention` in a decode step, on a cache that is not in L2, beside stock JAX and cuDNN.

A shape is batch, queries, the filled length and the capacity of the cache, heads, key heads and
depth. The filled part is given as lengths, and as a mask array.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from benchmarks import tables, targets
from benchmarks.case import Case, Draw
from benchmarks.results import Result, Run, ratio
from benchmarks.suite import Suite
from benchmarks.suites import attention
from benchmarks.suites.attention import Arrays
from benchmarks.targets import Verdict
from benchmarks.work import Function, Noise, Work

# The share of memory's peak rate that a kernel can sustain: 4.4 of an H200's 4.8 TB/s.
_SUSTAINED = 0.915
_SHAPES = [
    (1, 1, 8192, 8192, 32, 8, 128),
    (1, 1, 65536, 65536, 32, 8, 128),
    (8, 1, 8192, 32768, 32, 8, 128),
    (64, 1, 8192, 8192, 32, 8, 128),
    (64, 1, 2048, 8192, 32, 8, 128),
    (8, 1, 16384, 16384, 8, 1, 256),
]


def _drawn(draw: Draw) -> Iterator[Case]:
    rounds = (1, ()), (1, ("softcap",)), (1, ("sinks", "window 1024")), (4, ()), (1, ("ragged",))
    for queries, options in rounds:
        (heads, key_heads), depth = draw.choice(attention.HEADS), draw.choice(attention.DEPTHS)
        capacity = 128 * draw.size(16, 256)
        batch = max(1, draw.size(2**26, 2**28) // (capacity * key_heads * depth))
        shape = (
            batch,
            queries,
            draw.size(capacity // 4, capacity),
            capacity,
            heads,
            key_heads,
            depth,
        )
        yield Case("drawn decode", "decode", shape, options=options)


def _shrunk(case: Case, max_elements: int) -> Case:
    batch, queries, filled, capacity, heads, key_heads, depth = case.shape
    cache = dataclasses.replace(case, shape=(batch, capacity))
    batch, smaller = cache.with_fewer_rows(max(32, max_elements // (key_heads * depth))).shape
    sizes = batch, queries, filled * smaller // capacity, smaller
    return dataclasses.replace(case, shape=(*sizes, heads, key_heads, depth))


def _lengths(case: Case) -> list[int]:
    """A ragged batch has lengths from the filled one down to nearly none."""
    batch, queries, filled, *_ = case.shape
    shortfall = filled // batch if "ragged" in case.options else 0
    return [max(queries, filled - shortfall * row) for row in range(batch)]


def _operands(case: Case, noise: Noise) -> tuple[Arrays, Array, Array]:
    batch, queries, _, capacity, heads, key_heads, depth = case.shape
    inputs = {"query": noise.normal((batch, queries, heads, depth))}
    inputs |= {name: noise.normal((batch, capacity, key_heads, depth)) for name in ("key", "value")}
    if "sinks" in case.options:
        inputs["sink"] = noise.normal((heads,), jnp.float32)
    lengths = jnp.array(_lengths(case), jnp.int32)
    positions = lengths[:, None] - queries + jnp.arange(queries)
    distance = positions[:, None, :, None] - jnp.arange(capacity)
    return inputs, lengths, (distance >= 0) & (distance < (attention.window_of(case) or capacity))


def _work(case: Case) -> Work:
    _, queries, _, capacity, _, key_heads, depth = case.shape
    size = attention.window_of(case)

    def with_lengths(inputs: Arrays, lengths: Array, keep: Array) -> Array:
        if queries == 1 and not size:
            return attention.ours(case, inputs, lengths=lengths)
        flags = {"causal": True, "window": size and (size - 1, 0)}
        return attention.ours(
            case, inputs, lengths=lengths, query_offset=lengths - queries, **flags
        )

    peers: dict[str, Function] = {
        "ours_array": lambda inputs, lengths, keep: attention.ours(case, inputs, where=keep)
    }
    if attention.cudnn_can_run(case) and queries == 1:  # Its causal mask has no offset.
        peers["cudnn"] = lambda inputs, n, keep: attention.cudnn(inputs, key_value_seq_lengths=n)
    elif attention.cudnn_can_run(case):
        peers["cudnn_array"] = lambda inputs, lengths, keep: attention.cudnn(inputs, mask=keep)
    keys_read = sum(min(length, size or capacity) for length in _lengths(case))
    return Work(
        functools.partial(_operands, case),
        with_lengths,
        lambda inputs, lengths, keep: attention.stock(case, inputs, keep),
        "like_stock",
        2 * keys_read * key_heads * depth,
        peers,
        tolerance=0.03,
        cold=True,
    )


def _floor(run: Run, result: Result) -> float | None:
    """The microseconds to read the keys and values that are kept."""
    peak = run.machine.get("peak_bytes_per_second")
    return ratio(1e6 * result.moved_bytes / _SUSTAINED, peak)


def _table(run: Run) -> str:
    rows = [
        ["{}, {}, {} / {}, {} / {}, {}".format(*r.case.shape)]
        + [tables.number(_floor(run, r), 1), tables.time(r, "xla")]
        + [attention.both_ways(r, peer) for peer in ("cudnn", "ours")]
        for r in run.of("decode")
    ]
    sizes = "Batch, queries, filled / capacity, heads / key heads, depth"
    caption = "Microseconds with lengths; with a mask array:"
    listed = tables.table(caption, [sizes, "Floor", "Stock", "cuDNN", "attention"], rows)
    drawn = tables.drawn(
        run.results,
        "the time with lengths over the floor",
        lambda result: ratio(result.time("ours"), _floor(run, result)),
    )
    return tables.join([listed, drawn])


def _targets(run: Run) -> Iterator[Verdict]:
    def over_target(result: Result) -> float | None:
        floor = _floor(run, result)
        return floor and ratio(attention.slower_way(result), 1.1 * floor + 7)

    yield targets.each("decode: time over 1.1 of the floor plus 7 us", run.results, over_target, 1)


SUITE = Suite(
    ("decode",),
    lambda: [Case("decode", "decode", shape) for shape in _SHAPES],
    _work,
    _table,
    {"cuda": _targets},
    _drawn,
    draws=5,
    shrunk=_shrunk,
)
