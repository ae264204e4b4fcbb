"""A term of a bias that is the same along a row only moves that row's logsumexp."""

import math

from jax_softmax._fuse.ir.terms import FLOAT32, Term, Terms, apply
from jax_softmax._fuse.match.logits import Logits


def with_offset(logits: Logits, terms: Terms) -> Logits:
    """Takes out of the bias what is the same along a row, to be added to a logsumexp instead.

    Only if the rest is then smaller, as in Sinkhorn's `f[:, None] + g - cost`.
    """

    def apart(term: Term) -> tuple[Term, Term] | None:
        op, args, rank = term.op, term.args, len(term.shape)
        node = term.what.made_by("add", "sub") if op == "leaf" else None
        if node and term.dtype == FLOAT32:
            first, second = (terms.of_operand(value, rank) for value in node.inputs)
            second = apply("neg", second) if node.name == "sub" else second
            for offset, rest in ((first, second), (second, first)):
                if offset.is_per_row(logits.axes) and rest.size < term.size:
                    return offset, rest
        is_linear = op in ("neg", "settled", "stop_gradient", "mul", "div")
        parts = apart(args[0]) if is_linear else None
        return parts and (term.with_args(parts[0], *args[1:]), term.with_args(parts[1], *args[1:]))

    is_movable = not logits.guard and logits.fill == -math.inf
    parts = apart(logits.bias) if logits.bias and is_movable else None
    return logits.but(offset=parts[0], bias=parts[1]) if parts else logits
