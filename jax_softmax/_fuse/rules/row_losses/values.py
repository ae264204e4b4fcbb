"""Turns the kernels' results into the values of the readers that they replace."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.tangents import with_tangent_of
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.ir.views import View, per_row
from jax_softmax._fuse.match.logits import keep
from jax_softmax._fuse.match.parts import LOG_PROB, Part, Reader
from jax_softmax._fuse.rules.row_losses.guarded import for_all_examples
from jax_softmax._fuse.rules.row_losses.row_pass import DISTRIBUTION_KERNELS, RowPass
from jax_softmax._fuse.rules.rule import Arrays


def total(reader: Reader, values: Sequence[Array], arrays: Arrays) -> Array:
    """The reader's value, from those of its parts."""
    result = functools.reduce(operator.add, values)
    for factor, addend in reader.rest:
        term = jnp.asarray(arrays[addend]).astype(result.dtype)
        result += factor * View("reshape", term.shape, result.shape)(term)
    return result.sum(reader.summed) if reader.summed else result


def keeping_index_checks(reader: Reader, rows: Array, arrays: Arrays) -> Array:
    """`rows`, beside a copy of the reader's gather that `checkify` checks and XLA then drops.

    They have one entry for each row of the reader. The gather's indices must be among `arrays`.
    """
    gather = reader.gather
    if gather is None or not isinstance(indices := arrays[gather.inputs[1]], jax.core.Tracer):
        return rows
    (axis,), operand = reader.parts[0].rows.axes, gather.inputs[0]
    column = View("reshape", rows.shape, per_row(operand.shape, (axis,)))(lax.stop_gradient(rows))
    (copy,) = gather.bind([jnp.broadcast_to(column.astype(operand.dtype), operand.shape), indices])
    return jnp.where(True, rows, View("reshape", copy.shape, rows.shape)(copy).astype(rows.dtype))


def inputs(readers: Sequence[Reader]) -> list[Value]:
    """What this module reads for them, beside the kernels' results."""
    terms = (term for reader in readers for part in reader.parts for term in _operands(part))
    found = [leaf for term in terms for leaf in term.leaves() if leaf is not LOG_PROB]
    found += [addend for reader in readers for _, addend in reader.rest]
    return found + [reader.gather.inputs[1] for reader in readers if reader.gather]


def _operands(part: Part) -> list[Term]:
    labels = part.labels and part.labels.columns
    return list(filter(None, (labels, part.formula, part.weight, *part.gates, *part.guards)))


def value(part: Part, kernel: RowPass, results: Mapping[str, Array], arrays: Arrays) -> Array:
    """One part, lined up with its reader."""
    results = {name: kernel.logits.push(result) for name, result in results.items()}
    coefficient = part.factor
    if part.quantity in ("log_prob_sum", "other_sum"):
        # The sum could overflow before a small weight brings it back.
        found, coefficient = _mean(part, kernel, results, arrays), coefficient * part.rows.width
    elif part.is_difference and "logsumexp" in results and not part.is_shifted:
        found = _if_label_fits(part, results["logit"], arrays) - results["logsumexp"]
    elif part.is_difference and part.labels and part.labels.is_nan_outside:
        # A label out of range gives NaN, with the gradient of the logsumexp alone.
        found = results["log_prob"] - jnp.where(_label_fits(part, arrays), 0, results["logit"])
        found += _if_label_fits(part, jnp.zeros_like(found), arrays)
    else:
        found = results[part.quantity]
        if part.formula is not None:
            # A label out of range reads another class. Its -inf would spoil the gradient.
            found = _if_label_fits(part, found, arrays, fill=-1.0)
            leaves = {v: found if v is LOG_PROB else arrays[v] for v in part.formula.leaves()}
            found = part.formula(leaves).astype(jnp.float32)
        found = _if_label_fits(part, found, arrays) if part.labels else found
    if part.hides_nan and part.quantity in DISTRIBUTION_KERNELS:
        found = _without_nan(part, found, kernel, arrays)
    if part.weight is not None:
        weight = part.weight(arrays).astype(jnp.float32) * coefficient
        # Only the kernel's sum may have overflowed, so a weight of 0 gives 0.
        is_spoilt = ~jnp.isfinite(found) if part.hides_nan else jnp.isinf(found)
        found = jnp.where((weight == 0) & is_spoilt, 0, found) * weight
    elif coefficient != 1:
        found *= coefficient
    return jnp.where(gate(arrays), found, 0) if (gate := keep(part.gates)) else found


