"""What holds for every function of its kind: zero cotangents, offsets, -inf and confident rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import assert_close, assert_gradient_close, oracle, random_values, run_on
from support.checks import FUNCTIONS, NORMALISERS, PER_ROW, check, over, second_inputs

pytestmark = pytest.mark.optimised

INF, LOWEST = np.inf, np.finfo(np.float32).min
NATIVE_AND_XLA = ("cpu", "cuda", "xla")


def assert_relative(actual, expected, tolerance=2e-5):
    """With no absolute allowance, and whatever the terms were."""
    np.testing.assert_allclose(np.float64(actual), expected, rtol=tolerance, atol=0)


@over(*PER_ROW)
def test_a_row_whose_cotangent_is_0_has_gradient_0_whatever_it_holds(name, backend):
    x = random_values((6, 33))
    options = second_inputs(name, x)
    x[1, 4], x[2, 32], x[3] = np.nan, INF, -INF
    if "labels" in options:
        options["labels"][4] = -100
    for key in options.keys() & {"q_logits", "targets"}:
        options[key][4] = np.nan
    if name in FUNCTIONS:
        options["scale"] = np.array(1.5, "f4")
    else:
        options["temperature"] = np.array(1.5, "f4")
    options |= {"logsumexp": {"bias": random_values((33,))}}.get(name, {})
    options |= {"cross_entropy": {"label_smoothing": 0.1, "z_loss": 0.1}}.get(name, {})
    cotangent = np.float32([1, 0, 0, 0, 0, -2])
    call = functools.partial(getattr(jax_softmax, name), axis=-1, backend=backend)
    floats = {key: a for key, a in options.items() if np.asarray(a).dtype.kind == "f"}

    def gradients(x, floats):
        return jax.vjp(lambda x, floats: call(x, **options | floats), x, floats)[1](cotangent)

    d_x, d_floats = run_on(backend, gradients, x, floats)
    exact = oracle.gradients(name, x, cotangent, axis=-1, **options)
    assert not np.asarray(d_x)[1:5].any()
    for key, gradient in {"x": d_x, **d_floats}.items():
        assert np.isfinite(gradient).all(), key
        if key in exact:
            assert_gradient_close(gradient, exact[key])


@over("cross_entropy")
def test_a_loss_that_is_masked_afterwards_trains_as_in_optax(name, backend):
    x, labels = random_values((2, 3)), np.int32([1, -100])

    def total(x):
        losses = jax_softmax.cross_entropy(x, labels, backend=backend)
        return jnp.where(labels == -100, 0, losses).sum()

    gradient = run_on(backend, jax.grad(total), x)
    assert_gradient_close(gradient, [oracle.softmax(x[0]) - [0, 1, 0], [0, 0, 0]])
    assert np.isfinite(run_on(backend, jax.hessian(total), x)).all()


@pytest.mark.backends(*NATIVE_AND_XLA)
@pytest.mark.parametrize("b", [None, 1.0], ids=["kernel", "weighted"])
def test_a_row_of_minus_infinity_inside_another_logsumexp(backend, b):
    logsumexp = functools.partial(jax_softmax.logsumexp, b=b, backend=backend)
    gradient = jax.grad(lambda x: logsumexp(logsumexp(x, 1)))(np.float32([[-INF, -INF], [0, 1]]))
    assert_close(gradient, [[0, 0], oracle.softmax(np.float32([0, 1]))])


@over(*FUNCTIONS)
@pytest.mark.parametrize("width", [33, 1001])
def test_padding_does_not_pass_through_a_negative_or_zero_scale(name, backend, width):
    x = np.stack([np.zeros(width, "f4"), *random_values((2, width))])
    value, _ = check(name, backend, x, scale=np.float32([[-1], [-2], [0]]))
    if name == "cross_entropy":
        assert_relative(value[::2], np.log(width))


@over("cross_entropy")
def test_smoothing_sums_shifted_logits_and_does_not_overflow(name, backend):
    x = np.float32([[-1e9], [1e9], [LOWEST], [0]]) + np.zeros(1000, "f4")
    x[3] = [1, 2] * 250 + [LOWEST] * 500
    value, _ = check(name, backend, x, labels=np.zeros(4, np.int32), label_smoothing=0.1)
    assert_relative(value, [*[np.log(1000)] * 3, -0.05 * np.float64(LOWEST)])


@over("cross_entropy")
def test_a_row_with_no_class_kept_has_loss_0_whatever_its_label(name, backend):
    where, labels = np.array([[True], [False]]), np.int32([2, -1])
    value, gradients = check(name, backend, random_values((2, 3)), labels=labels, where=where)
    assert value[1] == 0
    assert not gradients["x"][1].any()


@over(*FUNCTIONS)
@pytest.mark.parametrize("scale", [np.array(2, "f4"), np.float32([2, 2, 2])], ids=["one", "many"])
def test_an_entry_of_minus_infinity_adds_0_to_the_gradient_of_the_scale(name, backend, scale):
    labels = {"labels": np.array(0, np.int32)} if name == "cross_entropy" else {}
    cotangent = [1, 0, 0] if name in NORMALISERS else 1
    _, found = check(
        name, backend, np.float32([1, 2, -INF]), scale=scale, cotangent=cotangent, **labels
    )
    p = 1 / (1 + np.exp(-2))
    expected = {"softmax": -p * (1 - p), "log_softmax": -p, "logsumexp": 1 + p, "cross_entropy": p}
    assert_relative(found["scale"].sum(), expected[name])


@over("softmax")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_backward_pass_survives_rounded_probabilities(name, backend, dtype):
    _, gradients = check(name, backend, np.array([7, 0], jnp.dtype(dtype)), cotangent=[1, 0])
    slope = np.exp(7) / (1 + np.exp(7)) ** 2
    assert_relative(gradients["x"], [slope, -slope], 2 * float(jnp.finfo(dtype).eps))


@over("cross_entropy", "log_prob", "soft_cross_entropy", "log_softmax", backends=NATIVE_AND_XLA)
@pytest.mark.parametrize("width", [3, 40001])
def test_a_confident_row_keeps_the_digits_of_its_loss_and_gradient(name, backend, width):
    x, top = np.float32([0, -1, *[-INF] * (width - 3), 18]), width - 1
    one_hot, label = np.float32(np.arange(width) == top), {"labels": np.array(top, np.int32)}
    options, cotangent = {
        "cross_entropy": (label, 1),
        "log_prob": (label, -1),
        "soft_cross_entropy": ({"targets": one_hot}, 1),
        "log_softmax": ({}, -one_hot),
    }[name]
    value, gradients = check(name, backend, x, cotangent=cotangent, wrt=["x"], **options)
    others = np.exp(-18) + np.exp(-19)
    assert_relative(gradients["x"][top], -others)
    if name != "log_softmax":
        assert_relative(value * cotangent, others)


@over("cross_entropy")
@pytest.mark.parametrize("ignore_index", [2**32 - 1, 2**31 - 1, -(2**40)])
def test_wide_labels_meet_ignore_index_before_they_are_narrowed(name, backend, ignore_index):
    x, labels = random_values((4, 3)), np.int64([0, ignore_index, 2**33, -(2**31)])
    loss = jax_softmax.cross_entropy(x, labels, ignore_index=ignore_index, backend=backend)
    assert_close(loss, [oracle.cross_entropy(x[0], 0), 0, np.nan, np.nan], log_form=True)
    assert jax_softmax.cross_entropy(x[0], ignore_index, ignore_index=ignore_index) == 0


@over("cross_entropy", "log_prob")
def test_one_row_of_logits_serves_many_labels(name, backend):
    x, labels = random_values((1, 10)), np.int32([3, 9, 3])
    call = functools.partial(getattr(jax_softmax, name), labels=labels, backend=backend)
    value, gradient = run_on(backend, lambda x: (call(x), jax.grad(lambda x: call(x).sum())(x)), x)
    exact = oracle.Call(name, np.repeat(x, 3, 0), labels=labels)
    assert_close(value, exact.value, log_form=True)
    assert_gradient_close(gradient, exact.gradients(np.ones(3))["x"].sum(0, keepdims=True))


@over(*FUNCTIONS)
def test_large_logits_from_the_options_meet_their_stated_bound(name, backend):
    """An ALiBi bias reaches thousands, where float32 rounds a logit by more than 2e-5."""
    x = random_values((3, 4096))
    if name == "cross_entropy":
        x += 4000
    bias = (
        {}
        if name == "cross_entropy"
        else {"bias": np.float32([[0.9], [0.1], [0.01]] * np.arange(4096))}
    )
    check(name, backend, x, scale=np.array(0.3, "f4"), large_logits=True, **bias)


@over("softmax", "cross_entropy", "entropy")
@pytest.mark.parametrize("softcap", [1e37, 2.0**126, 1e-30], ids=str)
def test_the_ends_of_the_range_of_softcap(name, backend, softcap):
    check(name, backend, random_values((3, 33), spread=0.2), softcap=softcap)
