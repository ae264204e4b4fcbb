"""The machine under test: its device, its PyTorch if any, and the clocks that suit it."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import time
from pathlib import Path
from typing import Any

import jax

import jax_softmax
from benchmarks.measure import cupti
from benchmarks.measure.timing import Clock, HostClock, KernelClock

_MOST_CALLS_IN_A_ROW = 50
_PACKAGES = ("jax", "jaxlib", "optax", "liger-kernel", "torch", "torch-npu", "triton")


class Machine:
    def __init__(self, ascend: bool = False) -> None:
        self._jax_device = jax.devices()[0]
        if self._jax_device.platform not in ("cpu", "gpu"):
            raise RuntimeError(f"jax_softmax has no kernels for {self._jax_device.platform}")
        self._jax_place = "cuda" if self._jax_device.platform == "gpu" else "cpu"
        self.backend = "ascend" if ascend else self._jax_place
        self.cores = _usable_cores()
        self._recorder = cupti.recorder() if self.backend == "cuda" else None
        self.l2_bytes = self._recorder.l2_bytes() if self._recorder else 0
        self.clocks: dict[str, Clock] = {
            "device": KernelClock(self._recorder) if self._recorder else HostClock(self._wait),
            "wall": HostClock(jax.block_until_ready, _MOST_CALLS_IN_A_ROW),
            "cpu": HostClock(jax.block_until_ready, now=time.process_time),
        }

    @functools.cached_property
    def torch_device(self) -> Any:
        """Found on demand, since PyTorch takes seconds to import."""
        return _ascend_device() if self.backend == "ascend" else _torch_device(self._jax_place)

    def describe(self) -> dict[str, Any]:
        versions = {"python": platform.python_version(), "jax-softmax": jax_softmax.__version__}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        return {
            "backend": self.backend,
            "device": self._device_name(),
            "cores": self.cores,
            # On a busy machine PyTorch's spinning threads can lose a hundredfold.
            "load": round(os.getloadavg()[0], 1),
            "peak_bytes_per_second": self._recorder and self._recorder.peak_bytes_per_second(),
            "versions": versions,
        }

    def to_torch(self, array: jax.Array) -> Any:
        """Shares the array's memory, except with an NPU."""
        import torch

        return torch.from_dlpack(array).to(self.torch_device)

    def to_jax(self, tensor: Any) -> jax.Array:
        shared = tensor.detach().to(self._jax_place).contiguous()
        self._wait(shared)
        return jax.dlpack.from_dlpack(shared)

    def _wait(self, result: Any) -> None:
        jax.block_until_ready(result)
        if self.backend != "cpu" and self.torch_device.type != "cpu":
            self._torch_runtime().synchronize()

    def _torch_runtime(self) -> Any:
        import torch

        return getattr(torch, self.torch_device.type)

    def _device_name(self) -> str:
        if self.backend == "cuda":
            return self._jax_device.device_kind
        if self.backend == "cpu":
            return _processor_name()
        if self.torch_device.type == "cpu":
            return "Triton's interpreter"
        return self._torch_runtime().get_device_name(self.torch_device)


def _torch_device(place: str) -> Any:
    """None if PyTorch is absent or cannot use JAX's device."""
    try:
        import torch
    except ImportError:
        return None
    return torch.device(place) if getattr(torch, place).is_available() else None


def _ascend_device() -> Any:
    from jax_softmax.ascend import _diagnostics

    _diagnostics.require()
    from jax_softmax.ascend._device import chosen_device

    return chosen_device()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
