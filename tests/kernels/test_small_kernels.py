"""Each kernel that XLA adds around ours costs a microsecond or two. These compile for an H100."""

import jax
import jax.numpy as jnp
import pytest

from jax_softmax import cross_entropy, log_prob, softmax
from support.h100 import compile_for_h100

pytest.importorskip("jax_cuda13_plugin", reason="compiling for an H100 needs JAX's CUDA 13 plugin")

CALLS = {
    "cross_entropy": lambda x, labels: cross_entropy(x, labels, backend="cuda"),
    "log_prob": lambda x, labels: log_prob(x, labels, backend="cuda"),
    "lengths": lambda x, lengths: softmax(x, lengths=lengths, backend="cuda"),
}


@pytest.mark.parametrize("name", CALLS)
def test_int32_indices_reach_the_kernel_as_they_are(name):
    logits = jax.ShapeDtypeStruct((512, 32000), jnp.bfloat16)
    program = compile_for_h100(CALLS[name], logits, jax.ShapeDtypeStruct((512,), jnp.int32))
    before, _ = program.as_text().split("ENTRY")[1].split(" custom-call(")
    assert " fusion(" not in before
