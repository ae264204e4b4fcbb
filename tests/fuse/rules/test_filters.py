"""Samplers' top-k and top-p lose their sort, and keep the same entries, ties included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import softmax
from jax.sharding import AxisType, NamedSharding

import jax_softmax
from fuse.compare import with_gradients

ROWS, WIDTH = 5, 640
ROW_NUMBERS = np.arange(ROWS)[:, None]


def fuse(function):
    return jax_softmax.fuse(function, platform="gpu")


def logits(dtype="float32"):
    """Rows that are plain, full of ties, mostly -inf, and with one likely entry."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, WIDTH)) * 2
    x[1], x[2] = x[1].round() + 0.5, np.where(x[2] > 3, x[2].round(), -np.inf)
    x[3, 7] = 30
    return x.astype(dtype)


def descending(x):
    return jnp.sort(x, descending=True)


def mass(x):
    return jnp.cumsum(softmax(x), -1)


def take(x, columns):
    return jnp.take_along_axis(x, columns, -1)


def above(x, threshold):
    return jnp.where(x < threshold, jnp.finfo(x.dtype).min, x)


def counted(x, p, order=descending):
    ordered = order(x)
    return above(x, take(ordered, (mass(ordered) < p).sum(-1, keepdims=True)))


def clipped_count(x, p):
    ordered = descending(x.astype(jnp.float32))
    size = (mass(ordered) - softmax(ordered) <= p).sum(-1, keepdims=True)
    return above(x, take(ordered, jnp.clip(size - 1, 0, WIDTH - 1))), size


def from_below(x, p):
    ordered = lax.sort(x, is_stable=False)
    return above(x, take(ordered, jnp.argmax(mass(ordered) >= 1 - p, -1)[:, None]))


def first_past(x, p):
    ordered = descending(x)
    return above(x, take(ordered, jnp.argmax(mass(ordered / 0.7) > p, -1)[:, None]))


def least_kept(x, p):
    probs = softmax(x)
    ordered = descending(probs)
    is_kept = jnp.cumsum(ordered, -1) - ordered < p
    return jnp.where(probs >= jnp.where(is_kept, ordered, jnp.inf).min(-1, keepdims=True), x, -9.0)


def sorted_back(x, p, least=1):
    values, columns = lax.top_k(x, WIDTH)
    is_kept = jnp.roll(mass(values) < p, 1)
    is_kept = (is_kept | is_kept.at[:, 0].set(True)).at[:, :least].set(True)
    return lax.sort_key_val(columns, jnp.where(is_kept, values, jnp.full_like(x, -jnp.inf)))[1]


def scattered_back(x, p):
    columns = jnp.argsort(x, descending=True)
    is_dropped = mass(take(x, columns)) > p
    is_dropped = is_dropped.at[:, 1:].set(is_dropped[:, :-1]).at[:, 0].set(False)
    return jnp.where(jnp.zeros(x.shape, bool).at[ROW_NUMBERS, columns].set(is_dropped), -1e9, x)


def gathered_back(x, p):
    columns = jnp.argsort(-x)
    is_kept = jnp.concatenate([jnp.ones((ROWS, 1), bool), (mass(take(x, columns)) < p)[:, :-1]], 1)
    return jnp.where(take(is_kept, jnp.argsort(columns)), x, -jnp.inf)


def one_row(row, p):
    columns = jnp.argsort(row)
    return (
        jnp.zeros_like(row)
        .at[columns]
        .set(jnp.where(mass(row[columns]) <= 1 - p, -9, row[columns]))
    )


def flat_top_k(x, p=None, stride=WIDTH):
    values, columns = lax.top_k(x, 50)
    starts = jnp.broadcast_to((jnp.arange(ROWS) * stride)[:, None], columns.shape).ravel()
    return (
        jnp.full(x.size, -jnp.inf).at[columns.ravel() + starts].set(values.ravel()).reshape(x.shape)
    )


def put_top_k(x, p):
    values, columns = lax.top_k(x, 50)
    return jnp.put_along_axis(x / 2, columns, values, -1, inplace=False)


def drawn_in_order(x, p):
    values, columns = lax.top_k(x, WIDTH)
    values = jnp.where(mass(values) - softmax(values) > p, -jnp.inf, values)
    return take(columns, jax.random.categorical(jax.random.key(0), values)[:, None])


