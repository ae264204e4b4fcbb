"""What attention costs as XLA runs it, and in our kernels. Only a GPU has those."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.match.indices import Band
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds

_MEGABYTE = 2**20

# XLA, in passes over the scores. It writes and reads them and the weights, and their gradients.
_XLA_PASSES = ByMode(4, 14)
_XLA_PRODUCTS, _XLA_OTHER_LAUNCHES = ByMode(2, 6), ByMode(2, 5)
# Its passes over the keys and values when it can read them in place, and when it copies them.
_XLA_READ, _XLA_COPY = 1.2, 3

# Ours, as times over that of plain products of the same size.
_SLOWDOWN = ByMode(1.8, 1.8 + 2.5 * 2.4)
_SLOWDOWN_WITH_BIAS = 1.4
_TILE = 128
_FEW_QUERIES = 64  # Up to this many, of all the heads in a group, share one pass over the keys.
_LAUNCH, _DECODING_LAUNCH = 18 * _MEGABYTE, 26 * _MEGABYTE


class Problem(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    depths: tuple[int, int]  # Of the keys and of the values.
    score_bytes: int  # Of one score as the code stores it.
    is_repeated: bool  # Whether the code repeats its keys for each head.
    is_copied: bool  # Whether we must copy them, to pad or to transpose them.
    band: Band | None
    mask_entries: Sequence[int]
    bias: Term | None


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
    moved = _XLA_PASSES * (entries * (1 + problem.score_bytes / 2)) + ByMode(1, 3) * operands
    launching = _XLA_PRODUCTS * speeds.launch + _XLA_OTHER_LAUNCHES * speeds.xla_launch
    flops = ByMode(1, 3) * (2 * entries * sum(problem.depths))
    memory = ByMode(1, 2) * (entries * (2 + problem.score_bytes)) + both(of_keys * is_copied)
    return Cost(moved + launching, flops, memory)


def _ours(problem: Problem, rows: int, of_queries: int, of_keys: int, speeds: Speeds) -> Cost:
    is_decoding = problem.queries <= _FEW_QUERIES
    depth = max(64, 2 ** math.ceil(math.log2(max(problem.depths))))
    tiles = problem.batch * problem.heads * _tiles(problem)
    flops = _SLOWDOWN * (
        4 * tiles * _TILE**2 * depth * (_SLOWDOWN_WITH_BIAS if problem.bias else 1)
    )
    if is_decoding:
        passes = math.ceil(problem.queries * problem.heads / problem.key_heads / _FEW_QUERIES)
        entries = problem.batch * problem.key_heads * passes * _FEW_QUERIES * problem.keys
        flops = ByMode(4 * entries * depth * _SLOWDOWN.forward, flops.training)

    # The arithmetic hides the reading of the operands, if it takes longer.
    reading = ByMode(1, 4) * (of_queries + of_keys)
    hidden = flops * (1 / speeds.flops_a_byte)
    moved = ByMode(*(max(reading[mode] - hidden[mode], 0) for mode in ("forward", "training")))
    launching = ByMode(_DECODING_LAUNCH if is_decoding else _LAUNCH, 4 * _LAUNCH)
    preparing = sum(2 * entries + _LAUNCH for entries in problem.mask_entries)
    preparing += 2 * of_keys * problem.is_copied
    memory = both(sum(problem.mask_entries) * 9 / 8 + of_keys * problem.is_copied)
    if bias := problem.bias:
        written = 0 if storage.is_free(bias) else bias.bytes
        moved += both(2 * written) + ByMode(1, 5) * bias.bytes
        memory += both(written)
    return Cost(moved + launching + both(preparing), flops, memory + ByMode(0, 12 * rows))


def _tiles(problem: Problem) -> int:
    """Those of one head that the band leaves. What a mask array leaves is not known."""
    far = problem.queries + problem.keys
    left, right = (far if r is None else r for r in (problem.band or (0, None, None))[1:])
    return sum(
        max(min(start + _TILE - 1 + right, problem.keys - 1) // _TILE + 1, 0)
        - min(max(start - left, 0), problem.keys) // _TILE
        for start in range(0, problem.queries, _TILE)
    )
