"""Whole jitted steps that call jax_softmax directly, beside the same steps in stock JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import Case, Shape
from benchmarks.results import Run, ratio
from benchmarks.suite import Suite
from benchmarks.targets import Verdict
from benchmarks.work import LOGIT_SPREAD, Noise, Work, widened
from examples import gpt2_model as gpt2

_TEMPERATURE = 0.8
_DISTILLATION_TEMPERATURE = 2.0
_FEATURES = 1024
_CLIP, _ENTROPY_BONUS = 0.2, 0.01


def _gpt2_training(case: Case) -> Work:
    batch, length, vocabulary = case.shape
    config = gpt2.Config(dtype=case.dtype)
    if vocabulary < config.vocabulary:  # A run so small that it cuts the vocabulary is a trial.
        config = gpt2.Config(vocabulary, width=24, layers=1, dtype=case.dtype)

    def operands(noise: Noise) -> tuple[Any, ...]:
        params = gpt2.random_params(jax.random.key(0), config)
        return params, noise.integers((batch, length + 1), vocabulary)

    def step(ops: gpt2.Ops, params: gpt2.Params, tokens: Array) -> list[Array]:
        return jax.tree.leaves(gpt2.train_step(params, tokens, config, ops))

    ours, stock = (functools.partial(step, ops) for ops in (gpt2.OURS, gpt2.STOCK))
    return Work(operands, ours, stock, "like_stock", only_cublas=True)


def _through_a_head(
    case: Case,
    rest: Callable[[Noise], Any],
    ours: Callable[..., Array],
    stock: Callable[..., Array],
) -> Work:
    """A loss of the logits and `rest`, with its gradients for the features and the kernel."""
    tokens, classes = case.shape
    features = min(_FEATURES, tokens, classes)

    def operands(noise: Noise) -> tuple[Any, ...]:
        kernel = noise.normal((features, classes), case.dtype, LOGIT_SPREAD * features**-0.5)
        return noise.normal((tokens, features), case.dtype), kernel, rest(noise)

    def step(loss: Callable[..., Array]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda x, kernel, rest: loss(x @ kernel, rest).mean(), (0, 1))

    return Work(operands, step(ours), step(stock), "like_stock", only_cublas=True)


def _distillation(case: Case) -> Work:
    def ours(student: Array, teacher: Array) -> Array:
        return jax_softmax.kl_divergence(teacher, student, temperature=_DISTILLATION_TEMPERATURE)

    def stock(student: Array, teacher: Array) -> Array:
        log_p, log_q = (
            jax.nn.log_softmax(widened(x) / _DISTILLATION_TEMPERATURE) for x in (teacher, student)
        )
        return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)

    return _through_a_head(case, lambda noise: noise.logits(case.shape, case.dtype), ours, stock)


def _rl_step(case: Case) -> Work:
    """PPO's clipped objective with an entropy bonus, at the first update after sampling."""
    tokens, classes = case.shape

    def rollout(noise: Noise) -> tuple[Array, Array]:
        return noise.integers((tokens,), classes), noise.normal((tokens,), jnp.float32)

    def objective(log_prob: Array, entropy: Array, advantages: Array) -> Array:
        ratio = jnp.exp(log_prob - jax.lax.stop_gradient(log_prob))
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - _CLIP, 1 + _CLIP) * advantages)
        return -gain - _ENTROPY_BONUS * entropy

    def ours(logits: Array, rollout: tuple[Array, Array]) -> Array:
        actions, advantages = rollout
        terms = jax_softmax.log_prob(logits, actions, temperature=_TEMPERATURE, return_entropy=True)
        return objective(*terms, advantages)

    def stock(logits: Array, rollout: tuple[Array, Array]) -> Array:
        actions, advantages = rollout
        log_p = jax.nn.log_softmax(widened(logits) / _TEMPERATURE)
        log_prob = (jax.nn.one_hot(actions, classes) * log_p).sum(-1)
        return objective(log_prob, -(jnp.exp(log_p) * log_p).sum(-1), advantages)

    return _through_a_head(case, rollout, ours, stock)


_STEPS: dict[str, tuple[str, Callable[[Case], Work], Shape]] = {
    "gpt2_training": ("The GPT-2 example's training step", _gpt2_training, (8, 1024, 50257)),
    "distillation": ("A head under a KL loss", _distillation, (4096, 128256)),
    "rl_step": ("A head under PPO, with an entropy bonus", _rl_step, (4096, 128256)),
}


def _table(run: Run) -> str:
    titles = {op: title for op, (title, *_) in _STEPS.items()}
    return tables.beside_stock("jax_softmax", run.results, titles, milliseconds=True)


def _targets(run: Run) -> Iterator[Verdict]:
    training = [result for result in run.results if result.case.op == "gpt2_training"]
    yield targets.over_peer("gpt2_training", training, "xla", 1)
    yield targets.each(
        "gpt2_training: peak memory over XLA's",
        training,
        lambda r: ratio(r.figure("ours", "peak_bytes"), r.figure("xla", "peak_bytes")),
        1,
    )


SUITE = Suite(
    ("pipeline",),
    lambda: [Case("pipeline", op, shape, direction="both") for op, (*_, shape) in _STEPS.items()],
    lambda case: _STEPS[case.op][1](case),
    _table,
    {"cuda": _targets, "cpu": _targets},
)
