"""Unchanged libraries get whole attention, give their own results, and store no scores."""

import json
import sys

import jax
import jax.numpy as jnp
import pytest

from fuse.attention_checks import at_any_size, check_attention, for_a_gpu
from fuse.attention_libraries import BUILDERS, Sizes
from support import random_values
from support.h100 import compile_for_h100, printed_by

__all__ = ["at_any_size"]

SMALL, LARGE = Sizes(2, 24, 4, 8), Sizes(4, 4096, 8, 64)
# Equinox draws a bit for each score, which XLA stores as a byte.
BYTES_A_SCORE = {"Equinox with dropout": 1.5}
FURTHER = {"jax.nn", "Equinox", "BERT"}  # Compiled only under --large-draw.
COMPILED = [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in FURTHER)) for n in BUILDERS]


def drawn(types):
    leaves, tree = jax.tree.flatten(types)
    arrays = (random_values(leaf.shape, spread=0.4, seed=n) for n, leaf in enumerate(leaves))
    return tree.unflatten(jnp.asarray(array, jnp.bfloat16) for array in arrays)


@pytest.mark.parametrize("name", BUILDERS)
def test_attention_is_taken_at_a_real_size(name):
    function, types = BUILDERS[name](LARGE)
    report = for_a_gpu(function).explain(*types)
    unused = "training" if "cache" in name else "forward"
    assert {finding.kernel for finding in report if finding.when != unused} == {"attention"}, report


@pytest.mark.parametrize("name", COMPILED)
def test_values_and_gradients_are_the_librarys(name, at_any_size):
    function, types = BUILDERS[name](SMALL)
    check_attention(function, *drawn(types), is_exact=False, as_one_vector=True)


def test_nothing_of_the_scores_size_is_held_on_an_h100(request):
    names = BUILDERS.keys() - (() if request.config.getoption("--large-draw") else FURTHER)
    temporaries = printed_by(__name__, *names)
    assert "jax.nn with masks" in temporaries
    scores = LARGE.batch * LARGE.heads * LARGE.tokens**2
    cache = 2 * LARGE.inputs.size
    for name, size in temporaries.items():
        limit = cache if "cache" in name else scores * BYTES_A_SCORE.get(name, 0.6)
        assert size < limit, name


def temporary_bytes(name):
    function, types = BUILDERS[name](LARGE)

    def total(*arguments):
        return sum(leaf.sum() for leaf in jax.tree.leaves(for_a_gpu(function)(*arguments)))

    step = for_a_gpu(function) if "cache" in name else jax.value_and_grad(total)
    return compile_for_h100(step, *types).memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    found = {}
    for name in sys.argv[1:]:
        try:
            found[name] = temporary_bytes(name)
        except pytest.skip.Exception:  # The tests above report a library that is missing.
            continue
    print(json.dumps(found))
