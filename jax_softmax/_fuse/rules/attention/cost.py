"""What attention costs as XLA runs it, and in our kernels. Only a GPU has those."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_softmax._fuse.match.indices import Band
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds

# XLA, in passes over the scores. It writes and reads them and the weights, and their gradients.
_XLA_PASSES, _XLA_DROPOUT_PASSES = ByMode(4.5, 17), ByMode(1, 3)
_XLA_PRODUCTS, _XLA_OTHER_LAUNCHES = ByMode(2, 6), ByMode(2, 5)
# Its passes over the keys and values when it can read them in place, and when it copies them.
_XLA_READ, _XLA_COPY = 1.2, 3

# Ours, in microseconds of one of an H200's multiprocessors.
_MULTIPROCESSORS, _BYTES_A_MICROSECOND = 132, 4.4e6
_TILE = 128  # A block takes this many queries of one head, and as many keys at a time.
_TILE_TIMES = {64: (1.15, 3.05), 128: (1.85, 5.6), 256: (3.7, 11.2)}  # Each way, by depth.
_BLOCK_TIME, _DECODING_LAUNCH = 3.6, 8.0
# What each option adds to a tile's time, as a share of it, forward and backward.
_BIAS, _SOFTCAP_OR_DROPOUT = (1, 2), (1, 0.7)
_FEW_QUERIES = 64  # Up to this many, a block takes those of all the heads in a group.


class Problem(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    depths: tuple[int, int]  # Of the keys and of the values.
    score_bytes: int  # Of one score as the code stores it.
    is_repeated: bool  # Whether the code repeats its keys for each head.
    is_copied: bool  # Whether we must copy them, to slice, pad or transpose them.
    has_softcap: bool
    has_dropout: bool
    band: Band | None
    mask_entries: Sequence[int]
    bias_bytes: int
    is_bias_stored: bool


def estimate(problem: Problem, speeds: Speeds) -> Estimate:
    depth = sum(problem.depths)
    rows = problem.batch * problem.heads * problem.queries
    of_queries = 2 * rows * depth
    of_keys = 2 * problem.batch * problem.key_heads * problem.keys * depth
    return Estimate(
        _stock(problem, rows, of_queries, of_keys, speeds),
        _ours(problem, rows, of_queries, of_keys, speeds),
    )


def _stock(problem: Problem, rows: int, of_queries: int, of_keys: int, speeds: Speeds) -> Cost:
    entries = rows * problem.keys
    of_keys *= problem.heads // problem.key_heads if problem.is_repeated else 1
    # A product takes one batch axis, so XLA transposes `[batch, keys, heads, depth]`.
    is_copied = problem.is_repeated or min(problem.batch, problem.key_heads) > 1
    operands = of_queries + of_keys * (_XLA_COPY if is_copied else _XLA_READ)
    passes = _XLA_PASSES + _XLA_DROPOUT_PASSES * problem.has_dropout
    moved = passes * (entries * (1 + problem.score_bytes / 2)) + ByMode(1, 3) * operands
    launching = _XLA_PRODUCTS * speeds.launch + _XLA_OTHER_LAUNCHES * speeds.xla_launch
    flops = ByMode(1, 3) * (2 * entries * sum(problem.depths))
    memory = ByMode(1, 2) * (entries * (2 + problem.score_bytes)) + both(of_keys * is_copied)
    return Cost(moved + launching, flops, memory)


def _ours(problem: Problem, rows: int, of_queries: int, of_keys: int, speeds: Speeds) -> Cost:
    forward, backward = (time * _BYTES_A_MICROSECOND for time in _kernel_times(problem))
    # Arithmetic and reading overlap.
    operands = of_queries + of_keys + problem.bias_bytes
    forward, backward = max(forward, operands), max(backward, 3 * operands + 2 * problem.bias_bytes)
    if problem.queries <= _FEW_QUERIES:
        forward += _DECODING_LAUNCH * _BYTES_A_MICROSECOND

    written = of_keys * problem.is_copied + problem.bias_bytes * (not problem.is_bias_stored)
    packing = sum(3 * entries + speeds.xla_launch for entries in problem.mask_entries)
    memory = both(written + sum(problem.mask_entries) * 9 / 8) + ByMode(0, 12 * rows)
    return Cost(ByMode(forward, forward + backward) + both(2 * written + packing), memory=memory)


def _kernel_times(problem: Problem) -> tuple[float, float]:
    """Forward and backward."""
    has_bias, others = bool(problem.bias_bytes), problem.has_softcap + problem.has_dropout
    depth = min(size for size in _TILE_TIMES if size >= max(problem.depths))
    forward_tile, backward_tile = (
        time * (1 + has_bias * bias + others * other)
        for time, bias, other in zip(_TILE_TIMES[depth], _BIAS, _SOFTCAP_OR_DROPOUT, strict=True)
    )

    heads = problem.batch * problem.heads
    tiles = heads * _tiles(problem)
    blocks, key_blocks = (heads * math.ceil(n / _TILE) for n in (problem.queries, problem.keys))
    backward = sum(
        (tiles * backward_tile / 2 + count * _BLOCK_TIME) / min(count, _MULTIPROCESSORS)
        for count in (blocks, key_blocks)
    )
    # With too few blocks, the forward pass also cuts the keys.
    if problem.queries > _FEW_QUERIES:
        starting = max(blocks, _MULTIPROCESSORS) * _BLOCK_TIME
        return (tiles * forward_tile + starting) / _MULTIPROCESSORS, backward
    group = problem.queries * problem.heads // problem.key_heads
    blocks = problem.batch * problem.key_heads * math.ceil(group / _FEW_QUERIES)
    work = blocks * math.ceil(problem.keys / _TILE) * forward_tile * _FEW_QUERIES / _TILE
    starting = max(blocks - _MULTIPROCESSORS, 0) * _BLOCK_TIME
    return (work + starting) / _MULTIPROCESSORS, backward


def _tiles(problem: Problem) -> int:
    """Those of one head that the band leaves. What a mask array leaves is not known."""
    far = problem.queries + problem.keys
    left, right = (far if r is None else r for r in (problem.band or (0, None, None))[1:])
    return sum(
        max(min(start + _TILE - 1 + right, problem.keys - 1) // _TILE + 1, 0)
        - min(max(start - left, 0), problem.keys) // _TILE
        for start in range(0, problem.queries, _TILE)
    )
