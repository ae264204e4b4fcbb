"""The linear functions' temporaries at a real model's size, compiled for an H100."""

import re

import jax
import jax.numpy as jnp
import pytest

from jax_softmax import linear_cross_entropy, linear_log_prob
from support.h100 import compile_for_h100

pytest.importorskip("jax_cuda13_plugin", reason="compiling for an H100 needs JAX's CUDA 13 plugin")

FEATURES, CLASSES = 2304, 256000
FLOAT32_SUM, CHUNK = 4 * FEATURES * CLASSES, 1.1e9


def policy_loss(*arrays, **options):
    log_p, entropy = linear_log_prob(*arrays, temperature=0.7, return_entropy=True, **options)
    return (jnp.exp(log_p) + entropy).mean()


def compiled(tokens, wanted, tied=False, function=linear_cross_entropy, classes=CLASSES):
    def loss(hidden, weights, labels):
        return function(hidden, weights.T if tied else weights, labels, backend="cuda")

    return compile_for_h100(
        jax.value_and_grad(loss, wanted),
        jax.ShapeDtypeStruct((tokens, FEATURES), jnp.bfloat16),
        jax.ShapeDtypeStruct((classes, FEATURES) if tied else (FEATURES, classes), jnp.bfloat16),
        jax.ShapeDtypeStruct((tokens,), jnp.int32),
    )


@pytest.mark.parametrize(
    ("tokens", "tied", "function"),
    [
        (5000, True, linear_cross_entropy),
        (20 * 8192, False, linear_cross_entropy),
        (5000, True, policy_loss),
    ],
)
def test_one_chunk_is_held_beside_the_float32_sum(tokens, tied, function):
    program = compiled(tokens, (0, 1), tied, function)
    assert program.memory_analysis().temp_size_in_bytes <= FLOAT32_SUM + CHUNK


def test_a_frozen_embedding_has_no_sum_and_no_copy():
    program = compiled(5000, 0, tied=True)
    assert program.memory_analysis().temp_size_in_bytes <= CHUNK
    assert not re.search(rf"f32\[{FEATURES},{CLASSES}\]", program.as_text())


def test_the_gradients_products_get_an_odd_vocabulary_padded():
    text = compiled(5000, (0, 1), tied=True, classes=50257).as_text()
    assert (
        f"f32[{FEATURES},50304]" in text and f"f32[{FEATURES},50257]" not in text.split("ENTRY")[1]
    )
