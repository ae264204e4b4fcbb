"""Checks a public function's value and gradients against the oracle, in one compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import oracle
from support.data import random_values
from support.programs import run_on
from support.tolerances import assert_close, assert_gradient_close

NORMALISERS = ("softmax", "log_softmax")
DROP_INS = (*NORMALISERS, "logsumexp")
FUNCTIONS = (*DROP_INS, "cross_entropy")

NATIVE = ("cpu", "cuda")
KERNELS = (*NATIVE, "ascend")


def over(*names, backends=(*KERNELS, "xla")):
    """Runs a test for each function `name` on each `backend` that has it."""
    pairs = [(n, b) for n in names for b in backends if b != "ascend" or n in NORMALISERS]
    return pytest.mark.parametrize(("name", "backend"), pairs, indirect=["backend"])


def random_labels(shape, axis=-1, *, seed=0):
    """Labels for logits of this shape."""
    axes = np.atleast_1d(axis)
    classes = np.prod(np.take(shape, axes))
    return np.asarray(np.random.default_rng(seed).integers(classes, size=np.delete(shape, axes)))


def check(name, backend, x, *, cotangent=None, wrt=("x", "scale", "bias"), **options):
    """Runs the function `name` on `backend`, judges all it gives, and returns (value, gradients).

    Options that are arrays are traced, and those in `wrt` are differentiated. For every function
    the axis defaults to the last; the cotangent and the labels default to random ones.
    """
    __tracebackhide__ = True
    options.setdefault("axis", -1)
    if name == "cross_entropy" and "labels" not in options:
        options["labels"] = random_labels(x.shape, options["axis"]).astype(np.int32)
    meaning = {key: option for key, option in options.items() if key not in ("dtype", "block_size")}
    expected = getattr(oracle, name)(x, **meaning)
    dtype = jnp.dtype("float32" if name == "cross_entropy" else options.get("dtype") or x.dtype)
    if cotangent is None:
        cotangent = random_values(expected.shape, seed=99, spread=1)
    cotangent = np.broadcast_to(cotangent, expected.shape).astype(dtype)

    value, gradients = _run(name, backend, {"x": x, **options}, cotangent, wrt)
    assert value.dtype == dtype
    assert_close(value, expected, log_form=name != "softmax")
    if gradients:
        exact = oracle.gradients(name, x, cotangent, **meaning)
        terms = oracle.gradient_terms(name, x, cotangent, **meaning)
        has_whole_rows = all(np.ndim(option) <= x.ndim for option in meaning.values())
        for key, gradient in gradients.items():
            assert gradient.dtype == {"x": x, **options}[key].dtype, key
            axis = options["axis"] if key == "x" and has_whole_rows else None
            _check_gradient(key, gradient, exact[key], terms[key], dtype, axis)
    return value, gradients


def _run(name, backend, arguments, cotangent, wrt):
    arrays = {key: a for key, a in arguments.items() if isinstance(a, np.ndarray)}
    varied = {key: arrays.pop(key) for key in wrt if key in arrays}

    def program(varied, arrays, cotangent):
        def function(varied):
            keywords = arguments | arrays | varied
            return getattr(jax_softmax, name)(keywords.pop("x"), backend=backend, **keywords)

        if not varied:
            return function(varied), {}
        value, pullback = jax.vjp(function, varied)
        return value, pullback(cotangent)[0]

    return jax.tree.map(np.asarray, run_on(backend, program, varied, arrays, cotangent))


def _check_gradient(key, gradient, exact, terms, dtype, axis):
    __tracebackhide__ = True
    assert np.all(gradient[terms == 0] == 0), f"the gradient of {key} is not 0 where it is masked"
    defined = ~np.isnan(exact)  # Nothing is promised of the kept entries in a row of NaN.
    gradient, exact, terms = (
        np.where(defined, array, np.zeros_like(array)) for array in (gradient, exact, terms)
    )
    try:
        assert_gradient_close(gradient, exact, terms=terms, dtype=dtype, axis=axis)
    except AssertionError as error:
        error.add_note(f"This is the gradient of {key}.")
        raise
