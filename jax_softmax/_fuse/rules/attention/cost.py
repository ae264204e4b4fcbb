"""What attention costs as XLA runs it, and in our kernels. Only a GPU has those."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_softmax._fuse.match.indices import Band
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds

# XLA, in passes over the scores. It writes and reads them and the weights, and their gradients.
_XLA_PASSES, _XLA_DROPOUT_PASSES = ByMode(4.5, 17), ByMode(1, 3)
# Those passes take this much longer if a row of scores is no multiple of 16 bytes.
_XLA_UNALIGNED, _ALIGNED_KEYS = 1.6, 8
_XLA_LAUNCHES, _XLA_COPY_LAUNCHES, _XLA_CUT_LAUNCHES = ByMode(3, 9), ByMode(2, 4), both(2)
# Its passes over an operand when it can read that in place, and when it copies it.
_XLA_READ, _XLA_COPY = 1.2, 3

# Ours, in microseconds of one of an H200's multiprocessors.
_MULTIPROCESSORS, _BYTES_A_MICROSECOND = 132, 4.4e6
_LAUNCH_TIMES = ByMode(2, 6)
_MERGE_TIME, _SHORTEST_CUT_CACHE = 6, 512
# What each option adds to a tile's time, as a share of it, forward and backward.
_BIAS, _SOFTCAP_OR_DROPOUT = (1, 2), (1, 0.7)
# Up to this many queries, a block takes those of all the heads in a group, and starts sooner.
_FEW_QUERIES, _FEW_QUERIES_START = 64, 2.2


class _Tile(NamedTuple):
    side: int  # A block takes this many queries of one head, and as many keys at a time.
    forward: float
    backward: float
    start: float  # The time that a block takes beside its tiles.


# By depth.
_TILES = {
    64: _Tile(64, 0.29, 0.76, 2.2),
    128: _Tile(128, 1.85, 5.6, 3.6),
    256: _Tile(128, 3.7, 11.2, 3.6),
}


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

    @property
    def is_cut(self) -> bool:
        """For few queries, both sides cut a long cache into pieces, and then join their results."""
        return self.queries <= _FEW_QUERIES and self.keys >= _SHORTEST_CUT_CACHE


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
    operands = (of_queries + of_keys) * (_XLA_COPY if is_copied else _XLA_READ)
    passes = _XLA_PASSES + _XLA_DROPOUT_PASSES * problem.has_dropout
    passes *= _XLA_UNALIGNED if problem.keys % _ALIGNED_KEYS else 1
    moved = passes * (entries * (1 + problem.score_bytes / 2)) + ByMode(1, 3) * operands
    launches = _XLA_LAUNCHES + _XLA_COPY_LAUNCHES * is_copied + _XLA_CUT_LAUNCHES * problem.is_cut
    flops = ByMode(1, 3) * (2 * entries * sum(problem.depths))
    memory = ByMode(1, 2) * (entries * (2 + problem.score_bytes)) + both(of_keys * is_copied)
    return Cost(moved + launches * speeds.xla_launch, flops, memory)


def _ours(problem: Problem, rows: int, of_queries: int, of_keys: int, speeds: Speeds) -> Cost:
    forward, backward = (time * _BYTES_A_MICROSECOND for time in _kernel_times(problem))
    # Arithmetic and reading overlap.
    operands = of_queries + of_keys + problem.bias_bytes
    forward, backward = max(forward, operands), max(backward, 3 * operands + 2 * problem.bias_bytes)
    launching = (_LAUNCH_TIMES + ByMode(_MERGE_TIME * problem.is_cut, 0)) * _BYTES_A_MICROSECOND

    written = of_keys * problem.is_copied + problem.bias_bytes * (not problem.is_bias_stored)
    packing = sum(3 * entries + speeds.xla_launch for entries in problem.mask_entries)
    memory = both(written + sum(problem.mask_entries) * 9 / 8) + ByMode(0, 12 * rows)
    moved = ByMode(forward, forward + backward) + both(2 * written + packing)
    return Cost(moved + launching, memory=memory)


def _kernel_times(problem: Problem) -> tuple[float, float]:
    """Forward and backward."""
    has_bias, others = bool(problem.bias_bytes), problem.has_softcap + problem.has_dropout
    tile = _TILES[min(depth for depth in _TILES if depth >= max(problem.depths))]
    forward_tile, backward_tile = (
        time * (1 + has_bias * bias + others * other)
        for time, bias, other in zip(tile[1:3], _BIAS, _SOFTCAP_OR_DROPOUT, strict=True)
    )

    heads = problem.batch * problem.heads
    tiles = heads * _kept_tiles(problem, tile.side)
    down, across = (math.ceil(n / tile.side) for n in (problem.queries, problem.keys))
    # One kernel has a block for each tile of queries, and another one for each tile of keys.
    backward = sum(
        (tiles * backward_tile / 2 + blocks * tile.start) / min(blocks, _MULTIPROCESSORS)
        for blocks in (heads * down, heads * across)
    )
    # With too few blocks, the forward pass also cuts the keys, and so uses the whole GPU.
    if problem.queries > _FEW_QUERIES:
        starting = max(heads * down, _MULTIPROCESSORS) * tile.start
        return (tiles * forward_tile + starting) / _MULTIPROCESSORS, backward
    group = problem.queries * problem.heads // problem.key_heads
    blocks = problem.batch * problem.key_heads * math.ceil(group / _FEW_QUERIES)
    work = blocks * across * forward_tile * _FEW_QUERIES / tile.side
    starting = max(blocks, _MULTIPROCESSORS) * _FEW_QUERIES_START
    return (work + starting) / _MULTIPROCESSORS, backward


def _kept_tiles(problem: Problem, side: int) -> int:
    """Those of one head that the band leaves. What a mask array leaves is not known."""
    far = problem.queries + problem.keys
    left, right = (far if r is None else r for r in (problem.band or (0, None, None))[1:])
    return sum(
        max(min(start + side - 1 + right, problem.keys - 1) // side + 1, 0)
        - min(max(start - left, 0), problem.keys) // side
        for start in range(0, problem.queries, side)
    )
