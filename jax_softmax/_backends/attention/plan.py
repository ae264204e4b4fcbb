"""Decides whether the attention kernels can run a call, and into how many blocks to cut it.

Each choice changes only the speed, and the rounding.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_softmax._backends import choice, extension
from jax_softmax._backends.attention.settings import Settings
from jax_softmax._backends.mesh import Types

DEEPEST = 256
DEPTH_STEP = 8  # 16 bytes, which is what one access moves.
KERNEL_DTYPES = (jnp.dtype("bfloat16"), jnp.dtype("float16"))
# The gradient of a bias that is the same for all queries, or for all keys, keeps one term for each
# row or column of a tile. XLA adds those up.
BIAS_TILE = (128, 64)

_OLDEST_ARCHITECTURE = 80
_H100_MULTIPROCESSORS = 132
_FEW_QUERIES = 64  # The rows of a block in that schedule.
_TILE = 128
_SHORTEST_PIECE = 256  # In keys. Below it, a block's start costs more than its reads.
# For the choice of pieces, in microseconds on an H200.
_READ_A_BYTE = 1 / 4.4e6
_START_A_WAVE = 4
_MERGE = 3
# A wave of few blocks cannot use all the bandwidth, and in a ragged batch it waits for its longest.
_SHORTEST_WAVE = 0.75


class Sizes(NamedTuple):
    sequences: Any
    queries: Any
    keys: Any
    key_heads: Any
    group: Any  # The query heads that read one key head.
    depth: int

    @classmethod
    def of(cls, arrays: Any) -> "Sizes":
        *batch, queries, heads, depth = arrays["query"].shape
        *_, keys, key_heads, value_depth = arrays["value"].shape
        sequences = math.prod(batch)
        return cls(sequences, queries, keys, key_heads, heads // key_heads, max(depth, value_depth))

    @property
    def are_known(self) -> bool:
        return not any(map(jax.export.is_symbolic_dim, self))


class Forward(NamedTuple):
    schedule: str
    pieces: int  # Of the keys. The merge kernel joins their results.


def obstacle(types: Types, platform: str) -> str | None:
    """Why there is no attention kernel for these operands."""
    if platform != "cuda":
        return "Only CUDA has attention kernels."
    return obstacle_of_inputs(types["query"], types["value"]) or _obstacle_of_gpu()


def obstacle_of_inputs(query: Any, value: Any) -> str | None:
    if query.dtype not in KERNEL_DTYPES:
        return f"The attention kernels take bfloat16 and float16, and not {query.dtype}."
    for depth in (query.shape[-1], value.shape[-1]):
        if jax.export.is_symbolic_dim(depth) or depth % DEPTH_STEP or depth > DEEPEST:
            return (
                f"The attention kernels take depths that are multiples of {DEPTH_STEP} up to "
                f"{DEEPEST}, and not {depth}."
            )
    return None


def forward(settings: Settings, sizes: Sizes, devices: int, saves_residuals: bool) -> Forward:
    """`devices` may yet share the sequences and key heads."""
    if not sizes.are_known:
        return Forward("few_queries" if sizes.queries == 1 else "tiles", 1)
    has_few_queries = sizes.queries <= _FEW_QUERIES
    schedule = "few_queries" if has_few_queries else "tiles"
    if saves_residuals:  # The merge would give only a log-sum-exp.
        return Forward(schedule, 1)
    if has_few_queries:
        tiles = _ceil_div(sizes.queries * sizes.group, _FEW_QUERIES)
    else:
        tiles = _ceil_div(sizes.queries, _TILE) * sizes.group
    blocks = _ceil_div(sizes.sequences * sizes.key_heads, devices) * tiles
    visible = sizes.keys
    if settings.left is not None and settings.right is not None:
        visible = min(visible, settings.left + settings.right + sizes.queries)

    most = max(visible // _SHORTEST_PIECE, 1)
    pieces = (
        _pieces_of_cache(sizes, blocks, visible)
        if has_few_queries
        else _multiprocessors() // blocks
    )
    return Forward(schedule, settings.forced.pieces or min(max(pieces, 1), most))


def _pieces_of_cache(sizes: Sizes, blocks: int, keys: int) -> int:
    """A *wave* is as many blocks as run at once."""
    if sizes.sequences == 1 and 2 * blocks <= _multiprocessors():
        return _multiprocessors() // blocks  # Equal blocks, one on each, use all the bandwidth.
    resident = _multiprocessors() * (2 if sizes.depth <= 128 else 1)

    def time(pieces: int) -> float:
        whole, rest = divmod(blocks * pieces / resident, 1)
        of_wave = resident * keys / pieces * 4 * sizes.depth * _READ_A_BYTE
        reading = of_wave * (whole + (rest and max(rest, _SHORTEST_WAVE)))
        return reading + _START_A_WAVE * (whole + (rest > 0)) + _MERGE * (pieces > 1)

    return min(range(1, resident // blocks + 6), key=time)


def group_pieces(settings: Settings, sizes: Sizes, devices: int) -> int:
    """Into how many pieces the keys' gradient cuts a group's heads, when it has too few blocks."""
    if not sizes.are_known:
        return 1
    tile = _TILE if sizes.depth <= 128 else _TILE // 2
    blocks = _ceil_div(sizes.sequences * sizes.key_heads, devices) * _ceil_div(sizes.keys, tile)
    enough = _ceil_div(3 * _multiprocessors() // 2, blocks)
    # Each piece has float32 gradients. More would hold over three times the inputs' memory.
    pieces = settings.forced.pieces or min(enough, (sizes.group + 6) // 4)
    return _ceil_div(sizes.group, _ceil_div(sizes.group, pieces))


def bias_gradient_heads(bias: tuple[int, ...], heads: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes of the kernel's result. It keeps some broadcast ones to have more blocks."""
    *kept, queries, keys = bias
    if any(map(jax.export.is_symbolic_dim, (*bias, *heads))):
        return tuple(kept)
    tiles = _ceil_div(queries, BIAS_TILE[0]) * _ceil_div(keys, BIAS_TILE[1])
    for axis, full in enumerate(heads):
        blocks = tiles * math.prod(kept)
        if blocks < _multiprocessors() and blocks * full <= 16 * _multiprocessors():
            kept[axis] = full
    return tuple(kept)


def describe(settings: Settings, types: Types) -> tuple[str, str]:
    schedule, pieces = forward(settings, Sizes.of(types), devices=1, saves_residuals=False)
    if schedule == "tiles":
        reason = "A block takes a tile of one head's queries, and passes over the keys."
    else:
        reason = "A block takes the queries of a group of heads, and reads their keys once."
    if pieces == 1:
        return schedule, f"{reason} The keys are in 1 piece."
    return schedule, f"{reason} The keys are cut into {pieces} pieces, which the merge joins."


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _gpu() -> Any:
    return jax.local_devices(backend="cuda")[0] if choice.has_devices("cuda") else None


@functools.cache
def _multiprocessors() -> int:
    gpu = _gpu()
    return _H100_MULTIPROCESSORS if gpu is None else gpu.core_count


@functools.cache
def _obstacle_of_gpu() -> str | None:
    """With no GPU here, the program is for another machine."""
    if (gpu := _gpu()) is None:
        return None
    architecture = int(gpu.compute_capability.replace(".", ""))
    if extension.has_code_for(architecture, oldest=_OLDEST_ARCHITECTURE):
        return None
    return (
        f"The attention kernels need a GPU, and a build, of sm_{_OLDEST_ARCHITECTURE} or later. "
        f"This GPU is sm_{architecture}, and the build is for "
        f"{', '.join(extension.native.cuda_architectures)}."
    )
