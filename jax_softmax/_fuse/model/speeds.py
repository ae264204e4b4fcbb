"""How fast the kernels and XLA are on each platform. The estimates know nothing else about it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

_MEGABYTE = 2**20


class Slowdown(NamedTuple):
    forward: float
    backward: float


@dataclasses.dataclass(frozen=True)
class Speeds:
    """Unless it says otherwise, each is a time over that of a copy of the same bytes."""

    flops_a_byte: float  # What 16-bit products compute while a copy moves one byte.
    # By the function and its options. "masked" serves an unlisted "scaled", and "general" all else.
    kernels: Mapping[str, Mapping[str, Slowdown]]
    unaligned_pair: float  # A further factor, for two inputs whose rows do not fill whole packs.
    scale_gradient: float  # The backward pass, at least, if it also sums the scale's gradient.
    # The least for each of these, however fast the kernel is otherwise.
    other_axis: float
    other_axis_stored: float
    other_axis_with_options: float
    other_axis_with_bias: float
    wide_with_bias_or_cap: float
    short_with_options: float
    shortest_packed_row: int  # Below this width, a row is short.
    launch: float  # In bytes.
    row: float  # In bytes, for the work on one row's statistics, each way.

    # XLA.
    widest_held_row: int  # Up to this width, it normalises the last axis in one pass.
    held_forward: float
    held_training: float
    held_masked_training: float  # Or with a bias or a softcap.
    reducing_pass: float  # One of its passes over rows that it does not hold.
    float32_pass: float  # The same with half as many entries to a byte.
    other_axis_pass: float
    # Along another axis, a block takes 32 whole rows of up to this width. Longer ones are shared
    # among blocks. So few rows of nearly this width leave the GPU idle.
    widest_unshared_row: int
    idle_pass: float
    costly_pass: float  # The same with a softcap, or with logarithms of each entry.
    xla_launch: float  # In bytes.
    spare_bytes_an_entry: int  # Temporaries that it takes even for a plain softmax.

    # Samplers, all in bytes: for each entry, and for a call's launches.
    sort_entry: float
    top_k_entry: float
    widest_quick_top_k: Mapping[int, float]  # By itemsize. Up to this k, XLA does not sort.
    quick_top_k_entry: float
    sort_launches: float
    filter_entry: float  # One `filter_logits`, and XLA's passes that turn it into a threshold.
    filter_launches: float


SPEEDS = {
    # An H100 or H200, where a microsecond moves 3 or 4 MB.
    "gpu": Speeds(
        flops_a_byte=170,
        kernels={
            "softmax": {
                "plain": Slowdown(1.05, 1.0),
                "scaled": Slowdown(1.05, 1.0),
                "masked": Slowdown(1.25, 1.2),
                "biased": Slowdown(1.25, 1.0),
                "capped": Slowdown(1.5, 1.65),
                "general": Slowdown(3, 3),
            },
            "log_softmax": {
                "plain": Slowdown(1.05, 1.05),
                "masked": Slowdown(1.1, 1.35),
                "capped": Slowdown(1.2, 2),
                "general": Slowdown(3, 3),
            },
            "logsumexp": {
                "plain": Slowdown(1.1, 1.1),
                "masked": Slowdown(1.25, 1.4),
                "biased": Slowdown(1.6, 2.3),
                "general": Slowdown(2.3, 2.3),
            },
            "cross_entropy": {
                "plain": Slowdown(1.1, 1.1),
                "masked": Slowdown(1.25, 1.4),
                "capped": Slowdown(1.9, 1.3),
                "general": Slowdown(3, 2.3),
            },
            "distribution": {
                "plain": Slowdown(1.3, 1.25),
                "capped": Slowdown(2.6, 2.1),
                "general": Slowdown(3, 2.5),
            },
        },
        unaligned_pair=1.2,
        scale_gradient=2.3,
        other_axis=1.7,
        other_axis_stored=2.1,
        other_axis_with_options=2.1,
        other_axis_with_bias=2.6,
        wide_with_bias_or_cap=1.6,
        short_with_options=3.5,
        shortest_packed_row=128,
        launch=12 * _MEGABYTE,
        row=32,
        widest_held_row=16384,
        held_forward=1.0,
        held_training=1.35,
        held_masked_training=1.7,
        reducing_pass=1.25,
        float32_pass=1.1,
        other_axis_pass=1.3,
        widest_unshared_row=4096,
        idle_pass=3.5,
        costly_pass=2.0,
        xla_launch=8 * _MEGABYTE,
        spare_bytes_an_entry=0,
        sort_entry=280,
        top_k_entry=130,
        widest_quick_top_k={2: 16, 4: 16},
        quick_top_k_entry=8,
        sort_launches=160 * _MEGABYTE,
        filter_entry=50,
        filter_launches=60 * _MEGABYTE,
    ),
    # Here arithmetic sets the pace, and XLA stores the exponentials.
    "cpu": Speeds(
        flops_a_byte=10,
        kernels={
            function: {"plain": Slowdown(1, 1), "general": Slowdown(1.2, 1.2)}
            for function in ("softmax", "log_softmax", "logsumexp", "cross_entropy", "distribution")
        },
        unaligned_pair=1.0,
        scale_gradient=1.2,
        other_axis=1.2,
        other_axis_stored=1.2,
        other_axis_with_options=1.2,
        other_axis_with_bias=1.2,
        wide_with_bias_or_cap=1.2,
        short_with_options=1.2,
        shortest_packed_row=0,
        launch=0,
        row=64,
        widest_held_row=0,
        held_forward=1.5,
        held_training=1.5,
        held_masked_training=1.5,
        reducing_pass=1.6,
        float32_pass=1.6,
        other_axis_pass=1.6,
        widest_unshared_row=0,
        idle_pass=1.6,
        costly_pass=2.0,
        xla_launch=0,
        spare_bytes_an_entry=4,
        sort_entry=3000,
        top_k_entry=2000,
        widest_quick_top_k={2: 0, 4: math.inf},
        quick_top_k_entry=20,
        sort_launches=0,
        filter_entry=100,
        filter_launches=0,
    ),
}