TOP_P = {
    "a count": counted,
    "a reversed sort": lambda x, p: counted(x, p, lambda x: jnp.sort(x)[:, ::-1]),
    "a negated sort": lambda x, p: counted(x, p, lambda x: -jnp.sort(-x)),
    "after top_k": lambda x, p: counted(x, p, lambda x: lax.top_k(x, 30)[0]),
    "a p for each row": lambda x, p: counted(x, p - jnp.arange(ROWS)[:, None] / 31),
    "a clipped count that is returned": clipped_count,
    "from below": from_below,
    "an argmax and a temperature": first_past,
    "the least kept probability": least_kept,
    "sorted back": sorted_back,
    "sorted back, at least nine": lambda x, p: sorted_back(x, p, 9),
    "scattered back": scattered_back,
    "gathered back": gathered_back,
    "one row": lambda x, p: jax.vmap(one_row, (0, None))(x[:1], p)[0],
    "top-k and then top-p": lambda x, p: sorted_back(flat_top_k(x), p),
}
TOP_K = {
    "the last of top_k": lambda x, p: lax.top_k(x, 50)[0][:, -1],
    "the last of top_k, by a list": lambda x, p: lax.top_k(x, 50)[0][:, [-1]],
    "the least of top_k": lambda x, p: lax.top_k(x, 50)[0].min(-1),
    "a place in a sort": lambda x, p: jnp.sort(x)[:, -40],
    "a place in a negated sort": lambda x, p: (-jnp.sort(-x))[:, 2],
    "a traced k": lambda x, p: descending(x)[:, (p * 10).astype(int)],
    "a k for each row": lambda x, p: take(descending(x), ROW_NUMBERS * 300 - 2),
    "a flat scatter": flat_top_k,
    "put_along_axis": put_top_k,
    "a mask": lambda x, p: jnp.zeros(x.shape).at[ROW_NUMBERS, lax.top_k(x, 50)[1]].set(1.0),
}
NEAR_MISSES = {
    "a draw in sorted order": drawn_in_order,
    "the sorted row is returned": lambda x, p: (ordered := descending(x), ordered[:, 40]),
    "a scatter across rows": lambda x, p: flat_top_k(x, stride=WIDTH - 1),
    "another row's order": lambda x, p: x.at[ROW_NUMBERS[::-1], lax.top_k(x, 50)[1]].set(0),
    "a scatter that adds": lambda x, p: x.at[ROW_NUMBERS, lax.top_k(x, 50)[1]].add(1),
    "a sum of the entries": lambda x, p: (jnp.cumsum(descending(x), -1) < p).sum(-1),
    "a sum across rows": lambda x, p: (jnp.cumsum(softmax(descending(x)), 0) < p).sum(-1),
    "a bound for each rank": lambda x, p: (mass(descending(x)) < x).sum(-1),
    "a roll that is not mended": lambda x, p: jnp.roll(mass(descending(x)) < p, 1).sum(-1),
    "a sort across rows": lambda x, p: jnp.sort(x, 0)[:, -40],
    "a small k, which XLA does not sort for": lambda x, p: lax.top_k(x, 4)[0][:, -1],
}


def assert_same(function, *args, transform=lambda function: function):
    lowered = jax.jit(transform(fuse(function))).lower(*args)
    text = lowered.as_text()
    assert "jax_softmax_filter_logits" in text, fuse(function).explain(*args)
    assert "stablehlo.sort" not in text and "top_k" not in text
    # Otherwise XLA's own 16-bit results depend on how it happens to fuse the steps.
    stock = jax.jit(transform(function), compiler_options={"xla_allow_excess_precision": False})
    sides = lowered.compile()(*args), stock(*args)
    for actual, expected in zip(*map(jax.tree.leaves, sides), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", TOP_P)
def test_top_p_keeps_the_same_entries(name, backend):
    each = lambda f: lambda x, ps: lax.map(lambda p: f(x, p), ps)  # noqa: E731
    assert_same(TOP_P[name], logits(), np.float32([0.21, 0.63, 0.9]), transform=each)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", TOP_K)
def test_top_k_keeps_its_values_and_gradients(name, backend):
    x = logits()
    x[4, 3:6], x[4, 9] = np.nan, np.inf
    assert_same(TOP_K[name], x, np.float32(0.9), transform=with_gradients)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("p", [0.0, 0.9, 1.5])
def test_the_same_key_draws_the_same_token(p, backend):
    def draw(x, p):
        x = x.astype(jnp.float32) / 0.8
        filtered = counted(x, p), sorted_back(flat_top_k(x), p)
        return jax.random.categorical(jax.random.key(1), jnp.stack(filtered), shape=(40, 2, ROWS))

    x = logits(jnp.bfloat16)
    x[4, 9] = np.inf
    assert_same(draw, x, np.float32(p))


@pytest.mark.backends("cpu", "cuda")
def test_ties_that_a_16_bit_temperature_makes_are_cut_alike(backend):
    assert_same(lambda x: sorted_back(flat_top_k(x / 0.8), 0.9), logits(jnp.bfloat16))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_as_it_is(name):
    assert "jax_softmax" not in str(jax.make_jaxpr(fuse(NEAR_MISSES[name]))(logits(), 0.9))


def test_on_a_cpu_only_a_16_bit_top_k_sorts():
    function = jax_softmax.fuse(TOP_K["the last of top_k"], platform="cpu")
    kernels = [function.explain(logits(dtype), 0.9)[0].kernel for dtype in ("float32", "float16")]
    assert kernels == [None, "filter_logits"]


def test_a_draw_in_sorted_order_is_told_of_sample():
    (finding,) = fuse(drawn_in_order).explain(logits(), 0.9)
    assert "test_filters.py" in finding.reason and "jax_softmax.sample" in finding.reason


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_rows_on_a_mesh(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(logits()[:4], NamedSharding(mesh, jax.P("x")))
        assert_same(lambda x: above(x, lax.top_k(x, 50)[0][:, -1:]), x)
        assert_same(lambda x: counted(x, 0.9), x)
