"""Each spelling becomes its kernel and keeps its values and gradients. No near miss is touched."""

import jax
import pytest

from fuse.compare import check, fuse_small, on_operands, operands
from fuse.spellings import EDGES, MATCHES, NEAR_MISSES

CASES = [(kernel, name) for kernel, spellings in MATCHES.items() for name in spellings]


def sampled(cases):
    """Each takes most of a second, so a plain run takes every tenth."""
    return [
        pytest.param(*c, marks=[pytest.mark.exhaustive] * bool(n % 10)) for n, c in enumerate(cases)
    ]


@pytest.mark.parametrize(("kernel", "name"), CASES)
def test_a_spelling_becomes_its_kernel(kernel, name):
    report = fuse_small(on_operands(MATCHES[kernel][name])).explain(*operands())
    assert {finding.kernel for finding in report} == {kernel}, report


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(("kernel", "name"), sampled(CASES))
def test_a_spelling_keeps_its_values_and_gradients(kernel, name, backend):
    check(on_operands(MATCHES[kernel][name]), *operands())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_as_it_is(name):
    function = on_operands(NEAR_MISSES[name])
    fused = jax.make_jaxpr(fuse_small(function))(*operands())
    assert "jax_softmax" not in str(fused), fuse_small(function).explain(*operands())


@pytest.mark.parametrize("name", EDGES)
def test_an_edge_keeps_its_values_and_gradients(name):
    check(on_operands(EDGES[name]), *operands(), uses_kernels=None)


def test_targets_on_masked_classes_still_count():
    def loss(a):
        return (a.targets * jax.nn.log_softmax(jax.numpy.where(a.mask, a.x, -1e4))).sum(-1)

    assert "soft_targets" not in check(on_operands(loss), *operands(), uses_kernels=None)
