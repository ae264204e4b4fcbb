"""`sample` on three kinds of logits, beside the GPT-2 example's sampler in stock JAX."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables
from benchmarks.case import Case
from benchmarks.results import Run, ratio
from benchmarks.suite import Suite
from benchmarks.work import Noise, Work
from examples.gpt2_model import STOCK

_ARRAYS = [
    ((1, 128256), "bfloat16"),
    ((64, 151936), "bfloat16"),
    ((256, 262144), "bfloat16"),
    ((64, 151936), "float32"),
]
_KINDS = ("random", "model-like", "tied")
_TEMPERATURE = 0.8
_FILTERS: dict[str, dict[str, Any]] = {
    "top-p": {"top_p": 0.9},
    "top-k 50, top-p": {"top_k": 50, "top_p": 0.9},
    "top-k 5000, top-p": {"top_k": 5000, "top_p": 0.9},
    "min-p": {"min_p": 0.05},
}
_CHECKED_ROWS = 2
_MASS_SLACK = 1e-4


def _cases() -> Iterator[Case]:
    for (shape, dtype), filters, kind in itertools.product(_ARRAYS, _FILTERS, _KINDS):
        yield Case("sampling", "sample", shape, dtype=dtype, options=(filters, kind))


def _logits(case: Case, noise: Noise) -> Array:
    normal = noise.normal(case.shape, jnp.float32)
    # A language model's probabilities fall as a power of their rank, more or less steeply.
    rank_share = jnp.maximum(jax.scipy.special.ndtr(normal), 0.5 / case.width)
    steepness = jnp.linspace(1.1, 2.2, case.shape[0])[:, None]
    kinds = 2 * normal, -steepness * jnp.log(rank_share) - 2, jnp.round(normal)
    return kinds[_KINDS.index(case.options[1])].astype(case.dtype)


def is_kept(
    token: Array, row: Array, *, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Array:
    weights = jnp.exp((row.astype(float) - row.max()) / _TEMPERATURE)
    least = jnp.sort(weights)[-top_k] if 0 < top_k < len(row) else 0
    above = weights.sum(where=weights > weights[token]) / weights.sum(where=weights >= least)
    is_likely = weights[token] >= jnp.maximum(least, min_p * (1 - _MASS_SLACK))
    return (token >= 0) & is_likely & (above < top_p + _MASS_SLACK)


def _work(case: Case) -> Work:
    filters = _FILTERS[case.options[0]]

    def operands(noise: Noise) -> tuple[Any, ...]:
        """Our settings are traced, as in a server that has one program for every request."""
        settings = {"temperature": _TEMPERATURE, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | filters
        return jax.random.key(0), _logits(case, noise), jax.tree.map(jnp.asarray, settings)

    def are_kept(tokens: Array, key: Array, logits: Array, settings: Any) -> Array:
        check = jax.vmap(lambda token, row: is_kept(token, row, **filters))
        return check(tokens[:_CHECKED_ROWS], logits[:_CHECKED_ROWS]).all()

    return Work(
        operands,
        lambda key, logits, settings: jax_softmax.sample(key, logits, **settings),
        lambda key, logits, _: STOCK.sample(key, logits, temperature=_TEMPERATURE, **filters),
        are_kept,
        times_stock=case.options[1] == "model-like" and filters.get("top_k", 0) < 1000,
    )


def _table(run: Run) -> str:
    found = {(r.case.shape, r.case.dtype, *r.case.options): r for r in run.results}

    def cell(*key: Any) -> str | None:
        if (result := found.get((*key, "model-like"))) is None:
            return None
        return "; ".join(tables.time(result, peer) for peer in ("ours", "xla"))

    rows = [
        ["{} x {} {}".format(*shape, dtype), *(cell(shape, dtype, name) for name in _FILTERS)]
        for shape, dtype in dict.fromkeys(key[:2] for key in found)
    ]
    others = tables.spread(
        ratio(result.time("ours"), model.time("ours"))
        for key, result in found.items()
        if (model := found.get((*key[:3], "model-like"))) and model is not result
    )
    caption = "Microseconds on model-like logits, for `sample`; for stock JAX:"
    listed = tables.table(caption, ["Logits", *_FILTERS], rows)
    return tables.join([listed, f"The time on other logits, over that on these, is {others}."])


SUITE = Suite(("sampling",), _cases, _work, _table)
