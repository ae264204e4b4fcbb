"""The kept sets, tokens and log-probabilities, against float64 and Hugging Face."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_softmax import filter_logits, sample
from support import DTYPES, assert_same_bits, run_on
from support import sample_oracle as oracle

pytestmark = [pytest.mark.backends("cpu", "cuda", "xla"), pytest.mark.optimised]

KEY = jax.random.key(0)
INF, NAN = np.inf, np.nan


def both(backend, logits, softcap=None, key=KEY, **settings):
    """The filtered logits, the tokens and their log-probabilities, with traced settings."""

    def run(key, logits, settings):
        options = {"softcap": softcap, "backend": backend, **settings}
        drawn = sample(key, logits, return_log_prob=True, **options)
        return filter_logits(logits, **options), *drawn

    return tuple(map(np.asarray, run_on(backend, run, key, logits, settings)))


def filtered_on(backend, logits, settings):
    def run(logits, settings):
        return filter_logits(logits, backend=backend, **settings)

    return np.asarray(run_on(backend, run, logits, settings))


def rows_of_every_kind(rows, width, dtype, rng):
    def long_tailed(x):
        return x + rng.exponential(1.5, width)

    def sparse(x):
        return np.where(rng.permutation(width) < 9, x, -INF)

    def masked_by_stand_in(x):
        return np.where(x < 0, float(jnp.finfo(dtype).min) / 8, x)

    kinds = [
        *(lambda x: x, long_tailed, sparse, masked_by_stand_in),
        *(np.round, np.ones_like, lambda x: x / 1000, lambda x: x * 8, lambda x: x - 40),
    ]
    logits = [kinds[row % len(kinds)](rng.normal(0, 2, width)) for row in range(rows)]
    return np.array(logits).astype(jnp.dtype(dtype))


def mixed_settings(rows, width, rng):
    return {
        "temperature": rng.choice(np.float32([1, 0.7, 0.2, 3]), rows),
        "top_k": rng.choice(np.int32([0, 0, 0, -3, 1, 2, 50, 50, 3000, width - 1, width]), rows),
        "top_p": rng.choice(np.float32([1, 1, 1e-9, 0.3, 0.9, 0.9, 0.999]), rows),
        "min_p": rng.choice(np.float32([0, 0, 0, 0, 1e-3, 0.1, 1]), rows),
    }


def check(backend, logits, given=None, **settings):
    filtered, tokens, log_probs = both(backend, logits if given is None else given, **settings)
    assert (filtered.dtype, tokens.dtype, log_probs.dtype) == ("float32", "int32", "float32")
    keep = oracle.assert_filtered(filtered, logits, **settings)
    z = oracle.scaled(logits, settings.get("temperature", 1.0), settings.get("softcap"))
    oracle.assert_drawn(tokens, log_probs, z, keep)


@pytest.mark.parametrize(
    ("backend", "rows", "width", "dtype"),
    [
        *((backend, 90, 4099, dtype) for backend in ("cpu", "cuda") for dtype in DTYPES),
        *((backend, 270, 37, "bfloat16") for backend in ("cpu", "cuda")),
        *((backend, 9, 1, "float32") for backend in ("cpu", "cuda")),
        ("xla", 45, 4099, "bfloat16"),
    ],
    indirect=["backend"],
)
def test_a_mixed_batch(backend, rows, width, dtype):
    rng = np.random.default_rng(width)
    check(backend, rows_of_every_kind(rows, width, dtype, rng), **mixed_settings(rows, width, rng))


@pytest.mark.parametrize(
    ("backend", "rows", "width", "dtype"),
    [
        ("cpu", 9, 151936, "bfloat16"),
        *(("cuda", 18, 50257, dtype) for dtype in DTYPES),
        ("cuda", 1, 128256, "bfloat16"),
        ("cuda", 40, 151936, "bfloat16"),
        ("cuda", 72, 128257, "bfloat16"),  # More than a block holds.
        ("cuda", 2, 2**21 + 1, "float32"),  # More than a cluster holds.
    ],
    indirect=["backend"],
)
def test_vocabularies(backend, rows, width, dtype):
    rng = np.random.default_rng(rows)
    settings = mixed_settings(rows, width, rng)
    settings["top_p"][:2], settings["top_k"][0], settings["min_p"][:2] = 0.9, 0, 0
    check(backend, rows_of_every_kind(rows, width, dtype, rng), **settings)


MASKS = [
    ((1001,), None, "bfloat16"),
    ((3, 1, 1001), 4.0, "float32"),
    ((3, 9, 1001), 30.0, "float16"),
]


@pytest.mark.parametrize(
    ("backend", "mask_shape", "softcap", "dtype"),
    [*((backend, *mask) for backend in ("cpu", "cuda") for mask in MASKS), ("xla", *MASKS[1])],
    indirect=["backend"],
)
def test_a_mask_hides_garbage_and_a_softcap_comes_first(backend, mask_shape, softcap, dtype):
    rng = np.random.default_rng(1)
    where = rng.random(mask_shape) < 0.7
    logits = rng.normal(0, 3, (3, 9, 1001)).astype(jnp.dtype(dtype))
    logits[..., ::7] = -INF
    settings = mixed_settings((3, 9), 1001, rng) | {"where": where, "softcap": softcap}
    garbage = np.resize([NAN, INF], 1001).astype(logits.dtype)
    check(backend, logits, np.where(where, logits, garbage), **settings)


def test_thresholds_and_ties(backend):
    cases = [  # Logits, top_k, top_p, min_p and what is kept.
        ([3, 1, 2, 2, 0], 2, 1, 0, [0, 2, 3]),
        ([0.0, -0.0, -1, 1, -2], 2, 1, 0, [0, 1, 3]),
        ([5, 5, 5, 5, -INF], 1, 1e-6, 1, [0, 1, 2, 3]),
        ([1, 2, -INF, -INF, -INF], 4, 1, 0, [0, 1]),
        (np.log([4, 2, 2, 1, 1]), 0, 0.41, 0, [0, 1, 2]),
        (np.log([4, 2, 2, 1, 1]), 0, 0.39, 0, [0]),
        (np.log([4, 3, 2, 1, 1]), 2, 0.5, 0, [0]),  # Renormalised, the first holds 4 / 7.
        (np.log([4, 3, 2, 1, 1]), 0, 0.5, 0, [0, 1]),
        (np.log([4, 3, 2, 1, 1]), 0, 0.7, 0.45, [0, 1, 2]),  # min_p first would drop the third.
        ([0, -200, -3e38, -INF, -1e4], 0, 1, 0, [0, 1, 2, 4]),
        ([1, 2, 3, 3, 0], 0, -1, 0, [2, 3]),  # Traced values are clamped.
        ([1, 2, 3, 3, 0], 0, 1, 7, [2, 3]),
        ([1, 2, 3, 3, 0], 2**31 - 1, 7, -1, [0, 1, 2, 3, 4]),
    ]
    logits, top_k, top_p, min_p, expected = zip(*cases, strict=True)
    settings = {"top_k": np.int32(top_k), "top_p": np.float32(top_p), "min_p": np.float32(min_p)}
    filtered = filtered_on(backend, np.float32(logits), settings)
    assert [np.flatnonzero(row > -INF).tolist() for row in filtered] == list(expected)


def test_special_rows(backend):
    cases = [  # Logits, temperature, the filtered logits, and the log-probability.
        ([-INF, -INF, -INF], 1, [-INF, -INF, -INF], NAN),
        ([1, NAN, -INF], 1, [NAN, NAN, -INF], NAN),
        ([1, NAN, INF], 0, [NAN, NAN, NAN], NAN),
        ([1, 2, -INF], NAN, [NAN, NAN, -INF], NAN),
        ([INF, 3e38, INF], 0.5, [INF, -INF, INF], np.log(0.5)),
        ([1, 7, 7], 0, [-INF, 0, -INF], 0),
        ([1, INF, INF], -2, [-INF, 0, -INF], 0),
        ([2, 2, -INF], INF, [0, 0, -INF], np.log(0.5)),
        ([1, 2, 1], 2.0**-100, [-INF, 2.0**101, -INF], 0),
    ]
    logits, temperature, expected, log_prob = map(np.float32, zip(*cases, strict=True))
    filtered, tokens, log_probs = both(
        backend, logits.astype(jnp.bfloat16), temperature=temperature, top_p=0.9
    )
    np.testing.assert_allclose(filtered, expected, atol=1e-30)
    np.testing.assert_allclose(log_probs, log_prob, rtol=1e-6)
    assert (tokens[:4] == -1).all()
    assert (tokens[4:] >= 0).all()
    assert (expected[np.arange(4, len(cases)), tokens[4:]] > -INF).all()


@pytest.mark.backends("cpu", "cuda")
def test_empty_arrays(backend):
    for shape in [(0, 5), (2, 0)]:
        options = {"top_k": 2, "top_p": 0.5, "min_p": 0.1, "backend": backend}
        tokens, log_probs = sample(KEY, np.ones(shape), return_log_prob=True, **options)
        assert tokens.tolist() == [-1] * shape[0]
        assert np.isnan(log_probs).all()
        assert filter_logits(np.ones(shape), **options).shape == shape


def test_the_kept_sets_are_those_of_hugging_face(backend):
    torch = pytest.importorskip("torch", reason="Hugging Face's warpers need PyTorch")
    warpers = pytest.importorskip(
        "transformers.generation.logits_process", reason="transformers is not installed"
    )
    rng = np.random.default_rng(2)
    logits = np.float32(
        [rng.permutation(np.linspace(-8, 8, 2000)) * s for s in rng.random(60) + 0.1]
    )
    settings = mixed_settings(60, 2000, rng)
    filtered = filtered_on(backend, logits, settings)
    for row, values in enumerate(logits):
        temperature, top_k, top_p, min_p = (setting[row].item() for setting in settings.values())
        scores = torch.from_numpy(values[None]).double()
        for warper in (
            warpers.TemperatureLogitsWarper(temperature),
            warpers.TopKLogitsWarper(top_k if top_k > 0 else 2000),
            *[warpers.TopPLogitsWarper(top_p)] * (top_p < 1),
            warpers.MinPLogitsWarper(min_p),
        ):
            scores = warper(None, scores)
        np.testing.assert_allclose(filtered[row], scores[0].numpy(), rtol=1e-6)


def test_a_threshold_is_reached_within_rounding(backend):
    """Each row's probabilities are whole hundredths, so its masses and ratios hit it exactly."""
    rng = np.random.default_rng(5)
    cuts = np.sort([rng.choice(np.arange(1, 100), 3, replace=False) for _ in range(500)])
    parts = np.vstack([[30, 10, 10, 50], np.diff(cuts, prepend=0, append=100)])
    logits, (*_, second, first) = np.log(np.float32(parts / 100)), np.sort(parts).T
    for setting in {"top_p": (first + second) / 100}, {"min_p": second / first}:
        filtered, *_ = both(backend, logits, **jax.tree.map(np.float32, setting))
        np.testing.assert_array_equal(filtered > -INF, parts >= second[:, None])


