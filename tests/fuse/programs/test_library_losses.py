"""Unchanged losses from distrax, rlax, numpyro and optax run through the kernels."""

import jax
import jax.numpy as jnp
import optax
import pytest

from fuse.compare import CLASSES, check, fuse_small, on_operands, operands

pytestmark = pytest.mark.filterwarnings(
    "ignore::PendingDeprecationWarning", "ignore::DeprecationWarning"
)


def flat(*arrays):
    return [array.reshape(-1, *array.shape[2:]) for array in arrays]


def actor_critic(distrax, a):
    policy = distrax.Categorical(a.x)
    return -(policy.log_prob(a.labels) * a.column[..., 0] + 0.01 * policy.entropy()).mean()


# By library, each with the kernel that it becomes.
LOSSES = {
    "distrax": {
        "log_prob": ("cross_entropy", lambda d, a: d.Categorical(a.x).log_prob(a.wild)),
        "of probabilities": (
            "cross_entropy",
            lambda d, a: d.Categorical(probs=jax.nn.softmax(a.x)).log_prob(a.labels),
        ),
        "masked log_prob": (
            "cross_entropy",
            lambda d, a: d.Categorical(jnp.where(a.mask, a.x, -jnp.inf)).log_prob(a.labels),
        ),
        "entropy": ("entropy", lambda d, a: d.Softmax(a.x, 0.7).entropy()),
        "masked entropy": (
            "entropy",
            lambda d, a: d.Categorical(jnp.where(a.mask, a.x, -jnp.inf)).entropy(),
        ),
        "divergence": (
            "kl_divergence",
            lambda d, a: d.Categorical(a.y).kl_divergence(d.Categorical(a.x)),
        ),
        "actor and critic": ("log_prob", actor_critic),
    },
    "rlax": {
        "policy gradient": (
            "cross_entropy",
            lambda r, a: jax.vmap(r.policy_gradient_loss)(
                a.x, a.labels, a.column[..., 0], a.y[..., 0]
            ),
        ),
        "entropy": ("entropy", lambda r, a: r.entropy_loss(*flat(a.x, a.column[..., 0]))),
        "divergence": ("kl_divergence", lambda r, a: r.categorical_kl_divergence(a.y, a.x, 2.0)),
        "importance ratios": (
            "cross_entropy",
            lambda r, a: r.categorical_importance_sampling_ratios(a.x, a.y, a.labels),
        ),
    },
    "numpyro.distributions": {
        "log_prob": ("cross_entropy", lambda n, a: n.CategoricalLogits(a.x).log_prob(a.labels)),
        "entropy": ("entropy", lambda n, a: n.CategoricalLogits(a.x).entropy()),
    },
    "optax": {
        "poly loss": (
            "cross_entropy",
            lambda _, a: optax.losses.poly_loss_cross_entropy(
                a.x, jax.nn.one_hot(a.labels, CLASSES)
            ),
        ),
        "log targets": (
            "kl_divergence",
            lambda _, a: optax.losses.kl_divergence_with_log_targets(
                jax.nn.log_softmax(a.x), jax.nn.log_softmax(a.y)
            ),
        ),
    },
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(("package", "name"), [(p, name) for p in LOSSES for name in LOSSES[p]])
def test_a_loss_keeps_its_values_and_gradients(package, name, backend):
    library = pytest.importorskip(package, reason=f"{package} is in the `libraries` extra")
    kernel, loss = LOSSES[package][name]
    function = on_operands(lambda a: loss(library, a))
    report = fuse_small(function).explain(*operands())
    assert {finding.kernel for finding in report} == {kernel}, report
    check(function, *operands())
