"""Calls that attention refuses, and what `explain` says of the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import inputs

import jax_softmax


def like(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


REFUSALS = [
    ({"query": like(5, 64)}, ValueError, "query must be"),
    ({"query": like(2, 5, 4, 64, dtype=int)}, TypeError, "query must be real floating"),
    ({"query": [1.0]}, TypeError, "query must be an array"),
    ({"key": like(2, 9, 2, 64, dtype=np.float16)}, TypeError, "key is float16 and query is bf"),
    ({"key": like(3, 9, 2, 64)}, ValueError, "key .* must have the batch axes"),
    ({"key": like(2, 9, 2, 32)}, ValueError, "key must have the depth"),
    ({"value": like(2, 8, 2, 64)}, ValueError, "value must have the tokens and heads"),
    ({"query": like(2, 5, 3, 64)}, ValueError, "2 heads of key must divide the 3"),
    ({"scale": like(4)}, ValueError, "scale must be a scalar"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ({"bias": like(2, 5, 9)}, ValueError, "bias .* does not broadcast to the scores"),
    ({"bias": like(5, 9, dtype=bool)}, TypeError, "Pass it as `where`"),
    ({"where": like(5, 9)}, ValueError, "where must be a boolean"),
    ({"dropout_mask": like(9, 5, dtype=bool)}, ValueError, "dropout_mask .* does not broadcast"),
    ({"sink": like(2)}, ValueError, "sink .* does not broadcast to the heads"),
    ({"lengths": like(2, 1, dtype=np.int32)}, ValueError, "lengths .* the batch axes"),
    ({"lengths": like(2)}, TypeError, "lengths must be integers"),
    ({"causal": True}, ValueError, "causal needs query_offset"),
    ({"window": 3}, ValueError, "window needs query_offset"),
    ({"fill": np.nan}, ValueError, "fill must be"),
    ({"backend": "tpu"}, ValueError, "backend must be one of"),
]


@pytest.mark.parametrize(("change", "kind", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_refusal_names_the_argument(change, kind, message):
    with pytest.raises(kind, match=message):
        jax_softmax.attention(**inputs(5, 9) | change)


def test_a_sequence_past_the_limit():
    key = jax.ShapeDtypeStruct((2**30, 1, 8), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"key can have at most 2\*\*30 - 1 tokens"):
        jax.eval_shape(jax_softmax.attention, like(1, 1, 8), key, key)


def explain(queries, keys, dtype=jnp.bfloat16, depth=128):
    query, key = (jax.ShapeDtypeStruct((1, *s, depth), dtype) for s in ((queries, 32), (keys, 8)))
    return jax_softmax.explain(query, function="attention", key=key, value=key)


def test_explain_says_when_the_scores_are_stored(on_the_cpu):
    found = explain(8, 8)
    assert (found.backend, found.schedule) == ("cpu", "stored_scores")
    assert "XLA's products" in found.reason


@pytest.mark.gpu
def test_explain_names_the_schedule_and_the_pieces():
    assert explain(4096, 4096).schedule == "tiles"
    decoding = explain(1, 1024)
    assert decoding.schedule == "few_queries" and "4 pieces" in decoding.reason
    assert "float32" in explain(8, 8, dtype=jnp.float32).reason
    assert "not 20" in explain(8, 8, depth=20).reason
