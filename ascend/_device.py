"""All that differs between an NPU, an NVIDIA GPU and Triton's interpreter on the CPU."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch
import triton

from jax_softmax.ascend._diagnostics import device_name

# Few, so that small inputs already make each program take several tiles.
_INTERPRETED_PROGRAMS = 3


def chosen_device() -> torch.device:
    device = torch.device(device_name())
    # "The current device" would be another on each of XLA's threads.
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)


@contextlib.contextmanager
def selected(device: torch.device) -> Iterator[None]:
    """Prepares this thread for a launch: Triton uses the thread's current device."""
    if device.type == "cpu":
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Conversion of an array with ndim > 0 to a scalar")
            yield
    else:
        with getattr(torch, device.type).device(device):
            yield


def core_count(device: torch.device) -> int:
    if device.type == "cpu":
        return _INTERPRETED_PROGRAMS
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return properties["num_vectorcore" if device.type == "npu" else "multiprocessor_count"]


def launch_options(device: torch.device) -> dict[str, int]:
    # A tile sized for the Unified Buffer would spill from the registers of the default 4 warps.
    return {"num_warps": 16} if device.type == "cuda" else {}


def rounds_to(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton's interpreters truncate to bfloat16."""
    return device.type != "cpu" or dtype != torch.bfloat16


def in_plain_layout(tensor: torch.Tensor) -> torch.Tensor:
    """torch_npu may store a tensor in blocks, such as FRACTAL_NZ, which its strides do not show."""
    if tensor.device.type != "npu":
        return tensor
    torch_npu = importlib.import_module("torch_npu")
    formats = torch_npu.Format
    if torch_npu.get_npu_format(tensor) in (formats.ND, formats.NCHW, formats.NCL, formats.NCDHW):
        return tensor
    return torch_npu.npu_format_cast(tensor, int(formats.ND))
