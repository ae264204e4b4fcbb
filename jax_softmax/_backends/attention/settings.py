"""What is known of an attention call at trace time.

Its operands all have the batch axes, which may be 1 in those after the first three:

    query [..., T, H, D]    key [..., S, K, D]    value [..., S, K, E]
    bias, where, dropout_mask [..., H, T, S]      scale, sink [..., T, H]
    query_offset, lengths [...]
"""

from typing import NamedTuple

LONGEST_SEQUENCE = 2**30 - 1  # So that the sum of two positions is an int32.
# What the CUDA kernels save for their backward pass. csrc/cuda/attention/problem.h says why.
RESIDUALS = ("max", "log_sum", "remainder")


class Forced(NamedTuple):
    """Tests overrule the plan with these."""

    portable: bool = False  # Runs the products that every GPU has, even on Hopper.
    pieces: int = 0  # Of the keys forward, and of a group's heads backward.


class Settings(NamedTuple):
    softcap: float  # 0 for none.
    # A query keeps the keys from `left` before its position to `right` after it. None is no limit.
    left: int | None
    right: int | None
    fill: float | None
    mask_is_added: bool = False  # Masked scores keep their gradient.
    forced: Forced = Forced()
