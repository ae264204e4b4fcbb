"""The library's promise of accuracy, as assertions against float64. No test may choose its own."""

import jax.numpy as jnp
import numpy as np

FLOAT32_RELATIVE = 2e-5
FLOAT64_RELATIVE = 1e-12
LOG_FORM_ABSOLUTE = 2e-6
LOGIT_ROUNDING = 5e-7  # Of the largest logit that a scale, a cap or a bias has computed.
NEAR_FLOAT32_LIMIT = 1e38
FLOAT32_TINY = float(np.finfo(np.float32).tiny)


def relative_tolerance(dtype):
    """For types narrower than float32, this is one unit in the last place of 1."""
    info = jnp.finfo(dtype)
    return {32: FLOAT32_RELATIVE, 64: FLOAT64_RELATIVE}.get(info.bits, float(info.eps))


def allowed_error(expected, dtype, *, log_form=False):
    """How far each element of a `dtype` result may lie from its finite float64 value."""
    info = jnp.finfo(dtype)
    size = np.abs(expected)
    if info.bits < 32:
        _, exponent = np.frexp(np.maximum(size, float(info.tiny)))
        allowed = np.ldexp(float(info.eps), exponent - 1)
    else:
        allowed = relative_tolerance(dtype) * size
    if np.any(may_flush := size - allowed < FLOAT32_TINY):
        allowed = np.where(may_flush, np.maximum(allowed, np.maximum(size, FLOAT32_TINY)), allowed)
    return allowed + (LOG_FORM_ABSOLUTE if log_form else 0)


def assert_close(actual, expected, *, log_form=False, slack=0.0):
    """Element by element, by the dtype of `actual`. An expected 0, NaN or infinity is exact.

    `log_form` is for log_softmax, logsumexp and losses, whose values cancel near 0. `slack`
    is what the options' rounding may add to a logit.
    """
    __tracebackhide__ = True
    dtype, actual, expected = _widen(actual, expected)
    with np.errstate(all="ignore"):
        allowed = allowed_error(expected, dtype, log_form=log_form)
        if log_form:
            allowed = allowed + slack
        else:
            allowed = np.where(expected == 0, 0, allowed + np.abs(expected) * np.expm1(slack))
        good = np.isfinite(expected) & (np.abs(actual - expected) <= allowed)
    _assert_good_or_special(good, actual, expected, dtype)


def assert_gradient_close(
    actual, expected, *, terms=None, dtype=None, axis=None, slack=0.0, floor=0.0
):
    """By norm, since a gradient's terms cancel. NaN and infinities must match in place.

    The norm is that of `expected`. Where a whole gradient can cancel, as a scalar's does, pass the
    `terms` of `oracle.gradient_terms`. `dtype` is the narrowest type that the gradient went
    through, if that is not its own. With `axis`, each row is judged by its own norm.
    """
    __tracebackhide__ = True
    own_dtype, actual, expected = _widen(actual, expected)
    finite = np.isfinite(expected) & np.isfinite(actual)
    _assert_good_or_special(finite, actual, expected, own_dtype)

    def norm(array):
        return np.sqrt(np.sum(np.square(array), axis, where=finite, keepdims=True))

    with np.errstate(invalid="ignore"):
        error, size = norm(actual - expected), norm(expected)
    if terms is not None:
        size = np.maximum(size, norm(terms))
    types = {own_dtype, own_dtype if dtype is None else jnp.dtype(dtype)}
    # Among subnormals, one unit in the last place is no longer relative.
    step = max(FLOAT32_TINY, floor, *(float(jnp.finfo(t).smallest_subnormal) for t in types))
    entries = np.sum(finite, axis, keepdims=True)
    allowed = (max(map(relative_tolerance, types)) + slack) * size + step * np.sqrt(entries)
    if not np.all(error <= allowed):
        row = tuple(np.argwhere(~(error <= allowed))[0].tolist())
        raise AssertionError(
            f"{own_dtype} gradient of shape {actual.shape} is off by {error[row]:.4g} at {row}, "
            f"where {allowed[row]:.4g} is allowed"
        )


def assert_entries_close(actual, expected, *, terms, stored_terms, dtype, slack=0.0, floor=0.0):
    """Each entry of a gradient against its own terms, which a norm would let the large ones hide.

    Arithmetic may lose its tolerance of `terms`. Storage, in the gradient's own dtype and in
    `dtype`, may lose a unit each of `stored_terms`. `floor` is for terms that float32 flushes.
    """
    __tracebackhide__ = True
    own_dtype, actual, expected = _widen(actual, expected)
    types = [own_dtype, jnp.dtype(dtype)]
    arithmetic = min(FLOAT32_RELATIVE, max(map(relative_tolerance, types))) + slack
    storage = sum(float(jnp.finfo(t).eps) for t in types)
    step = max(FLOAT32_TINY, float(jnp.finfo(own_dtype).smallest_subnormal))
    with np.errstate(all="ignore"):
        good = (
            np.abs(actual - expected) <= arithmetic * terms + storage * stored_terms + step + floor
        )
    _assert_good_or_special(good, actual, expected, own_dtype)


def assert_same_bits(actual, expected):
    __tracebackhide__ = True
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    _assert_all(actual.view(bits) == expected.view(bits), actual, expected, actual.dtype)


def _widen(actual, expected):
    actual = np.asarray(actual)
    assert actual.shape == np.shape(expected)
    with np.errstate(invalid="ignore"):
        return actual.dtype, actual.astype(np.float64), np.asarray(expected, np.float64)


def _assert_good_or_special(good, actual, expected, dtype):
    __tracebackhide__ = True
    if not np.all(good):
        _assert_all(good | _same_special_value(actual, expected, dtype), actual, expected, dtype)


def _same_special_value(actual, expected, dtype):
    """Both NaN, or the same infinity, which may be what `expected` overflows to in `dtype`."""
    with np.errstate(all="ignore"):
        rounded = expected.astype(dtype).astype(np.float64)
    return (np.isnan(actual) & np.isnan(expected)) | (np.isinf(actual) & (actual == rounded))


def _assert_all(good, actual, expected, dtype):
    __tracebackhide__ = True
    if not np.all(good):
        wrong = [tuple(index.tolist()) for index in np.argwhere(~good)[:5]]
        lines = [f"  at {index}: {actual[index]}, expected {expected[index]}" for index in wrong]
        heading = f"{np.sum(~good)} of {good.size} {dtype} values of shape {good.shape} are wrong"
        raise AssertionError("\n".join([heading, *lines]))
