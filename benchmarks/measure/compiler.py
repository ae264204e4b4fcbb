"""Compiles XLA programs ahead of the timing, on all cores."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import jax

Options = dict[str, Any]

# For programs that are not timed.
UNTUNED: Options = {"xla_gpu_autotune_level": 0}


@dataclasses.dataclass
class Program:
    outputs: Any  # Their shapes and dtypes, known before the compilation ends.
    _compilation: Future[jax.stages.Compiled]
    _compile_again: Callable[[], jax.stages.Compiled]

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        # Many programs that are tuned at once can exhaust a GPU that has room for each.
        failed = self._compilation.exception()
        return self._compile_again() if failed else self._compilation.result()

    def __call__(self, *operands: Any) -> Any:
        return self.compiled(*operands)


class Compiler:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self.compilations: list[Future[jax.stages.Compiled]] = []

    def start(
        self,
        function: Callable[..., Any],
        *operands: Any,
        options: Options | None = None,
        donated: int | tuple[()] = (),
    ) -> Program:
        # Lowering holds the interpreter's lock, so only the compilation gains from a thread.
        lowered = jax.jit(function, donate_argnums=donated).lower(*operands)
        compile_it = functools.partial(lowered.compile, options)
        self.compilations.append(self._pool.submit(compile_it))
        return Program(lowered.out_info, self.compilations[-1], compile_it)

    def finishing(self) -> Iterator[object]:
        """Yields as each compilation ends. A failed one raises when its program is called."""
        return as_completed(self.compilations)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
