"""Softmaxes whose result is stored."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.nn import log_softmax, logsumexp, softmax

import jax_softmax
from fuse.compare import CLASSES, LENGTH, SHAPE, wide
from fuse.spellings import (
    KEYS,
    QUERIES,
    distances,
    log_sum,
    normalised,
    shifted,
)
from fuse.tables import table_tests


def sink_in_the_sum(a):
    peak = jnp.maximum(a.x.max(-1, keepdims=True), a.column)
    weights = jnp.exp(a.x - peak)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(a.column - peak))


def over(exponents, divisor, **options):
    weights = jnp.exp(exponents)
    return weights / divisor(weights.sum(-1, keepdims=True, **options))


def padded(x, margins):
    return jax.lax.pad(x, 0.5, [(0, 0, 0), (0, 0, 0), margins])


def less_a_finite_maximum(x):
    peak = x.max(-1, keepdims=True)
    return x - jnp.where(jnp.isfinite(peak), peak, 0)


@jax.custom_jvp
def straight_through(x):
    return softmax(x)


straight_through.defjvp(lambda primals, tangents: (softmax(*primals), *tangents))

SOFTMAX = {
    "plain": lambda a: softmax(a.x),
    "another axis": lambda a: softmax(a.x, 1),
    "two axes": lambda a: softmax(a.x, (0, 2)),
    "all axes": lambda a: softmax(a.x, None),
    "where": lambda a: softmax(a.x, where=a.holes),
    "by hand": lambda a: normalised(jnp.exp(shifted(a.x))),
    "with no shift": lambda a: normalised(jnp.exp(a.x)),
    "by a reciprocal": lambda a: jnp.exp(a.x) * (1 / jnp.exp(a.x).sum(-1)[..., None]),
    "masked after exp": lambda a: normalised(jnp.where(a.mask, jnp.exp(shifted(a.x)), 0)),
    "exp of log_softmax": lambda a: jnp.exp(log_softmax(a.x)),
    "exp less logsumexp": lambda a: jnp.exp(a.x - logsumexp(a.x, -1, keepdims=True)),
    "vmapped": lambda a: jax.vmap(jax.vmap(softmax), 1)(a.x),
    "casts": lambda a: softmax(wide(a.x) / 8).astype(a.x.dtype),
    "temperatures": lambda a: softmax(-a.x * a.scalar / a.column),
    "softcap": lambda a: softmax(3 * jnp.tanh(a.x * a.scalar / 3)),
    "bias then scale": lambda a: softmax((a.bias - a.x) * 0.5 + a.vector),
    "whole bias": lambda a: softmax(a.x + a.y),
    "finite fill": lambda a: softmax(jnp.where(a.holes, a.x * a.scalar + a.bias, -1e30)),
    "moderate fill": lambda a: softmax(jnp.where(a.holes, -2.0, a.x) / 2),
    "infinite fill": lambda a: softmax(jnp.where(a.holes, a.x, -jnp.inf)),
    "mask then bias": lambda a: softmax(jnp.where(a.mask, a.x, -jnp.inf) / a.scalar + a.bias),
    "two masks": lambda a: softmax(jnp.where(a.mask, jnp.where(distances() < 0, -1e9, a.x), -1e9)),
    "tril of floats": lambda a: softmax(jnp.where(jnp.tril(jnp.ones(SHAPE[1:])) == 0, -1e9, a.x)),
    "NumPy's tril": lambda a: softmax(jnp.where(QUERIES >= KEYS, a.x, -1e9)),
    "window": lambda a: softmax(jnp.where((distances() < 3) & (distances() > -9), a.x, -1e9)),
    "below the diagonal": lambda a: softmax(jnp.where(distances() > 0, a.x, -1e9)),
    "transposed": lambda a: softmax(jnp.where(distances()[:, None] >= 0, a.x.swapaxes(0, 1), -9.0)),
    "reshaped": lambda a: softmax((a.x * a.column).reshape(-1, CLASSES) + a.vector),
    "sink column": lambda a: softmax(shifted(jnp.concatenate([a.x * 2, a.column], -1)))[..., :-1],
    "sink first": lambda a: softmax(jnp.concatenate([a.column, a.x], -1))[..., 1:],
    "sink in the sum": sink_in_the_sum,
    "sink of 0 in the sum": lambda a: over(
        shifted(a.x), lambda total: total + jnp.exp(-a.x.max(-1, keepdims=True))
    ),
    "padded sink": lambda a: softmax(padded(a.x, (1, 0, 0)))[..., 1:],
    "an idle epsilon": lambda a: over(shifted(a.x), lambda total: 1e-8 + total),
    "an idle floor": lambda a: over(shifted(a.x), lambda total: jnp.maximum(total, 1e-3)),
    "across a jit": lambda a: softmax(jax.jit(lambda x: x * 2)(a.x)),
    "straight through": lambda a: straight_through(a.x),
    "our own": lambda a: jax_softmax.softmax(a.x * 2, where=a.holes),
}

LOG_SOFTMAX = {
    "plain": lambda a: log_softmax(a.x),
    "where": lambda a: log_softmax(a.x, where=a.holes),
    "by hand": lambda a: shifted(a.x) - log_sum(shifted(a.x)),
    "an idle epsilon": lambda a: (
        shifted(a.x) - jnp.log(jnp.exp(shifted(a.x)).sum(-1, keepdims=True) + 1e-10)
    ),
    "finite fill": lambda a: log_softmax(jnp.where(a.holes, a.x, -30.0)),
}

MATCHES = {"softmax": SOFTMAX, "log_softmax": LOG_SOFTMAX}

EDGES = {
    "our own with where and causal": lambda a: jax_softmax.softmax(
        a.x, 1, a.holes, causal=True, query_offset=0
    ),
    "an additive mask that overflows": lambda a: softmax(
        (a.x + (1 - a.mask) * jnp.finfo(jnp.float32).min) / 0.5
    ),
}


def square(a):
    return a.x[0, :, :LENGTH] @ a.y[0, :, :LENGTH]


NEAR_MISSES = {
    "another numerator": lambda a: jnp.exp(a.y) / jnp.exp(a.x).sum(-1, keepdims=True),
    "sums out of line": lambda a: jnp.exp(square(a) / 99) / jnp.exp(square(a) / 99).sum(-1),
    "an epsilon": lambda a: jnp.exp(a.x) / (jnp.exp(a.x).sum(-1, keepdims=True) + 1e-3),
    "a large epsilon after a shift": lambda a: over(shifted(a.x), lambda total: total + 1e-4),
    "a high floor": lambda a: over(shifted(a.x), lambda total: jnp.maximum(total, 2)),
    "a small epsilon with no shift": lambda a: over(a.x, lambda total: total + 1e-9),
    "an epsilon that clears masked rows": lambda a: over(
        shifted(jnp.where(a.holes, a.x, -jnp.inf)), lambda total: total + 1e-9, where=a.holes
    ),
    "an epsilon that clears rows of -inf": lambda a: over(
        less_a_finite_maximum(a.x), lambda total: total + 1e-9
    ),
    "a frozen sum": lambda a: jnp.exp(a.x) / stop_gradient(jnp.exp(a.x).sum(-1, keepdims=True)),
    "a partial sum": lambda a: jnp.exp(a.x) / jnp.exp(a.x).sum(-1, keepdims=True, where=a.mask),
    "another base": lambda a: normalised(jnp.exp2(a.x)),
    "a sum that repeats the result": lambda a: (
        jnp.exp(a.x[:1]) / jnp.broadcast_to(jnp.exp(a.x[:1]).sum(-1, keepdims=True), a.column.shape)
    ),
    "a scale after a shift": lambda a: softmax(shifted(a.x) / 0.7),
    "computed logits": lambda a: softmax(jnp.sin(a.x)),
    "a narrowing cast": lambda a: softmax(wide(a.x.astype(jnp.bfloat16))),
    "bias after a finite fill": lambda a: softmax(jnp.where(a.mask, a.x, -9.0) + a.bias),
    "two fills": lambda a: softmax(jnp.where(a.mask, jnp.where(a.holes, a.x, -3.0), -9.0)),
    "two padded columns": lambda a: softmax(padded(a.x, (0, 2, 0)))[..., :-2],
    "a kept padded sink": lambda a: softmax(padded(a.x, (0, 1, 0)))[..., 1:],
    "a kept sink": lambda a: softmax(jnp.concatenate([a.x, a.column], -1))[..., 1:],
}

TestSpellings = table_tests(MATCHES, NEAR_MISSES, EDGES)
