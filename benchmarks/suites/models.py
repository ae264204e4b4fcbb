"""The headline: whole steps of unchanged models, with and without `fuse`, in wall time.

A shape is the batch and the length: of the sequences, of the cache, or of the generated text.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import pictures, stock_models, tables, targets
from benchmarks.case import Case, halved
from benchmarks.results import Run, mean, ratio
from benchmarks.stock_models import GEMMA, LLAMA, VIT, Config
from benchmarks.suite import Suite
from benchmarks.suites.fuse import kernels_taken
from benchmarks.targets import Verdict
from benchmarks.work import Function, Noise, Work
from examples import gpt2_model as gpt2

_STEPS = {
    "llama_training": (LLAMA, (4, 2048)),
    "gemma_training": (GEMMA, (2, 4096)),
    "vit_training": (VIT, (64, 577)),
    "llama_decoding": (LLAMA, (32, 8192)),
    "gemma_decoding": (GEMMA, (32, 8192)),
}
_NAMES = {"llama": "Llama", "gemma": "Gemma", "vit": "ViT"}
_TITLES = {op: f"{_NAMES[c.family]}, {op.split('_')[1]}" for op, (c, _) in _STEPS.items()}
_SMALL = {"width": 64, "depth": 16, "hidden": 128, "classes": 2048, "layers": 2}
_SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}


def _cases() -> Iterator[Case]:
    for op, (_, shape) in _STEPS.items():
        regime = op.split("_")[1]
        yield Case(regime, op, shape, direction="both" if regime == "training" else "forward")
    yield Case("generation", "gpt2_generation", (32, 256))


def _shrunk(case: Case, max_elements: int) -> Case:
    shape = halved(case.shape, max_elements, lambda size: size[0] * size[1] * _SMALL["classes"])
    return dataclasses.replace(case, shape=shape, options=("small",))


def _config(case: Case) -> Config:
    config, _ = _STEPS[case.op]
    small: dict[str, Any] = _SMALL | {"window": config.window and case.shape[1] // 2}
    return dataclasses.replace(config, **small) if case.options else config


def _training(case: Case) -> Work:
    config, (batch, length) = _config(case), case.shape

    def operands(noise: Noise) -> tuple[Any, ...]:
        params = stock_models.parameters(config, noise)
        if config.family == "vit":
            labels = noise.integers((batch,), config.classes)
            return params, stock_models.images(batch, length, noise), labels
        is_token = jnp.arange(length) < jnp.linspace(length, 0.75 * length, batch)[:, None]
        return params, noise.integers(case.shape, config.classes), is_token

    of_family = stock_models.image_loss if config.family == "vit" else stock_models.language_loss
    loss: Function = functools.partial(of_family, config)
    ours, stock = jax.value_and_grad(jax_softmax.fuse(loss)), jax.value_and_grad(loss)
    note = functools.partial(kernels_taken, loss, True)
    return Work(operands, ours, stock, "like_stock", note=note, clock="wall")


def _decoding(case: Case) -> Work:
    config, (batch, capacity) = _config(case), case.shape

    def operands(noise: Noise) -> tuple[Any, ...]:
        shape = batch, capacity, config.key_heads, config.depth
        cache = [(noise.normal(shape), noise.normal(shape)) for _ in range(config.layers)]
        last, position = noise.integers((batch, 1), config.classes), jnp.int32(capacity * 3 // 4)
        return stock_models.parameters(config, noise), last, position, jax.random.key(0), cache

    step = functools.partial(stock_models.decode_step, config)
    note = functools.partial(kernels_taken, step, False)
    fused = jax_softmax.fuse(step)
    return Work(operands, fused, step, "like_stock", note=note, clock="wall", carries_state=True)


def _generation(case: Case) -> Work:
    """The GPT-2 example, with direct calls. Half of the text is the prompt."""
    batch, length = case.shape
    small = {"vocabulary": 2048, "width": 48, "layers": 1} if case.options else {}
    config, start = gpt2.Config(**small, dtype=case.dtype), length // 2

    def operands(noise: Noise) -> tuple[Any, ...]:
        params = {
            name: noise.normal(shape, case.dtype, 0.02) + ("ln" in name and "weight" in name)
            for name, shape in gpt2.parameter_shapes(config).items()
        }
        return params, noise.integers((batch, start), config.vocabulary)

    def generate(ops: gpt2.Ops, params: gpt2.Params, prompt: Array) -> Array:
        return gpt2.generate(params, prompt, length - start, config, ops, **_SAMPLING)

    def are_likely(text: Array, params: gpt2.Params, prompt: Array) -> Array:
        """By the stock model with no cache, with room for logits that round to each other."""
        logits = gpt2.all_logits(params, text[:1, :-1], config, gpt2.STOCK)[0, start - 1 :]
        ranks = (logits > jnp.take_along_axis(logits, text[0, start:, None], -1)).sum(-1)
        return (ranks < 2 * _SAMPLING["top_k"]).all()

    ours, stock = (functools.partial(generate, ops) for ops in (gpt2.OURS, gpt2.STOCK))
    return Work(operands, ours, stock, are_likely, clock="wall")


def _table(run: Run) -> str:
    steps = run.of("training", "decoding")
    titles = {r.case.op: "{}, {} x {}".format(_TITLES[r.case.op], *r.case.shape) for r in steps}
    speeds = {
        kind: mean(r.speedup("xla") for r in run.of(kind)) for kind in ("training", "decoding")
    }
    means = " and ".join(f"{speed:.2f} in {kind}" for kind, speed in speeds.items() if speed)
    lines = [f"The speed's geometric mean is {means}."] if means else []
    for result in run.of("generation"):
        batch, length = result.case.shape
        rates = (
            ratio(1e6 * batch * (length - length // 2), result.time(p)) for p in ("ours", "xla")
        )
        ours, stock = (tables.number(rate, 0) for rate in rates)
        lines.append(
            f"The GPT-2 example generates {ours} tokens a second, and {stock} in stock JAX."
        )
    return tables.join([tables.beside_stock("fuse", steps, titles, True), "\n".join(lines)])


def _targets(run: Run) -> Iterator[Verdict]:
    for regime, limit in ("training", 1.5), ("decoding", 3):
        yield targets.mean_speedup(f"models, {regime}: speed", run.of(regime), limit, "xla")
    yield targets.over_xla_speed("each model", run.results, 1)
    yield targets.each(
        "models, training: temporaries over XLA's",
        run.of("training"),
        lambda result: ratio(result.scratch("ours"), result.scratch("xla")),
        0.5,
    )


_WORKS = {"training": _training, "decoding": _decoding, "generation": _generation}

SUITE = Suite(
    tuple(_WORKS),
    _cases,
    lambda case: _WORKS[case.regime](case),
    _table,
    {"cuda": _targets},
    shrunk=_shrunk,
    picture=functools.partial(pictures.gains_of_fuse, _TITLES),
)
