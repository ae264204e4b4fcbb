"""A 16-bit `x + bias` loses `x` where the bias is large, as an additive mask's is.

So a row that is masked throughout is uniform. A kernel adds in float32, which loses `x` only beside
a bias that is larger still. Softmax ignores a shift, so such a bias can stand in for the code's.
That assumes that the logits themselves are far smaller than a mask.
"""

import math

import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.graph import MARKS, VIEWS, Value
from jax_softmax._fuse.ir.terms import FLOAT32, Term, apply, cast, number

SMALLEST_MASK = 2.0**13
ABSORBS_IN_FLOAT32 = 2.0**40
_FARTHEST_PRODUCT = 12


def may_absorb(bias: Term) -> bool:
    """Whether adding it in 16 bits may lose logits that float32 would keep."""
    if bias.op in ("select_n", "view"):
        return any(map(may_absorb, bias.args[-2:]))
    return bias.number is None or SMALLEST_MASK <= abs(bias.number) < ABSORBS_IN_FLOAT32


def is_the_bias(addend: Term, logits: Value) -> bool:
    """Whether the code shows that of the two, only the addend may be a mask."""
    if addend.shape != logits.shape or _is_choice_of_numbers(addend):
        return True
    for _ in range(_FARTHEST_PRODUCT):
        node = logits.made_by(*VIEWS, *MARKS, "convert_element_type", "mul", "div", "tanh", "add")
        if node is None:
            break
        logits = max(node.inputs, key=lambda value: math.prod(value.shape))
    return logits.made_by("dot_general") is not None


def _is_choice_of_numbers(term: Term) -> bool:
    return term.op == "select_n" and all(arg.op == "number" for arg in term.args[1:])


def magnified(bias: Term, dtype: np.dtype | None = None) -> Term:
    """A bias that absorbs as much in float32 as this one does in `dtype`, by default its own."""
    dtype, rank = dtype or bias.dtype, len(bias.shape)
    factor = float(jnp.finfo(dtype).eps) / float(jnp.finfo(FLOAT32).eps)
    roomy = FLOAT32 if bias.dtype == np.float16 else bias.dtype
    if bias.number is not None:
        return number(bias.number * (factor if may_absorb(bias) else 1), rank, roomy)
    if _is_choice_of_numbers(bias):
        return apply("select_n", bias.args[0], *(magnified(arg, dtype) for arg in bias.args[1:]))

    def constant(scalar: float) -> Term:
        return number(scalar, rank, roomy)

    bias = cast(bias, roomy)
    fixed = apply("stop_gradient", bias)
    bounded = apply("clamp", constant(-ABSORBS_IN_FLOAT32), fixed, constant(ABSORBS_IN_FLOAT32))
    is_mask = apply("ge", apply("abs", fixed), constant(SMALLEST_MASK))
    more = apply("select_n", is_mask, constant(0), apply("mul", bounded, constant(factor)))
    return apply("add", bias, more)
