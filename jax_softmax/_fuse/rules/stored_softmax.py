"""A softmax or log_softmax whose result is stored, as attention's weights are."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_softmax._api.softmax import log_softmax, softmax
from jax_softmax._backends import choice
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.graph import Value
from jax_softmax._fuse.ir.terms import INT32, Term, Terms, apply, iota, is_portable, number
from jax_softmax._fuse.ir.views import View, per_row, views_of
from jax_softmax._fuse.match import indices
from jax_softmax._fuse.match.logits import Logits, candidates, computed, keep
from jax_softmax._fuse.match.normalisers import Distribution, Normalised, uncast
from jax_softmax._fuse.model import cost, meshes
from jax_softmax._fuse.rules.rule import Arrays, Left, Proposal, Rewrite, cheapest, when_it_pays
from jax_softmax._fuse.rules.tangents import with_tangent_of


def propose(value: Value, normalised: Normalised, terms: Terms) -> Proposal | None:
    """None if XLA would not store the result."""
    distribution, place = normalised.distribution, value.node
    assert place is not None
    sink = terms.of_operand(distribution.sink, len(value.shape)) if distribution.sink else None
    if without_sink := _without_sink_column(value, distribution, terms):
        value, distribution, sink = without_sink
    result, after = _after_cast(value)
    if not storage.must_be_stored(result):
        return None
    usable = [c for c in candidates(distribution, terms) if not c.is_sliced and c.scale_then_cap()]
    logits = cheapest(usable, gives_rows=False)
    if normalised.clears_empty_rows and set(logits.masks) != _own_masks(
        distribution, logits, terms
    ):
        raise Left("its `where` follows another mask, and the two treat an empty row differently")
    sink = sink and logits.pull(sink)

    band, masks = None, logits.masks
    if len(logits.axes) == 1:
        band, masks = indices.split_band(masks, *logits.axes)
    placed, masks = _placed(band, masks, logits)
    logits = logits.but(masks=(keep(masks),) if masks else ())
    operands = [logits.x, *logits.options, *filter(None, [sink])]
    inputs = list(dict.fromkeys(value for term in operands for value in term.leaves()))
    has_other_gradient = storage.Survivors([result]).other_gradients(logits.source)
    stored = cost.Result(
        normalised.function, result.dtype.itemsize, bool(sink), *storage.how_read(result)
    )
    is_masked = bool(masks or band)
    when = when_it_pays(cost.of_stored_result(logits, stored, has_other_gradient, is_masked))
    fill = logits.fill if is_masked and not normalised.clears_empty_rows else None
    function = softmax if normalised.function == "softmax" else log_softmax

    def compute(arrays: Arrays) -> Sequence[jax.Array]:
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
    rewrite = Rewrite(inputs, [result], compute, place, when)
    return Proposal(rewrite, normalised.function, tuple(dict.fromkeys(absorbed)))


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
    join = distribution.logits.made_by("concatenate")
    if join is None or len(join.inputs) != 2 or distribution.axes != (join.params["dimension"],):
        return None
    if distribution.mask is not None or distribution.sink is not None:
        return None
    (axis,) = distribution.axes
    while (user := value.only_user) and user.name == "convert_element_type":
        if user.outputs[0].dtype not in choice.KERNEL_DTYPES or value.dtype.itemsize < 4:
            return None
        value = user.outputs[0]
    views = views_of(user) if user else None
    for start, (logits, column) in enumerate((join.inputs, join.inputs[::-1])):
        starts = tuple(start * (a == axis) for a in range(len(value.shape)))
        is_dropped = views == [View("slice", value.shape, logits.shape, starts)]
        if user and is_dropped and column.shape == per_row(value.shape, (axis,)):
            return user.outputs[0], Distribution(uncast(logits), (axis,)), terms(column)
    return None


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
