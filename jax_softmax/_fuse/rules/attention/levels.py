"""Recognises an additive mask: a bias that holds only 0 and a few numbers that absorb a score."""

import itertools
import math
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from jax_softmax._fuse.ir.terms import BOOL, Term, apply, cast, narrowest, number
from jax_softmax._fuse.match import indices

_MOST_LEVELS = 8
# A sum that is rounded to a multiple of this keeps nothing of an ordinary score.
_COARSE = 32
# Of two logits this far apart, the lower has no weight, whatever scores are added to them.
_GAP = 2.0**12

_ARITHMETIC = {
    **dict.fromkeys(("cast", "view", "settled", "stop_gradient"), np.positive),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "log": np.log,
}


def absorbing(dtype: np.dtype) -> float:
    """At or below this, a number in that dtype does not change when a score is added to it."""
    return -_COARSE / float(jnp.finfo(dtype).eps)


def levels(term: Term, assumed: Mapping[Term, bool] | None = None) -> set[float] | None:
    """The values that the term can take, if they are few and known."""
    if term.number is not None:
        return {float(term.number)}
    if term.dtype == BOOL:
        return {float(assumed[term])} if assumed and term in assumed else {0.0, 1.0}
    if term.op == "leaf":
        data = indices.constant(term)
        ends = [] if data is None else [data.min(), data.max()]
        return set(map(float, ends)) if ends and np.isin(data, ends).all() else None
    operands = [levels(arg, assumed) for arg in term.args]
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands) or term.op not in (*_ARITHMETIC, "select_n"):
        return None
    if term.op == "select_n":
        found = set().union(*(known[1 + int(choice)] for choice in known[0]))
    else:
        with np.errstate(all="ignore"):
            results = [_ARITHMETIC[term.op](*numbers) for numbers in itertools.product(*known)]
            found = {float(np.asarray(result).astype(term.dtype)) for result in results}
    return found if len(found) <= _MOST_LEVELS and not any(map(math.isnan, found)) else None


def masks_and_biases(addend: Term, dtype: np.dtype) -> tuple[list[Term], list[Term]]:
    """Takes apart what is added to scores in that dtype, if there is a mask in it."""
    parts = list(_addends(addend))
    masks = [part for part in parts if _is_mask(part, dtype)]
    biases = [part for part in parts if part not in masks] if masks else [narrowest(addend)]
    return [cast(mask, dtype) for mask in masks], [bias for bias in biases if bias.number != 0]


def _addends(term: Term) -> Iterator[Term]:
    term = narrowest(term)
    if term.op == "add":
        for arg in term.args:
            yield from _addends(arg)
    else:
        yield term


def _is_mask(term: Term, dtype: np.dtype) -> bool:
    """Whether the term, added to scores in that dtype, leaves each as it is or absorbs it."""
    found = levels(term) or set()
    return 0 in found and len(found) > 1 and max(found - {0}) <= absorbing(dtype)


def are_far_apart(found: set[float]) -> bool:
    return all(high - low >= _GAP for low, high in itertools.pairwise(sorted(found)))


def conditions(term: Term, is_zero: bool = True) -> tuple[Term, ...]:
    """Boolean terms that all hold exactly where the term is 0, or where it is not."""
    for flag, wanted in itertools.product(dict.fromkeys(_flags(term)), (True, False)):
        zero, other = (levels(term, {flag: case}) for case in (wanted, not wanted))
        if zero == {0} and other and 0 not in other:
            return tuple(indices.conditions(flag, wanted == is_zero))
    return (apply("eq" if is_zero else "ne", term, number(0, len(term.shape), term.dtype)),)


def _flags(term: Term) -> Iterator[Term]:
    if term.dtype == BOOL:
        yield term
    else:
        for arg in term.args:
            yield from _flags(arg)


def holds_a_flag(term: Term) -> bool:
    """Whether the term, or a part of it as a sum or a product, has two or more known levels."""
    if len(levels(term) or ()) > 1:
        return True
    return term.op in ("add", "mul", "div", "cast") and any(map(holds_a_flag, term.args))


def holds_a_fill(term: Term) -> bool:
    """Whether a number in the term is as low as only a mask's would be."""
    is_low = term.number is not None and term.number <= -_GAP
    return is_low or any(map(holds_a_fill, term.args))
