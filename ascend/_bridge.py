"""Carries JAX arrays to the kernels' torch device, and the result back."""

import contextlib
import functools

import jax
import torch
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from jax_softmax.ascend import _launch
from jax_softmax.ascend._device import chosen_device
from jax_softmax.ascend._tiles import Op

_DLPACK_CUDA = 2


def run(
    op: Op, values: jax.Array, cotangent: jax.Array | None = None, where: jax.Array | None = None
) -> jax.Array:
    """`_launch.run` as a step of a JAX program."""
    # Unlike pure_callback, this hands over XLA's own buffers and never calls back into JAX.
    callback = functools.partial(_run_on_buffers, op, chosen_device())
    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return buffer_callback(callback, result)(values, cotangent, where)


def _run_on_buffers(
    op: Op, device: torch.device, context: ExecutionContext, out: Buffer, *operands: Buffer | None
) -> None:
    with _on_xla_stream(context, out):
        tensors = [None if x is None else torch.from_dlpack(x).to(device) for x in operands]
        # A copy to the host waits for the kernel.
        torch.from_dlpack(out).copy_(_launch.run(op, *tensors))


def _on_xla_stream(context: ExecutionContext, out: Buffer) -> contextlib.AbstractContextManager:
    """When JAX's arrays are on a GPU, only work on XLA's stream sees them finished."""
    device_type, index = out.__dlpack_device__()
    if device_type != _DLPACK_CUDA:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(context.stream, device=index))