def test_the_last_random_bits_draw_no_hopeless_token(backend):
    key = jax.random.key(20192286)
    assert np.float32(jax.random.bits(key)) == 2**32
    for logits, token in ([0, -80], 0), ([-80, 0, -30, -INF], 1), ([0, 0, -80], 1):
        assert (
            run_on(backend, functools.partial(sample, backend=backend), key, np.float32(logits))
            == token
        )


def test_a_setting_for_each_row_may_have_a_last_axis(backend):
    rng = np.random.default_rng(6)
    logits, settings = np.float32(rng.normal(0, 2, (7, 7))), mixed_settings(7, 7, rng)
    columns = {name: setting[:, None] for name, setting in settings.items()}
    for pair in zip(
        both(backend, logits, **columns), both(backend, logits, **settings), strict=True
    ):
        np.testing.assert_array_equal(*pair)


def assert_frequencies(counts, shares):
    """Pearson's statistic, within five of its standard deviations."""
    assert not counts[shares == 0].any()
    expected, counts = counts.sum() * shares[shares > 0], counts[shares > 0]
    assert expected.min() > 10
    freedom = len(counts) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * np.sqrt(2 * freedom)


def test_draws_follow_the_filtered_distribution(backend):
    logits = np.random.default_rng(3).normal(0, 1, 24).astype(jnp.bfloat16)
    settings = {"temperature": 0.8, "top_k": 20, "top_p": 0.97, "min_p": 0.01}
    draw = functools.partial(sample, backend=backend, **settings)
    tokens = run_on(backend, draw, KEY, np.tile(logits, (20000, 1)))
    shares = oracle.probabilities(oracle.scaled(logits, 0.8), oracle.kept(logits, **settings))
    assert_frequencies(np.bincount(tokens, minlength=24), shares)


