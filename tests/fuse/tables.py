"""Turns a rule's tables of spellings into tests."""

import jax
import pytest

from fuse.compare import check, fuse_small, on_operands, operands


def table_tests(matches, near_misses, edges=(), operands=operands):
    """A class of tests. Each spelling is a function of a namespace of the `operands`.

    Args:
      matches: The spellings that must become a kernel, by that kernel.
      near_misses: Those that must leave the program as it is.
      edges: Those that are easy to get wrong, whether they become a kernel or not.
    """
    cases = [(kernel, name) for kernel, spellings in matches.items() for name in spellings]

    class Tests:
        @pytest.mark.parametrize(("kernel", "name"), cases)
        def test_a_spelling_becomes_its_kernel(self, kernel, name):
            report = fuse_small(on_operands(matches[kernel][name])).explain(*operands())
            assert {finding.kernel for finding in report} == {kernel}, report

        @pytest.mark.backends("cpu", "cuda")
        @pytest.mark.parametrize(("kernel", "name"), cases)
        def test_a_spelling_keeps_its_values_and_gradients(self, kernel, name, backend):
            check(on_operands(matches[kernel][name]), *operands())

        @pytest.mark.parametrize("name", near_misses)
        def test_a_near_miss_is_left_as_it_is(self, name):
            fused = fuse_small(on_operands(near_misses[name]))
            jaxpr = jax.make_jaxpr(fused)(*operands())
            assert "jax_softmax" not in str(jaxpr), fused.explain(*operands())

        if edges:

            @pytest.mark.parametrize("name", edges)
            def test_an_edge_keeps_its_values_and_gradients(self, name):
                check(on_operands(edges[name]), *operands(), uses_kernels=None)

    return Tests
