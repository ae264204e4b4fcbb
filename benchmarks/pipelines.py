"""Whole jitted steps of real models, written once and run on jax_softmax and on stock JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks.cases import Case
from benchmarks.work import Noise, Work
from examples import gpt2_model as gpt2

_TEMPERATURE, _TOP_P = 0.8, 0.9
_DISTILLATION_TEMPERATURE = 2.0
_EXPERTS, _CHOSEN_EXPERTS = 64, 8


def _on_both(operands: Callable[[Noise], tuple[Any, ...]], step: Callable[..., Any]) -> Work:
    ours, stock = (functools.partial(step, ops=ops) for ops in (gpt2.OURS, gpt2.STOCK))
    return Work(operands, ours, stock, "like_stock")


def _gpt2_training(case: Case) -> Work:
    batch, length, vocabulary = case.shape
    config = gpt2.Config(dtype=case.dtype)
    if vocabulary < config.vocabulary:  # A run so small that it cuts the vocabulary is a trial.
        config = gpt2.Config(vocabulary, width=24, layers=1, dtype=case.dtype)

    def operands(noise: Noise) -> tuple[Any, ...]:
        params = gpt2.random_params(jax.random.key(0), config)
        return params, noise.integers((batch, length + 1), vocabulary)

    return _on_both(operands, functools.partial(gpt2.train_step, config=config))


def _sampling(case: Case) -> Work:
    def operands(noise: Noise) -> tuple[Array, ...]:
        return noise.logits(case), jnp.full((case.shape[0], 1), _TEMPERATURE), jax.random.key(0)

    def step(logits: Array, temperature: Array, key: Array, ops: gpt2.Ops) -> Array:
        probabilities = ops.softmax(logits, scale=1 / temperature, dtype=jnp.float32)
        return gpt2.sample_top_p(key, probabilities, _TOP_P)

    return _on_both(operands, step)


def _distillation(case: Case) -> Work:
    scale = 1 / _DISTILLATION_TEMPERATURE

    def with_gradient(log_softmax: Callable[[Array], Array]) -> Callable[..., Any]:
        def divergence(student: Array, teacher: Array) -> Array:
            target = log_softmax(teacher)
            return (jnp.exp(target) * (target - log_softmax(student))).sum(-1).mean()

        return jax.value_and_grad(divergence)

    return Work(
        lambda noise: (noise.logits(case), noise.logits(case)),
        with_gradient(lambda x: jax_softmax.log_softmax(x, scale=scale, dtype=jnp.float32)),
        with_gradient(lambda x: jax.nn.log_softmax(x.astype(jnp.float32) * scale)),
        "like_stock",
    )


def _moe_router(case: Case) -> Work:
    def operands(noise: Noise) -> tuple[Array, ...]:
        weights = noise.normal((case.width, _EXPERTS), case.dtype, case.width**-0.5)
        return noise.normal(case.shape, case.dtype), weights

    def step(tokens: Array, weights: Array, ops: gpt2.Ops) -> tuple[Array, Array]:
        probabilities = ops.softmax(tokens @ weights, dtype=jnp.float32)
        gates, experts = jax.lax.top_k(probabilities, _CHOSEN_EXPERTS)
        load = jax.nn.one_hot(experts, _EXPERTS).mean((0, 1))
        balance_loss = _EXPERTS * (load * probabilities.mean(0)).sum()
        return gates / gates.sum(-1, keepdims=True), balance_loss

    return _on_both(operands, step)


PIPELINES: dict[str, Callable[[Case], Work]] = {
    "gpt2_training": _gpt2_training,
    "sampling": _sampling,
    "distillation": _distillation,
    "moe_router": _moe_router,
}