def _if_label_fits(part: Part, found: Array, arrays: Arrays, fill: float | None = None) -> Array:
    """For a label that is out of range, what the code gives or this `fill`. Otherwise `found`."""
    assert part.labels is not None
    if part.labels.outside == "clip":
        return found
    fill = part.labels.fill if fill is None else fill
    outside = fill if part.labels.outside == "fill" else lax.stop_gradient(found)
    return jnp.where(_label_fits(part, arrays), found, outside)


def _label_fits(part: Part, arrays: Arrays) -> Array:
    assert part.labels is not None
    labels = part.labels.columns(arrays)
    return (labels >= 0) & (labels <= min(part.rows.width - 1, jnp.iinfo(labels.dtype).max))


def _mean(part: Part, kernel: RowPass, results: Mapping[str, Array], arrays: Arrays) -> Array:
    """A sum of log-probabilities, over the row's width."""
    skips_masked = "kept_mean" in results and kernel.skips_masked(part)
    mean = results["kept_mean" if skips_masked else "mean"]
    if part.labels is None:
        return mean
    is_summed = _label_fits(part, arrays) & (results["label_is_kept"] if skips_masked else True)
    by_difference = mean - jnp.where(is_summed, results["log_prob"], 0) / part.rows.width

    # That has the right derivatives, but an extreme label would round the other entries away.
    (axis,), logits = part.rows.axes, kernel.logits
    entries = logits.push(dataclasses.replace(logits, unwritten=()).entries()(arrays))
    log_probs = (entries - results["max"] - results["log_sum"]) / part.rows.width
    labels = part.labels.columns(arrays)
    columns = lax.broadcasted_iota(jnp.int32, per_row(entries.shape, _all_but(axis, entries)), axis)
    is_other = ~_label_fits(part, arrays) | (columns != labels.astype(jnp.int32))
    if guard := keep(part.guards):
        is_other &= guard(arrays)
    exact = jnp.where(is_other, log_probs, 0).sum(axis, keepdims=True)
    return with_tangent_of(lax.stop_gradient(exact), by_difference)


def _all_but(axis: int, array: Array) -> tuple[int, ...]:
    return tuple(other for other in range(array.ndim) if other != axis)


def _without_nan(part: Part, found: Array, kernel: RowPass, arrays: Arrays) -> Array:
    """0 for the rows in which the code's test drops every entry. Only a NaN makes XLA look."""
    is_nan, axes, logits = jnp.isnan(found), part.rows.axes, kernel.logits
    arrays = dict(arrays)  # Nothing that a branch computes may be remembered outside it.

    def has_no_targets() -> Array:
        assert part.targets is not None
        return (part.targets(arrays) == 0).all(axes, keepdims=True)

    def has_no_softmax() -> Array:
        entries = dataclasses.replace(logits, unwritten=()).entries()(arrays)
        return ~(logits.push(entries) < jnp.inf).all(axes, keepdims=True)

    tests: dict[str, Callable[[], Array]] = {
        "soft_loss": has_no_targets,
        "divergence": has_no_softmax,
    }
    if test := tests.get(part.quantity):
        has_no_nan = for_all_examples(~is_nan.any())
        is_nan = lax.cond(has_no_nan, lambda: is_nan, lambda: is_nan & test())
    return jnp.where(is_nan, 0, found)
