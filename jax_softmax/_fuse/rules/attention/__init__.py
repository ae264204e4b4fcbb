"""A product, a softmax and a second product become one call of `attention`.

match     describes one attention, from the modules below it
paths     the two products, and the steps between them
operands  the queries, keys and values, and the precision that is asked for
roles     which axes are the batch, the heads, the queries and the keys
scores    the steps as a scale, a softcap, a bias, masks and dropout
masks     the options that let the kernel skip tiles; `levels` recognises additive masks
call      computes it
cost      what that gains
"""

import math
from collections.abc import Iterator

from jax_softmax._backends.attention.plan import DEPTH_STEP
from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.ir.factors import extent, finest
from jax_softmax._fuse.rules.attention import call, cost
from jax_softmax._fuse.rules.attention.masks import joint_shape
from jax_softmax._fuse.rules.attention.match import Attention, Describer, Weighting
from jax_softmax._fuse.rules.facts import Facts, Subject
from jax_softmax._fuse.rules.rule import Candidate, Refusal, Verdict, attempt


def find(facts: Facts) -> Iterator[Verdict]:
    if facts.platform != "gpu" or facts.has_tangents:
        return
    describer = Describer(facts.terms)
    for subject, softmax in _softmaxes(facts):
        yield from attempt([subject], _propose, facts, describer, subject, softmax)


def _softmaxes(facts: Facts) -> Iterator[tuple[Subject, Weighting]]:
    for subject in facts.subjects(facts.softmaxes):
        weights, user = subject.value, subject.value.only_user
        if subject.function == "log_softmax" and user and user.name == "exp":
            weights = user.outputs[0]
        if (found := facts.softmaxes.get(weights)) and found.function == "softmax":
            yield subject, Weighting(weights, found.distribution, found.clears_empty_rows)
    whole = {found.distribution for found in facts.softmaxes.values()}
    for value, total in facts.exp_sums.items():
        results = (result for user in total.exponentials.users for result in user.outputs)
        if total.distribution not in whole and facts.normalisers.keys().isdisjoint(results):
            subject = Subject(total.exponentials, "softmax", total.exponentials.shape)
            yield subject, Weighting(total.exponentials, total.distribution, total=value)


def _propose(
    facts: Facts, describer: Describer, subject: Subject, softmax: Weighting
) -> Candidate | None:
    """None if the softmax does not lie between two products."""
    readings = list(describer.readings(softmax))
    found = [reading for reading in readings if isinstance(reading, Attention)]
    if not found:
        if refusal := next((r for r in readings if isinstance(r, Refusal)), None):
            raise refusal
        return None
    # A product that is added to another may be the scores, a part of them, or a bias.
    attention = min(found, key=_operand_entries)
    call.check_sharding(attention)
    path = attention.path
    steps = (step.node.outputs[0] for step in (*path.before, *path.after))
    return Candidate(
        subjects=[subject],
        inputs=attention.inputs,
        # With a result that is already normalised, the code's own division is by 1.
        outputs=[path.result.value, *filter(None, [softmax.total])],
        build=lambda arrays: call.results(attention, arrays, softmax.total),
        estimate=cost.estimate(_problem(attention), facts.speeds),
        interior=[*(p.node.outputs[0] for p in path.products), *steps, softmax.weights],
        kernel="attention",
        absorbed=list(_absorbed(attention)),
    )


def _operand_entries(attention: Attention) -> int:
    roles = attention.roles
    rows = sum(extent(finest(*own[:-1])) for own in (roles.of_query, roles.of_key))
    others = extent(finest(*roles.of_value)) + math.prod(attention.masks.bias_shape or [0])
    return rows * attention.path.depth + others


def _problem(attention: Attention) -> cost.Problem:
    roles, masks = attention.roles, attention.masks
    depths = attention.path.depth, extent(roles.value_depth)
    shapes = masks.where_shape, joint_shape(attention.dropout)
    bias, bias_shape, key = masks.bias, masks.bias_shape, attention.pairs[0].key
    is_sliced = key.value.origin == "sliced" or key.value.made_by("slice", "dynamic_slice")
    is_moved = bool(is_sliced) or key.factors != finest(*roles.of_key) or len(attention.pairs) > 1
    return cost.Problem(
        batch=extent(finest(*roles.batch)),
        queries=extent(roles.queries),
        keys=extent(roles.keys),
        heads=extent(roles.heads),
        key_heads=extent(roles.key_heads),
        depths=depths,
        score_bytes=attention.path.first.outputs[0].dtype.itemsize,
        is_repeated=key.is_repeated,
        is_copied=is_moved or any(depth % DEPTH_STEP for depth in depths),
        has_softcap=bool(attention.softcap),
        has_dropout=bool(attention.dropout),
        band=masks.band,
        mask_entries=[math.prod(shape) for shape in shapes if shape],
        bias_bytes=math.prod(bias_shape or [0]) * (bias.dtype.itemsize if bias else 2),
        is_bias_stored=bias is not None and storage.is_free(bias) and not masks.ranks,
    )


def _absorbed(attention: Attention) -> Iterator[str]:
    if attention.pairs[0].key.is_repeated or attention.value.is_repeated:
        yield "repeat"
    if len(attention.pairs) > 1:
        yield "added product"
    if attention.scale and attention.scale.number != 1:
        yield "scale"
    if attention.softcap:
        yield "softcap"
    yield from attention.masks.names
    if attention.sink:
        yield "sink"
    if attention.dropout:
        yield "dropout"
