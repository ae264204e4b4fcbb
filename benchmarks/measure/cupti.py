"""The durations of all GPU work in this process, from CUPTI's activity records.

JAX's own CUPTI timer leaves out memsets and copies and times only jitted functions, and PyTorch's
needs PyTorch. The few C calls below see both frameworks alike, and stay attached between cases.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

# From cupti_activity.h and cuda.h.
_COPY, _MEMSET, _CONCURRENT_KERNEL = 1, 2, 10
_KINDS = (_COPY, _MEMSET, _CONCURRENT_KERNEL)
_FLUSH_FORCED = 1
_MEMORY_KILOHERTZ, _MEMORY_BUS_BITS, _L2_CACHE_SIZE = 36, 37, 38
# Records of all three kinds begin with the kind, 12 other bytes, the start and the end.
_RECORD_HEAD = struct.Struct("=I12xQQ")
# Far more than a case fills, so CUPTI's own thread never has to wait for the interpreter's lock.
_BUFFER_BYTES = 4 << 20

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_BufferRequest = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(_Address), ctypes.POINTER(_Size), ctypes.POINTER(_Size)
)
_BufferReturn = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)


class Activity(NamedTuple):
    """One kernel, memset or copy. The times are in nanoseconds."""

    kind: int
    start: int
    end: int


def _call(function: Callable[..., int], *arguments: object) -> None:
    if status := function(*arguments):
        raise RuntimeError(f"{function.__name__} failed with status {status}")


def _load_cupti() -> ctypes.CDLL:
    # JAX's CUDA plugin has already loaded one of these, so the loader finds it by name.
    for name in ("libcupti.so.13", "libcupti.so.12"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise RuntimeError("Kernel times need CUPTI, which comes with `pip install 'jax[cuda13]'`")


class Recorder:
    """Records the first GPU's work, once JAX has started that GPU."""

    def __init__(self) -> None:
        self._cupti = _load_cupti()
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context = _Address()
        _call(self._driver.cuDevicePrimaryCtxRetain, ctypes.byref(self._context), 0)
        self._buffers: list[object] = []
        self._free_addresses: list[int] = []
        self._activities: list[Activity] = []
        # CUPTI keeps only their addresses.
        self._callbacks = _BufferRequest(self._lend_buffer), _BufferReturn(self._read_buffer)

    def l2_bytes(self) -> int:
        return self._attribute(_L2_CACHE_SIZE)

    def peak_bytes_per_second(self) -> int:
        """Memory moves data on both edges of its clock."""
        return 2000 * self._attribute(_MEMORY_KILOHERTZ) * self._attribute(_MEMORY_BUS_BITS) // 8

    def _attribute(self, attribute: int) -> int:
        value = ctypes.c_int()
        _call(self._driver.cuDeviceGetAttribute, ctypes.byref(value), attribute, 0)
        return value.value

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        _call(self._cupti.cuptiActivityRegisterCallbacks, *self._callbacks)
        for kind in _KINDS:
            _call(self._cupti.cuptiActivityEnable, kind)
        try:
            yield
        finally:
            # Unchecked, so that a fault on the GPU does not hide the error that it caused.
            for kind in _KINDS:
                self._cupti.cuptiActivityDisable(kind)
            self._cupti.cuptiActivityFlushAll(_FLUSH_FORCED)

    def drain(self) -> list[Activity]:
        """Waits for the GPU, then returns its work since the last call, in order."""
        _call(self._driver.cuCtxSetCurrent, self._context)
        _call(self._driver.cuCtxSynchronize)
        _call(self._cupti.cuptiActivityFlushAll, _FLUSH_FORCED)
        activities, self._activities = self._activities, []
        return sorted(activities, key=lambda activity: activity.start)

    def _lend_buffer(self, address: ctypes.Array, size: ctypes.Array, limit: ctypes.Array) -> None:
        try:
            address[0] = self._free_addresses.pop()
        except IndexError:
            buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
            self._buffers.append(buffer)
            address[0] = ctypes.addressof(buffer)
        size[0], limit[0] = _BUFFER_BYTES, 0

    def _read_buffer(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        record = _Address()
        next_record = self._cupti.cuptiActivityGetNextRecord
        while used and next_record(_Address(address), _Size(used), ctypes.byref(record)) == 0:
            head = ctypes.string_at(record, _RECORD_HEAD.size)
            activity = Activity(*_RECORD_HEAD.unpack(head))
            if activity.kind in _KINDS:
                self._activities.append(activity)
        self._free_addresses.append(address)


@functools.cache
def recorder() -> Recorder:
    """The process's one recorder. It is never freed, since CUPTI may still hold its buffers."""
    return Recorder()
