"""Attention and its gradients in NumPy float64, and the errors that a 16-bit version may have."""

import jax.numpy as jnp
import numpy as np

# Against the error of stock JAX with a float32 softmax: docs/attention.md states them.
ARRAY_MARGIN = 2
ROW_MARGIN = 3
_FLOAT32_ERROR = 2e-5


def kept(queries, keys, *, where=None, causal=False, window=None, query_offset=0, lengths=None):
    def per_sequence(integers):
        return np.asarray(integers, np.int64)[..., None, None, None]

    columns = np.arange(keys)
    ahead = columns - np.arange(queries)[:, None] - per_sequence(query_offset)
    keep = np.ones(ahead.shape, bool) if where is None else np.asarray(where)
    if causal:
        keep = keep & (ahead <= 0)
    if window is not None:
        left, right = np.broadcast_to(window, 2)
        keep = keep & (ahead >= -left) & (ahead <= right)
    return keep if lengths is None else keep & (columns < per_sequence(lengths))


def attention(query, key, value, *, d_output, d_lse=None, stored_as=np.float64, **options):
    """The results and the gradients by name. With `stored_as`, it rounds where stock JAX does.

    A name that ends in `_size` is the size of the terms of a gradient that is one long sum.
    """

    def stored(array):
        return array.astype(stored_as).astype(np.float64)

    def wide(name, default):
        return np.asarray(options.pop(name, default)).astype(np.float64)

    group = query.shape[-2] // key.shape[-2]
    q, k, v, d_o = (
        np.asarray(x).astype(np.float64).swapaxes(-2, -3) for x in (query, key, value, d_output)
    )
    k, v = np.repeat(k, group, -3), np.repeat(v, group, -3)
    scale, bias, sink = wide("scale", q.shape[-1] ** -0.5), wide("bias", 0), wide("sink", -np.inf)
    softcap, fill = options.pop("softcap", None), options.pop("fill", None)
    undropped, is_added = options.pop("dropout_mask", True), options.pop("mask_is_added", False)
    keep = kept(q.shape[-2], k.shape[-2], **options)

    scores = q @ k.swapaxes(-1, -2)
    capped = softcap * np.tanh(scores * scale / softcap) if softcap else scores * scale
    slope = 1 - (capped / softcap) ** 2 if softcap else 1
    logits = np.where(keep, capped + bias, -np.inf if fill is None else fill)
    sinks = sink[..., None, None]
    peak = np.maximum(np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sinks), -1e300)
    total = np.exp(logits - peak).sum(-1, keepdims=True) + np.exp(sinks - peak)
    divisor = np.where(total == 0, 1, total)
    weights, sink_share = np.exp(logits - peak) / divisor, np.exp(sinks - peak) / divisor
    used = stored(weights) * undropped
    output = used @ v

    d_weights = stored(d_o @ v.swapaxes(-1, -2)) * undropped
    delta = (weights * d_weights).sum(-1, keepdims=True)
    if d_lse is not None:
        delta = delta - np.asarray(d_lse).astype(np.float64).swapaxes(-1, -2)[..., None]
    d_logits = weights * (d_weights - delta) * (keep | is_added)
    d_scores = stored(d_logits * slope)
    delta_size = np.abs(delta) + np.linalg.norm(d_o * output, axis=-1, keepdims=True)
    logit_size = weights * (np.abs(d_weights) + delta_size) * (keep | is_added)

    def by_token(array, group=1):
        *batch, heads, tokens, depth = array.shape
        summed = array.reshape(*batch, heads // group, group, tokens, depth).sum(-3)
        return stored(summed).swapaxes(-2, -3)

    return {
        "output": by_token(output),
        "lse": np.where(total == 0, -np.inf, peak + np.log(divisor))[..., 0].swapaxes(-1, -2),
        "d_query": by_token(d_scores @ k * scale),
        "d_key": by_token(d_scores.swapaxes(-1, -2) @ q * scale, group),
        "d_value": by_token(used.swapaxes(-1, -2) @ d_o, group),
        "d_bias": _summed_to(d_logits, bias.shape),
        "d_bias_size": np.sqrt(_summed_to(logit_size**2, bias.shape)),
        "d_scale": (d_logits * slope * scores).sum(),
        "d_scale_size": np.linalg.norm((logit_size * np.abs(slope * scores)).sum(-1)),
        "d_sink": _summed_to(-(sink_share * delta).sum((-1, -2)), sink.shape),
        "d_sink_size": np.sqrt(
            _summed_to(((sink_share * delta_size) ** 2).sum((-1, -2)), sink.shape)
        ),
    }


def _summed_to(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape)


def assert_matches(found, query, key, value, **arguments):
    """`found` holds some of the names that `attention` gives."""
    exact = attention(query, key, value, **arguments)
    stock = attention(query, key, value, **arguments, stored_as=query.dtype)
    limits = jnp.finfo(query.dtype)
    unit = max(float(limits.eps) / 2, _FLOAT32_ERROR)
    # Under this, float16 has fewer digits.
    least = float(limits.smallest_normal) * unit
    for name, array in found.items():
        got, want = np.asarray(array).astype(np.float64), exact[name]
        assert got.shape == want.shape, name
        if name == "lse":
            np.testing.assert_allclose(got, want, rtol=_FLOAT32_ERROR, atol=_FLOAT32_ERROR)
        elif f"{name}_size" in exact:
            allowed = 6 * unit * exact[f"{name}_size"] + 2 * least
            worst = np.max(np.abs(got - want) / allowed, initial=0)
            assert worst <= 1, f"{name} has {worst:.3g} times the allowed error"
        else:
            _assert_like_stock(name, got, want, stock[name], unit, least)


def _assert_like_stock(name, got, want, stock, unit, least):
    norm, error, of_stock = (np.linalg.norm(x, axis=-1) for x in (want, got - want, stock - want))
    typical = np.sqrt(np.mean(norm**2)) if norm.size else 0
    # A gradient's row is a difference, which cancels where a query attends to one key.
    floor = 0 if name == "output" else max(typical, 1e-2)
    allowed = ROW_MARGIN * of_stock + 2 * unit * (norm + 2 * floor) + least * want.shape[-1]
    worst = np.max(error / allowed, initial=0)
    assert worst <= 1, f"a row of {name} has {worst:.3g} times the allowed error"
    whole = ARRAY_MARGIN * np.linalg.norm(of_stock) + unit * np.linalg.norm(np.maximum(norm, floor))
    assert np.linalg.norm(error) <= whole + least * want.size, f"{name} is less accurate than stock"
