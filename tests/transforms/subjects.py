"""Every public JAX function with its options, beside a definition that shares no code with it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_softmax
from support import assert_gradient_close, random_mask, random_values

# Batch, queries, keys (the softmax axis, or the merge's depth) and partitions.
SIZES = {"b": 2, "q": 3, "k": 5, "p": 4}


@dataclasses.dataclass(frozen=True)
class Subject:
    ours: Callable  # Takes the arrays by keyword, and `backend`.
    definition: Callable
    axes: dict[str, str]  # Each array's axes, as letters of SIZES, or "1".
    result_axes: tuple[str, ...]

    def on(self, backend, **options):
        return lambda arrays: self.ours(**arrays, backend=backend, **options)

    def reference(self, arrays):
        return self.definition(**arrays)

    def shapes(self, **sizes):
        sizes = SIZES | {"1": 1} | sizes
        return {name: tuple(sizes[axis] for axis in axes) for name, axes in self.axes.items()}

    def arrays(self, seed=0, **sizes):
        width = (SIZES | sizes)["k"]
        shapes = enumerate(self.shapes(**sizes).items())
        ignores = "ignore_index" in getattr(self.ours, "keywords", {})
        return {
            name: _array(name, shape, width, 10 * seed + i, ignores) for i, (name, shape) in shapes
        }


def _array(name, shape, width, seed, ignores):
    """No row is left empty, and no label masked: the definitions here do not handle that."""
    rng = np.random.default_rng(seed)
    if name == "where":
        return random_mask(shape, seed=seed) | (np.arange(width) % 2 == 0)
    if name == "lengths":
        return rng.integers(1, width + 1, shape, np.int32)
    if name == "labels":
        labels = 2 * rng.integers(0, (width + 1) // 2, shape, np.int32)
        if ignores:
            labels.flat[1] = -100
        return labels
    if name == "query_offset":
        return rng.integers(0, width, shape, np.int32)
    if name in ("scale", "exp_sum", "temperature"):
        return np.asarray(rng.uniform(0.5, 1.5, shape), np.float32)
    return random_values(shape, seed=seed, spread=1)


def _logits(x, where, scale, bias=0, lengths=None, causal=False):
    columns = jnp.arange(x.shape[-1])
    if lengths is not None:
        where &= columns < lengths[..., None]
    if causal:
        where &= columns <= jnp.arange(x.shape[-2])[:, None]
    return jnp.where(where, 3 * jnp.tanh(x * scale / 3) + bias, -1e4), where


def _softmax(**arrays):
    return jax.nn.softmax(_logits(**arrays, causal=True)[0])


def _log_softmax(**arrays):
    logits, keep = _logits(**arrays)
    return jnp.where(keep, jax.nn.log_softmax(logits), -jnp.inf)


def _cross_entropy(logits, labels, where, scale):
    z, keep = _logits(logits, where, scale)
    lse, mean = jax.nn.logsumexp(z, -1), jnp.mean(z, -1, where=keep)
    picked = jnp.sum(z, -1, where=jnp.arange(z.shape[-1]) == labels[..., None])
    return jnp.where(labels == -100, 0, lse - 0.9 * picked - 0.1 * mean + 0.01 * lse**2)


def _attention(normalise, x, scale, bias, sink, query_offset):
    positions = jnp.arange(x.shape[-2])[:, None] + query_offset[..., None, None]
    ahead = jnp.arange(x.shape[-1]) - positions
    logits = jnp.where((ahead >= -2) & (ahead <= 1), x * scale + bias, -1.5)
    sinks = jnp.broadcast_to(sink[..., None], (*x.shape[:-1], 1))
    return normalise(jnp.concatenate([logits, sinks], -1))[..., :-1]


def _log_p(logits, where, temperature):
    return jax.nn.log_softmax(_logits(logits, where, 1)[0] / temperature)


def _log_prob(logits, labels, where, temperature):
    log_p = _log_p(logits, where, temperature)
    picked = jnp.sum(log_p, -1, where=jnp.arange(log_p.shape[-1]) == labels[..., None])
    return picked, -jnp.sum(jnp.exp(log_p) * log_p, -1)


def _kl_divergence(p_logits, q_logits, **options):
    log_p, log_q = _log_p(p_logits, **options), _log_p(q_logits, **options)
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1)


def _soft_cross_entropy(logits, targets, where, temperature):
    return -jnp.sum(targets * _log_p(logits, where, temperature), -1, where=where)


def _merge(outputs, lse):
    return jnp.sum(jax.nn.softmax(lse, 0)[..., None] * outputs, 0), jax.nn.logsumexp(lse, 0)


_OPTIONS = {"x": "bqk", "where": "b1k", "scale": "bq1", "bias": "qk", "lengths": "b1"}
_LOSS_OPTIONS = {"ignore_index": -100, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3}
_ATTENTION = {"x": "bqk", "scale": "bq1", "bias": "qk", "sink": "q", "query_offset": "b"}
_DISTRIBUTION = {"where": "1qk", "temperature": "b11"}

ROW_SUBJECTS = {
    "softmax": Subject(jax_softmax.softmax, jax.nn.softmax, {"x": "bqk"}, ("bqk",)),
    "softmax-options": Subject(
        functools.partial(jax_softmax.softmax, softcap=3, causal=True, query_offset=0),
        _softmax,
        _OPTIONS,
        ("bqk",),
    ),
    "log_softmax-options": Subject(
        functools.partial(jax_softmax.log_softmax, softcap=3), _log_softmax, _OPTIONS, ("bqk",)
    ),
    "logsumexp-inner-axis": Subject(
        functools.partial(jax_softmax.logsumexp, axis=-2),
        functools.partial(jax.nn.logsumexp, axis=-2),
        {"a": "bkq"},
        ("bq",),
    ),
    "cross_entropy-options": Subject(
        functools.partial(jax_softmax.cross_entropy, **_LOSS_OPTIONS),
        _cross_entropy,
        {"logits": "bqk", "labels": "bq", "where": "1qk", "scale": ""},
        ("bq",),
    ),
    "softmax-attention": Subject(
        functools.partial(jax_softmax.softmax, window=(2, 1), fill=-1.5),
        functools.partial(_attention, jax.nn.softmax),
        _ATTENTION,
        ("bqk",),
    ),
    "log_prob": Subject(
        functools.partial(jax_softmax.log_prob, softcap=3, return_entropy=True),
        _log_prob,
        {"logits": "bqk", "labels": "bq", **_DISTRIBUTION},
        ("bq", "bq"),
    ),
    "kl_divergence": Subject(
        functools.partial(jax_softmax.kl_divergence, softcap=3),
        _kl_divergence,
        {"p_logits": "bqk", "q_logits": "bqk", "where": "1qk", "temperature": "bq1"},
        ("bq",),
    ),
    "soft_cross_entropy": Subject(
        functools.partial(jax_softmax.soft_cross_entropy, softcap=3),
        _soft_cross_entropy,
        {"logits": "bqk", "targets": "bqk", **_DISTRIBUTION},
        ("bq",),
    ),
}
SUBJECTS = ROW_SUBJECTS | {
    "splitk_reduce": Subject(
        jax_softmax.splitk_reduce,
        lambda partials, exp_sum, qk_max: _merge(partials, qk_max + jnp.log(exp_sum))[0],
        {"partials": "pbqk", "exp_sum": "pbq", "qk_max": "pbq"},
        ("bqk",),
    ),
    "merge_attention": Subject(
        jax_softmax.merge_attention, _merge, {"outputs": "pbqk", "lse": "pbq"}, ("bqk", "bq")
    ),
}


def over_floats(transform):
    """Applies `transform` to a function of the floating-point arrays, with the others fixed."""

    def transformed(function):
        def run(arrays):
            floats = {n: a for n, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}
            return transform(lambda floats: function(arrays | floats))(floats)

        return run

    return transformed


def scalar(function):
    """A loss with derivatives of every order."""

    def loss(arrays):
        results = jax.tree.leaves(function(arrays))
        flat = jnp.concatenate([jnp.maximum(result, -50).ravel() for result in results])
        return jnp.sum(jnp.sin(flat + np.arange(flat.size, dtype=flat.dtype) % 7))

    return loss


value_and_grad = over_floats(lambda f: lambda arrays: (f(arrays), jax.grad(scalar(f))(arrays)))


def assert_trees_close(actual, expected):
    __tracebackhide__ = True
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert not np.isnan(wanted).any()
        assert_gradient_close(got, wanted)
