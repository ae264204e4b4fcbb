"""splitk_reduce of partitions x batch x heads x depth."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import Case, Draw
from benchmarks.suite import Suite
from benchmarks.work import Noise, Work


def _cases() -> Iterator[Case]:
    for dtype in "bfloat16", "float16":
        for shape in (8, 1, 32, 128), (64, 1, 32, 128), (128, 4, 64, 128), (16, 64, 32, 128):
            yield Case("merge_decode", "merge", shape, 0, dtype)
        for shape in (2, 8192, 32, 128), (8, 256, 128, 512), (3, 8192, 32, 80), (5, 4096, 32, 96):
            yield Case("merge_large", "merge", shape, 0, dtype)


def _drawn(draw: Draw) -> Iterator[Case]:
    partitions, depth = draw.size(2, 16), draw.choice((64, 80, 96, 128, 192, 256))
    rows, *_ = draw.filled(partitions, 32, depth)
    yield Case("drawn merge_large", "merge", (partitions, rows, 32, depth), 0)


def _work(case: Case) -> Work:
    def operands(noise: Noise) -> tuple[Array, ...]:
        partials = noise.normal(case.shape, case.dtype)
        exp_sum = 1 + jnp.exp(noise.normal(case.shape[:-1], jnp.float32))
        return partials, exp_sum, noise.normal(case.shape[:-1], jnp.float32)

    def stock(partials: Array, exp_sum: Array, qk_max: Array) -> Array:
        weights = (exp_sum * jnp.exp(qk_max - qk_max.max(0)))[..., None]
        return ((weights * partials).sum(0) / weights.sum(0)).astype(partials.dtype)

    moved = case.elements + math.prod(case.shape[1:])
    return Work(operands, jax_softmax.splitk_reduce, stock, "by_norm", moved)


SUITE = Suite(
    ("merge_decode", "merge_large"),
    _cases,
    _work,
    lambda run: tables.means({"Small": run.of("merge_decode"), "Large": run.like("merge_large")}),
    {"cuda": lambda run: [targets.over_peer("attention merge", run.results, "xla", 1)]},
    _drawn,
    draws=3,
)
