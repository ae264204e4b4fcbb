"""The compiled extension, built from csrc/module.cc."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, final, type_check_only

ffi_api_version: tuple[int, int]
"""Of the XLA headers that the handlers were built against."""
has_cuda: bool
cuda_version: tuple[int, int]
"""Of the toolkit that compiled the kernels. (0, 0) without CUDA."""
cuda_architectures: list[str]
"""As CMake spells them: "90-real" is machine code, "90-virtual" is PTX, "90" is both."""
cuda_schedules: list[str]
targets: list[str]
"""The name of each custom call, whether or not this build has its handlers."""

def handlers(platform: str) -> dict[str, Any]:
    """Capsules by target name, for "cpu" or "cuda". Empty for "cuda" without CUDA."""

@type_check_only
class RowOp(TypedDict):
    inputs: list[str]
    outputs: list[str]
    phases: list[str]
    takes_labels: bool
    takes_fill: bool
    row_operands: list[str]
    fallbacks: dict[str, float]
    """What each optional row operand is when a call leaves it out."""
    summary: list[str]
    finish_takes: list[str]

def row_ops() -> dict[str, RowOp]:
    """The declarations of csrc/core/ops, by name."""

@type_check_only
class CudaPlan(TypedDict):
    schedule: str
    variant: str
    pack: int
    threads: int
    lanes: int
    slots: int
    parts: int
    slabs: int
    tile_rows: int
    takes_tickets: bool
    shared_bytes: int
    reason: str
    refusal: str | None

@type_check_only
class CpuDescription(TypedDict):
    instruction_set: str
    schedule: str
    reason: str

def plan_cuda(
    shape: tuple[int, int, int],
    dtype: str,
    *,
    out_dtype: str | None = None,
    second_dtype: str | None = None,
    op: str = "softmax",
    phase: str = "whole",
    options: Sequence[str] = (),
    block_size: int = 0,
    schedule: str = "",
    scratch_words: int = 0,
    device: Mapping[str, int] | None = None,
) -> CudaPlan:
    """The plan for dense, aligned arrays of `shape` (outer, width, inner), none of it 0.

    Dtypes are names such as "bfloat16"; `out_dtype` and `second_dtype` default to `dtype`.
    `options` is any of "where", "starts", "lengths", "fill", "scale", "bias", "softcap" and
    "row_data", which stands for a row operand, or a summary beside the outputs. `op`, `phase`,
    `block_size` and `schedule` are the attributes of docs/custom-calls.md. `scratch_words` is a
    row's. `device` overrides some of an H100's facts (see `device_facts`), so `{}` needs no GPU.
    `None` asks the current GPU, and raises RuntimeError when there is none.
    """

def describe_cpu(
    shape: tuple[int, int, int],
    dtype: str,
    *,
    out_dtype: str | None = None,
    second_dtype: str | None = None,
    op: str = "softmax",
    phase: str = "whole",
    options: Sequence[str] = (),
) -> CpuDescription:
    """What the CPU kernels do with the problem that `plan_cuda`'s arguments describe."""

class CudaSamplePlan(TypedDict):
    schedule: str
    threads: int
    parts: int
    shared_bytes: int
    reason: str

def plan_sample_cuda(
    rows: int, width: int, dtype: str, *, device: Mapping[str, int] | None = None
) -> CudaSamplePlan:
    """The plan of `sample` and `filter_logits` for aligned logits. `device` is as above."""

def device_facts() -> dict[str, int]:
    """The current GPU's `DeviceFacts` (csrc/cuda/plan.h) by field name, or RuntimeError."""

@final
class Matrix:
    """A 2-D DLPack tensor of a storage type. `name` is for error messages."""

    def __init__(self, capsule: Any, name: str, *, writable: bool, as_bfloat16: bool) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def strides(self) -> tuple[int, int]:
        """In elements."""

def softmax_into(x: Matrix, out: Matrix, block_size: int, stream: int | None) -> None:
    """Runs on the CPU when `stream` is None, else on the current GPU. The caller checks overlap."""
