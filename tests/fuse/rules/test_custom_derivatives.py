"""Steps before a custom derivative join its kernel, and the user's rule stays in force."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.nn import log_softmax, logsumexp

from fuse.compare import check, fuse_small, on_operands, operands, wide, with_gradients
from fuse.spellings import hot


@jax.custom_vjp
def loss_with_penalty(logits, targets, penalty):
    normaliser = logsumexp(logits, -1)
    extra = penalty * normaliser**2
    return extra - (targets * (logits - normaliser[..., None])).sum(-1), extra


def saving_its_steps(logits, targets, penalty):
    peak = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    log_probs, normaliser = logits - peak - jnp.log(total), jnp.log(total) + peak
    extra = penalty * normaliser[..., 0] ** 2
    saved = targets, penalty, weights, total, log_probs, normaliser
    return (extra - (targets * log_probs).sum(-1), extra), saved


def ignoring_the_second_result(saved, cotangents):
    targets, penalty, weights, total, log_probs, normaliser = saved
    cotangent = cotangents[0][..., None]
    slope = (1 + 2 * penalty * normaliser) * weights / total - targets
    return cotangent * slope, -cotangent * log_probs, None


loss_with_penalty.defvjp(saving_its_steps, ignoring_the_second_result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def halved_logsumexp(x, axis):
    """Its rule gives half the true derivative, so a test sees whether the rule ran."""
    return logsumexp(x, axis)


@halved_logsumexp.defjvp
def _(axis, primals, tangents):
    result = halved_logsumexp(*primals, axis)
    return result, (jnp.exp(primals[0] - jnp.expand_dims(result, axis)) * tangents[0]).sum(axis) / 2


def sinkhorn(a):
    def step(potential, _):
        centred = potential[..., None] + a.vector - a.x
        return potential - 0.3 * halved_logsumexp(centred / 0.3, -1), None

    return jax.lax.scan(step, a.column[..., 0], length=2)[0]


PROGRAMS = {
    "a cast and a one-hot": lambda a: loss_with_penalty(
        wide(a.x) / 2, hot(a.wild).astype(wide(a.x).dtype), 0.01
    ),
    "a softcap, under jit": lambda a: jax.jit(loss_with_penalty)(
        jax.jit(lambda x: 5 * jnp.tanh(x / 5))(a.x), hot(a.labels).astype(a.x.dtype), a.scalar
    ),
    "two potentials": sinkhorn,
}


def twice(function):
    return with_gradients(lambda *args: with_gradients(function)(*args)[1]["x"])


def of_vmap(function):
    def mapped(floats, fixed):
        return jax.vmap(function, (0, None))(jax.tree.map(lambda x: x[None], floats), fixed)

    return with_gradients(mapped)


TRANSFORMS = {
    "value": lambda function: function,
    "gradient": with_gradients,
    "second derivative": twice,
    "vmap": of_vmap,
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("name", "transform"),
    [(name, "gradient") for name in PROGRAMS]
    + [("a cast and a one-hot", name) for name in TRANSFORMS if name != "gradient"],
)
def test_the_rule_stays_in_force(name, transform, backend):
    check(on_operands(PROGRAMS[name]), *operands(), transform=TRANSFORMS[transform])


def test_the_gradient_keeps_nothing_wider_than_the_logits():
    function = on_operands(PROGRAMS["a cast and a one-hot"])
    floats, fixed = operands("bfloat16")

    def large_residuals(function):
        pullback = jax.eval_shape(lambda f: jax.vjp(lambda f: function(f, fixed), f)[1], floats)
        return {x.dtype.name for x in jax.tree.leaves(pullback) if x.size == floats["x"].size}

    assert "float32" in large_residuals(function)
    assert large_residuals(fuse_small(function)) == {"bfloat16"}


def masking_product(rule):
    product = jax.custom_jvp(lambda x, y: jnp.where(y == 0, 0, x * y))
    product.defjvp(lambda primals, tangents: (product(*primals), rule(*primals, *tangents)))
    return on_operands(lambda a: product(log_softmax(a.x), hot(a.labels).astype(a.x.dtype)).sum(-1))


RULES = {
    "the true one": (lambda x, y, dx, dy: dx * y + dy * x, True),
    "one that leaks to other classes": (lambda x, y, dx, dy: dx * (y + 0.1), False),
    "one that scales": (lambda x, y, dx, dy: 2 * dx * y, False),
}


def test_a_rule_that_refuses_to_run_is_no_obstacle_to_the_value():
    def refusing(*_):
        raise NotImplementedError

    check(masking_product(refusing), *operands(), transform=lambda f: f, uses_kernels=None)


@pytest.mark.parametrize("name", RULES)
def test_an_elementwise_rule_is_opened_only_if_it_is_the_true_one(name):
    rule, is_true = RULES[name]
    assert ("loss" in check(masking_product(rule), *operands(), uses_kernels=None)) == is_true
