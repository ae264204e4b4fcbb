"""The two ways of splitting a decode step's keys that `attention` cannot choose by itself.

On one GPU it splits a long cache unasked. It cannot know that sequences share a prefix, or that a
cache lies on several devices. There, attend to each part with `return_lse`, and join the parts with
`merge_attention`. A part with no keys has a log-sum-exp of -inf, which the merge leaves out.

    python examples/split_kv_decode.py
    JAX_NUM_CPU_DEVICES=4 JAX_PLATFORMS=cpu python examples/split_kv_decode.py

A query is `[batch, 1, heads, depth]`, and a cache two arrays `[batch, capacity, key heads, depth]`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import AxisType, Mesh

from jax_softmax import attention, merge_attention

Cache = tuple[Array, Array]


@jax.jit
def with_shared_prefix(query: Array, prefix: Cache, cache: Cache, lengths: Array) -> Array:
    """Every sequence starts with `prefix`, which has no batch axis, and goes on in its `cache`."""
    # To the prefix the batch is one sequence of queries, so it is read once for them all.
    shared, shared_lse = attention(query[:, 0], *prefix, return_lse=True)
    own, own_lse = attention(query, *cache, lengths=lengths, return_lse=True)
    outputs, lse = jnp.stack([shared[:, None], own]), jnp.stack([shared_lse[:, None], own_lse])
    return merge_attention(outputs, lse)[0]


@functools.partial(jax.jit, static_argnames="mesh")
def over_devices(query: Array, cache: Cache, lengths: Array, mesh: Mesh) -> Array:
    """Each device along the mesh's axis "keys" holds a run of the cache. Only results travel."""

    @jax.shard_map(mesh=mesh, in_specs=(P(), P(None, "keys"), P()), out_specs=P("keys"))
    def attend(query: Array, cache: Cache, lengths: Array) -> tuple[Array, Array]:
        start = jax.lax.axis_index("keys") * cache[0].shape[1]
        output, lse = attention(query, *cache, lengths=lengths - start, return_lse=True)
        return output[None], lse[None]

    return merge_attention(*attend(query, cache, lengths))[0]


def main() -> None:
    heads, key_heads, depth, shared = 16, 4, 64, 256
    mesh = jax.make_mesh((jax.device_count(),), ("keys",), (AxisType.Auto,))
    capacity = 512 * mesh.size
    lengths = jnp.array([capacity, capacity // 2 + 1, shared + 1, shared], jnp.int32)
    query_key, cache_key = jax.random.split(jax.random.key(0))
    query = jax.random.normal(query_key, (len(lengths), 1, heads, depth))
    both = jax.random.normal(cache_key, (2, len(lengths), capacity, key_heads, depth))
    keys, values = both.at[:, :, :shared].set(both[:, :1, :shared])
    prefix, rest = (keys[0, :shared], values[0, :shared]), (keys[:, shared:], values[:, shared:])

    # A GPU's default float32 products round to 10 bits, which would hide the merge's accuracy.
    with jax.default_matmul_precision("highest"):
        unsplit = attention(query, keys, values, lengths=lengths)
        results = {
            f"a shared prefix of {shared}": with_shared_prefix(
                query, prefix, rest, lengths - shared
            ),
            f"{mesh.size} device(s)": over_devices(query, (keys, values), lengths, mesh),
        }
    print("The largest difference from unsplit attention:")
    for name, split in results.items():
        print(f"  with {name}: {abs(split - unsplit).max():.1e}")


if __name__ == "__main__":
    main()
