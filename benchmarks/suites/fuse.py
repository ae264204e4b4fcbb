"""Pipelines that are mostly softmax, in stock JAX, with and without `fuse`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import Case
from benchmarks.fuse_pipelines import PIPELINES
from benchmarks.results import Run
from benchmarks.suite import Suite
from benchmarks.work import Function, Work

_TITLES = {
    name: pipeline.title + ("" if pipeline.gradient else " (no gradient)")
    for name, pipeline in PIPELINES.items()
}


def kernels_taken(function: Function, gradient: bool, *operands: Any) -> str:
    modes = ("always", "training" if gradient else "forward")
    findings = jax_softmax.fuse(function).explain(*operands)
    return ", ".join(dict.fromkeys(f.kernel for f in findings if f.kernel and f.when in modes))


def _cases() -> Iterator[Case]:
    for name, pipeline in PIPELINES.items():
        direction = "both" if pipeline.gradient else "forward"
        yield Case("fuse", name, tuple(pipeline.sizes.values()), direction=direction)


def _work(case: Case) -> Work:
    pipeline = PIPELINES[case.op]
    return Work(
        functools.partial(pipeline.operands, sizes=case.shape),
        pipeline.step(jax_softmax.fuse),
        pipeline.step(lambda function: function),
        "like_stock",
        note=functools.partial(kernels_taken, pipeline.function, pipeline.gradient),
        tolerance=0.03,
    )


def _table(run: Run) -> str:
    taken = [result for result in run.results if result.figure("ours", "note") != ""]
    left = "; ".join(_TITLES[result.case.op] for result in run.results if result not in taken)
    speed = tables.spread((result.speedup("xla") for result in run.results), min)
    lines = [f"It leaves these to XLA: {left}." * bool(left), f"The speed of all is {speed}."]
    return tables.join(
        [tables.beside_stock("fuse", taken, _TITLES), "\n".join(filter(None, lines))]
    )


SUITE = Suite(
    ("fuse",),
    _cases,
    _work,
    _table,
    {"cuda": lambda run: [targets.over_xla_speed("pipelines under fuse", run.results, 0.98)]},
    shrunk=Case.halved,
)
