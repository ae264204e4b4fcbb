"""Integers, and the dtypes that have no kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import assert_close, assert_gradient_close, oracle, random_mask, random_values, run_on
from support.checks import DROP_INS, FUNCTIONS, KERNELS, NATIVE, over, random_labels


@over(*DROP_INS)
@pytest.mark.parametrize(
    "x",
    [np.uint8([0, 1, 3]), np.int8([-128, 127, 126]), np.int32([7, -2, 5]), np.uint32([9, 0, 4])],
    ids=lambda x: x.dtype.name,
)
def test_integers_are_promoted_to_float(name, backend, x):
    value = run_on(backend, functools.partial(getattr(jax_softmax, name), backend=backend), x)
    assert value.dtype == np.float32
    assert_close(value, getattr(oracle, name)(x), log_form=name != "softmax")


@over(*DROP_INS, backends=NATIVE)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_runs_on_xla(name, backend, dtype):
    x = random_values((4, 9), dtype)
    value = run_on("xla", functools.partial(getattr(jax_softmax, name), axis=-1), x)
    assert value.dtype == x.dtype
    assert_close(value, getattr(oracle, name)(x, -1), log_form=name != "softmax")


@over(*FUNCTIONS, backends=NATIVE)
def test_float64_runs_on_xla_and_keeps_its_precision(name, backend):
    x, where = random_values((4, 9), "float64"), random_mask((4, 9))
    options = {"axis": -1, "where": where}
    if name == "cross_entropy":
        options = {"labels": random_labels(x.shape), "label_smoothing": 0.1}

    def value_and_gradient(x):
        value, pullback = jax.vjp(lambda x: getattr(jax_softmax, name)(x, **options), x)
        cotangent = jnp.asarray(random_values(value.shape), value.dtype)
        return value, cotangent, pullback(cotangent)[0]

    with jax.enable_x64():
        value, cotangent, gradient = run_on("xla", value_and_gradient, x)
    assert gradient.dtype == np.float64
    assert value.dtype == np.float64 or name == "cross_entropy"
    assert_close(value, getattr(oracle, name)(x, **options))
    assert_gradient_close(gradient, oracle.gradients(name, x, cotangent, **options)["x"])


@over(*DROP_INS, backends=NATIVE)
def test_complex_numbers_run_on_xla(name, backend):
    x = random_values((4, 9)) + 1j * random_values((4, 9), seed=1, spread=0.3)
    value = run_on("xla", functools.partial(getattr(jax_softmax, name), axis=-1), x)
    assert value.dtype == np.complex64
    wide = x.astype(np.complex128)
    lse = np.log(np.exp(wide).sum(-1, keepdims=True))
    expected = {"softmax": np.exp(wide - lse), "log_softmax": wide - lse, "logsumexp": lse[:, 0]}
    np.testing.assert_allclose(value, expected[name], rtol=2e-5)


@over("softmax", backends=KERNELS)
def test_a_named_backend_refuses_a_dtype_without_a_kernel(name, backend):
    with pytest.raises((TypeError, ValueError), match="complex64"):
        jax_softmax.softmax(np.ones(3, np.complex64), backend=backend)
