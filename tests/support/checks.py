"""Checks a public function's value and gradients against the oracle, in one compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import oracle
from support.data import random_values
from support.oracle_rows import only
from support.programs import run_on
from support.tolerances import (
    FLOAT32_RELATIVE,
    LOGIT_ROUNDING,
    NEAR_FLOAT32_LIMIT,
    assert_close,
    assert_entries_close,
    assert_gradient_close,
)

NORMALISERS = ("softmax", "log_softmax")
DROP_INS = (*NORMALISERS, "logsumexp")
FUNCTIONS = (*DROP_INS, "cross_entropy")
DISTRIBUTIONS = ("log_prob", "entropy", "kl_divergence", "soft_cross_entropy")
PER_ROW = ("logsumexp", "cross_entropy", *DISTRIBUTIONS)
DIFFERENTIABLE = ("x", "scale", "bias", "sink", "temperature", "q_logits", "targets")

NATIVE = ("cpu", "cuda")
KERNELS = (*NATIVE, "ascend")


def over(*names, backends=(*KERNELS, "xla")):
    """Runs a test for each function `name` on each `backend` that has it."""
    pairs = [(n, b) for n in names for b in backends if b != "ascend" or n in NORMALISERS]
    return pytest.mark.parametrize(("name", "backend"), pairs, indirect=["backend"])


def crossed(names, rows, columns, *, one_in):
    """Parametrises over each pair of a row and a column, for two things that are independent.

    Every row and every column runs, but only one pair in so many does without `--large-draw`.
    """
    assert one_in <= min(len(rows), len(columns))
    pairs = [
        pytest.param(row, column, marks=[pytest.mark.exhaustive] if (i + j) % one_in else [])
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]
    return pytest.mark.parametrize(names, pairs, ids=str)


def random_labels(shape, axis=-1, *, seed=0):
    """Labels for logits of this shape."""
    axes = np.atleast_1d(axis)
    classes = np.prod(np.take(shape, axes))
    return np.asarray(np.random.default_rng(seed).integers(classes, size=np.delete(shape, axes)))


def second_inputs(name, x, axis=-1):
    """Random values for what the function needs beside `x`."""
    if name in ("cross_entropy", "log_prob"):
        return {"labels": random_labels(x.shape, axis).astype(np.int32)}
    if name == "kl_divergence":
        return {"q_logits": random_values(x.shape, x.dtype, seed=98)}
    if name == "soft_cross_entropy":
        return {"targets": oracle.softmax(random_values(x.shape, seed=98), axis).astype(x.dtype)}
    return {}


def check(name, backend, x, *, cotangent=None, wrt=DIFFERENTIABLE, large_logits=False, **options):
    """Runs the function `name` on `backend`, judges all it gives, and returns (value, gradients).

    Options that are arrays are traced, and those in `wrt` are differentiated. For every function
    the axis defaults to the last; the cotangent and any second input default to random ones.
    `large_logits` allows for the rounding of what a scale, a cap or a bias computes.
    """
    __tracebackhide__ = True
    options.setdefault("axis", -1)
    options = second_inputs(name, x, options["axis"]) | options
    meaning = {key: option for key, option in options.items() if key not in ("dtype", "block_size")}
    exact = oracle.Call(name, x, **meaning)
    dtype = jnp.dtype((options.get("dtype") or x.dtype) if name in DROP_INS else "float32")
    if cotangent is None:
        cotangent = random_values(exact.value.shape, seed=99, spread=1)
    cotangent = np.broadcast_to(cotangent, exact.value.shape).astype(dtype)
    slack = LOGIT_ROUNDING * exact.rows.largest_logit() if large_logits else np.zeros(())

    value, gradients = _run(name, backend, {"x": x, **options}, cotangent, wrt)
    assert value.dtype == dtype
    row_slack = slack.reshape(value.shape) if large_logits and name in PER_ROW else slack
    expected = exact.value
    if name == "soft_cross_entropy":  # Its sum may overflow before the temperature divides it.
        undivided = exact.rows.per_row(expected) * exact.rows.temperature
        may_overflow = (np.abs(undivided) > NEAR_FLOAT32_LIMIT) | exact.rows.has_infinite_term()
        expected = np.where(may_overflow.reshape(value.shape) & (value == np.inf), np.inf, expected)
    assert_close(value, expected, log_form=name != "softmax", slack=row_slack)
    for key, gradient in gradients.items():
        assert gradient.dtype == {"x": x, **options}[key].dtype, key
    if gradients:
        has_whole_rows = all(np.ndim(option) <= x.ndim for option in meaning.values())
        axis = options["axis"] if has_whole_rows else None
        judge_gradients(exact, cotangent, gradients, axis, np.expm1(min(slack.max(initial=0), 99)))
    return value, gradients


def judge_gradients(exact, cotangent, gradients, axis=-1, slack=0.0):
    """By each row's norm, and entry by entry. `exact` is an `oracle.Call`."""
    __tracebackhide__ = True
    dtype = cotangent.dtype
    expected, sizes = exact.gradients(cotangent), exact.sizes(cotangent, jnp.finfo(dtype).tiny)
    allowances = {"slack": slack, "floor": exact.rows.gradient_floor}
    if "x" in gradients and (may_flush := getattr(exact.rows, "may_flush", None)) is not None:
        is_flushed = may_flush & (gradients["x"] == 0) & np.isfinite(expected["x"])
        expected["x"] = np.where(is_flushed, 0, expected["x"])
    for key, gradient in gradients.items():
        try:
            own_sizes = oracle.Sizes(*(each[key] for each in sizes))
            # The scale's terms are added up before the row's sum of weights divides them.
            growth = exact.rows.width if key == "scale" else 1
            promised = _where_promised(gradient, expected[key], own_sizes.most, growth)
            own_axis = axis if key == "x" else None
            _judge(gradient, expected[key], own_sizes, promised, dtype, own_axis, allowances)
        except AssertionError as error:
            error.add_note(f"This is the gradient of {key}.")
            raise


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


def _where_promised(gradient, expected, terms, growth):
    """Not at the kept entries of a row of NaN, or where docs/api.md says that it may overflow."""
    error_overflows = FLOAT32_RELATIVE * terms > float(jnp.finfo(gradient.dtype).max)
    sum_overflows = terms > NEAR_FLOAT32_LIMIT / growth
    has_overflowed = ~np.isfinite(np.float64(gradient)) & (error_overflows | sum_overflows)
    is_excused = np.isfinite(expected) & (has_overflowed | (terms > NEAR_FLOAT32_LIMIT))
    return ~np.isnan(expected) & ~is_excused


def _judge(gradient, expected, sizes, promised, dtype, axis, allowances):
    __tracebackhide__ = True
    assert np.all(gradient[sizes.most == 0] == 0), "it is not 0 where it is masked"
    gradient, expected, typical, most, stored = (
        only(promised, array, np.zeros((), array.dtype)) for array in (gradient, expected, *sizes)
    )
    assert_gradient_close(gradient, expected, terms=typical, dtype=dtype, axis=axis, **allowances)
    assert_entries_close(
        gradient, expected, terms=most, stored_terms=stored, dtype=dtype, **allowances
    )
