"""Top-k and top-p that sort only to find a threshold, which `filter_logits` finds with no sort."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jax_softmax._backends.choice import KERNEL_DTYPES
from jax_softmax._fuse.ir.graph import ELEMENTWISE, Node
from jax_softmax._fuse.ir.terms import Term
from jax_softmax._fuse.ir.views import View
from jax_softmax._fuse.match import sorts
from jax_softmax._fuse.match.rankings import (
    Entry,
    Nucleus,
    Ranking,
    Result,
    Sorted,
    Unsorted,
)
from jax_softmax._fuse.model.cost import Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.facts import Facts, Subject
from jax_softmax._fuse.rules.filter_kernels import UnsortedRows
from jax_softmax._fuse.rules.rule import Arrays, Candidate, Refusal, Verdict, attempt

_NARROWEST = 512  # Narrower rows, such as a router's, sort quickly.
_FARTHEST_DRAW = 8


def find(facts: Facts) -> Iterator[Verdict]:
    for ranking in sorts.find(facts.graph, facts.terms, facts.normalisers):
        if ranking.x.shape[-1] >= _NARROWEST and ranking.x.dtype in KERNEL_DTYPES:
            sort = Subject(ranking.step.outputs[0], ranking.step.name, ranking.x.shape)
            subjects = facts.subjects(ranking.values) or [sort]
            yield from attempt(subjects, _propose, facts, ranking, subjects)


def _propose(facts: Facts, ranking: Ranking, subjects: list[Subject]) -> Candidate | None:
    if draw := _draw_in_sorted_order(ranking):
        cure = "jax_softmax.sample draws from the same distribution with no sort"
        raise Refusal("the token is drawn in sorted order, and so depends on the sort", draw, cure)
    results = ranking.results
    if not results:
        return None

    def build(arrays: Arrays) -> list[Array]:
        known = dict(arrays)
        rows = UnsortedRows(ranking, known)
        for value, result in results.items():  # A place may be computed from an earlier count.
            array = rows.compute(result, value.dtype)
            known[value] = View("reshape", array.shape, value.shape)(array).astype(value.dtype)
        return [known[value] for value in results]

    leaves = (leaf for r in results.values() for term in _operands(r) for leaf in term.leaves())
    nuclei = {nucleus.search for result in results.values() if (nucleus := _nucleus(result))}
    has_top_k = not ranking.is_whole or not nuclei
    return Candidate(
        subjects=subjects,
        inputs=[value for value in dict.fromkeys([ranking.x, *leaves]) if value not in results],
        outputs=list(results),
        build=build,
        estimate=_estimate(facts.speeds, ranking),
        interior=ranking.step.outputs,
        kernel="filter_logits",
        absorbed=["sort", *["top-k"] * has_top_k, *["top-p"] * bool(nuclei)],
    )


def _draw_in_sorted_order(ranking: Ranking) -> Node | None:
    """`jax.random.categorical` adds noise, and takes the argmax."""
    layer = [value for value in ranking.values if jnp.issubdtype(value.dtype, jnp.floating)]
    for _ in range(_FARTHEST_DRAW):
        users = dict.fromkeys(user for value in layer for user in value.users)
        for user in users:
            if user.name == "argmax" and user.inputs[0].made_by("add"):
                return user
        layer = [user.outputs[0] for user in users if user.name in ELEMENTWISE]
        layer = [value for value in layer if value.shape[-1:] == (ranking.length,)]
    return None


def _nucleus(result: Result) -> Nucleus | None:
    holder = result if isinstance(result, Entry) else result[0]
    return holder.nucleus if isinstance(holder, Entry | Sorted) else None


def _operands(result: Result) -> Iterator[Term]:
    if nucleus := _nucleus(result):
        yield nucleus.top_p
    if isinstance(result, Entry) and result.place:
        yield result.place.columns
    if isinstance(result, Unsorted) and result.background:
        yield result.background


def _estimate(speeds: Speeds, ranking: Ranking) -> Estimate:
    entries, itemsize = math.prod(ranking.x.shape), ranking.x.dtype.itemsize
    results = ranking.results.values()
    searches = len({nucleus.search for result in results if (nucleus := _nucleus(result))})
    searches += sum(isinstance(result, Entry) and not result.nucleus for result in results)
    is_partial = not ranking.is_whole
    searches += is_partial and any(isinstance(r, Unsorted) or _nucleus(r) for r in results)
    ours = searches * (entries * speeds.filter_entry + speeds.filter_launches)
    if is_partial and ranking.length <= speeds.widest_quick_top_k[itemsize]:
        stock = Cost(both(entries * speeds.quick_top_k_entry + speeds.xla_launch))
    else:
        an_entry = speeds.top_k_entry if is_partial else speeds.sort_entry
        # A sort writes the entries, and their columns or a second copy to merge into.
        stock = Cost(
            both(entries * an_entry + speeds.sort_launches), memory=both(entries * (itemsize + 4))
        )
    return Estimate(stock, Cost(both(ours), memory=both(4 * entries)))
