"""Softmax on torch tensors, differentiable to any order."""

from typing import Any

import torch

from jax_softmax.ascend import _launch
from jax_softmax.ascend._device import chosen_device
from jax_softmax.ascend._tiles import Op


def softmax(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"expected a torch.Tensor, got {type(tensor).__name__}. "
            'For a JAX array, call jax_softmax.softmax(x, backend="ascend").'
        )
    if tensor.dtype not in _launch.DTYPES or tensor.layout != torch.strided:
        raise TypeError(
            "expected a dense float32, float16 or bfloat16 tensor, "
            f"got {tensor.dtype} in the layout {tensor.layout}"
        )
    if tensor.device.type != (expected := chosen_device().type):
        raise ValueError(
            f"the tensor is on {tensor.device}, but the kernels run on {expected}. "
            f"Move it with .to({expected!r})."
        )
    return _Softmax.apply(tensor)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor) -> torch.Tensor:
        output = _launch.run(Op.SOFTMAX, logits)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return _SoftmaxGrad.apply(*ctx.saved_tensors, cotangent)


class _SoftmaxGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, cotangent: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(output, cotangent)
        return _launch.run(Op.SOFTMAX_GRAD, output, cotangent)

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output, cotangent = ctx.saved_tensors
        y, g, h = output.float(), cotangent.float(), outer.float()
        d_output = h * (g - (y * g).sum(-1, keepdim=True)) - g * (y * h).sum(-1, keepdim=True)
        # The Jacobian is symmetric.
        return d_output.to(output.dtype), _SoftmaxGrad.apply(output, outer)
