"""`python -m jax_softmax`: which backends work here, and a softmax and a model beside stock JAX."""

import functools
import statistics
import sys
import textwrap
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import jax_softmax
from jax_softmax._backends import choice

_VOCABULARY = 50257
_ROWS = {"cuda": 2048, "ascend": 8}  # Ascend may be an interpreter.
# The model's batch, length, heads, classes and dtype.
_MODELS = {"cuda": (4, 2048, 8, 32768, "bfloat16"), "cpu": (2, 256, 2, 8192, "float32")}
_DEPTH = 64
_CHECKED_ROWS = 8
_TOLERANCE = 2e-5


def main() -> int:
    device = jax.devices()[0].device_kind
    print(f"jax_softmax {jax_softmax.__version__}, JAX {jax.__version__} on {device}\n")
    for backend in ("cuda", "cpu", "ascend", "xla"):
        reason = choice.unavailable_reason(backend)
        print(f"  {backend:<7} {'works' if reason is None else f'unavailable: {reason}'}")
    try:
        backend = jax_softmax.explain(np.zeros(1, np.float32)).backend
    except (RuntimeError, ValueError) as error:
        print(f"\n{error}", file=sys.stderr)
        return 1
    errors = _demonstrate((_ROWS.get(backend, 128), _VOCABULARY))
    if not all(error <= _TOLERANCE for error in errors):
        print(f"\nAn error is above the promised {_TOLERANCE}.", file=sys.stderr)
        return 1
    if backend in _MODELS:
        _demonstrate_fuse(*_MODELS[backend])
    return 0


def _demonstrate(shape: tuple[int, int]) -> list[float]:
    x, cotangent = jax.device_put(list(np.random.default_rng(0).standard_normal((2, *shape), "f")))
    print(f"\nsoftmax of float32 {shape}: {jax_softmax.explain(x)}\n")
    print(f"  {'':<18} {'error':>8} {'jax_softmax':>13} {'jax.nn':>13}")

    def forward(softmax: Callable[..., Any]) -> Callable[[], Any]:
        compiled = jax.jit(softmax)
        return lambda: compiled(x)

    def backward(softmax: Callable[..., Any]) -> Callable[[], Any]:
        compiled = jax.jit(lambda x, cotangent: jax.vjp(softmax, x)[1](cotangent)[0])
        return lambda: compiled(x, cotangent)

    logits, weights = (np.asarray(a[:_CHECKED_ROWS], np.float64) for a in (x, cotangent))
    y = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    gradient = y * (weights - (y * weights).sum(-1, keepdims=True))
    steps = {
        "forward": (forward, lambda got: np.abs(got / y - 1).max()),
        "with the gradient": (backward, lambda got: _norm(got - gradient) / _norm(gradient)),
    }
    errors = []
    for label, (prepare, error_of) in steps.items():
        ours, theirs = prepare(jax_softmax.softmax), prepare(jax.nn.softmax)
        errors.append(error_of(np.asarray(ours()[:_CHECKED_ROWS], np.float64)))
        times = " ".join(f"{_median_seconds(run) * 1e3:>10.3f} ms" for run in (ours, theirs))
        print(f"  {label:<18} {errors[-1]:>8.1e} {times}")
    print("\nErrors are relative, against float64. Times are wall-clock medians under jit.")
    return errors


def _model_loss(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """One layer of attention under a tied head, in stock JAX."""
    x = weights["embedding"][tokens]
    heads = (x @ weights["attention"]).reshape(*tokens.shape, 3, -1, _DEPTH)
    x += jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True).reshape(x.shape)
    log_probs = jax.nn.log_softmax((x @ weights["embedding"].T).astype(jnp.float32))
    return -jnp.take_along_axis(log_probs, jnp.roll(tokens, -1, 1)[..., None], -1).mean()


def _demonstrate_fuse(batch: int, length: int, heads: int, classes: int, dtype: str) -> None:
    random, width = np.random.default_rng(0), heads * _DEPTH
    shapes = {"embedding": (classes, width), "attention": (width, 3 * width)}
    weights = {
        name: random.normal(0, width**-0.5, shape).astype(dtype) for name, shape in shapes.items()
    }
    operands = jax.device_put((weights, random.integers(classes, size=(batch, length), dtype="i")))
    fused = jax_softmax.fuse(_model_loss)
    print(f"\nA small {dtype} language model in stock JAX, on {batch} x {length} tokens:\n")
    print(textwrap.indent(str(fused.explain(*operands)), "  "))
    print(f"\n  {'loss and gradient':<18} {'loss':>8} {'time':>13} {'temporaries':>13}")
    losses: dict[str, Callable[..., Any]] = {"as written": _model_loss, "with fuse": fused}
    for label, loss in losses.items():
        step = jax.jit(jax.value_and_grad(loss)).lower(*operands).compile()
        run, memory = functools.partial(step, *operands), cast(Any, step.memory_analysis())
        cost = f"{_median_seconds(run) * 1e3:>10.3f} ms {memory.temp_size_in_bytes / 1e6:>10.0f} MB"
        print(f"  {label:<18} {float(run()[0]):>8.4f} {cost}")


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array))


def _median_seconds(run: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])  # The first may compile.


if __name__ == "__main__":
    sys.exit(main())
