"""What only a GPU, or the compiler for one, can show: memory, copies, graphs, and the handlers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import BACKWARD, FORWARD, assert_right, inputs

from jax_softmax import attention
from support import attention_oracle
from support.graphs import compile_as_graph
from support.h100 import compile_for_h100


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(function, *operands, **options):
    pytest.importorskip("jax_cuda13_plugin", reason="compiling for an H100 needs the CUDA plugin")
    return compile_for_h100(function, *operands, **options)


def total(query, key, value, **options):
    return jnp.square(attention(query, key, value, **options).astype(jnp.float32)).sum()


def test_training_holds_less_than_three_times_its_inputs():
    query, key = like(2, 8192, 16, 128), like(2, 8192, 4, 128)
    where = like(2, 1, 8192, 8192, dtype=bool)
    step = jax.grad(lambda q, k, v, where: total(q, k, v, where=where), (0, 1, 2))
    held = compiled(step, query, key, key, where).memory_analysis().temp_size_in_bytes
    assert held < 3 * 2 * (query.size + 2 * key.size)


def test_layers_and_passes_that_share_a_mask_pack_it_once():
    def layers(x, where):
        for _ in range(3):
            x = attention(x, x, x, where=where)
        return x.astype(jnp.float32).sum()

    program = compiled(jax.grad(layers), like(2, 512, 4, 64), like(2, 1, 512, 512, dtype=bool))
    targets = re.findall(r'custom_call_target="(jax_softmax\w+)"', program.as_text())
    assert sorted(targets) == [*[BACKWARD] * 3, *[FORWARD] * 3, "jax_softmax_pack_mask_v1"]


def decode(cache, token, *, heads_first=False, steps=4):
    """`token` is [B, 1, K, D], and stands for its own query, key and value."""

    def step(at, state):
        cache, token = state
        lengths = at + 100
        if heads_first:
            new = token.swapaxes(1, 2)
            cache = [jax.lax.dynamic_update_slice_in_dim(c, new, lengths - 1, 2) for c in cache]
            arrays = (x[..., None, :] for x in (new, *cache))
            return cache, attention(*arrays, lengths=lengths)[..., 0, :].swapaxes(1, 2)
        cache = [jax.lax.dynamic_update_slice_in_dim(c, token, lengths - 1, 1) for c in cache]
        return cache, attention(token, *cache, lengths=lengths)

    return jax.lax.fori_loop(0, steps, step, (cache, token))


@pytest.mark.parametrize("heads_first", [False, True])
def test_a_decode_loop_reads_its_cache_where_it_lies(heads_first):
    cache = like(4, 8, 16384, 128) if heads_first else like(4, 16384, 8, 128)
    loop = functools.partial(decode, heads_first=heads_first)
    program = compiled(loop, [cache, cache], like(4, 1, 8, 128), donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < cache.size // 50


@pytest.mark.gpu
def test_a_decode_step_replays_as_a_cuda_graph():
    call = inputs(1, 2048, heads=(8, 2)) | {"lengths": np.zeros(2, np.int32)}
    step = compile_as_graph(jax.jit(lambda call: attention(**call, fill=-1e30)).lower(call))
    for lengths in ([2048, 5], [700, 1500], [0, 64]):
        call["lengths"] = np.array(lengths, np.int32)
        assert_right({"output": step(call)}, call | {"fill": -1e30})


@pytest.mark.gpu
def test_65536_causal_tokens_train():
    call = inputs(65536, 65536, batch=(), heads=(4, 1), depths=(128, 128))
    last = slice(-16, None)
    cotangent = np.zeros_like(call["query"])
    cotangent[last] = call["query"][:16]
    output, pullback = jax.vjp(functools.partial(attention, causal=True), *call.values())
    d_query, d_key, d_value = pullback(cotangent)
    found = {"output": output[last], "d_query": d_query[last], "d_key": d_key, "d_value": d_value}
    call["query"] = call["query"][last]
    options = {"causal": True, "query_offset": 65536 - 16, "d_output": cotangent[last]}
    attention_oracle.assert_matches(found, **call, **options)


@pytest.mark.huge
def test_a_cache_of_over_2_to_the_32_entries():
    key = jax.jit(lambda: jnp.ones((9, 2**19, 8, 128), jnp.bfloat16).at[8, -1].set(2))()
    output = attention(jnp.ones((9, 1, 8, 128), jnp.bfloat16), key, key, scale=1.0)
    np.testing.assert_array_equal(output[:, 0, 7, 0].astype(np.float32), [1] * 8 + [2])


GOOD_OPERANDS = {
    "query": like(2, 1, 5, 2, 64),
    **dict.fromkeys(("key", "value"), like(2, 1, 9, 1, 64)),
    "scale": like(1, 1, dtype=jnp.float32),
}
GOOD_RESULTS = {"output": like(2, 1, 5, 2, 64), "lse": like(2, 1, 5, 2, dtype=jnp.float32)}
MALFORMED = {
    "query must be bfloat16": ({"query": like(2, 1, 5, 2, 64, dtype=jnp.float32)}, {}, {}),
    "multiple of 8": ({"query": like(2, 1, 5, 2, 60)}, {}, {}),
    "key must have shape": ({"key": like(1, 1, 9, 1, 64)}, {}, {}),
    "value must have shape": ({"value": like(2, 1, 8, 1, 64)}, {}, {}),
    "lengths must have rank 2": ({"lengths": like(2, dtype=jnp.int32)}, {}, {}),
    "bias of shape .* does not broadcast": ({"bias": like(1, 1, 1, 5, 8)}, {}, {}),
    "'where_marks' is missing": ({"where_bits": like(1, 1, 1, 1, 5, dtype=jnp.int32)}, {}, {}),
    "'extra' is repeated, or not one": ({"extra": like(1)}, {}, {}),
    "output must have shape": ({}, {"output": like(2, 1, 4, 2, 64)}, {}),
    "scratch must have shape": ({}, {"scratch": like(2, 1, 3, 10, dtype=jnp.float32)}, {}),
    "unknown schedule": ({}, {}, {"schedule": "rows"}),
    "softcap must be": ({}, {}, {"softcap": np.float32(-1)}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("message", MALFORMED)
def test_the_handler_refuses_a_malformed_call(message):
    operands, results, changed = MALFORMED[message]
    operands, results = GOOD_OPERANDS | operands, GOOD_RESULTS | results
    attributes = {
        "operands": f"{','.join(operands)}->{','.join(results)}",
        "schedule": "tiles",
        "softcap": np.float32(0),
        "fill": np.float32(np.inf),
        **dict.fromkeys(("left", "right"), np.int64(-1)),
        **dict.fromkeys(("portable", "mask_is_added"), False),
    }
    arrays = [np.zeros(operand.shape, operand.dtype) for operand in operands.values()]
    call = jax.ffi.ffi_call(FORWARD, list(results.values()))
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{message}"):
        jax.block_until_ready(call(*arrays, **attributes | changed))
