"""The arguments that only logsumexp has."""

import jax
import numpy as np
import pytest

import jax_softmax
from support import assert_close, assert_gradient_close, oracle, random_mask, random_values, run_on
from support.checks import NATIVE, check, over

X = random_values((3, 4, 5))


@over("logsumexp")
def test_the_default_is_every_axis(name, backend):
    value = run_on(backend, lambda x: jax_softmax.logsumexp(x, backend=backend), X)
    assert_close(value, oracle.logsumexp(X), log_form=True)


@over("logsumexp")
@pytest.mark.parametrize("axis", [-1, 1, (2, 0), None], ids=str)
def test_keepdims(name, backend, axis):
    check(name, backend, X, axis=axis, keepdims=True, where=random_mask((4, 5)))


@pytest.mark.backends(*NATIVE)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("return_sign", [False, True])
def test_weights_and_signs(backend, dtype, return_sign):
    a, where = random_values((6, 5), dtype), random_mask((6, 5))
    b = np.array([1, 0, 2, 0.5, 3]) * np.array([[1], [-1], [1], [-1], [1], [0]])
    total = np.sum(b * np.exp(a.astype(np.float64)), -1, where=where)
    result = jax_softmax.logsumexp(a, -1, b.astype(a.dtype), False, return_sign, where)
    if return_sign:
        result, sign = result
        np.testing.assert_array_equal(sign, np.sign(total).astype(a.dtype), strict=True)
        total = np.abs(total)
    assert result.dtype == a.dtype
    with np.errstate(all="ignore"):
        assert_close(result, np.log(total), log_form=True)


@pytest.mark.backends(*NATIVE)
def test_a_sign_without_weights(backend):
    a = np.float32([[1, 2], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    ours, theirs = (module.logsumexp(a, 1, return_sign=True) for module in (jax_softmax, jax.nn))
    assert_close(ours[0], oracle.logsumexp(a, 1), log_form=True)
    np.testing.assert_array_equal(ours[1], theirs[1], strict=True)


@pytest.mark.backends(*NATIVE)
def test_weights_have_a_gradient(backend):
    b = np.exp(random_values(X.shape, seed=1))
    d_a, d_b = jax.jit(jax.grad(lambda a, b: jax_softmax.logsumexp(a, b=b), (0, 1)))(X, b)
    shares = oracle.softmax(X, None, bias=np.log(np.float64(b)))
    assert_gradient_close(d_a, shares)
    assert_gradient_close(d_b, shares / b)
