"""What `fuse` adds to tracing and lowering the GPT-2 example's stock loss, by its layers."""

import functools

import jax
import jax.numpy as jnp

import jax_softmax
from benchmarks import tables
from benchmarks.case import Case, grid
from benchmarks.results import Run
from benchmarks.suite import Suite
from benchmarks.work import Function, Work
from examples import gpt2_model as gpt2


def _work(case: Case) -> Work:
    config = gpt2.Config(layers=case.shape[0], dtype=case.dtype)
    shapes = gpt2.parameter_shapes(config)
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    loss = functools.partial(gpt2.loss, config=config, ops=gpt2.STOCK)

    def lower(wrap: Function) -> None:
        jax.clear_caches()
        step = jax.value_and_grad(wrap(loss)) if case.direction == "both" else wrap(loss)
        jax.jit(step).lower(params, jax.ShapeDtypeStruct((8, 1025), jnp.int32))

    fused = functools.partial(lower, lambda loss: jax_softmax.fuse(loss, platform="gpu"))
    stock = functools.partial(lower, lambda loss: loss)
    return Work(lambda noise: (), fused, stock, None, jitted=False, clock="cpu")


def _table(run: Run) -> str:
    rows = [
        [*r.case.shape, "yes" if r.case.direction == "both" else "no"]
        + [tables.time(r, peer, 1e6) for peer in ("xla", "ours")]
        for r in run.results
    ]
    return tables.table("In seconds of CPU time:", ["Layers", "Gradient", "Stock", "fuse"], rows)


SUITE = Suite(
    ("tracing",),
    lambda: grid(
        "tracing", [(6,), (24,)], op="gpt2", dtypes=["bfloat16"], directions=["both", "forward"]
    ),
    _work,
    _table,
)
