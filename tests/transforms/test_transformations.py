"""Each function under each JAX transformation equals its definition under the same one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from subjects import (
    SUBJECTS,
    assert_trees_close,
    over_floats,
    scalar,
    value_and_grad,
)

import jax_softmax
from support import assert_same_bits, custom_calls, random_values, run_on
from support.checks import crossed
from support.compiler import in_float64
from support.graphs import compile_as_graph

pytestmark = pytest.mark.backends("cpu", "cuda")


def grad(f):
    return jax.grad(scalar(f))


def jvp(f):
    return lambda arrays: jax.jvp(f, (arrays,), (jax.tree.map(jnp.cos, arrays),))


def linearize_and_transpose(f):
    def transformed(arrays):
        _, linear = jax.linearize(f, arrays)
        tangents = linear(jax.tree.map(jnp.cos, arrays))
        return tangents, jax.linear_transpose(linear, arrays)(tangents)

    return transformed


def moved(f, arrays):
    """Makes a loop's next step depend on this one's result."""
    step = jnp.sin(scalar(f)(arrays))
    return jax.tree.map(lambda array: array * (1 + 0.1 * step), arrays)


def scan(f):
    return lambda arrays: jax.lax.scan(lambda a, _: (moved(f, a), None), arrays, length=3)[0]


def while_loop(f):
    def step(state):
        return state[0] + 1, moved(f, state[1])

    return lambda arrays: jax.lax.while_loop(lambda state: state[0] < 3, step, (0, arrays))[1]


def cond(f):
    def transformed(arrays):
        always = jax.tree.leaves(arrays)[0].sum() < 1e6
        return jax.lax.cond(always, f, lambda a: jax.tree.map(jnp.zeros_like, f(a)), arrays)

    return transformed


def stacked(arrays, axis=0):
    return jax.tree.map(lambda array: jnp.stack([array, array / 2], axis), arrays)


def nested_vmap(f):
    return lambda arrays: jax.vmap(jax.vmap(grad(f), -1))(stacked(stacked(arrays, -1)))


def checked(f):
    errors = checkify.user_checks | checkify.index_checks | checkify.div_checks
    return lambda arrays: checkify.checkify(grad(f), errors)(arrays)[1]


# Each row: the transformation, and whether it must reach a backward kernel too.
# These use an op's definition and its transpose, so they run on every subject.
OF_THE_OP = {
    "linearize-and-transpose": (linearize_and_transpose, True),
    "grad-of-grad": (lambda f: grad(grad(f)), True),
}
OF_THE_PRIMITIVE = {
    "jvp-of-jit": (lambda f: jvp(jax.jit(f)), False),
    "jacfwd": (lambda f: jax.jacfwd(lambda arrays: (f(arrays),) * 2, has_aux=True), False),
    "jacrev": (jax.jacrev, True),
    "hessian": (lambda f: jax.hessian(scalar(f)), True),
    "third-order": (lambda f: grad(jvp(jvp(f))), True),
    "nested-vmap-of-grad": (nested_vmap, True),
    "grad-of-vmap": (lambda f: lambda arrays: grad(jax.vmap(f))(stacked(arrays)), True),
    "checkpoint": (lambda f: grad(jax.checkpoint(f)), True),
    "scan": (lambda f: grad(scan(f)), True),
    "while_loop": (lambda f: jvp(while_loop(f)), False),
    "cond": (lambda f: grad(cond(f)), True),
    "checkify": (checked, True),
}


def has_backward_call(lowered):
    return re.search(r'op = "\w+_grad|_grad_v1', lowered.as_text())


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("transformation", OF_THE_OP)
def test_a_transformation_that_uses_the_op(backend, name, transformation):
    check_transformation(backend, SUBJECTS[name], *OF_THE_OP[transformation])


@crossed(("name", "transformation"), SUBJECTS, OF_THE_PRIMITIVE, one_in=4)
def test_any_other_transformation(backend, name, transformation):
    check_transformation(backend, SUBJECTS[name], *OF_THE_PRIMITIVE[transformation])


def check_transformation(backend, subject, transform, goes_backward):
    arrays, transform = subject.arrays(), over_floats(transform)
    ours = jax.jit(transform(subject.on(backend)))
    assert has_backward_call(ours.lower(arrays)) or not goes_backward
    expected = in_float64(transform(subject.reference), arrays)
    assert_trees_close(run_on(backend, ours, arrays), expected)


@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
def test_vmap_over_each_argument_alone(backend, subject):
    arrays, others = subject.arrays(), subject.arrays(seed=1)
    pairs = {name: np.stack([arrays[name], others[name]], -1) for name in arrays}

    def each_alone(f, both):
        arrays, pairs = both
        return [
            jax.vmap(lambda one, name=name: value_and_grad(f)(arrays | {name: one}), -1)(pair)
            for name, pair in pairs.items()
        ]

    actual = run_on(backend, functools.partial(each_alone, subject.on(backend)), (arrays, pairs))
    expected = in_float64(functools.partial(each_alone, subject.reference), (arrays, pairs))
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
def test_modes(backend, subject):
    arrays, ours = subject.arrays(), value_and_grad(subject.on(backend))
    expected = in_float64(value_and_grad(subject.reference), arrays)
    with jax.disable_jit(), jax.debug_nans(True):
        assert_trees_close(ours(arrays), expected)
    with jax.enable_x64(True):
        results = run_on(backend, ours, arrays)
    assert {result.dtype for result in jax.tree.leaves(results)} == {np.dtype("float32")}
    assert_trees_close(results, expected)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.jit(ours).lower(arrays)


def test_debug_nans_reports_a_nan(backend):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="jax_softmax"):
        jax_softmax.softmax(np.float32([1, np.inf]), backend=backend)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_what_is_masked_reaches_no_derivative_of_any_order(backend, name):
    where = np.array([[True, False, True], [False, False, False]])
    x = random_values(where.shape)

    def derivatives(x):
        def f(x):
            return getattr(jax_softmax, name)(x, -1, where=where, backend=backend)

        loss = scalar(f)
        return jax.jacfwd(f)(x), jax.hessian(loss)(x), jax.jacrev(jax.grad(loss))(x)

    jitted = jax.jit(derivatives)
    clean = run_on(backend, jitted, x)
    for dirty, expected in zip(jitted(np.where(where, x, np.nan)), clean, strict=True):
        assert np.isfinite(expected).all()
        assert not np.asarray(expected)[..., ~where].any()
        np.testing.assert_array_equal(dirty, expected)


def test_forward_mode_of_plain_softmax_uses_the_backward_kernel(backend):
    x = random_values((2, 5))
    lowered = jax.jit(jvp(functools.partial(jax_softmax.softmax, backend=backend))).lower(x)
    assert 'op = "softmax_grad"' in lowered.as_text()


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
@pytest.mark.parametrize("width", [5, 2**19], ids=["narrow", "split-rows"])
def test_a_cuda_graph_replays_a_loop(backend, subject, width):
    f = subject.on(backend)
    arrays, others = subject.arrays(k=width), subject.arrays(seed=1, k=width)
    both = jax.tree.map(lambda a, b: np.stack([a, b, a]), arrays, others)
    looped = jax.jit(lambda both: jax.lax.map(value_and_grad(f), both)).lower(both)
    assert custom_calls(looped)
    plain = looped.compile({"xla_gpu_enable_command_buffer": ""})(both)
    captured = compile_as_graph(looped)
    first = captured(both)
    assert_trees_close(first, plain)
    for _ in range(3):
        jax.tree.map(assert_same_bits, captured(both), first)
