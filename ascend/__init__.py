"""The Ascend kernels for torch tensors. Importing this imports neither torch nor Triton."""

from __future__ import annotations

import typing as _typing

from jax_softmax.ascend import _diagnostics

if _typing.TYPE_CHECKING:
    import torch

__all__ = ["softmax"]


def softmax(tensor: torch.Tensor) -> torch.Tensor:
    """Softmax over the last axis of a tensor that is already on the NPU, with torch autograd.

    Nothing is copied to the host. Rows with gaps between them are read where they lie.

    Args:
        tensor: float32, float16 or bfloat16, of any shape.

    Returns:
        A new contiguous tensor of the same shape and dtype, on the same device.

    Raises:
        RuntimeError: A part of the Ascend stack is missing. The message gives the cure.
        TypeError: The argument is not a dense tensor of one of these dtypes.
        ValueError: The tensor is on another kind of device.
    """
    _diagnostics.require()
    from jax_softmax.ascend import _autograd

    return _autograd.softmax(tensor)
