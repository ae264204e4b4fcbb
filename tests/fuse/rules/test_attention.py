"""Attention is taken whole however it is spelled, and code that only looks like it is not."""

import re

import pytest

from fuse.attention_checks import at_any_size, attention_calls, check_attention, for_a_gpu
from fuse.attention_spellings import ABSORBING, MATCHES, NEAR_MISSES, operands
from fuse.compare import on_operands

__all__ = ["at_any_size"]
TAKEN = MATCHES | ABSORBING
# Each takes a second, so a plain run takes every fourth.
SAMPLED = [
    pytest.param(n, marks=[pytest.mark.exhaustive] * bool(i % 4)) for i, n in enumerate(TAKEN)
]


@pytest.mark.parametrize("name", TAKEN)
def test_a_spelling_becomes_attention(name, at_any_size):
    spelling, absorbed = TAKEN[name]
    arguments = operands("bfloat16" if name in ABSORBING else "float16")
    (finding,) = report = for_a_gpu(on_operands(spelling)).explain(*arguments)
    assert (finding.kernel, finding.when) == ("attention", "always"), report
    assert finding.absorbed == tuple(absorbed.split())


@pytest.mark.parametrize("name", SAMPLED)
def test_a_spelling_keeps_its_values_and_gradients(name, at_any_size):
    arguments = operands("bfloat16" if name in ABSORBING else "float16")
    check_attention(on_operands(TAKEN[name][0]), *arguments, is_exact=name in MATCHES)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason(name, at_any_size):
    spelling, reason = NEAR_MISSES[name]
    fused = for_a_gpu(on_operands(spelling))
    assert not attention_calls(fused, *operands())
    report = str(fused.explain(*operands()))
    assert reason is None or re.search(reason, report), report
