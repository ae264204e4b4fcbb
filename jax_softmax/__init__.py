"""Kernels for attention, losses and sampling, and a decorator that puts them into a JAX model."""

# First, because it turns an old JAX or a missing extension into a clear error.
from jax_softmax._backends import extension  # noqa: F401

# isort: split
from jax_softmax import ascend
from jax_softmax._api.attention import attention
from jax_softmax._api.cross_entropy import cross_entropy
from jax_softmax._api.distributions import entropy, kl_divergence, log_prob, soft_cross_entropy
from jax_softmax._api.explain import explain
from jax_softmax._api.into import softmax_into
from jax_softmax._api.linear_cross_entropy import linear_cross_entropy
from jax_softmax._api.linear_log_prob import linear_log_prob
from jax_softmax._api.logsumexp import logsumexp
from jax_softmax._api.merge import merge_attention, splitk_reduce
from jax_softmax._api.sample import filter_logits, sample
from jax_softmax._api.softmax import log_softmax, softmax
from jax_softmax._backends.extension import EXPORT_CHECKS
from jax_softmax._fuse.api import fuse

__version__ = "0.2.0"

__all__ = [
    "EXPORT_CHECKS",
    "ascend",
    "attention",
    "cross_entropy",
    "entropy",
    "explain",
    "filter_logits",
    "fuse",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_log_prob",
    "log_prob",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "sample",
    "soft_cross_entropy",
    "softmax",
    "softmax_into",
    "splitk_reduce",
]
