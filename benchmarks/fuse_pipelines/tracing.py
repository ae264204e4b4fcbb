"""What `fuse` adds to tracing and lowering: `python -m benchmarks.fuse_pipelines.tracing`."""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import jax_softmax
from benchmarks.fuse_pipelines.pipeline import Function
from examples import gpt2_model as gpt2

_TOKENS = jax.ShapeDtypeStruct((8, 1025), jnp.int32)


def stock_gpt2(layers: int) -> tuple[Function, dict[str, jax.ShapeDtypeStruct]]:
    """Its loss as a function of the parameters and the tokens, and those parameters."""
    config = gpt2.Config(layers=layers, dtype=jnp.bfloat16)
    shapes = gpt2.parameter_shapes(config)
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    return functools.partial(gpt2.loss, config=config, ops=gpt2.STOCK), params


def _seconds(step: Function, params: object) -> float:
    """Of CPU time, from empty caches. `fuse` plans as for a GPU, so that none is needed."""
    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    jax.jit(step).lower(params, _TOKENS)
    return time.process_time() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[6, 24, 96])
    parser.add_argument("--forward", action="store_true", help="take no gradient")
    parser.add_argument("--runs", type=int, default=8, help="to average; the two sides take turns")
    options = parser.parse_args(arguments)
    loss, params = stock_gpt2(1)
    _seconds(jax.grad(jax_softmax.fuse(loss)), params)  # Imports and the backend start here.
    print("Layers  Stock, s  fuse, s  Added")
    for layers in options.layers:
        loss, params = stock_gpt2(layers)
        steps: list[Function] = [loss, jax_softmax.fuse(loss, platform="gpu")]
        steps = steps if options.forward else list(map(jax.value_and_grad, steps))
        runs = [[_seconds(step, params) for step in steps] for _ in range(options.runs)]
        stock, fused = map(statistics.mean, zip(*runs, strict=True))
        print(f"{layers:6} {stock:9.2f} {fused:8.2f} {fused / stock - 1:6.0%}", flush=True)


if __name__ == "__main__":
    main()
