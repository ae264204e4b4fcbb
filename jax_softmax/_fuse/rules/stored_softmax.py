"""A softmax or log_softmax whose result is stored, as attention's weights are."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_softmax._api.softmax import log_softmax, softmax
from jax_softmax._backends import choice
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.tangents import with_tangent_of
from jax_softmax._fuse.ir.terms import INT32, Term, Terms, apply, iota, is_portable, number
from jax_softmax._fuse.ir.views import View, views_of
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.earlier_steps import ways_to_fold
from jax_softmax._fuse.match.logits import Logits, computed, keep
from jax_softmax._fuse.match.normalisers import Distribution
from jax_softmax._fuse.match.sink_columns import sink_column
from jax_softmax._fuse.model import meshes, passes
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.facts import Facts
from jax_softmax._fuse.rules.rule import Arrays, Candidate, Refusal, Verdict, attempt, cheapest


def find(facts: Facts) -> Iterator[Verdict]:
    for subject in facts.subjects(facts.softmaxes):
        if subject.function != "logsumexp":
            yield from attempt([subject], _propose, facts, subject.value)


def _propose(facts: Facts, value: Value) -> Candidate | None:
    """None if XLA would not store the result."""
    normalised, subjects, terms = facts.softmaxes[value], facts.subjects([value]), facts.terms
    distribution = normalised.distribution
    sink = terms.of_operand(distribution.sink, len(value.shape)) if distribution.sink else None
    if without_sink := _without_sink_column(value, distribution, terms):
        value, distribution, sink = without_sink
    result, after = _after_cast(value)
    if not storage.must_be_stored(result):
        return None
    ways = ways_to_fold(distribution, terms, gives=normalised.function)
    usable = [way for way in ways if not way.is_sliced and way.scale_then_cap()]
    logits = cheapest(facts, usable, gives_rows=False, gives_logs=normalised.function != "softmax")
    if normalised.clears_empty_rows and set(logits.masks) != _own_masks(
        distribution, logits, terms
    ):
        raise Refusal("its `where` follows another mask, which treats an empty row differently")
    sink = sink and logits.pull(sink)

    band, masks = None, logits.masks
    if len(logits.axes) == 1:
        band, masks = indices.split_band(masks, *logits.axes)
    placed, masks = _placed(band, masks, logits)
    logits = logits.but(masks=(keep(masks),) if masks else ())
    operands = [logits.x, *logits.options, *filter(None, [sink])]
    inputs = list(dict.fromkeys(value for term in operands for value in term.leaves()))
    is_masked = bool(masks or band)
    fill = logits.fill if is_masked and not normalised.clears_empty_rows else None
    function = softmax if normalised.function == "softmax" else log_softmax

    def build(arrays: Arrays) -> Sequence[jax.Array]:
        scale, softcap = logits.scale_then_cap() or (None, None)
        named = {"where": keep(masks), "scale": scale, "bias": logits.bias}
        options = {name: computed(term, arrays) for name, term in named.items()}
        x = logits.x(arrays)
        if _can_share_gradient(logits, result.dtype):
            moved = (
                x.astype(jnp.float32) + jnp.asarray(options["bias"], jnp.float32) / options["scale"]
            )
            x = with_tangent_of(x, moved.astype(x.dtype))
            options["bias"] = jax.lax.stop_gradient(options["bias"])
        for name, option in (placed | {"sink": sink}).items():
            options[name] = (
                option(arrays).squeeze(logits.axes) if isinstance(option, Term) else option
            )
        # The cotangent is a temporary, unless the caller supplies it.
        with choice.in_place(not result.is_output), meshes.never_gathering(logits):
            weights = function(
                x,
                logits.axes,
                softcap=softcap,
                fill=fill,
                dtype=result.dtype,
                **options,
            )
        return [functools.reduce(lambda array, view: view(array), after, logits.push(weights))]

    absorbed = [*logits.absorbed, *_band_names(band), *(["sink"] if sink else [])]
    if result.dtype != value.dtype or value.dtype != distribution.logits.dtype:
        absorbed.append("cast")
    return Candidate(
        subjects=subjects,
        inputs=inputs,
        outputs=[result],
        build=build,
        estimate=_estimate(
            facts.speeds, normalised.function, logits, result, bool(sink), is_masked
        ),
        kernel=normalised.function,
        absorbed=absorbed,
    )


def _estimate(
    speeds: Speeds, function: str, logits: Logits, result: Value, has_sink: bool, is_masked: bool
) -> Estimate:
    feeds_product, further_readers = storage.how_read(result)
    has_other_gradient = storage.Survivors([result]).other_gradients(logits.source)
    entries, size = logits.x.size, logits.x.bytes
    read, written = size + passes.source_bytes(logits.options), entries * result.dtype.itemsize
    backward = 2 * written + size
    bias_gradient = size * passes.may_move(logits.bias)
    if passes.is_held(speeds, logits) and not has_sink:
        has_options = is_masked or logits.bias or logits.cap
        factor = speeds.held_masked_training if has_options else speeds.held_training
        # In 16 bits a softcap's arithmetic sets XLA's pace too.
        least = speeds.costly_pass if logits.cap and logits.x.dtype.itemsize == 2 else 0
        training = (read + written + backward) * max(factor, least) + bias_gradient
        stock = ByMode((read + written) * max(speeds.held_forward, least), training)
        stock += ByMode(1, 2) * speeds.xla_launch
    else:
        stock = both(2 * read + written + 8 * entries * has_sink)
        stock += ByMode(0, backward + read + written)
        stock = stock * passes.xla_slowdown(speeds, logits) + ByMode(2, 4) * speeds.xla_launch

    forward = size + sum(term.bytes for term in logits.options) + written
    backward += bias_gradient + 2 * written * further_readers
    # XLA may have to turn the cotangent into the kernel's layout.
    backward += 2 * written * any(not view.keeps_order for view in logits.views)
    slowdown = passes.kernel_slowdown(speeds, function, logits, is_masked)
    ours, memory = passes.preparation(speeds, [logits.x, *logits.options], size)
    ours += both(forward * slowdown.forward) + ByMode(0, backward * slowdown.backward)
    ours += ByMode(1, 2) * speeds.launch + ByMode(0, speeds.xla_launch)
    ours += passes.adding_gradients(logits) * has_other_gradient

    # For the backward pass XLA keeps the logits. A kernel keeps its result, as a product that reads
    # it does anyway, and the logits too for the gradient of a cap or a scale.
    keeps_logits = logits.cap or passes.may_move(logits.scale) or has_other_gradient
    spare = entries * max(speeds.spare_bytes_an_entry, 4 * has_sink)
    return Estimate(
        Cost(stock, memory=ByMode(spare, spare + size * (not keeps_logits))),
        Cost(ours, memory=ByMode(memory, memory + written * (not feeds_product))),
    )


def _can_share_gradient(logits: Logits, result_dtype: Any) -> bool:
    """Whether the bias's gradient can be summed from that of `x`, which spares two reads."""
    if logits.bias is None or logits.cap is not None or logits.scale is None:
        return False
    is_fine_enough = logits.x.dtype == jnp.float32 or logits.x.dtype == result_dtype == jnp.bfloat16
    return is_fine_enough and 2**-20 < abs(logits.scale.number or 0) < 2**20


