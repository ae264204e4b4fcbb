"""What the readers of a softmax compute: sums of a few quantities of each row."""

import dataclasses
import math
from typing import NamedTuple

from jax_softmax._fuse.ir.graph import Node, Value
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.ir.views import Axes, Shape, View
from jax_softmax._fuse.match.indices import Labels
from jax_softmax._fuse.match.normalisers import Distribution

# The leaf that stands for the label's log-probability in a formula.
LOG_PROB = Value(None)


class Rows(NamedTuple):
    """A distribution as a reader sees it."""

    distribution: Distribution
    views: tuple[View, ...] = ()
    is_frozen: bool = False  # It has passed through `stop_gradient`.

    @property
    def axes(self) -> Axes:
        axes = self.distribution.axes
        for view in self.views:
            axes = view.moved(axes) or axes
        return axes

    @property
    def shape(self) -> Shape:
        return self.views[-1].after if self.views else self.distribution.logits.shape

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class Part:
    """`where(gates, factor * weight * quantity, 0)`, for each row.

    | quantity     | operand | is                                        |
    | logsumexp    |         | logsumexp(logits)                         |
    | peak         |         | max(logits)                               |
    | exp_sum      |         | sum(exp(logits - peak))                   |
    | frozen_sum   |         | the same with `stop_gradient(peak)`       |
    | logit        | labels  | logits[label]                             |
    | log_prob     | labels  | log p[label], or `formula` of that        |
    | log_prob_sum |         | sum(log p)                                |
    | other_sum    | labels  | the same without the label's entry        |
    | entropy      |         | -sum(p log p)                             |
    | divergence   | other   | sum(p (log p - log q))                    |
    | soft_loss    | targets | -sum(targets * log p)                     |
    | mean_logit   |         | sum(p * logits), only on its way to entropy |
    """

    quantity: str
    rows: Rows
    labels: Labels | None = None
    other: Rows | None = None
    targets: Term | None = None
    formula: Term | None = None
    factor: float = 1.0
    weight: Term | None = None
    gates: tuple[Term, ...] = ()
    guards: tuple[Term, ...] = ()  # The sum takes only the entries where they all hold.
    skips_zero_targets: bool = False  # They get no gradient.
    hides_nan: bool = False  # A test of each entry's weight makes a row with no weight give 0.
    is_difference: bool = False  # A log_prob that the code writes as `logit - logsumexp`.
    is_shifted: bool = False  # Such a difference, of logits less their maximum. That cancels.


class Reader(NamedTuple):
    """`value` is the sum of the parts and of the `rest`, summed again over the axes `summed`."""

    value: Value
    parts: tuple[Part, ...]
    shape: Shape  # Of the array that it reduces.
    summed: Axes = ()
    gather: Node | None = None  # The one that takes the label's entry.
    rest: tuple[tuple[float, Value], ...] = ()  # Each with its factor.
