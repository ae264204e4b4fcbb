"""Cuts one device's tokens into chunks, and runs a step on each in turn."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jax_softmax._backends.mesh import Arrays, vary, varying_axes

# Each chunk reads and writes the kernel's float32 gradient, so larger ones are faster. This many
# bytes of logits hold 2048 tokens of the largest vocabularies.
_LOGITS_BYTES = 2**30
PRODUCT_TILE = 128  # Tokens. A matrix product does whole tiles of them.
_TOKENS_IF_UNKNOWN = 2048
_MOST_UNROLLED = 64

Term = Callable[[], jax.Array]  # Put off, so that it can be computed where it is added.
# From a chunk's operands and the mask of its new tokens, to its rows and its terms of the sums.
Step = Callable[[Arrays, jax.Array], tuple[Arrays, dict[str, Term]]]


class Chunks(NamedTuple):
    """All have one size, so that one program serves them. The second overlaps the first."""

    tokens: Any
    size: Any
    number: Any


def cut(tokens: Any, token_bytes: Any, chunk_size: int | None) -> Chunks:
    """The fewest chunks within the limit, made as small as their number allows."""
    limit = chunk_size or default_limit(token_bytes)
    number = -(-tokens // limit)
    if jax.export.is_symbolic_dim(tokens):
        return Chunks(tokens, jax.core.min_dim(tokens, limit), number)
    if number <= 1:
        return Chunks(tokens, tokens, 1)
    whole_tiles = -(-tokens // (number * PRODUCT_TILE)) * PRODUCT_TILE
    return Chunks(tokens, whole_tiles if whole_tiles <= limit else -(-tokens // number), number)


def default_limit(token_bytes: Any) -> int:
    if jax.export.is_symbolic_dim(token_bytes):
        return _TOKENS_IF_UNKNOWN
    fitting = _LOGITS_BYTES // token_bytes
    return max(fitting // PRODUCT_TILE * PRODUCT_TILE, min(fitting, PRODUCT_TILE), 1)


def is_single(chunks: Chunks) -> bool:
    return not jax.export.is_symbolic_dim(chunks.number) and chunks.number == 1


def sweep(step: Step, operands: Arrays, chunks: Chunks, *, unroll: bool) -> tuple[Arrays, Arrays]:
    """The rows of all chunks, and the sums of their terms. Each operand has one row a token."""
    tokens, size, number = chunks
    unroll = unroll and not jax.export.is_symbolic_dim(number) and number <= _MOST_UNROLLED
    add = _add_in_a_loop if unroll else lambda total, term: total + term()

    @jax.jit  # Traced once for the first chunk, and once for all the others.
    def run(start: jax.Array, end: jax.Array, sums: Arrays) -> tuple[Arrays, Arrays]:
        chunk = {n: jax.lax.dynamic_slice_in_dim(x, start, size) for n, x in operands.items()}
        rows, terms = step(chunk, start + jnp.arange(size, dtype=jnp.int32) < end)
        return rows, {n: add(sums[n], term) if sums else term() for n, term in terms.items()}

    def advance(end: jax.Array, rows: Arrays, sums: Arrays) -> tuple[jax.Array, Arrays, Arrays]:
        start = jnp.maximum(end - size, 0)
        new, sums = run(start, end, sums)
        rows = {n: jax.lax.dynamic_update_slice_in_dim(rows[n], new[n], start, 0) for n in rows}
        return end + size, rows, sums

    def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
        axes = frozenset().union(*map(varying_axes, operands.values()))
        return vary(jnp.zeros(shape, dtype), axes)

    end = jnp.int32(tokens - (number - 1) * size)
    if is_single(chunks):
        return run(jnp.int32(0), end, {})
    row_types, sum_types = jax.eval_shape(run, end, end, {})
    rows = {name: zeros((tokens, *row.shape[1:]), row.dtype) for name, row in row_types.items()}
    if unroll:
        state: Any = end, rows, {}
        for _ in range(number):  # Without the barrier, XLA could make all the logits first.
            state = jax.lax.optimization_barrier(advance(*state))
    else:
        sums = {name: zeros(total.shape, total.dtype) for name, total in sum_types.items()}
        turns = jnp.arange(number)  # A `length` could not be symbolic.
        state, _ = jax.lax.scan(lambda state, _: (advance(*state), None), (end, rows, sums), turns)
    return state[1], state[2]


def _add_in_a_loop(total: jax.Array, term: Term) -> jax.Array:
    """XLA:GPU lets a sum ride on a matrix product only if the total is a loop's state."""
    _, total = jax.lax.while_loop(
        lambda state: state[0] < 1, lambda state: (state[0] + 1, state[1] + term()), (0, total)
    )
    return set_xla_metadata(total, **{"skip-simplify-while-loops_trip-count-one": "true"})