def _own_masks(distribution: Distribution, logits: Logits, terms: Terms) -> set[Term]:
    assert distribution.mask is not None
    return set(map(logits.pull, indices.conditions(terms(distribution.mask))))


def _without_sink_column(
    value: Value, distribution: Distribution, terms: Terms
) -> tuple[Value, Distribution, Term] | None:
    """`softmax(concatenate([logits, sink]))[..., :-1]`, or with the sink first."""
    column = sink_column(distribution)
    if column is None or distribution.mask is not None or distribution.sink is not None:
        return None
    while (user := value.only_user) and user.name == "convert_element_type":
        if user.outputs[0].dtype not in choice.KERNEL_DTYPES or value.dtype.itemsize < 4:
            return None
        value = user.outputs[0]
    if user is None or not column.is_dropped_by(user):
        return None
    sink = terms.of_operand(column.sink, len(value.shape))
    return user.outputs[0], Distribution(column.logits, distribution.axes), sink


def _after_cast(value: Value) -> tuple[Value, list[View]]:
    """The value as it is stored: after the cast that all its readers share, and views before it."""
    result, views = value, list[View]()
    while user := result.only_user:
        result = user.outputs[0]
        if user.name == "convert_element_type" and result.dtype in choice.KERNEL_DTYPES:
            if result.dtype != value.dtype:
                return result, views
        elif user.name in ("transpose", "reshape", "squeeze") and (steps := views_of(user)):
            if not is_portable(steps[0], result):
                break
            views += steps
        else:
            break
    return value, []


def _placed(
    band: indices.Band | None, masks: tuple[Term, ...], logits: Logits
) -> tuple[dict[str, Any], tuple[Term, ...]]:
    """The band as options that spare reads, and the masks with what those cannot express."""
    if band is None:
        return {}, masks
    shape, (axis,) = logits.x.shape, logits.axes
    if (band.axis, axis) == (len(shape) - 2, len(shape) - 1):
        if (band.left, band.right) == (None, 0):
            return {"causal": True, "query_offset": 0}, masks
        far = max(shape[-2:])
        window = tuple(min(far, far if r is None else r) for r in band[1:])
        return {"window": window, "query_offset": 0}, masks
    if band.left is not None:
        masks = (*masks, indices.band_start(band, shape, axis))
    if band.right is None:
        return {}, masks
    reach = number(min(band.right, shape[axis]) + 1, len(shape), INT32)
    return {"lengths": apply("add", iota(shape, band.axis), reach)}, masks


def _band_names(band: indices.Band | None) -> list[str]:
    if band is None:
        return []
    return ["causal"] if (band.left, band.right) == (None, 0) else ["window"]
