"""Which torch device the kernels run on, and why they cannot. Imports torch only when asked."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import shutil

import numpy as np

DEVICE_VARIABLE = "JAX_SOFTMAX_ASCEND_DEVICE"

# The pairs are those of Triton-Ascend's installation guide.
_INSTALL_TORCH_NPU = (
    "Install the release that matches your torch and CANN; Triton-Ascend's guide names "
    "`pip install torch_npu==2.7.1` for CANN 8.5, and torch_npu==2.7.1.post4 for CANN 9.0"
)
_INSTALL_TRITON = (
    "Run `pip install --no-deps triton-ascend==3.2.0 pybind11` for CANN 8.5, or take 3.2.1 or "
    "later from Huawei's index for CANN 9"
)
_SET_UP_CANN = "Install the CANN toolkit and run `source /usr/local/Ascend/cann/set_env.sh`"


class _UnavailableError(Exception):
    pass


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def device_name() -> str:
    """An NVIDIA GPU or the interpreter stands in for the NPU only when the user says so."""
    return "cpu" if interpreting() else os.environ.get(DEVICE_VARIABLE) or "npu"


def unavailable_reason() -> str | None:
    """The cause and the cure, or None when the kernels can run."""
    return _diagnose(device_name(), interpreting())


def require() -> None:
    if reason := unavailable_reason():
        raise RuntimeError(f"The Ascend backend cannot run: {reason}")


# Cached, since a second attempt at a failed import of torch fails for another reason.
@functools.cache
def _diagnose(device: str, interpreted: bool) -> str | None:
    try:
        if interpreted:
            _check_interpreter()
        elif match := re.fullmatch(r"(npu|cuda)(?::(0|[1-9][0-9]*))?", device):
            check = _check_npu if match[1] == "npu" else _check_nvidia
            check(int(match[2] or 0))
        else:
            return f"{DEVICE_VARIABLE} is {device!r}. Set it to npu, npu:N, cuda or cuda:N."
    except _UnavailableError as error:
        return f"{error}."
    return None


def _check_npu(index: int) -> None:
    _find("torch_npu", f"{_INSTALL_TORCH_NPU}. Or set TRITON_INTERPRET=1 to run without an NPU")
    _check_torch_npu_matches_torch()
    if not os.environ.get("ASCEND_HOME_PATH"):
        raise _UnavailableError(f"CANN is not set up (ASCEND_HOME_PATH is unset). {_SET_UP_CANN}")
    _import(
        "torch_npu",
        f"It needs the CPU build of torch, and CANN's libraries. {_SET_UP_CANN}. If that is done, "
        f"torch_npu may be made for another CANN. {_INSTALL_TORCH_NPU}",
    )
    count = importlib.import_module("torch").npu.device_count()
    if index >= count:
        raise _UnavailableError(
            f"there is no NPU {index} (torch_npu sees {count}). Check `npu-smi info`, "
            f"ASCEND_RT_VISIBLE_DEVICES and {DEVICE_VARIABLE}"
        )
    if not _is_triton_ascend(_INSTALL_TRITON):
        raise _UnavailableError(
            "the installed Triton is upstream's, which cannot compile for an NPU. Remove it with "
            f"`pip uninstall triton triton-ascend`. {_INSTALL_TRITON}"
        )
    if not (shutil.which("bishengir-compile") or os.environ.get("TRITON_NPU_COMPILER_PATH")):
        raise _UnavailableError(f"CANN's bishengir-compile is not on the PATH. {_SET_UP_CANN}")


def _check_torch_npu_matches_torch() -> None:
    """A mismatched pair fails to import with an undefined symbol, which names neither."""
    try:
        torch, torch_npu = map(importlib.metadata.version, ("torch", "torch_npu"))
    except importlib.metadata.PackageNotFoundError:  # A source tree states no version.
        return
    if torch.split(".")[:2] != torch_npu.split(".")[:2]:
        raise _UnavailableError(
            f"torch_npu {torch_npu} is not made for torch {torch}. {_INSTALL_TORCH_NPU}"
        )


def _check_nvidia(index: int) -> None:
    _import_torch_alone()
    count = importlib.import_module("torch").cuda.device_count()
    if index >= count:
        raise _UnavailableError(
            f"{DEVICE_VARIABLE} asks for NVIDIA GPU {index}, but torch sees {count}. "
            "Install a CUDA build of torch, or unset the variable"
        )
    if _is_triton_ascend("Run `pip install triton`"):
        raise _UnavailableError(
            "Triton-Ascend cannot compile for an NVIDIA GPU. Run `pip uninstall triton-ascend`, "
            "then `pip install triton`"
        )


def _check_interpreter() -> None:
    _import_torch_alone()
    is_ascend = _is_triton_ascend("Run `pip install triton-ascend pybind11 'numpy<2.4'`")
    if is_ascend and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise _UnavailableError(
            f"Triton-Ascend's interpreter fails on NumPy {np.__version__}. "
            "Run `pip install 'numpy<2.4'`"
        )


def _import_torch_alone() -> None:
    _find("torch", "Run `pip install torch`")
    _import("torch", "If torch_npu is installed without CANN, set TORCH_DEVICE_BACKEND_AUTOLOAD=0")


def _is_triton_ascend(install: str) -> bool:
    _find("triton", install)
    _import("triton", "Triton-Ascend needs pybind11, and no upstream Triton beside it")
    return "ascend" in importlib.import_module("triton.backends").backends


def _find(package: str, cure: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise _UnavailableError(f"{package} is not installed. {cure}")


def _import(package: str, cure: str) -> None:
    try:
        importlib.import_module(package)
    except Exception as error:  # These packages raise ImportError, OSError and RuntimeError.
        cause = error.__cause__ or error
        raise _UnavailableError(f"`import {package}` fails ({cause}). {cure}") from error
