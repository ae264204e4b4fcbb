"""Restates the passes of a row loss, and any argmax beside it, for one chunk of the logits."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_softmax._api.cross_entropy import log_terms_and_gradient
from jax_softmax._backends import choice, mesh
from jax_softmax._fuse.ir.graph import ELEMENTWISE, MARKS, VIEWS, Node, Value
from jax_softmax._fuse.ir.terms import Term, Terms, apply
from jax_softmax._fuse.ir.views import View, clipped, per_row
from jax_softmax._fuse.match.logits import computed
from jax_softmax._fuse.match.parts import Reader
from jax_softmax._fuse.rules.head.product import Product, views_in
from jax_softmax._fuse.rules.row_losses.row_pass import RowPass
from jax_softmax._fuse.rules.rule import Arrays, Refusal
from jax_softmax._ops.linear.head import Head
from jax_softmax._primitive.multiplication import multiplied

SQUARE = "logsumexp_squared"  # A result beside those of `RowPass`, for a z-loss.

_QUANTITIES = {"logit", "log_prob", "log_prob_sum", "logsumexp", "entropy"}
_LOGITS = Value(None)  # The leaf that stands for a chunk of them.
_MOST_CLASSES_OF_A_GUESS = 2**24  # A head's results are floats.


class Guess(NamedTuple):
    """An argmax over the classes, as an accuracy has."""

    node: Node
    entries: Term  # What it reads, for a chunk.
    views: tuple[View, ...]  # From the product's `x` to what it reads.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _HeadOfPasses(Head):
    """Its terms have the rank of a chunk, and each of their leaves is the logits or an operand."""

    passes: tuple[RowPass, ...] = dataclasses.field(hash=False)
    guesses: tuple[Term, ...]
    leaves: tuple[tuple[str, Term], ...]  # By the operand's name.
    per_token: frozenset[str]
    is_plain_loss: bool  # One pass gives its gradient too.

    @property
    def results(self) -> tuple[str, ...]:
        names = [f"{n}{place}" for place, p in enumerate(self.passes) for n in results_of(p)]
        return (*names, *(f"guess{place}" for place in range(len(self.guesses))))

    @property
    def shared(self) -> frozenset[str]:
        return super().shared | {name for name, _ in self.leaves} - self.per_token

    def of_logits(self, logits: jax.Array, operands: mesh.Arrays) -> mesh.Arrays:
        arrays, results = self._after_guesses(logits, operands)
        for place, row_pass in enumerate(self.passes):
            with choice.avoids_gathers(True):
                found = dataclasses.replace(row_pass, axis_name=self.axis_names or None)(arrays)
            if SQUARE in results_of(row_pass):
                found[SQUARE] = multiplied(found["logsumexp"], found["logsumexp"])
            results |= {f"{name}{place}": found[name][:, 0] for name in results_of(row_pass)}
        return results

    def with_gradients(
        self,
        logits: jax.Array,
        operands: mesh.Arrays,
        weights: mesh.Arrays,
        wanted: tuple[str, ...],
    ) -> tuple[mesh.Arrays, mesh.Arrays]:
        if wanted or not self.is_plain_loss:
            with choice.in_place(len(self.passes) == 1):
                return self.pullback(logits, operands, weights, wanted)
        arrays, results = self._after_guesses(logits, operands)
        (row_pass,) = self.passes
        # The gradient is `of_softmax * p + of_label * one_hot`. The second factor is minus the
        # first, or else 0, where the code gives a label out of range no logit.
        of_softmax = weights["logsumexp0"] - weights["log_prob0"]
        of_label = weights["logit0"] + weights["log_prob0"]
        assert row_pass.labels is not None
        labels = clipped(row_pass.labels(arrays), row_pass.width)[:, 0]
        scale, softcap = row_pass.logits.scale_then_cap() or (None, None)
        with choice.avoids_gathers(True):
            terms, d_logits = log_terms_and_gradient(
                arrays[_LOGITS],
                jnp.where((of_label == 0) & (of_softmax != 0), -1, labels),
                of_softmax,
                scale=computed(scale, arrays),
                softcap=softcap,
                axis_name=self.axis_names or None,
            )
        assert terms.log_prob is not None and terms.logit is not None
        results |= {"log_prob0": terms.log_prob, "logit0": terms.logit}
        return results | {"logsumexp0": terms.max + terms.log_sum}, {"logits": d_logits}

    def _after_guesses(
        self, logits: jax.Array, operands: mesh.Arrays
    ) -> tuple[dict[Value, jax.Array], mesh.Arrays]:
        """The leaves' arrays, and the guesses."""
        arrays = {_LOGITS: logits}
        for name, leaf in self.leaves:
            operand = operands[name]
            arrays[leaf.what] = (
                operand[:, None] if name in self.per_token else operand.reshape(1, -1)
            )
        frozen = dict(zip(arrays, jax.lax.stop_gradient(list(arrays.values())), strict=True))
        guesses = {f"guess{place}": self._argmax(t(frozen)) for place, t in enumerate(self.guesses)}
        if guesses:  # They must come first, or XLA copies the logits that a gradient overwrites.
            arrays[_LOGITS], guesses = jax.lax.optimization_barrier((logits, guesses))
        return arrays, guesses

    def _argmax(self, entries: jax.Array) -> jax.Array:
        columns = jnp.argmax(entries, 1).astype(jnp.float32)
        if not (names := self.axis_names):
            return columns
        columns += jax.lax.axis_index(names) * entries.shape[1]
        peaks, columns = jax.lax.all_gather((entries.max(1), columns), names)
        return jnp.take_along_axis(columns, peaks.argmax(0, keepdims=True), 0)[0]