def test_a_long_tail_gets_its_share(backend):
    """Each of its entries is 2e-5 of the likeliest, and together they hold 4%."""
    logits = np.full(2048, -10.8, np.float32)
    logits[1024] = 0
    draw = functools.partial(sample, backend=backend)
    tokens = np.asarray(run_on(backend, lambda k, x: draw(k, jnp.tile(x, (4000, 1))), KEY, logits))
    groups = np.where(np.arange(2048) == 1024, 8, np.arange(2048) // 256)
    shares = np.bincount(groups, oracle.probabilities(oracle.scaled(logits), True))
    assert_frequencies(np.bincount(groups[tokens], minlength=9), shares)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_with_its_own_key_a_row_depends_on_no_other(backend, impl):
    logits = np.random.default_rng(4).normal(0, 1, (12, 3001)).astype(jnp.bfloat16)
    keys = jax.random.split(jax.random.key(5, impl=impl), 12)
    draw = functools.partial(sample, top_p=0.9, return_log_prob=True, backend=backend)
    tokens, log_probs = map(np.asarray, draw(keys, logits))
    for rows in (np.arange(12)[::-1], 7):
        moved = draw(keys[rows], logits[rows])
        np.testing.assert_array_equal(moved[0], tokens[rows])
        assert_same_bits(moved[1], log_probs[rows])
