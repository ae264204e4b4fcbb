"""Groups the softmaxes that some reader takes together, such as the two of a divergence."""

from collections.abc import Sequence

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.match.normalisers import Distribution
from jax_softmax._fuse.match.parts import Part, Reader, Rows
from jax_softmax._fuse.match.readers import find as find_readers
from jax_softmax._fuse.rules.facts import Facts, Softmaxes


def find_families(facts: Facts) -> list[tuple[Softmaxes, list[Reader]]]:
    """Each with its readers, in the order of the program."""
    groups: dict[Distribution, tuple[Softmaxes, list[Reader]]] = {}
    for value, normalised in facts.softmaxes.items():
        groups.setdefault(normalised.distribution, ({}, []))[0][value] = normalised
    for reader in find_readers(facts.normalisers, facts.terms, reads_sums=not facts.has_tangents):
        read = [rows.distribution for p in reader.parts for rows in (p.rows, p.other) if rows]
        if not all(distribution in groups for distribution in read):
            continue
        members, own = joint = groups[read[0]]
        own.append(reader)
        for distribution in read[1:]:
            if (other := groups[distribution]) is not joint:
                members.update(other[0])
                own += other[1]
                groups.update({normalised.distribution: joint for normalised in other[0].values()})
    place = {value: place for place, value in enumerate(facts.softmaxes)}
    result = []
    for members, own in {id(group): group for group in groups.values()}.values():
        in_order = {value: members[value] for value in sorted(members, key=place.__getitem__)}
        result.append((in_order, _without_lone_logits(_with_logsumexps(in_order, own))))
    return result


def _with_logsumexps(members: Softmaxes, readers: Sequence[Reader]) -> list[Reader]:
    """Adds each logsumexp that is needed for its own sake."""
    readers = list(readers)
    for value, (function, distribution, _) in list(members.items())[::-1]:
        if function == "logsumexp" and storage.Survivors(r.value for r in readers).needs(value):
            part = Part("logsumexp", Rows(distribution))
            readers.append(Reader(value, (part,), distribution.logits.shape))
    return readers


def _without_lone_logits(readers: list[Reader]) -> list[Reader]:
    """XLA gathers a logit faster. A kernel helps only if its gradient cancels a softmax's."""
    quantities = {part.quantity for reader in readers for part in reader.parts}
    if quantities & {"logsumexp", "log_prob"}:
        return readers
    return [reader for reader in readers if any(p.quantity != "logit" for p in reader.parts)]
