"""A product and the loss of its rows are computed a chunk of tokens at a time, and store no logits.

product  the hidden states and the kernel that make the logits
chunk    what becomes of one chunk: the passes of the row loss, and any argmax
total    the weighted sum after the loss, whose weights are known before the logits are
call     computes it all
cost     what that gains
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jax_softmax._fuse.ir import storage
from jax_softmax._fuse.match.parts import Reader
from jax_softmax._fuse.rules.facts import Facts, Softmaxes
from jax_softmax._fuse.rules.head import cost
from jax_softmax._fuse.rules.head.call import HeadCall
from jax_softmax._fuse.rules.head.chunk import Chunk
from jax_softmax._fuse.rules.head.product import product_of
from jax_softmax._fuse.rules.head.total import Total, find_total
from jax_softmax._fuse.rules.row_losses.cost import estimate as estimate_rows
from jax_softmax._fuse.rules.row_losses.families import find_families
from jax_softmax._fuse.rules.row_losses.passes import Passes, ways_to_read
from jax_softmax._fuse.rules.rule import Candidate, Refusal, Verdict, attempt

_CURE = "jax_softmax.linear_log_prob holds one chunk of the logits, for one more product"


def find(facts: Facts) -> Iterator[Verdict]:
    if facts.has_tangents:
        return
    for members, readers in facts.of(find_families):
        parts = [part for reader in readers for part in reader.parts]
        if not any(part.labels for part in parts) or not cost.may_pay(parts[0].rows.shape):
            continue
        try:
            passes = Passes(facts, parts, ways_to_read(facts, parts))
        except Refusal:  # The rule for row losses gives the reason.
            continue
        product = product_of(passes.kernels[0].logits, facts.terms)
        if product is None or not (chunking := cost.best_chunking(product, facts.speeds)):
            continue
        subjects, total, obstacle = facts.subjects(members), None, None
        try:
            total = find_total(facts.graph, product, readers)
        except Refusal as refusal:
            obstacle = dataclasses.replace(refusal, cure=_CURE, subjects=subjects)
        for verdict in attempt(
            subjects, _propose, facts, members, readers, passes, chunking, total
        ):
            yield verdict
            if obstacle and isinstance(verdict, Candidate):
                yield obstacle  # Why the candidate will lose where there is a gradient.


def _propose(
    facts: Facts,
    members: Softmaxes,
    readers: Sequence[Reader],
    passes: Passes,
    chunking: cost.Chunking,
    total: Total | None,
) -> Candidate:
    if any(logits.guard for logits in passes.logits.values()):
        raise Refusal("its logits are tested at run time, for a clip or a NaN", cure=_CURE)
    product = chunking.product
    chunk = Chunk(product, passes.kernels, readers, chunking.chunk_size)
    survivors = storage.Survivors([total.value] if total else [])
    needed = [reader for reader in readers if survivors.needs(reader.value)]
    call = HeadCall(product, chunk, passes, readers, total, needed)
    rows = estimate_rows(facts.speeds, readers, passes.logits, passes.kernels, call.inputs)
    absorbed = ["product", *(name for logits in passes.logits.values() for name in logits.absorbed)]
    absorbed += ["argmax"] * bool(chunk.guesses) + ["weighted sum"] * bool(total)
    normalised = [value for value, found in members.items() if found.function != "logsumexp"]
    return Candidate(
        subjects=facts.subjects(members),
        inputs=call.inputs,
        outputs=call.outputs,
        build=call,
        estimate=cost.estimate(chunking, rows, bool(total), chunk.head.is_plain_loss),
        interior=[*product.node.outputs, *normalised],
        kernel="linear_cross_entropy" if total else "linear_log_prob",
        absorbed=absorbed,
    )
