"""What one measurement is of, and how suites list, draw and shrink their cases."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

Shape = tuple[int, ...]

DTYPES = ("bfloat16", "float32", "float16")
DIRECTIONS = ("forward", "backward")


@dataclasses.dataclass(frozen=True)
class Case:
    regime: str  # A group of cases in a suite. A drawn one names its group too: "drawn wide".
    op: str
    shape: Shape  # Of the logits, unless the suite says which sizes these are.
    axis: int = -1
    dtype: str = "bfloat16"
    direction: str = "forward"  # "both" for a result with its gradient.
    options: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The regime whose targets apply."""
        return self.regime.removeprefix("drawn ")

    @property
    def is_drawn(self) -> bool:
        return self.regime != self.kind

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.shape[self.axis]

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def backward(self) -> bool:
        return self.direction == "backward"

    @property
    def problem(self) -> str:
        """The op, unless it is softmax, the shape and the options."""
        op = "" if self.op == "softmax" else f"{self.op} "
        axis = "" if self.axis == -1 or self.op == "merge" else f" axis {self.axis}"
        options = f" ({', '.join(self.options)})" if self.options else ""
        return f"{op}{'x'.join(map(str, self.shape))}{axis}{options}"

    def __str__(self) -> str:
        return f"{self.problem} {self.dtype} {self.direction}"

    def with_fewer_rows(self, max_elements: int) -> "Case":
        """Gives up rows, leading axes first, and width only when one row is still too large."""
        shape = list(self.shape)
        reduced = self.axis % len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: axis == reduced):
            others = math.prod(shape) // shape[axis]
            shape[axis] = max(1, min(shape[axis], max_elements // others))
        return dataclasses.replace(self, shape=tuple(shape))

    def halved(self, max_elements: int, elements: Callable[[Shape], int] = math.prod) -> "Case":
        return dataclasses.replace(self, shape=halved(self.shape, max_elements, elements))


def halved(shape: Shape, max_elements: int, elements: Callable[[Shape], int] = math.prod) -> Shape:
    """Halves the largest size until the `elements` fit, or no size is above 16."""
    while elements(shape) > max_elements and max(shape) > 16:
        shape = tuple(size // 2 if size == max(shape) else size for size in shape)
    return shape


def grid(
    regime: str,
    shapes: Iterable[Shape],
    axis: int = -1,
    *,
    op: str = "softmax",
    dtypes: Sequence[str] = DTYPES,
    directions: Sequence[str] = DIRECTIONS,
    options: tuple[str, ...] = (),
) -> Iterator[Case]:
    for shape in shapes:
        for dtype in dtypes:
            for direction in directions:
                yield Case(regime, op, shape, axis, dtype, direction, options)


class Draw(random.Random):
    """Sizes from a seed: tune on some seeds, and report on a fresh one."""

    def size(self, low: int, high: int) -> int:
        """Even in its logarithm. Half are round, as models' sizes are."""
        size = round(low * (high / low) ** self.random())
        step = max(1, 2 ** (size.bit_length() - 4)) if self.random() < 0.5 else 1
        return max(low, size // step * step)

    def filled(self, *rest: int) -> Shape:
        """With a leading axis that makes it too large for any cache."""
        return max(1, self.size(2**26, 2**27) // math.prod(rest)), *rest
