"""log_prob, entropy, kl_divergence and soft_cross_entropy, against float64 and against optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import assert_close, assert_gradient_close, oracle, random_mask, random_values, run_on
from support.checks import DISTRIBUTIONS, NATIVE, check, over, random_labels, second_inputs

SHAPE = (3, 4, 37)
X, INF, LOWEST = random_values(SHAPE), np.inf, np.finfo(np.float32).min


def temperatures(shape):
    return np.exp(random_values(shape, seed=1, spread=0.5))


@over(*DISTRIBUTIONS, backends=NATIVE)
@pytest.mark.parametrize(
    ("width", "dtype"), [(1, "float32"), (197, "float16"), (50257, "bfloat16")]
)
def test_plain(name, backend, width, dtype):
    check(name, backend, random_values((3, width), dtype))


@over(*DISTRIBUTIONS)
@pytest.mark.parametrize("axis", [-1, 1, (2, 0)], ids=str)
def test_every_option_on_any_axis(name, backend, axis):
    rows = [1 if at in np.atleast_1d(axis) % 3 else size for at, size in enumerate(SHAPE)]
    where = random_mask(SHAPE[1:])
    x = np.where(where, X, np.resize(np.float32([np.nan, INF]), SHAPE))
    value, _ = check(
        name, backend, x, axis=axis, where=where, temperature=temperatures(rows), softcap=3.0
    )
    assert not np.isnan(value).any()


@over("kl_divergence", "soft_cross_entropy", backends=NATIVE)
@pytest.mark.parametrize("wrt", [0, 1], ids=["first", "second"])
def test_two_dtypes_and_one_gradient(name, backend, wrt):
    x = random_values((3, 1001), "bfloat16")
    second = second_inputs(name, x.astype(np.float32))
    check(name, backend, x, **second, temperature=2.0, wrt=[["x", *second][wrt]])


@over(*DISTRIBUTIONS)
@pytest.mark.optimised
def test_rows_where_the_plain_formulas_cancel(name, backend):
    """Common offsets, a padded vocabulary, finite stand-ins for a mask, and confident rows."""
    x = random_values((9, 3000))
    second = second_inputs(name, x)
    for array in (x, second.get("q_logits", np.zeros_like(x))):
        array[:3] += np.float32([[1e4], [-1e9], [3e38]])
        array[3:6, 2000:] = [[-INF], [-1e9], [LOWEST]]
        array[6:, 5] = [25, 40, 90]
    if "targets" in second:
        second["targets"][3:6, 2000:] = 0
        second["targets"][6:] = np.arange(3000) == 5
    if "labels" in second:
        second["labels"][3:] = 5
    value, gradients = check(name, backend, x, **second, temperature=temperatures((9, 1)))
    assert all(
        np.isfinite(array).all() for array in (value, gradients["x"], gradients["temperature"])
    )


@over(*DISTRIBUTIONS)
@pytest.mark.optimised
def test_special_rows(name, backend):
    x, where = random_values((5, 9)), np.ones((5, 9), bool)
    where[0], x[1, 3], x[3, 8] = False, np.nan, INF
    second = second_inputs(name, x) | ({"labels": np.int32([0] * 5)} if name == "log_prob" else {})
    call = functools.partial(getattr(jax_softmax, name), where=where, backend=backend, **second)
    value, pullback = run_on(backend, functools.partial(jax.vjp, call), x)
    gradient = np.asarray(pullback(np.ones(5, "f4"))[0])
    assert value[0] == (-INF if name == "log_prob" else 0)
    assert not gradient[0].any()
    assert np.isnan(value).tolist() == [False, True, False, True, False]
    assert np.isfinite(gradient).all(1).tolist() == [True, False, True, False, True]


@over("log_prob")
@pytest.mark.optimised
@pytest.mark.parametrize("width", [9, 131073])
def test_an_impossible_label_does_not_hide_a_nan_or_an_infinity(name, backend, width):
    x, labels = random_values((6, width)), np.int32([2, 2, 2, 3, 3, 3])
    x[:, 3], x[[0, 3], 5], x[[1, 4], 5] = -INF, np.nan, INF
    where = np.arange(width) != 2
    call = functools.partial(jax_softmax.log_prob, labels=labels, where=where, backend=backend)
    value, pullback = run_on(backend, functools.partial(jax.vjp, call), x)
    gradient = np.asarray(pullback(np.ones(6, "f4"))[0])
    np.testing.assert_array_equal(value, [np.nan, np.nan, -INF] * 2)
    assert np.isnan(gradient[[0, 1, 3, 4], 5]).all()
    assert not gradient[[2, 5]].any()
    assert not gradient[:, 2].any()


@over("log_prob")
def test_labels_that_are_masked_impossible_or_out_of_range(name, backend):
    x, labels = random_values((7, 9)), np.int32([2, 3, 4, -1, 9, 2**31 - 1, -(2**31)])
    x[1, 3], x[0, 2] = -INF, np.nan
    value, gradients = check(name, backend, x, labels=labels, where=np.arange(9) != 2)
    np.testing.assert_array_equal(value[[0, 1, 3, 4, 5, 6]], [-INF, -INF, *[np.nan] * 4])
    assert not gradients["x"][:2].any()
    assert np.isnan(gradients["x"][3:, 0]).all()


@over("log_prob")
def test_the_entropy_comes_from_the_same_pass(name, backend):
    labels, where = random_labels(SHAPE).astype(np.int32), random_mask(SHAPE)
    options = {"where": where, "softcap": 5.0, "temperature": temperatures((3, 1, 1))}
    cotangents = random_values((3, 4), seed=5), random_values((3, 4), seed=6)

    def both_passes(x, temperature):
        def pair(x, temperature):
            own = options | {"temperature": temperature, "backend": backend}
            return jax_softmax.log_prob(x, labels, return_entropy=True, **own)

        values, pullback = jax.vjp(pair, x, temperature)
        return values, pullback(cotangents)

    values, gradients = run_on(backend, both_passes, X, options["temperature"])
    calls = oracle.Call(name, X, labels=labels, **options), oracle.Call("entropy", X, **options)
    for value, call in zip(values, calls, strict=True):
        assert_close(value, call.value, log_form=True)
    exact = [call.gradients(cotangent) for call, cotangent in zip(calls, cotangents, strict=True)]
    for key, gradient in zip(("x", "temperature"), gradients, strict=True):
        assert_gradient_close(gradient, exact[0][key] + exact[1][key])


@over("kl_divergence")
@pytest.mark.parametrize("width", [37, 50257])
@pytest.mark.optimised
def test_a_student_close_to_its_teacher(name, backend, width):
    """The rows differ by nothing, by a constant, by rounding, and by a divergence near 1e-3."""
    p = np.round(random_values((12, width), spread=3) * 64) / 64
    noise = np.repeat([0, 0, 1e-6, 0.045], 3)[:, None] * random_values(p.shape, seed=1, spread=1)
    q = np.float32(p + noise + np.repeat([0, 1000, 0, -50], 3)[:, None])
    value, _ = check(name, backend, p, q_logits=q, temperature=np.float32([[1], [0.7], [2]] * 4))
    assert not value[:3].any()
    assert np.all(value >= 0)
    assert np.all((value[9:] > 1e-5) & (value[9:] < 1e-2))


@over("kl_divergence")
def test_classes_that_one_side_rules_out(name, backend):
    p, q = random_values((5, 300)), random_values((5, 300), seed=1)
    p[0, ::2], q[1, 7], q[2, 1:], p[3], q[3] = -INF, -INF, LOWEST, -INF, -INF
    value, gradients = check(name, backend, p, q_logits=q)
    assert np.isfinite(value).tolist() == [True, False, True, True, True]
    assert (value[1], value[3]) == (INF, 0)
    assert not np.isfinite(gradients["x"][1]).all()


@over("soft_cross_entropy")
def test_targets_need_not_be_a_distribution(name, backend):
    x, targets = random_values((4, 37)), random_values((4, 37), seed=1)
    targets[1], x[2:, 5], targets[2:, 5] = 0, -INF, [0, 1]
    value, _ = check(name, backend, x, targets=targets)
    assert (value[1], np.isfinite(value[2]), value[3]) == (0, True, INF)


@over(*DISTRIBUTIONS, backends=NATIVE)
def test_a_traced_temperature_that_is_not_positive_spoils_its_own_row(name, backend):
    temperature = np.float32([[1], [0], [-1], [np.nan], [INF]])
    x = random_values((5, 9))
    call = functools.partial(
        getattr(jax_softmax, name), x, backend=backend, **second_inputs(name, x)
    )
    value = run_on(backend, lambda temperature: call(temperature=temperature), temperature)
    assert np.isnan(value).tolist() == [False, True, True, True, True]


@over("kl_divergence", "soft_cross_entropy")
def test_a_probability_or_its_logarithm_beyond_float32(name, backend):
    """Stock JAX too takes the first for 0, and the second for -inf."""
    lowest = np.finfo(np.float32).min
    if name == "kl_divergence":
        x, q_logits = np.float32([[0, -96, 1]]), np.float32([[0, lowest, 1]])
        check(name, backend, x, q_logits=q_logits, large_logits=True)
    else:
        x, targets = np.float32([[-lowest, lowest, 0]]), np.float32([[0.9, 1e-3, 0]])
        value, _ = check(name, backend, x, targets=targets, wrt=("x",), large_logits=True)
        assert value == -(targets * jax.nn.log_softmax(x))[:, :2].sum(-1) == np.inf


@over(*DISTRIBUTIONS, backends=NATIVE)
def test_no_rows_no_classes_and_float64(name, backend):
    def call(x, **options):
        labels = {"labels": np.zeros(len(x), np.int32)} if name == "log_prob" else {}
        others = () if name in ("log_prob", "entropy") else (x[:, ::-1],)
        return getattr(jax_softmax, name)(x, *others, **labels, **options)

    assert call(X[0, :0], backend=backend).shape == (0,)
    expected = np.full(4, np.nan if name == "log_prob" else 0, "f4")
    np.testing.assert_array_equal(call(X[0, :, :0], backend=backend), expected, strict=True)
    with jax.enable_x64():
        assert call(np.float64(X[0]), temperature=0.3).dtype == np.float64


@over("kl_divergence", "soft_cross_entropy")
def test_the_same_as_optax(name, backend):
    optax = pytest.importorskip("optax")
    second = second_inputs(name, X)
    x = X if name == "kl_divergence" else np.where(np.arange(37) == 5, np.float32(-INF), X)
    if name == "soft_cross_entropy":
        second["targets"][..., 5] = 0

    def theirs(x, other):
        if name == "soft_cross_entropy":
            return optax.losses.safe_softmax_cross_entropy(x, other)
        return optax.losses.kl_divergence_with_log_targets(*map(jax.nn.log_softmax, (other, x)))

    value, gradients = check(name, backend, x, **second, cotangent=1.0)
    with jax.enable_x64():
        arrays = [jnp.asarray(array, jnp.float64) for array in (x, *second.values())]
        expected = jax.jit(theirs)(*arrays)
        slopes = jax.jit(jax.grad(lambda *arrays: theirs(*arrays).sum(), (0, 1)))(*arrays)
    assert_close(value, expected, log_form=True)
    for key, slope in zip(("x", *second), slopes, strict=True):
        # A target of 0 at -inf has the slope +inf in optax. Here it is no term, and has slope 0.
        assert_gradient_close(gradients[key], np.where(np.isinf(slope), 0, slope))


@over(*DISTRIBUTIONS, backends=("cpu",))
@pytest.mark.parametrize("axis", [-1, 1])
def test_a_temperature_for_each_row_may_lack_the_axis(name, backend, axis):
    call = functools.partial(getattr(jax_softmax, name), X, axis=axis, backend=backend)
    second, temperature = second_inputs(name, X, axis), temperatures(np.delete(X.shape, axis))
    exact = oracle.Call(name, X, axis=axis, temperature=np.expand_dims(temperature, axis), **second)
    assert_close(call(temperature=temperature, **second), exact.value, log_form=True)


@pytest.mark.parametrize("function", [jax_softmax.entropy, jax_softmax.filter_logits])
def test_a_temperature_that_fits_the_rows_in_two_ways_is_refused(function):
    with pytest.raises(ValueError, match=r"reshape\(3, 1, 1\).*reshape\(1, 3, 1\)"):
        function(np.zeros((3, 3, 5)), temperature=np.ones((3, 1)))
