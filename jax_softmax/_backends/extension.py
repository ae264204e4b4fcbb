"""Loads the compiled extension, registers its handlers with XLA, and says when they cannot run.

Import it before anything else that uses JAX: it turns an old JAX into a clear error. Importing it
starts no JAX backend and does not touch the GPU.
"""

import functools
import importlib
import importlib.util
import re
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jaxlib

from jax_softmax._backends import driver as _driver

__all__ = ["EXPORT_CHECKS", "native", "unavailable_reason"]

OLDEST_JAX = (0, 10, 2)

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
_JETSON_ARCHITECTURES = {87, 101, 110}
_REINSTALL = "`pip install --force-reinstall --no-deps --no-cache-dir .` in jax_softmax's source"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


if jax.__version_info__ < OLDEST_JAX:
    raise ImportError(
        f"jax_softmax needs JAX {_dotted(OLDEST_JAX)} or newer, and this is {jax.__version__}. "
        "Run `pip install --upgrade jax`, with your accelerator's extra, such as 'jax[cuda13]'."
    )

if importlib.util.find_spec("jax_softmax._native") is None:
    raise ImportError(
        f"{Path(__file__).parents[1]} has no compiled extension for this Python. If that is the "
        "source folder, it hides the installed package: start Python in another folder, or install "
        "with `pip install -e .`. If nothing is installed yet, run `python build.py run`."
    )

if TYPE_CHECKING:
    from jax_softmax import _native as native
else:
    native = importlib.import_module("jax_softmax._native")


def _jaxlib_ffi_version() -> tuple[int, ...] | None:
    """Only jaxlib's header states it. None when a repackaged jaxlib has no headers."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    except OSError:
        return None
    numbers = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    return tuple(map(int, numbers)) or None


def _xla_accepts_older_handlers() -> bool:
    """No header states the oldest FFI that XLA accepts, so this offers it a handler.

    `jax.ffi` would put the offer off until a backend starts, where a refusal stops that backend.
    """
    handler, *_ = native.handlers("cpu").values()
    try:
        register_now = importlib.import_module("jaxlib._jax").register_custom_call_target
        register_now("jax_softmax_version_check", handler, "cpu", 1)
    except (ImportError, AttributeError, TypeError, RuntimeError):
        return False
    return True


def _ffi_mismatch() -> str | None:
    built, running = native.ffi_api_version, _jaxlib_ffi_version()
    is_too_new = running is not None and built > running
    if built == running or (not is_too_new and _xla_accepts_older_handlers()):
        return None
    return (
        f"jax_softmax was built for XLA's FFI {_dotted(built)}, which JAX {jax.__version__} does "
        f"not accept. Rebuild for this JAX: set JAX_SOFTMAX_JAXLIB={jaxlib.__version__} and run "
        f"{_REINSTALL}."
    )


def _architecture(built: str) -> int:
    return int(built.partition("-")[0].rstrip("af"))


def _runs_on(built: str, gpu: int, driver: tuple[int, int]) -> bool:
    architecture, kind = _architecture(built), built.partition("-")[2]
    # Machine code serves its whole generation, but a Jetson shares none with other GPUs.
    is_shared = architecture // 10 == gpu // 10 and not {architecture, gpu} & _JETSON_ARCHITECTURES
    as_machine_code = kind != "virtual" and (architecture == gpu or is_shared)
    # A driver runs machine code from any toolkit of its major version, but not newer PTX.
    as_ptx = kind != "real" and driver >= native.cuda_version
    return architecture <= gpu and (as_machine_code or as_ptx)


def _gpu_mismatch(gpu: int, driver: tuple[int, int]) -> str | None:
    if gpu < _driver.OLDEST_ARCHITECTURE:
        return (
            f"This GPU is sm_{gpu}, and the CUDA kernels need sm_{_driver.OLDEST_ARCHITECTURE} or "
            'newer. Use backend="xla", or hide the GPU with CUDA_VISIBLE_DEVICES.'
        )
    if any(_runs_on(built, gpu, driver) for built in native.cuda_architectures):
        return None
    return (
        f"This GPU is sm_{gpu}, and jax_softmax has no code that its driver can run on it (built "
        f"for {', '.join(native.cuda_architectures)} with CUDA {_dotted(native.cuda_version)}). "
        f"Rebuild on this machine: {_REINSTALL}."
    )


@functools.cache
def cuda_unavailable_reason() -> str | None:
    """Why the CUDA kernels cannot run on this machine, whatever JAX is installed."""
    if not native.has_cuda:
        return (
            "jax_softmax was built without CUDA. Rebuild where there is an NVIDIA driver for "
            f"CUDA 13, or nvcc 12 or newer on PATH: {_REINSTALL}."
        )
    driver = _driver.cuda_version()
    if driver is None:
        return "No NVIDIA driver was found. Install one, or give this container access to the GPU."
    if driver[0] < native.cuda_version[0]:
        return (
            f"The NVIDIA driver runs CUDA up to {_dotted(driver)}, and jax_softmax was built with "
            f"CUDA {_dotted(native.cuda_version)}. Upgrade the driver, or rebuild with an older "
            f"nvcc (12 or newer) on PATH: {_REINSTALL}."
        )
    try:
        gpus = _driver.architectures()
    except _driver.DriverError as error:
        return f"No GPU can be used: {error}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    # JAX may be using only the good ones of a mixed set. A launch on another one fails clearly.
    mismatches = [_gpu_mismatch(gpu, driver) for gpu in gpus]
    return mismatches[0] if mismatches and all(mismatches) else None


def unavailable_reason(platform: str) -> str | None:
    """The cause and the cure when the "cpu" or "cuda" handlers cannot run here, else None."""
    if platform == "cuda":
        return _FFI_MISMATCH or cuda_unavailable_reason()
    return _FFI_MISMATCH


def has_code_for(gpu: int, *, oldest: int) -> bool:
    """Whether that GPU would run code that was compiled for architecture `oldest` or later."""
    driver = _driver.cuda_version() or native.cuda_version
    return any(
        _architecture(built) >= oldest and _runs_on(built, gpu, driver)
        for built in native.cuda_architectures
    )


def _register() -> None:
    for platform, xla_platform in _XLA_PLATFORMS.items():
        for target, handler in native.handlers(platform).items():
            jax.ffi.register_ffi_target(target, handler, platform=xla_platform)
    for target in native.targets:
        jax.ffi.register_ffi_target_as_batch_partitionable(target)


EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, native.targets))
"""For `jax.export`'s `disabled_checks`: accepts each of our custom calls."""

# A handler that XLA refuses would stop JAX's whole backend from starting.
_FFI_MISMATCH = _ffi_mismatch()
if _FFI_MISMATCH is None:
    _register()
