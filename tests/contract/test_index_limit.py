"""Lengths and labels are int32 in the kernels, so wider rows are refused, from the shape alone."""

import jax
import jax.numpy as jnp
import pytest

from jax_softmax import cross_entropy, log_softmax, logsumexp, softmax


def trace(function, width):
    return jax.jit(function).trace(jax.ShapeDtypeStruct((2, width), jnp.float16))


@pytest.mark.parametrize(
    ("option", "function"),
    [
        ("lengths", lambda x: softmax(x, lengths=3)),
        ("causal", lambda x: log_softmax(x, causal=True, query_offset=0)),
        ("labels", lambda x: cross_entropy(x, 0)),
    ],
)
def test_the_limit_is_named(option, function):
    assert "jax_softmax_rows_v1" in trace(function, 2**31 - 1).lower().as_text()
    with pytest.raises(ValueError, match=rf"{option} can address at most 2\*\*31 - 1 entries"):
        trace(function, 2**31)


@pytest.mark.parametrize("function", [softmax, logsumexp])
def test_rows_without_indices_have_no_such_limit(function):
    assert "jax_softmax_rows_v1" in trace(function, 2**33).lower().as_text()
