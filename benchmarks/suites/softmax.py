"""Plain softmax on every kind of shape, beside XLA, PyTorch and torch.compile."""

import dataclasses
import functools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jax_softmax
from benchmarks import pictures, tables, targets
from benchmarks.case import DIRECTIONS, DTYPES, Case, Draw, Shape, grid
from benchmarks.measure.timing import Call
from benchmarks.results import TITLES, Result, Run, mean, ratio
from benchmarks.suite import Suite
from benchmarks.suites import options
from benchmarks.targets import Verdict
from benchmarks.work import Noise, Work

MAIN_REGIMES = ("narrow", "mid", "wide", "vocab", "odd", "long", "axis", "small")
SWEEP_REGIMES = ("rows", "sweep")
_ELEMENTS = 2**27  # Of a case for which only the width is given.
_GROUPS = {
    "Widths up to 12289": ("narrow", "mid", "odd"),
    "Wide and vocabulary rows": ("wide", "vocab"),
    "Rows of 2^19 and more": ("long",),
    "Another axis": ("axis", "inner"),
    "Small arrays": ("small",),
    "A sweep of widths": ("sweep",),
}


def sweep_widths() -> list[int]:
    """The powers of two from 2 to 2**22, their neighbours, and seeded random widths: 100 in all."""
    widths = {2**power + step for power in range(1, 23) for step in (-1, 0, 1)} - {1, 2**22 + 1}
    generator = random.Random(0)
    while len(widths) < 100:
        widths.add(round(2 ** (1 + 21 * generator.random())))
    return sorted(widths)


def runs_on_ascend(case: Case) -> bool:
    """Its function for tensors is softmax over the last axis."""
    return case.regime in (*MAIN_REGIMES, *SWEEP_REGIMES) and case.axis == -1


