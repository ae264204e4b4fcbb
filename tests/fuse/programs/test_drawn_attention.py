"""Drawn attention and its near misses. Whatever `fuse` makes of one, its results stay.

Each step runs in an order of axes of its own, and some rows keep no key.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fuse.compare import wide
from fuse.drawn import DEVICES, Program, check_draws

B, K, G, S, D = DEVICES, 2, 3, 10, 8
H = K * G


def added(mask, x, a):
    return x + jnp.where(a.framed(mask), 0, a.fill).astype(x.dtype)


# `a.framed` gives an array that broadcasts to [B, H, T, S] the axes that the step's `x` has.
BEFORE = {
    "scale": lambda x, a: x / 2,
    "learned scale": lambda x, a: x * a.scalar,
    "scale by head": lambda x, a: x * a.framed(a.sink[:, None, None]),
    "softcap": lambda x, a: 2 * jnp.tanh(x / 2),
    "widen": lambda x, a: wide(x),
    "bias": lambda x, a: x + a.framed(a.bias),
    "added product": lambda x, a: x + a.framed(jnp.einsum("bsd,bthd->bhts", a.v[:, :, 0], a.q)),
    "bias of keys": lambda x, a: x - a.framed(a.bias[0, 0]),
    "causal": lambda x, a: jnp.where(a.framed(a.distance >= 0), x, a.fill),
    "window": lambda x, a: jnp.where(a.framed((a.distance < 3) & (a.distance > -2)), x, a.fill),
    "lengths": lambda x, a: jnp.where(
        a.framed(jnp.arange(S) >= a.lengths[:, None, None, None]), a.fill, x
    ),
    "holes": lambda x, a: jnp.where(a.framed(a.holes), x, a.other_fill),
    "added causal": lambda x, a: added(a.distance >= 0, x, a),
    "added padding": lambda x, a: added(a.holes[:, :, :1], x, a),
    "added holes": lambda x, a: added(a.holes, x, a),
    "clip": lambda x, a: jnp.minimum(x, 1),
}
AFTER = {
    "dropout": lambda w, a: jnp.where(a.framed(a.kept), w / 0.75, 0),
    "shared dropout": lambda w, a: w * (a.framed(a.kept[0, 0]).astype(w.dtype) / 0.75),
    "holes": lambda w, a: jnp.where(a.framed(a.holes), w, 0),
    "factor by head": lambda w, a: a.framed(a.sink[:, None, None]) * w,
    "factor by key": lambda w, a: w * a.framed(a.bias[0, 0]),
}


def frame(shape, order, start):
    """Ways from [B, H, T, S] to an order of the axes and back, and the keys' axis there."""
    split = (shape[0], K, G, *shape[2:])
    moved = [split[axis] for axis in order]
    is_merged = start < 4 and 4 not in order[start : start + 2]
    merged = [*moved[:start], -1, *moved[start + 2 :]] if is_merged else moved

    def there(x):
        return jnp.broadcast_to(x, shape).reshape(split).transpose(order).reshape(merged)

    def back(x):
        return x.reshape(moved).transpose(np.argsort(order)).reshape(shape)

    return there, back, order.index(4) - (is_merged and start < order.index(4))


def product(how, spec, heads, shared):
    """`einsum(spec)` with `h` for the heads, of which `shared` has only the key heads."""
    if how == "repeat":
        return jnp.einsum(spec, heads, jnp.repeat(shared, G, 2))
    first, second, result = spec.replace("->", ",").split(",")
    axis, result_axis = first.index("h"), result.index("h")
    grouped = heads.reshape(*heads.shape[:axis], K, G, *heads.shape[axis + 1 :])
    if how == "vmap":
        x = jax.vmap(lambda x: jnp.einsum(spec, x, shared), axis + 1, result_axis + 1)(grouped)
    else:
        x = jnp.einsum(
            f"{second},{first.replace('h', 'hg')}->{result.replace('h', 'hg')}", shared, grouped
        )
    return x.reshape(*x.shape[:result_axis], H, *x.shape[result_axis + 2 :])


def draw_operands(rng, dtype, queries):
    shapes = {
        "q": (B, queries, H, D),
        "k": (B, S, K, D),
        "v": (B, S, K, D),
        "bias": (H, queries, S),
    }
    floats = {name: rng.normal(size=shape) * 0.7 for name, shape in shapes.items()}
    floats |= {"sink": rng.random(H) + 0.5, "scalar": np.array(0.75)}
    holes = rng.random((B, 1, queries, S)) < 0.7
    holes[0, :, 0], holes[1, :, :, :3] = False, False
    fixed = {
        "holes": holes,
        "kept": rng.random((B, H, queries, S)) < 0.75,
        "lengths": np.array([S + 1, 4, 0, 7], np.int32),
    }
    return {name: array.astype(dtype) for name, array in floats.items()}, fixed


def draw(rng):
    def some(names, most):
        return list(map(str, rng.choice(list(names), rng.integers(most + 1), replace=False)))

    dtype, queries = jnp.dtype(rng.choice(["float16", "bfloat16"])), int(rng.choice([1, 7, S, 36]))
    fills = [-np.inf, float(jnp.finfo(dtype).min), -(2.0**15), -3.0]
    fill, other_fill = map(float, rng.choice(fills, 2, p=[0.2, 0.5, 0.2, 0.1]))
    before, after = some(BEFORE, 4), some(AFTER, 2)
    frames = [((0, *rng.permutation(4) + 1), rng.integers(7)) for _ in (*before, 0, *after)]
    hows = list(map(str, rng.choice(["repeat", "reshape", "vmap"], 2)))
    ending = str(rng.choice(["softmax", "softmax", "where", "sink", "late", "read"]))

    def function(floats, fixed):
        distance = jnp.arange(queries)[:, None] - jnp.arange(S)
        a = types.SimpleNamespace(**floats, **fixed, distance=distance)
        a.fill, a.other_fill, own_frames = fill, other_fill, iter(frames)

        def through(steps, x):
            for step in steps:
                a.framed, back, a.axis = frame(x.shape, *next(own_frames))
                x = back(step(a.framed(x), a))
            return x

        x = through(map(BEFORE.get, before), product(hows[0], "bthd,bshd->bhts", a.q, a.k))
        total = 1
        if ending == "sink":
            column = jnp.broadcast_to(a.sink[:, None, None], (*x.shape[:-1], 1))
            weights = jax.nn.softmax(jnp.concatenate([column, x], -1))[..., 1:]
        elif ending == "late":
            weights = jnp.exp(x - x.max(-1, keepdims=True))
            total = weights.sum(-1).mT[..., None]
        else:
            where = (lambda: a.framed(a.holes)) if ending == "where" else (lambda: None)
            weights = through([lambda x, a: jax.nn.softmax(x, a.axis, where())], x)
        weights = through(map(AFTER.get, after), weights).astype(a.v.dtype)
        result = (product(hows[1], "bhts,bshd->bthd", weights, a.v) / total).astype(a.v.dtype)
        return result, weights.max(-1) if ending == "read" else None

    description = f"{dtype}, {queries}; {hows}; {before}, {fill}, {other_fill}; {ending}; {after}"
    tolerance = 6 * float(jnp.finfo(dtype).eps)
    return Program(function, *draw_operands(rng, dtype, queries), description, tolerance, "gpu")


@pytest.mark.usefixtures("on_the_cpu")
def test_drawn_attention_keeps_its_results(request):
    texts = check_draws(draw, request, quick=4, large=300)
    assert sum("_attend" in text for text in texts) >= len(texts) / 2
