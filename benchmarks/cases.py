"""Which shapes the benchmark measures."""

import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Sequence

Shape = tuple[int, ...]

DTYPES = ("bfloat16", "float32", "float16")
DIRECTIONS = ("forward", "backward")
MAIN_REGIMES = ("narrow", "mid", "wide", "vocab", "odd", "long", "axis", "small")
SWEEP_REGIMES = ("rows", "sweep")
# In the order of a run, so that one cut short has the figures that matter most.
REGIMES = (
    "eager",
    *MAIN_REGIMES,
    "fused",
    "merge_decode",
    "merge_large",
    "pipeline",
    "inner",
    *SWEEP_REGIMES,
)

_ELEMENTS = 2**27  # Of a case for which only the width is given.
_SIXTEEN_BIT = ("bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Case:
    regime: str
    op: str
    shape: Shape
    axis: int
    dtype: str
    direction: str  # "both" for a loss with its gradient.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.shape[self.axis]

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype in _SIXTEEN_BIT else 4

    @property
    def backward(self) -> bool:
        return self.direction == "backward"

    @property
    def problem(self) -> str:
        """The op, unless it is softmax, and the shape."""
        op = "" if self.op == "softmax" else f"{self.op} "
        axis = "" if self.axis == -1 or self.op != "softmax" else f" axis {self.axis}"
        return f"{op}{'x'.join(map(str, self.shape))}{axis}"

    def __str__(self) -> str:
        return f"{self.problem} {self.dtype} {self.direction}"

    def shrunk(self, max_elements: int) -> "Case":
        """Gives up rows, leading axes first, and width only when one row is still too large."""
        shape = list(self.shape)
        reduced = self.axis % len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: axis == reduced):
            others = math.prod(shape) // shape[axis]
            shape[axis] = max(1, min(shape[axis], max_elements // others))
        return dataclasses.replace(self, shape=tuple(shape))


def sweep_widths() -> list[int]:
    """The powers of two from 2 to 2**22, their neighbours, and seeded random widths: 100 in all."""
    widths = {2**power + step for power in range(1, 23) for step in (-1, 0, 1)} - {1, 2**22 + 1}
    generator = random.Random(0)
    while len(widths) < 100:
        widths.add(round(2 ** (1 + 21 * generator.random())))
    return sorted(widths)


def _of_width(*widths: int) -> list[Shape]:
    return [(_ELEMENTS // width, width) for width in widths]


def _growing_rows(*widths: int) -> list[Shape]:
    counts = [first * 10**power for power in range(6) for first in (1, 3)]
    return [(rows, width) for width in widths for rows in counts if rows * width <= 2 * _ELEMENTS]


def _cases(
    regime: str,
    shapes: Iterable[Shape],
    axis: int = -1,
    *,
    op: str = "softmax",
    dtypes: Sequence[str] = DTYPES,
    directions: Sequence[str] = DIRECTIONS,
) -> Iterator[Case]:
    for shape in shapes:
        for dtype in dtypes:
            for direction in directions:
                yield Case(regime, op, shape, axis, dtype, direction)


def _softmax_cases() -> Iterator[Case]:
    yield from _cases("narrow", _of_width(8, 64, 256))
    yield from _cases("mid", _of_width(1024, 4096, 8192))
    yield from _cases("wide", _of_width(32768, 65536, 131072, 262144))
    yield from _cases("vocab", [(2048, 50257), (2048, 128256), (2048, 151936)])
    yield from _cases("odd", _of_width(197, 781))
    yield from _cases("long", [(1, 2**26), (64, 2**21)])
    yield from _cases("axis", [(8192, 8192)], 0)
    yield from _cases("axis", [(16, 21, 262144), (64, 1024, 1024)], 1)
    yield from _cases("small", [(1, 128256), (8, 151936), (64, 262144), (1823, 781)])

    # float16 has bfloat16's plans, so the many cases below leave it out.
    dtypes = ("bfloat16", "float32")
    small_inner = [(32768, 1024, 2), (1024, 21845, 3), (131072, 64, 8), (512, 4096, 24)]
    yield from _cases("inner", small_inner, 1, dtypes=dtypes)
    yield from _cases("sweep", _of_width(*sweep_widths()), dtypes=dtypes)
    yield from _cases("rows", _growing_rows(781, 50257, 2**20), dtypes=["bfloat16"])
    eager_shapes = [(8, 128), (64, 1024), (1, 128256)]
    yield from _cases("eager", eager_shapes, dtypes=dtypes, directions=["forward"])


def _other_cases() -> Iterator[Case]:
    scores, logits = (8, 12, 1024, 1024), (4096, 128256)
    for dtype in _SIXTEEN_BIT:
        yield Case("fused", "scale_mask", scores, -1, dtype, "forward")
        yield Case("fused", "scale_causal", scores, -1, dtype, "forward")
        yield Case("fused", "cross_entropy", logits, -1, dtype, "both")
        yield Case("fused", "log_softmax", logits, -1, dtype, "forward")
        yield Case("fused", "logsumexp", logits, -1, dtype, "forward")
        for shape in (8, 1, 32, 128), (64, 1, 32, 128), (128, 4, 64, 128), (16, 64, 32, 128):
            yield Case("merge_decode", "merge", shape, 0, dtype, "forward")
        for shape in (2, 8192, 32, 128), (8, 256, 128, 512):
            yield Case("merge_large", "merge", shape, 0, dtype, "forward")
    yield Case("pipeline", "gpt2_training", (8, 1024, 50257), -1, "bfloat16", "both")
    yield Case("pipeline", "sampling", (64, 151936), -1, "bfloat16", "forward")
    yield Case("pipeline", "distillation", (2048, 128256), -1, "bfloat16", "both")
    yield Case("pipeline", "moe_router", (16384, 4096), -1, "bfloat16", "forward")


def select(
    regimes: Sequence[str] = REGIMES,
    dtypes: Sequence[str] = DTYPES,
    directions: Sequence[str] = DIRECTIONS,
    max_elements: int | None = None,
) -> list[Case]:
    cases = [
        case if max_elements is None else case.shrunk(max_elements)
        for case in (*_softmax_cases(), *_other_cases())
        if case.regime in regimes
        and case.dtype in dtypes
        and case.direction in (*directions, "both")
    ]
    # Shrinking can make two cases equal.
    return sorted(dict.fromkeys(cases), key=lambda case: REGIMES.index(case.regime))
