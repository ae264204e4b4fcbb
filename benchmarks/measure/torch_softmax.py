"""PyTorch's softmax passes, eager and compiled. Worker processes import this, so it avoids JAX."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

# One kernel a graph gains nothing from Inductor's own pool of processes, which is slow to start.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch

from benchmarks.case import Case

_MAX_WORKERS = 10


def eager(backward: bool, axis: int) -> Callable[..., torch.Tensor]:
    """`softmax(x)`, or the function of the output and its cotangent that autograd calls."""
    if backward:
        return lambda y, dy: torch.ops.aten._softmax_backward_data(dy, y, axis, y.dtype)
    return lambda x: torch.softmax(x, axis)


def compiled(backward: bool, axis: int, backend: Any = "inductor") -> Callable[..., torch.Tensor]:
    # All cases share two code objects, and Dynamo would run the ninth shape eagerly.
    torch.compiler.reset()
    return torch.compile(eager(backward, axis), backend=backend, dynamic=False, fullgraph=True)


def _compile_without_running(graph: Any, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    torch._inductor.compile(graph, inputs)
    return lambda *operands: operands[:1]


def _fill_cache(case: Case, device: str) -> None:
    settings = {"dtype": getattr(torch, case.dtype), "device": device}
    operands = (torch.empty(case.shape, **settings) for _ in range(1 + case.backward))
    compiled(case.backward, case.axis, _compile_without_running)(*operands)
    torch.cuda.empty_cache()


@contextlib.contextmanager
def filling_compile_cache(cases: Sequence[Case], device: str, cores: int) -> Iterator[None]:
    """Fills Inductor's on-disk cache in other processes while the body runs, then waits for them.

    They launch no kernel, so Inductor and XLA both tune on a quiet device. A worker's error is
    left unread: the timed process then compiles that case itself, and records what it meets.
    """
    workers = max(1, min(cores, len(cases), _MAX_WORKERS))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        for case in cases:
            pool.submit(_fill_cache, case, device)
        yield
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)
