"""Compiles XLA programs ahead of the timing, on all cores."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import jax

Options = dict[str, Any]

# For programs that are not timed.
UNTUNED: Options = {"xla_gpu_autotune_level": 0}


class Program(NamedTuple):
    outputs: Any  # Their shapes and dtypes, known before the compilation ends.
    compilation: Future[jax.stages.Compiled]

    def __call__(self, *operands: Any) -> Any:
        return self.compilation.result()(*operands)


class Compiler:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self.compilations: list[Future[jax.stages.Compiled]] = []

    def start(
        self, function: Callable[..., Any], *operands: Any, options: Options | None = None
    ) -> Program:
        # Lowering holds the interpreter's lock, so only the compilation gains from a thread.
        lowered = jax.jit(function).lower(*operands)
        self.compilations.append(self._pool.submit(lowered.compile, options))
        return Program(lowered.out_info, self.compilations[-1])

    def finishing(self) -> Iterator[object]:
        """Yields as each compilation ends. A failed one raises when its program is called."""
        return as_completed(self.compilations)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
