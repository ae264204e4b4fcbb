"""linear_cross_entropy with its gradients, beside stock JAX, its bare products and Liger.

A shape is tokens, features and classes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import Case
from benchmarks.measure.timing import Call
from benchmarks.results import Result, Run
from benchmarks.suite import Suite
from benchmarks.targets import Verdict
from benchmarks.work import LOGIT_SPREAD, Noise, Work, widened


def _work(case: Case) -> Work:
    tokens, features, classes = case.shape

    def operands(noise: Noise) -> tuple[Array, ...]:
        kernel = noise.normal((features, classes), case.dtype, LOGIT_SPREAD * features**-0.5)
        hidden = noise.normal((tokens, features), case.dtype)
        return hidden, kernel, noise.integers((tokens,), classes)

    def optax_loss(hidden: Array, kernel: Array, labels: Array) -> Array:
        import optax

        logits = widened(hidden @ kernel)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def one_hot_loss(hidden: Array, kernel: Array, labels: Array) -> Array:
        log_p = jax.nn.log_softmax(widened(hidden @ kernel))
        return -(jax.nn.one_hot(labels, classes) * log_p).sum(-1).mean()

    with_gradients: Callable[..., Any] = functools.partial(jax.value_and_grad, argnums=(0, 1))
    return Work(
        operands,
        with_gradients(jax_softmax.linear_cross_entropy),
        with_gradients(optax_loss),
        "like_stock",
        peers={"xla/one_hot": with_gradients(one_hot_loss)},
        torch_peers={"liger": _bind_liger},
        floor=_bare_products,
        only_cublas=True,
    )


def _bare_products(hidden: Array, kernel: Array, labels: Array) -> tuple[Array, Array]:
    # The barrier keeps XLA from multiplying in a cheaper order.
    logits = jax.lax.optimization_barrier(hidden @ kernel)
    return jnp.einsum("tc,fc->tf", logits, kernel), jnp.einsum("tf,tc->fc", hidden, logits)


def _bind_liger(hidden: Any, kernel: Any, labels: Any) -> Call:
    """With its default chunks, on torch tensors."""
    import torch
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss_of, labels = LigerFusedLinearCrossEntropyLoss(), labels.long()
    hidden, weight = hidden.requires_grad_(), kernel.T.contiguous().requires_grad_()

    def call() -> Any:
        loss = loss_of(weight, hidden, labels)
        d_hidden, d_weight = torch.autograd.grad(loss, (hidden, weight))
        return loss.float(), (d_hidden, d_weight.T)

    return call


def _table(run: Run) -> str:
    def cell(result: Result, peer: str) -> str:
        scratch = result.scratch(peer)
        return tables.time(result, peer, 1e3) + (f" ({scratch / 1e9:.1f})" if scratch else "")

    peers = ("floor", "ours", "xla", "liger")
    return tables.table(
        "In milliseconds (and temporary GB):",
        ["Tokens, features, classes", "Three bare products", "jax_softmax", "Stock JAX", "Liger"],
        [[", ".join(map(str, r.case.shape)), *(cell(r, p) for p in peers)] for r in run.results],
    )


def _targets(run: Run) -> Iterator[Verdict]:
    name = "linear_cross_entropy"
    yield targets.over_floor(name, run.results, 1.10)
    yield targets.scratch_within(
        f"{name}: scratch over the gradient's float32 sum plus 1.1 GB",
        run.results,
        lambda case: 4 * case.shape[1] * case.shape[2] + 1.1e9,
    )


SUITE = Suite(
    ("linear",),
    lambda: [
        Case("linear", "linear_cross_entropy", sizes, direction="both")
        for sizes in ((8192, 2304, 256000), (16384, 4096, 128256))
    ],
    _work,
    _table,
    {"cuda": _targets},
    shrunk=lambda case, limit: case.halved(limit, lambda sizes: sizes[0] * sizes[2]),
)
