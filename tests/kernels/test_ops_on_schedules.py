"""The distributions and the attention options on every CUDA schedule, against float64."""

import functools
import itertools

import numpy as np
import pytest
from test_schedules import schedule  # noqa: F401

from jax_softmax._api.cross_entropy import loss_and_gradient
from jax_softmax._backends.choice import in_place
from support import assert_close, oracle, random_mask, random_values, run_on
from support.checks import DISTRIBUTIONS, NORMALISERS, check, judge_gradients, second_inputs
from support.schedules import SHAPES

pytestmark = pytest.mark.gpu


@pytest.fixture
def shapes(schedule):  # noqa: F811
    """An aligned shape, and one or more that are not. Rows lie along axis 1."""
    return SHAPES[schedule]


def per_row(shape, seed):
    return np.exp(random_values((shape[0], 1, *shape[2:]), seed=seed, spread=0.3))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_plain_distribution(shapes, name):
    for shape, dtype in zip(shapes, itertools.cycle(("float32", "bfloat16"))):
        x = random_values(shape, dtype)
        x[1], x[2, 3] = x[1] + x.dtype.type(1000), 25
        check(name, "cuda", x, axis=1)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_with_every_option(shapes, name):
    for shape, softcap in zip(shapes, itertools.cycle((None, 6.0))):
        x = random_values(shape, "float16")
        second = second_inputs(name, np.float32(x), 1)
        x[1, 1:-1] = -np.inf
        if "targets" in second:
            second["targets"][1, 1:-1] = 0
        options = {"where": random_mask(shape), "temperature": per_row(shape, 1)}
        check(name, "cuda", x, axis=1, softcap=softcap, **options, **second)


@pytest.mark.parametrize("name", NORMALISERS)
@pytest.mark.parametrize("fill", [-1.0, -1e30], ids=str)
def test_fill_and_sink(shapes, name, fill):
    for shape, wrt in zip(shapes, itertools.cycle((["x", "sink"], ["x", "sink", "scale"]))):
        rows = shape[:1] + shape[2:]
        lengths = np.random.default_rng(3).integers(-1, shape[1] + 2, rows, np.int32)
        options = {"sink": random_values(rows, seed=2), "scale": per_row(shape, 1), "fill": fill}
        check(
            name,
            "cuda",
            random_values(shape, "bfloat16"),
            axis=1,
            lengths=lengths,
            wrt=wrt,
            **options,
        )


@pytest.mark.parametrize("name", NORMALISERS)
def test_a_window(shapes, name):
    for shape in shapes:
        band = {"window": (shape[-1] // 3, 2), "query_offset": np.array(shape[-1] // 2, np.int32)}
        check(name, "cuda", random_values(shape, "bfloat16"), axis=1, **band)


def test_logsumexp_with_its_options(shapes):
    for shape in shapes:
        options = {"scale": per_row(shape, 1), "bias": random_values(shape[1:], seed=2)}
        check("logsumexp", "cuda", random_values(shape, "bfloat16"), axis=1, dtype="f4", **options)


@pytest.mark.parametrize("name", [*NORMALISERS, "cross_entropy", "kl_divergence"])
def test_a_gradient_written_over_an_input(shapes, name):
    with in_place(True):
        check(name, "cuda", random_values(shapes[1], "bfloat16"), axis=1)


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 6.0}],
    ids=["plain", "options"],
)
def test_the_loss_with_its_gradient(shapes, options):
    matrices = [shape for shape in shapes if len(shape) == 2]
    if not matrices:
        pytest.skip("it runs over the last axis, and this schedule over the others")
    for shape in matrices:
        x, weight = random_values(shape, "bfloat16"), random_values(shape[:1], seed=1)
        labels = second_inputs("cross_entropy", x)["labels"]
        function = functools.partial(loss_and_gradient, backend="cuda", **options)
        loss, gradient = run_on("cuda", function, x, labels, weight)
        exact = oracle.Call("cross_entropy", x, labels=labels, **options)
        assert_close(loss, exact.value, log_form=True)
        judge_gradients(exact, weight, {"x": np.asarray(gradient)})
