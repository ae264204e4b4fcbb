"""What a case computes: its operands, and the same function in jax_softmax and in stock JAX."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from benchmarks.case import Shape

Function = Callable[..., Any]

# Wide enough that a row of 2**26 has outputs well above float16's subnormals.
LOGIT_SPREAD = 3.0


class Noise:
    """Cuts operands out of one array of normal numbers, since each generator compiles slowly.

    With no array it gives zeros, and counts how many numbers would be `needed`.
    """

    _STEP = 4099  # Between the starts of operands. A prime, so that no two have a row in common.

    def __init__(self, numbers: Array | None = None) -> None:
        self._numbers = numbers
        self._start = self.needed = 0

    def normal(self, shape: Shape, dtype: DTypeLike = "bfloat16", spread: float = 1.0) -> Array:
        self._start += self._STEP
        end = self._start + math.prod(shape)
        self.needed = max(self.needed, end)
        if self._numbers is None:
            return jnp.zeros(shape, dtype)
        run = jax.lax.slice(self._numbers, [self._start], [end])
        return (spread * run).astype(dtype).reshape(shape)

    def logits(self, shape: Shape, dtype: DTypeLike = "bfloat16") -> Array:
        return self.normal(shape, dtype, LOGIT_SPREAD)

    def integers(self, shape: Shape, below: int) -> Array:
        return self.normal(shape, jnp.float32, 1e7).astype(jnp.int32) % below


@dataclasses.dataclass(frozen=True)
class Work:
    """For a backward case the last operand is the cotangent, and the functions take the others."""

    operands: Callable[[Noise], tuple[Any, ...]]
    ours: Function
    stock: Function
    # How a result is checked: against `stock` in float64, against `stock` as it is ("like_stock"),
    # or by a function that says whether a result and the operands go together.
    judged: Literal["by_entry", "by_log_entry", "by_norm", "like_stock"] | Function | None
    # The fewest elements that must be read and written, or 0 where there is no floor.
    moved_elements: int = 0
    # More peers, by name. "xla/NAME" is another ordinary way to write `stock`, and the fastest of
    # them all stands for stock JAX. "ours_NAME" is held to our accuracy.
    peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # Peers that take the operands as torch tensors, and return the call to time.
    torch_peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # The floor as a function of the operands, for work that is not bound by memory.
    floor: Function | None = None
    # Says, from the operands, what to save beside our figures, in place of the kernels' schedules.
    note: Callable[..., str] | None = None
    tolerance: float = 0.1  # For "like_stock". Two bfloat16 runs round at different places.
    times_stock: bool = True
    jitted: bool = True
    # "device" is the kernels' durations on a GPU, and wall time elsewhere.
    clock: Literal["device", "wall", "cpu"] = "device"
    cold: bool = False  # Calls take turns on copies of the operands, so that none is in L2.
    carries_state: bool = False  # The last operand is donated, and returns as the last result.
    only_cublas: bool = False  # Tuning Triton's matrix products can take minutes.


def widened(x: Array) -> Array:
    """To float32, as a model would, but not down from the check's float64."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
