"""Which kernel a row gets, and in what tiles. Needs neither torch nor Triton."""

import enum
from typing import NamedTuple

# The Unified Buffer is 192 KB on a 910B or 910_93, and more on a 950. Huawei's compiler decides
# what a tile needs of it, double buffering included: these fit for every op and dtype.
_LARGEST_TILE = 8192
_LARGEST_MASKED_TILE = 4096

# The chip pads a narrower row to 32 bytes anyway, and its statistics would overflow the buffer.
_SMALLEST_BLOCK = 16


class Op(enum.IntEnum):
    SOFTMAX = 0
    LOG_SOFTMAX = 1
    SOFTMAX_GRAD = 2  # Its values are softmax's output.
    LOG_SOFTMAX_GRAD = 3  # Its values are the logits.


class Tile(NamedTuple):
    rows: int
    columns: int


def largest_block(masked: bool) -> int:
    return _LARGEST_MASKED_TILE if masked else _LARGEST_TILE


def fits_fused(width: int, masked: bool) -> bool:
    return width <= largest_block(masked)


def fused_tile(width: int, masked: bool) -> Tile:
    """As many whole rows as fit, each padded to a power of two."""
    if width < 1:
        raise ValueError(f"the fused kernel needs at least 1 column, not {width}")
    block = max(1 << (width - 1).bit_length(), _SMALLEST_BLOCK)
    if not fits_fused(width, masked):
        raise ValueError(
            f"{width} columns need a block of {block}, but the Unified Buffer limits the fused "
            f"kernel to {largest_block(masked)}{' with a mask' if masked else ''}"
        )
    return Tile(largest_block(masked) // block, block)


def chunked_tile(masked: bool) -> Tile:
    return Tile(1, largest_block(masked))
