"""Launches the kernels on torch tensors."""

import threading

import torch
import triton

from jax_softmax.ascend import _device, _kernels, _tiles
from jax_softmax.ascend._tiles import Op, Tile

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Triton's interpreter keeps a launch's state in globals, and its compiler's caches have no lock.
# On a device the lock is held only while the kernel is enqueued.
_LAUNCH_LOCK = threading.Lock()


def run(
    op: Op,
    values: torch.Tensor,
    cotangent: torch.Tensor | None = None,
    where: torch.Tensor | None = None,
) -> torch.Tensor:
    """Applies `op` along the last axis, for any shape and strides.

    `cotangent` is like `values`, and the boolean `where` broadcasts against it.
    """
    out = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    if out.numel() == 0:
        return out
    width = values.shape[-1] if values.ndim else 1
    launch = launch_fused if _tiles.fits_fused(width, where is not None) else launch_chunked
    launch(
        op,
        out.view(-1, width),
        _as_rows(values, width),
        None if cotangent is None else _as_rows(cotangent, width),
        None if where is None else _as_rows(where.expand(values.shape), width),
    )
    return out


def launch_fused(
    op: Op,
    out: torch.Tensor,
    values: torch.Tensor,
    cotangent: torch.Tensor | None = None,
    where: torch.Tensor | None = None,
) -> None:
    """For 2-D tensors of one shape, each with adjacent columns and its own row stride."""
    tile = _tiles.fused_tile(values.shape[1], where is not None)
    _launch(_kernels.fused_rows, tile, op, out, values, cotangent, where)


def launch_chunked(
    op: Op,
    out: torch.Tensor,
    values: torch.Tensor,
    cotangent: torch.Tensor | None = None,
    where: torch.Tensor | None = None,
) -> None:
    """Like `launch_fused`, for any width."""
    tile = _tiles.chunked_tile(where is not None)
    _launch(_kernels.chunked_rows, tile, op, out, values, cotangent, where)


def _as_rows(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """A view, unless the chip's copy engine needs a copy: it skips forwards, between rows only."""
    rows = _device.in_plain_layout(tensor).reshape(-1, width)
    return rows if rows.stride(1) == 1 and rows.stride(0) >= width else rows.contiguous()


def _launch(
    kernel: triton.KernelInterface,
    tile: Tile,
    op: Op,
    out: torch.Tensor,
    values: torch.Tensor,
    cotangent: torch.Tensor | None,
    where: torch.Tensor | None,
) -> None:
    device = out.device
    if isinstance(kernel, triton.JITFunction) == (device.type == "cpu"):
        raise RuntimeError("TRITON_INTERPRET has changed since the Ascend kernels were imported")
    rows, width = out.shape
    stored = out if _device.rounds_to(device, out.dtype) else out.float()
    arrays = (stored, values, cotangent, None if where is None else where.view(torch.int8))
    # The stride of a single row can be anything.
    strides = [0 if array is None else max(array.stride(0), width) for array in arrays]
    with _LAUNCH_LOCK, _device.selected(device):
        programs = min(_device.core_count(device), triton.cdiv(rows, tile.rows))
        kernel[(programs,)](
            *arrays,
            rows,
            width,
            *strides,
            OP=op.value,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **_device.launch_options(device),
        )
    if stored is not out:
        out.copy_(stored)