def _of_width(*widths: int) -> list[Shape]:
    return [(_ELEMENTS // width, width) for width in widths]


def _growing_rows(*widths: int) -> list[Shape]:
    counts = [first * 10**power for power in range(6) for first in (1, 3)]
    return [(rows, width) for width in widths for rows in counts if rows * width <= 2 * _ELEMENTS]


def _cases() -> Iterator[Case]:
    yield from grid("narrow", _of_width(8, 64, 256))
    yield from grid("mid", _of_width(1024, 4096, 8192))
    yield from grid("wide", _of_width(32768, 65536, 131072, 262144))
    yield from grid("vocab", [(2048, 50257), (2048, 128256), (2048, 151936)])
    yield from grid("odd", _of_width(197, 601, 781))
    yield from grid("long", [(1, 2**26), (64, 2**21)])
    yield from grid("axis", [(8192, 8192), (256, 500001)], 0)
    yield from grid("axis", [(16, 21, 262144), (64, 1024, 1024)], 1)
    yield from grid("small", [(1, 128256), (8, 151936), (64, 262144), (1823, 781)])
    for op in "log_softmax", "logsumexp":
        for dtype in "bfloat16", "float16":
            yield Case("fused", op, (4096, 128256), dtype=dtype)

    # float16 has bfloat16's plans, so the many cases below leave it out.
    dtypes = ("bfloat16", "float32")
    small_inner = [(32768, 1024, 2), (1024, 21845, 3), (131072, 64, 8), (512, 4096, 24)]
    yield from grid("inner", small_inner, 1, dtypes=dtypes)
    yield from grid("sweep", _of_width(*sweep_widths()), dtypes=dtypes)
    yield from grid("rows", _growing_rows(781, 50257, 2**20), dtypes=["bfloat16"])
    eager_shapes = [(8, 128), (64, 1024), (1, 128256)]
    yield from grid("eager", eager_shapes, dtypes=dtypes, directions=["forward"])


def _drawn(draw: Draw) -> Iterator[Case]:
    widths = {"mid": (8, 12289), "wide": (12290, 262144), "long": (2**19, 2**21)}
    for kind in "mid", "wide", "axis", "mid", "axis", "mid", "wide", "long", "small", "axis":
        if kind in widths:
            shape, axis = draw.filled(draw.size(*widths[kind])), -1
        elif kind == "small":
            shape, axis = (draw.size(1, 64), draw.size(32768, 262144)), -1
        elif draw.random() < 0.3:
            shape, axis = draw.filled(draw.size(3, 8192))[::-1], 0
        else:
            width = draw.size(3, 8192)
            shape, axis = draw.filled(width, draw.size(2, 2**24 // width)), 1
        dtype, direction = draw.choice(DTYPES), draw.choice(DIRECTIONS)
        yield Case(f"drawn {kind}", "softmax", shape, axis, dtype, direction)


def _work(case: Case) -> Work:
    def operands(noise: Noise) -> tuple[jax.Array, ...]:
        x = noise.logits(case.shape, case.dtype)
        return (x, noise.normal(case.shape, case.dtype)) if case.backward else (x,)

    if case.op == "logsumexp":
        return options.with_options(case)
    ours, stock = (
        functools.partial(getattr(module, case.op), axis=case.axis)
        for module in (jax_softmax, jax.nn)
    )
    if case.op == "log_softmax":
        return Work(operands, ours, stock, "by_log_entry", 2 * case.elements)
    if case.regime == "eager":
        return Work(operands, ours, stock, "by_entry", jitted=False, clock="wall")
    on_tensors = ["ours", *["torch"] * (case.regime in (*MAIN_REGIMES, "inner"))]
    on_tensors += ["torch_compile"] * (case.regime in MAIN_REGIMES)
    return Work(
        operands,
        ours,
        stock,
        "by_norm" if case.backward else "by_entry",
        (2 + case.backward) * case.elements,
        torch_peers={name: functools.partial(_bind_torch, name, case) for name in on_tensors},
        times_stock=case.regime not in SWEEP_REGIMES,
    )


def _bind_torch(name: str, case: Case, x: Any, *cotangent: Any) -> Call:
    import torch

    from benchmarks.measure import torch_softmax

    if name == "ours":
        from jax_softmax.ascend import softmax

        if not case.backward:
            return functools.partial(softmax, x)
        y = softmax(x.requires_grad_())
        return lambda: torch.autograd.grad(y, x, cotangent, retain_graph=True)[0]
    make_function = torch_softmax.compiled if name == "torch_compile" else torch_softmax.eager
    first = torch.softmax(x, case.axis) if case.backward else x
    return functools.partial(make_function(case.backward, case.axis), first, *cotangent)


def _table(run: Run) -> str:
    peers = [peer for peer in TITLES if any(peer in result.peers for result in run.results)]
    base = "floor" if any(result.time("floor") for result in run.results) else "ours"
    rows = []
    for name, kinds in _GROUPS.items():
        if group := run.like(*kinds):
            passes = [[r for r in group if r.case.direction == way] for way in DIRECTIONS]
            means = [[mean(r.over(base, of=peer) for r in p) for p in passes] for peer in peers]
            rows.append([name, *("; ".join(map(tables.number, pair)) for pair in means)])
    unit = "the floor" if base == "floor" else "jax_softmax's"
    caption = f"Time over {unit}, forward; backward (geometric means):"
    groups = tables.table(caption, ["Shapes", *(TITLES[peer] for peer in peers)], rows)
    return tables.join([groups, tables.single_cases(run.of("fused", "eager"))])


def _picture(run: Run, path: Path) -> bool:
    """Of the regimes with one total size, or nearly, reduced over the last axis."""
    results = run.of("narrow", "mid", "wide", "vocab", "odd", "long", "sweep")
    shown = [result for result in results if result.case.width <= 2**22]
    return pictures.bandwidth(run.machine["device"], shown, path)


def _growth(name: str, results: list[Result], figure: str) -> Verdict:
    by_case = {result.case: result for result in results}

    def over_a_tenth(result: Result) -> float | None:
        rows, width = result.case.shape
        tenth = by_case.get(dataclasses.replace(result.case, shape=(rows // 10, width)))
        if tenth is None or rows % 10:
            return None
        return ratio(result.figure("ours", figure), tenth.figure("ours", figure))

    return targets.each(f"ten times the rows: growth of {name}", results, over_a_tenth, 10)


def _common_targets(run: Run) -> Iterator[Verdict]:
    yield targets.scratch_within(
        "scratch over 1% of the input plus 1 MB",
        run.of(*MAIN_REGIMES, "inner", *SWEEP_REGIMES),
        lambda case: 0.01 * case.elements * case.item_bytes + 1e6,
    )
    yield targets.over_peer("eager call", run.of("eager"), "xla", 1)


def _gpu_targets(run: Run) -> Iterator[Verdict]:
    yield targets.over_floor("widths up to 12289", run.like("narrow", "mid", "odd"), 1.05)
    yield targets.over_floor("wide and vocabulary rows", run.like("wide", "vocab"), 1.07)
    yield targets.over_floor("another axis", run.like("axis", "inner"), 1.25)
    long = [result for result in run.like("long") if result.case.width <= 2**21]
    yield targets.over_floor("rows of up to 2^21", long, 1.3)
    for direction, limit in ("forward", 1.5), ("backward", 1.65):
        longer = [r for r in run.like("long") if r not in long and r.case.direction == direction]
        yield targets.over_floor(f"longer rows, {direction}", longer, limit)
    few = [result for result in run.like("small") if result.case.width > result.case.shape[0]]
    yield targets.over_xla_speed("a few wide rows", few, 1.3)
    for peer in "xla", "torch", "torch_compile":
        yield targets.over_peer("softmax", run.like(*MAIN_REGIMES, "inner"), peer, 1.02)
    for op in "log_softmax", "logsumexp":
        yield targets.over_xla_speed(op, [r for r in run.of("fused") if r.case.op == op], 1.9)
    bounded = [result for result in run.of("sweep") if result.case.width <= 262144]
    yield targets.over_floor("sweep to width 262144", bounded, 1.10)
    yield _growth("time", run.of("rows"), "us")
    yield _growth("scratch", run.of("rows"), "scratch_bytes")
    yield from _common_targets(run)


def _cpu_targets(run: Run) -> Iterator[Verdict]:
    main = run.of(*MAIN_REGIMES)
    rivals = [peer for peer in ("xla", "torch") if any(peer in result.peers for result in main)]
    if rivals:
        best = " and ".join(TITLES[peer] for peer in rivals)
        best = f"the faster of {best}" if len(rivals) > 1 else f"{best}'s"
        yield targets.mean_speedup(f"main cases: speed over {best}", main, 1.5, *rivals)
    for peer in rivals:
        yield targets.over_peer("main cases", main, peer, 1)
    yield from _common_targets(run)


SUITE = Suite(
    ("eager", *MAIN_REGIMES, "fused", "inner", *SWEEP_REGIMES),
    _cases,
    _work,
    _table,
    {"cuda": _gpu_targets, "cpu": _cpu_targets},
    _drawn,
    draws=30,
    picture=_picture,
)
