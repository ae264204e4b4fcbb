"""PyTorch's softmax passes, eager and compiled. Worker processes import this, so it avoids JAX."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

# One kernel a graph gains nothing from Inductor's own pool of processes, which is slow to start.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch

_MAX_WORKERS = 10


class Signature(NamedTuple):
    backward: bool
    shape: tuple[int, ...]
    axis: int
    dtype: str
    device: str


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


def _fill_cache(signature: Signature) -> None:
    backward, shape, axis, dtype, device = signature
    empty = functools.partial(torch.empty, shape, dtype=getattr(torch, dtype), device=device)
    compiled(backward, axis, _compile_without_running)(*(empty() for _ in range(1 + backward)))
    torch.cuda.empty_cache()


@contextlib.contextmanager
def filling_compile_cache(signatures: Sequence[Signature], cores: int) -> Iterator[None]:
    """Fills Inductor's on-disk cache in other processes while the body runs, then waits for them.

    They launch no kernel, so Inductor and XLA both tune on a quiet device. A worker's error is
    left unread: the timed process then compiles that case itself, and records what it meets.
    """
    workers = max(1, min(cores, len(signatures), _MAX_WORKERS))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        for signature in signatures:
            pool.submit(_fill_cache, signature)
        yield
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)
