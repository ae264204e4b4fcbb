"""One step of grouped-query decoding over a long, ragged cache, split along the keys.

Each partition of the cache is attended to alone, and `merge_attention` joins the results.
Sequences end at different places, so many partitions are empty.

    python examples/split_kv_decode.py
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax


def attend(query: Array, keys: Array, values: Array, lengths: Array) -> tuple[Array, Array]:
    """Attention over each sequence's first `lengths` keys, and its log-sum-exp.

    With no keys the log-sum-exp is -inf, which tells the merge to leave the output out.
    """
    batch, heads, depth = query.shape
    _, capacity, kv_heads, _ = keys.shape
    grouped = query.reshape(batch, kv_heads, heads // kv_heads, depth) * depth**-0.5
    scores = jnp.einsum("bhgd,bkhd->bhgk", grouped, keys, preferred_element_type=jnp.float32)
    cached = jnp.arange(capacity) < lengths[:, None, None, None]
    weights = jax_softmax.softmax(scores, where=cached, dtype=values.dtype)
    lse = jax_softmax.logsumexp(scores, axis=-1, where=cached)
    output = jnp.einsum("bhgk,bkhd->bhgd", weights, values)
    return output.reshape(batch, heads, -1), lse.reshape(batch, heads)


@functools.partial(jax.jit, static_argnames="partitions")
def decode(query: Array, keys: Array, values: Array, lengths: Array, partitions: int) -> Array:
    """`query` is `[batch, heads, depth]`, and the cache `[batch, capacity, kv_heads, depth]`."""
    batch, capacity = keys.shape[:2]
    if partitions < 1 or capacity % partitions:
        raise ValueError(f"a cache of {capacity} keys does not split into {partitions} partitions")
    size = capacity // partitions
    keys, values = (x.reshape(batch, partitions, size, *x.shape[2:]) for x in (keys, values))
    remaining = lengths - size * jnp.arange(partitions)[:, None]
    outputs, lse = jax.vmap(attend, in_axes=(None, 1, 1, 0))(query, keys, values, remaining)
    output, _ = jax_softmax.merge_attention(outputs, lse)
    return output


def main() -> None:
    heads, kv_heads, depth, capacity, partitions = 32, 4, 64, 8192, 16
    lengths = jnp.array([8192, 5000, 513, 1], jnp.int32)
    query_key, cache_key = jax.random.split(jax.random.key(0))
    query = jax.random.normal(query_key, (len(lengths), heads, depth))
    keys, values = jax.random.normal(cache_key, (2, len(lengths), capacity, kv_heads, depth))

    # A GPU's default float32 products round to 10 bits, which would hide the merge's accuracy.
    with jax.default_matmul_precision("highest"):
        split = decode(query, keys, values, lengths, partitions)
        unsplit = jax.jit(jax.nn.dot_product_attention)(
            query[:, None], keys, values, key_value_seq_lengths=lengths
        )[:, 0]

    empty = jnp.sum(lengths[:, None] <= jnp.arange(0, capacity, capacity // partitions))
    print(
        f"Lengths {lengths.tolist()}: {empty} of {len(lengths) * partitions} partitions are empty"
    )
    print(f"Largest difference from unsplit attention: {jnp.abs(split - unsplit).max():.1e}")


if __name__ == "__main__":
    main()
