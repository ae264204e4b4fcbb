"""Seeded draws of shapes, axes, dtypes, strides, masks, options and special values.

`--large-draw` draws thousands, in shards that pytest-xdist spreads over its workers.
"""

import functools
import math

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_softmax
from support import DTYPES, assert_close, assert_same_bits, oracle, random_mask, random_values
from support.checks import (
    DIFFERENTIABLE,
    DISTRIBUTIONS,
    FUNCTIONS,
    NORMALISERS,
    check,
    over,
    random_labels,
)

pytestmark = pytest.mark.optimised

dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**32 - 1)
block_sizes = st.sampled_from([None] * 9 + [32, 128, 1024])


def pytest_generate_tests(metafunc):
    metafunc.parametrize("shard", range(15 if metafunc.config.getoption("--large-draw") else 1))


@pytest.fixture
def for_all(request, backend, shard):
    """Calls test(example) for the examples of strategy(most_entries)."""
    large = request.config.getoption("--large-draw")
    most_entries = {"cuda": 2**19, "cpu": 2**17}.get(backend, 2**12)
    settings = hypothesis.settings(
        max_examples=30 if large else 12,
        phases=[hypothesis.Phase.generate],  # Each step of shrinking would be a compilation.
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def run(strategy, test):
        seeded = hypothesis.seed(f"{request.node.name} {large}")
        seeded(settings(hypothesis.given(strategy(most_entries))(test)))()

    return run


@st.composite
def sizes(draw, most):
    """Evenly over the magnitudes, and half the time next to a power of two."""
    power = 2 ** draw(st.sampled_from(range(most.bit_length())))
    if draw(st.booleans()):
        return max(1, min(most, power + draw(st.sampled_from([0, 1, -1]))))
    return draw(st.integers(power, min(most, 2 * power)))


@st.composite
def shapes_and_axes(draw, most_entries):
    shape = [draw(sizes(most_entries))]
    for _ in range(draw(st.sampled_from([1, 2, 3, 0]))):
        shape.append(draw(sizes(min(300, most_entries // math.prod(shape)))))
    width, *batch = shape
    axis = draw(st.just(len(batch)) | st.integers(0, len(batch)))
    return (*batch[:axis], width, *batch[axis:]), axis - draw(st.sampled_from([0, len(shape)]))


@st.composite
def broadcast_shapes(draw, shape):
    trailing = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, 1])) for size in trailing)


@st.composite
def logits(draw, shape, axis=-1):
    """Each hazard is drawn on its own, so that it meets every option and every other hazard."""
    seed, dtype = draw(seeds), jnp.dtype(draw(dtypes))
    limits = jnp.finfo(dtype)
    x = random_values(shape, seed=seed, spread=draw(st.sampled_from([2, 0.01, 20])))
    if one_in(draw, 3):  # Confident rows.
        x = np.where(x == x.max(axis, keepdims=True), x + 17, x)
    x += draw(st.sampled_from([0, 0, -1000, 30000, max(-1e9, float(limits.min) / 2)]))
    if one_in(draw, 3):
        stand_in = draw(st.sampled_from([-np.inf, limits.min, max(-1e9, float(limits.min))]))
        x[random_mask(shape, seed=seed, kept=draw(st.sampled_from([0.1, 0.9])))] = stand_in
    if one_in(draw, 3):
        specials = st.sampled_from([-np.inf, np.inf, np.nan, limits.min, limits.max])
        for special in draw(st.lists(specials, min_size=1, max_size=3)):
            x.flat[draw(st.integers(0, x.size - 1))] = special
    return x.astype(dtype)


def one_in(draw, count):
    return draw(st.sampled_from(range(count))) == count - 1


def operands(shape, make):
    return st.builds(make, broadcast_shapes(shape), seeds, dtypes)


def option_strategies(name, shape, axis):
    rows = tuple(np.delete(shape, axis).tolist())

    def mask(shape, seed, _):
        return random_mask(shape, seed=seed, kept=(0.05, 0.5, 0.95)[seed % 3])

    def values(shape, seed, dtype):
        return random_values(shape, dtype, seed=seed)

    def scale(shape, seed, dtype):
        signs = np.random.default_rng(seed).choice([1, 1, -1, 0], shape)
        return np.asarray(signs * (0.8 + random_values(shape, seed=seed, spread=0.4)), dtype)

    def temperature(shape, seed, dtype):
        return np.asarray(np.exp(random_values(shape, seed=seed, spread=0.5)), dtype)

    def positions(shape, seed, _, most):
        return np.asarray(np.random.default_rng(seed).integers(-1, most + 2, shape), np.int32)

    options = {"where": operands(shape, mask), "softcap": st.sampled_from([30.0, 2.5])}
    if name in DISTRIBUTIONS:
        per_row = np.expand_dims(np.empty(rows), axis).shape
        return options | {"temperature": operands(per_row, temperature) | st.just(0.7)}
    options["scale"] = operands(shape, scale) | st.sampled_from([0.125, -1.0, 1.7, 0.0])
    if name == "cross_entropy":
        return options | {
            "ignore_index": st.sampled_from([-100, 0]),
            "label_smoothing": st.sampled_from([0.1, 1.0]),
            "z_loss": st.sampled_from([1e-4, 0.1]),
        }
    options |= {"bias": operands(shape, values), "dtype": dtypes}
    if name == "logsumexp":
        return options | {"keepdims": st.just(True)}
    options["block_size"] = block_sizes
    options["fill"] = st.sampled_from([-1.0, -1e30, -np.inf])
    options["sink"] = operands(rows, values)
    if len(shape) > 1:
        options["causal"] = st.just(True)
        options["window"] = st.tuples(sizes(shape[-1]), st.integers(0, 9))
        options["query_offset"] = operands(shape[:-2], functools.partial(positions, most=shape[-1]))
    if isinstance(axis, int):
        options["lengths"] = operands(rows, functools.partial(positions, most=shape[axis]))
    return options


@st.composite
def calls(draw, name, most_entries):
    shape, axis = draw(shapes_and_axes(most_entries))
    if len(shape) > 1 and one_in(draw, 6):
        axis = tuple(draw(st.permutations(range(len(shape))))[: draw(st.integers(2, len(shape)))])
    strategies = option_strategies(name, shape, axis)
    options = {key: draw(strategy) for key, strategy in strategies.items() if one_in(draw, 3)}
    if options.keys() & {"causal", "window"} and shape[-2] < shape[-1]:
        options.setdefault("query_offset", 0)
    if name == "cross_entropy" and "where" in options:  # It could fit the rows too.
        options["where"] = np.array(options["where"], ndmin=len(shape))
    if np.ndim(options.get("temperature")):  # Likewise.
        options["temperature"] = np.array(options["temperature"], ndmin=len(shape))
    x, seed = draw(logits(shape, axis)), draw(seeds)
    if name in ("cross_entropy", "log_prob"):
        labels = random_labels(shape, axis, seed=seed)
        if isinstance(axis, int) and draw(st.booleans()):
            labels = np.asarray(np.argmax(np.float32(x), axis))
        padding = random_mask(labels.shape, seed=seed, kept=draw(st.sampled_from([0, 0.3])))
        options["labels"] = np.where(
            padding, draw(st.sampled_from([-100, 2**31 - 1])), labels
        ).astype(np.int32)
    if name == "kl_divergence":
        is_close = draw(st.booleans())
        near = (x + random_values(shape, seed=seed, spread=0.05)).astype(x.dtype)
        options["q_logits"] = near if is_close else draw(logits(shape, axis))
    if name == "soft_cross_entropy":
        targets = oracle.softmax(
            random_values(shape, seed=seed), axis, random_mask(shape, seed=seed)
        )
        options["targets"] = targets.astype(draw(dtypes))
    if name not in NORMALISERS:  # Users mask their losses afterwards.
        rows = np.delete(shape, axis)
        cotangent = random_values(rows, seed=seed) * random_mask(rows, seed=seed + 1)
        options["cotangent"] = (
            np.expand_dims(cotangent, axis) if "keepdims" in options else cotangent
        )
    options["wrt"] = draw(st.sampled_from([DIFFERENTIABLE, ("x", "q_logits")]))
    return {"x": x, "axis": axis, "large_logits": True, **options}


@over(*FUNCTIONS, *DISTRIBUTIONS)
def test_any_call_matches_float64(name, backend, for_all):
    def test(call):
        check(name, backend, **call)

    for_all(lambda most: calls(name, most), test)


@st.composite
def layouts(draw, shape, *, reversible):
    """(Buffer length, offset, strides) of a matrix with gaps, by rows or by columns."""
    minor = draw(st.sampled_from([1, 1, 0]))
    strides = [0, 0]
    strides[minor] = draw(st.sampled_from([1, 1, 2, 3]))
    strides[1 - minor] = shape[minor] * strides[minor] + draw(st.integers(0, 9))
    offset = draw(st.integers(0, 9))
    length = offset + shape[1 - minor] * strides[1 - minor] + 9
    for axis in (0, 1):
        if reversible and draw(st.integers(0, 3)) == 3:
            offset += (shape[axis] - 1) * strides[axis]
            strides[axis] = -strides[axis]
    return length, offset, tuple(strides)


@st.composite
def strided_calls(draw, most_entries, *, reversible):
    width = draw(sizes(most_entries))
    shape = (draw(sizes(most_entries // width)), width)
    layout = layouts(shape, reversible=reversible)
    return draw(logits(shape)), draw(layout), draw(layout), draw(block_sizes)


def matrix_in(buffer, shape, layout):
    _, offset, strides = layout
    steps = [stride * buffer.itemsize for stride in strides]
    return np.ndarray(shape, buffer.dtype, buffer.view(np.uint8), offset * buffer.itemsize, steps)


def softmax_into_on_gpu(buffers, shape, layouts, block_size):
    import torch

    dtype = getattr(torch, buffers[0].dtype.name)
    tensors = [torch.from_numpy(buffer.view(np.uint8)).cuda().view(dtype) for buffer in buffers]
    matrices = [
        tensor.as_strided(shape, strides, offset)
        for tensor, (_, offset, strides) in zip(tensors, layouts, strict=True)
    ]
    jax_softmax.softmax_into(*matrices, block_size=block_size)
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.view(np.uint8)[:] = tensor.view(torch.uint8).cpu().numpy()


@pytest.mark.backends("cpu", "cuda")
def test_softmax_into_follows_any_strides_and_touches_nothing_else(backend, for_all):
    if backend == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("GPU buffers come from PyTorch, and this build of it has no CUDA")

    def test(call):
        x, *layouts, block_size = call
        # A gap that is read would turn its row into NaN.
        buffers = [np.full(length, np.nan, x.dtype) for length, _, _ in layouts]
        buffers[1][:] = 7
        source, out = (matrix_in(b, x.shape, at) for b, at in zip(buffers, layouts, strict=True))
        source[...] = x
        before = [buffer.copy() for buffer in buffers]
        if backend == "cuda":
            softmax_into_on_gpu(buffers, x.shape, layouts, block_size)
        else:
            jax_softmax.softmax_into(source, out, block_size=block_size)
        assert_close(out, oracle.softmax(x))
        out[...] = 7
        assert_same_bits(np.concatenate(buffers), np.concatenate(before))

    # PyTorch has no negative strides.
    for_all(lambda most: strided_calls(most, reversible=backend == "cpu"), test)
