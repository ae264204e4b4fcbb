"""`python -m jax_softmax`: says which backends work here, then checks and times the default one."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_softmax
from jax_softmax._backends import choice

_VOCABULARY = 50257
_ROWS = {"cuda": 2048, "ascend": 8}  # Ascend may be an interpreter.
_CHECKED_ROWS = 8
_TOLERANCE = 2e-5


def main() -> int:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    for backend in ("cuda", "cpu", "ascend", "xla"):
        reason = choice.unavailable_reason(backend)
        print(f"  {backend:<7} {'works' if reason is None else f'unavailable: {reason}'}")
    try:
        backend = jax_softmax.explain(np.zeros(1, np.float32)).backend
    except (RuntimeError, ValueError) as error:
        print(f"\n{error}", file=sys.stderr)
        return 1
    errors = _demonstrate((_ROWS.get(backend, 128), _VOCABULARY))
    if all(error <= _TOLERANCE for error in errors):
        return 0
    print(f"\nAn error is above the promised {_TOLERANCE}.", file=sys.stderr)
    return 1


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


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array))


def _median_seconds(run: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        run().block_until_ready()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])  # The first may compile.


if __name__ == "__main__":
    sys.exit(main())
