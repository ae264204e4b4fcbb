"""Infinities, NaN and the ends of each dtype's range, wherever in a row they lie."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import DTYPES, assert_close, random_values
from support.checks import DISTRIBUTIONS, DROP_INS, FUNCTIONS, KERNELS, check, over

pytestmark = pytest.mark.optimised

INF, NAN = np.inf, np.nan

# The last entry is masked: (row, softmax, log_softmax, logsumexp).
TABLE = [
    ([-INF, -INF, 1], [NAN, NAN, 0], [NAN, NAN, -INF], -INF),
    ([INF, 0, 1], [NAN, NAN, 0], [NAN, NAN, -INF], INF),
    ([INF, -INF, 1], [NAN, NAN, 0], [NAN, NAN, -INF], INF),
    ([INF, INF, 1], [NAN, NAN, 0], [NAN, NAN, -INF], INF),
    ([0, NAN, 1], [NAN, NAN, 0], [NAN, NAN, -INF], NAN),
    ([NAN, INF, 1], [NAN, NAN, 0], [NAN, NAN, -INF], NAN),
    ([-INF, NAN, 1], [NAN, NAN, 0], [NAN, NAN, -INF], NAN),
    ([-INF, 5, NAN], [0, 1, 0], [-INF, 0, -INF], 5),
    ([-0.0, 0.0, INF], [0.5, 0.5, 0], [-np.log(2), -np.log(2), -INF], np.log(2)),
]


@over(*DROP_INS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_table_of_special_values(name, backend, dtype):
    rows, *answers = zip(*TABLE, strict=True)
    where = np.array([True, True, False])
    value, _ = check(name, backend, np.array(rows, jnp.dtype(dtype)), where=where)
    assert_close(value, answers[DROP_INS.index(name)], log_form=name != "softmax")


@over(*FUNCTIONS, *DISTRIBUTIONS)
def test_every_combination_of_special_values(name, backend):
    """A rule for one special value must not hide another in the same row."""
    rows = list(itertools.product([-INF, INF, NAN, 0.5], repeat=3))
    masks = list(itertools.product([True, False], repeat=3))
    key, seconds = {
        "cross_entropy": ("labels", [0, 1, 2]),
        "log_prob": ("labels", [0, 1, 2]),
        "kl_divergence": ("q_logits", list(itertools.product([-INF, INF, NAN, 2], repeat=3))),
        "soft_cross_entropy": ("targets", list(itertools.product([0, 0.25], repeat=3))),
    }.get(name, (None, [0]))
    x, where, second = zip(*itertools.product(rows, masks, seconds), strict=True)
    others = {key: np.array(second, "i4" if key == "labels" else "f4")} if key else {}
    check(name, backend, np.float32(x), where=np.array(where), **others)


def special_rows(width, dtype):
    """Every odd row is special, and lies between ordinary ones that it must not disturb."""
    info, places = jnp.finfo(dtype), (0, width // 2, width - 1)
    ordinary = random_values((width,), dtype)
    columns = np.arange(width)
    rows = [np.full(width, value) for value in (-INF, info.min, info.max, info.smallest_subnormal)]
    for place, value in zip(places * 2, (NAN, INF, NAN, INF, NAN, INF), strict=True):
        rows.append(np.where(columns == place, value, ordinary))
    for place in places:
        rows.append(np.where(columns == place, ordinary, -INF))
    rows.append(np.where(columns == width - 1, NAN, -INF))
    rows.append(np.where(columns % 2, info.max, info.min))
    x = random_values((2 * len(rows) + 1, width), dtype, seed=1)
    x[1::2] = rows
    return x


@over(*DROP_INS, backends=KERNELS)
@pytest.mark.parametrize(
    ("width", "dtype", "axis"),
    [
        (3, "float16", 1),
        (8, "bfloat16", 1),
        (197, "bfloat16", 1),
        (1024, "float32", 1),
        (5001, "float16", 1),
        (40001, "float32", 1),
        (5, "float32", 0),
        (3001, "bfloat16", 0),
    ],
)
def test_special_rows_among_ordinary_ones(name, backend, width, dtype, axis):
    check(name, backend, np.moveaxis(special_rows(width, dtype), 1, axis), axis=axis)


@over(*DROP_INS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_the_lowest_finite_value_is_uniform(name, backend, dtype):
    lowest = jnp.finfo(dtype).min
    value = getattr(jax_softmax, name)(np.full((2, 8), lowest), -1, backend=backend)
    expected = {"softmax": 1 / 8, "log_softmax": -np.log(8), "logsumexp": float(lowest)}[name]
    assert_close(value, np.full(value.shape, expected), log_form=name != "softmax")


@over(*FUNCTIONS)
def test_an_overflow_shows_in_the_gradient_of_its_own_row(name, backend):
    """Dynamic loss scaling finds overflows by looking at the gradients."""
    x = random_values((5, 70), "float16")
    x[1, 3], x[3, 69] = INF, NAN
    _, gradients = check(name, backend, x)
    assert np.isfinite(gradients["x"]).all(axis=1).tolist() == [True, False, True, False, True]