def results_of(row_pass: RowPass) -> list[str]:
    """Those that its readers may need."""
    if row_pass.is_distribution_function:
        return sorted(row_pass.quantities)
    names = ["logsumexp", *["log_prob", "logit"] * bool(row_pass.labels)]
    if "log_prob_sum" in row_pass.quantities:
        names += ["mean", *["kept_mean"] * bool(row_pass.logits.masks)]
    return names + [SQUARE] * ("logsumexp" in row_pass.quantities)


class Chunk:
    """The `head`, and the operands that it takes beside those of the product."""

    def __init__(
        self, product: Product, passes: Sequence[RowPass], readers: Sequence[Reader], size: int
    ) -> None:
        self._product = product
        self._operands: dict[Term, tuple[str, Term]] = {}  # With its name, and its leaf in a chunk.
        self._per_token: set[str] = set()
        restated = tuple(map(self._restated, passes))
        self.guesses = list(self._guesses())
        self.head = _HeadOfPasses(
            chunk_size=size,
            precision=product.precision,
            product_dtype=product.logits.x.dtype,
            passes=restated,
            guesses=tuple(guess.entries for guess in self.guesses),
            leaves=tuple(self._operands.values()),
            per_token=frozenset(self._per_token),
            is_plain_loss=len(passes) == 1 and _is_plain_loss(restated[0], readers),
        )

    @property
    def inputs(self) -> list[Value]:
        return [value for term in self._operands for value in term.leaves()]

    def operands(self, arrays: Arrays) -> mesh.Arrays:
        shape, axis = self._product.logits.x.shape, self._product.axis
        return {
            name: jnp.broadcast_to(term(arrays), per_row(shape, (axis,))).squeeze(axis)
            if name in self._per_token
            else term(arrays).squeeze()
            for term, (name, _) in self._operands.items()
        }

    def _restated(self, row_pass: RowPass) -> RowPass:
        logits, first = row_pass.logits, self._product.logits
        if row_pass.other or row_pass.targets or not row_pass.quantities <= _QUANTITIES:
            raise Refusal("its readers need more of the logits than a label's log-probability")
        if (logits.source, views_in(logits.x)) != (first.source, views_in(first.x)):
            raise Refusal("its softmaxes read different arrays")
        if (logits.masks or "logit" in row_pass.quantities) and self._product.splits_classes:
            raise Refusal("its classes are sharded, and it masks them or gathers a logit")
        x = self._chunk()
        if any(term.op == "stop_gradient" for term in logits.x.subterms()):
            x = apply("stop_gradient", x)
        options = {name: getattr(logits, name) for name in ("scale", "cap", "bias")}
        changes = {name: term and self._operand(term) for name, term in options.items()}
        masks = tuple(map(self._operand, logits.masks))
        unwritten = tuple(map(self._operand, logits.unwritten))
        return dataclasses.replace(
            row_pass,
            logits=logits.but(
                x=x, axes=(1,), views=(), masks=masks, unwritten=unwritten, **changes
            ),
            labels=row_pass.labels and self._operand(row_pass.labels, is_per_token=True),
        )

    def _chunk(self) -> Term:
        logits = self._product.logits
        return Term("leaf", (1, logits.width), logits.x.dtype, what=_LOGITS)

    def _operand(self, term: Term, axis: int | None = None, is_per_token: bool = False) -> Term:
        """The term for a chunk. It lines up with `x`, or has its classes along `axis`."""
        if term.number is not None and not is_per_token:
            return dataclasses.replace(term, shape=(1, 1))
        width = term.shape[self._product.axis if axis is None else axis]
        if 1 < width < term.size or (axis is not None and width < term.size):
            raise Refusal("a mask, a bias or a scale differs for each token and class")
        if term not in self._operands:
            name = f"operand{len(self._operands)}"
            self._operands[term] = name, Term("leaf", (1, width), term.dtype, what=Value(None))
            self._per_token |= {name} if is_per_token or width < term.size else set()
        return self._operands[term][1]

    def _guesses(self) -> Iterator[Guess]:
        """Any argmax that is left out keeps the logits alive, and the selector names it."""
        source = self._product.logits.source
        terms = Terms({source}, opens_floats=True)
        back = tuple(view.inverse() for view in reversed(views_in(self._product.logits.x) or ()))
        for node in _argmaxes_after(source):
            (axis,), chains = map(int, node.params["axes"]), set[tuple[View, ...]]()
            try:
                entries = self._entries(terms(node.inputs[0]), axis, chains)
            except Refusal:
                continue
            axes: tuple[int, ...] | None = self._product.logits.axes
            views = (*back, *next(iter(chains), ()))
            for view in views:
                axes = axes and view.moved(axes)
            is_alike = len(chains) == 1 and axes == (axis,)
            if is_alike and self._product.logits.width <= _MOST_CLASSES_OF_A_GUESS:
                yield Guess(node, entries, views)

    def _entries(self, term: Term, axis: int, chains: set[tuple[View, ...]]) -> Term:
        """Keeps the code's steps and dtypes, whose rounding decides the ties."""
        if self._product.logits.source not in term.leaves():
            return self._operand(term, axis)
        if (views := views_in(term)) is not None:
            chains.add(views)
            return self._chunk()
        if term.op == "constraint":
            return self._entries(term.args[0], axis, chains)
        if not term.is_elementwise or term.op == "rule":
            raise Refusal("an argmax reads the logits through other steps")
        return term.with_args(*(self._entries(arg, axis, chains) for arg in term.args))


def _is_plain_loss(row_pass: RowPass, readers: Sequence[Reader]) -> bool:
    logits = row_pass.logits
    differences = [part for reader in readers for part in reader.parts if part.is_difference]
    # Such a label keeps its logit but loses its gradient, and one pass cannot tell them apart.
    is_split = any(part.labels and part.labels.outside == "clip_value" for part in differences)
    has_options = logits.masks or logits.bias or logits.x.op == "stop_gradient"
    return row_pass.quantities == {"log_prob"} and not (has_options or is_split)


def _argmaxes_after(value: Value) -> list[Node]:
    seen, pending = set[Node](), [value]
    while pending:
        users = set(pending.pop().users) - seen
        seen |= users
        pending += [u.outputs[0] for u in users if u.name in ELEMENTWISE | VIEWS | MARKS]
    return sorted((node for node in seen if node.name == "argmax"), key=lambda node: node.index)
