"""Attention is taken whole however it is spelled, and code that only looks like it is not."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

from fuse.attention_checks import at_any_size, attention_calls, check_attention, for_a_gpu
from fuse.attention_spellings import (
    ABSORBING,
    MATCHES,
    NEAR_MISSES,
    B,
    D,
    E,
    H,
    K,
    S,
    T,
    between,
    operands,
)
from fuse.compare import on_operands

__all__ = ["at_any_size"]
TAKEN = MATCHES | ABSORBING
# Each takes a second, so a plain run takes every sixth.
SAMPLED = [
    pytest.param(n, marks=[pytest.mark.exhaustive] * bool(i % 6)) for i, n in enumerate(TAKEN)
]


@pytest.mark.parametrize("name", TAKEN)
def test_a_spelling_becomes_attention(name, at_any_size):
    spelling, absorbed = TAKEN[name]
    arguments = operands("bfloat16" if name in ABSORBING else "float16")
    (finding,) = report = for_a_gpu(on_operands(spelling)).explain(*arguments)
    assert (finding.kernel, finding.when) == ("attention", "always"), report
    assert finding.absorbed == tuple(re.findall(r"added product|\S+", absorbed))


@pytest.mark.parametrize("name", SAMPLED)
def test_a_spelling_keeps_its_values_and_gradients(name, at_any_size):
    arguments = operands("bfloat16" if name in ABSORBING else "float16")
    check_attention(on_operands(TAKEN[name][0]), *arguments, is_exact=name in MATCHES)


def test_a_row_that_a_select_makes_nan_leaves_the_keys_gradient_finite(at_any_size):
    def masked(a, x):
        return jnp.where(a.holes, x + jnp.where(a.padding, 0, -1e4).astype(x.dtype), -jnp.inf)

    function, (floats, fixed) = on_operands(between(masked)), operands("bfloat16")
    assert attention_calls(for_a_gpu(function), floats, fixed)
    result, pullback = jax.vjp(lambda floats: for_a_gpu(function)(floats, fixed), floats)
    assert (jnp.isnan(result) == jnp.isnan(function(floats, fixed))).all()
    assert jnp.isnan(result).any() and jnp.isfinite(pullback(jnp.ones_like(result))[0]["k"]).all()


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason(name, at_any_size):
    spelling, reason = NEAR_MISSES[name]
    fused = for_a_gpu(on_operands(spelling))
    assert not attention_calls(fused, *operands())
    report = str(fused.explain(*operands()))
    assert reason is None or re.search(reason, report), report


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("plain", {"query": (B, T, H, D), "key": (B, S, K, D)}),
        ("heads in the batch", {"key": (B, S, K, D), "where": (B, 1, T, S)}),
        ("grouped by a reshape", {"query": (B, T, H, D), "where": (B, 1, T, S)}),
        ("one key head", {"key": (B, S, 1, D), "where": (B, 1, T, S)}),
        ("vmap with shared keys", {"key": (S, 1, D), "where": None}),
        ("a chain of masks", {"where": (B, 1, 1, S)}),
        ("decoding", {"query": (B, 1, H, D), "lengths": (B,), "where": None}),
        ("decoding with the heads first", {"key": (B, K, S, 1, D)}),
        ("decoding with the keys first", {"key": (S, K * B, D)}),
        ("an added mask and a bias", {"bias": (1, H, T, S), "where": (B, 1, T, S)}),
        ("an added product", {"key": (B, S, K, D + 8), "bias": None}),
        ("dropout by a product", {"dropout_mask": (1, 1, T, S)}),
    ],
)
def test_no_operand_is_repeated_or_expanded(name, shapes, at_any_size):
    (call,) = attention_calls(for_a_gpu(on_operands(TAKEN[name][0])), *operands("bfloat16"))
    assert {operand: call.get(operand) for operand in shapes} == shapes


@pytest.mark.parametrize(
    ("bias", "where"), [((1, H, T, S), (B, 1, 1, 1, S)), ((B, 1, T, S), (B, 1, 1, T, S))]
)
def test_with_the_heads_first_a_bias_does_not_expand_the_mask(bias, where, at_any_size):
    def layer(q, k, bias, keep):
        scores = jnp.einsum("bhtd,bhsd->bhts", q, k) + bias
        return jax.nn.softmax(jnp.where(keep, scores, -1e30)) @ k

    floats = (jnp.zeros(shape, "bfloat16") for shape in ((B, H, T, D), (B, H, S, D), bias))
    (call,) = attention_calls(for_a_gpu(layer), *floats, jnp.ones((B, 1, 1, S), bool))
    assert call["where"] == where


def test_a_refusal_names_the_line_at_fault(at_any_size):
    def clipped(a, scores):
        return jax.lax.min(scores, jnp.ones((), scores.dtype))

    report = for_a_gpu(on_operands(between(clipped))).explain(*operands())
    assert f"test_attention.py:{clipped.__code__.co_firstlineno + 1}" in str(report)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "is_taken"),
    [
        *((8, 1024, 1024, True), (32, 1, 8192, True), (512, 77, 77, True), (512, 50, 50, True)),
        *((512, 32, 32, False), (4096, 16, 16, False)),
    ],
)
def test_short_sequences_stay_with_xla(batch, queries, keys, is_taken):
    q, k = (jax.ShapeDtypeStruct((batch, n, 8, 64), jnp.bfloat16) for n in (queries, keys))
    report = for_a_gpu(jax.nn.dot_product_attention).explain(q, k, k)
    assert any(finding.kernel == "attention" for finding in report) == is_taken, report


def test_a_remat_policy_still_decides_what_is_saved(at_any_size, capsys):
    def layer(floats, fixed):
        return jnp.sin(checkpoint_name(on_operands(between())(floats, fixed), "mixed")).sum()

    policy = jax.checkpoint_policies.save_only_these_names("mixed")
    print_saved_residuals(for_a_gpu(jax.checkpoint(layer, policy=policy)), *operands())
    saved = [line for line in capsys.readouterr().out.splitlines() if "argument" not in line]
    assert [line.split()[0] for line in saved] == [f"f16[{B},{T},{H},{E}]"]
