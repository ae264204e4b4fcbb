"""Seeded chains of neighbours. Whatever `fuse` makes of one, its values and gradients stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient
from jax.nn import log_softmax, logsumexp, softmax

from fuse.compare import check, on_operands, operands
from fuse.spellings import entropy, integer_loss, kl, pick

# Each step takes the logits and the operands.
BEFORE = {
    "scale": lambda x, a: x * 0.5,
    "negate": lambda x, a: -x,
    "temperature": lambda x, a: x / a.column,
    "signed scale": lambda x, a: (a.column - 1) * x,
    "softcap": lambda x, a: 4 * jnp.tanh(x / 4),
    "bias": lambda x, a: x + a.bias,
    "from a vector": lambda x, a: a.vector - x,
    "mask": lambda x, a: jnp.where(a.mask, x, -1e4),
    "inverted mask": lambda x, a: jnp.where(~a.holes, 1.5, x),
    "band": lambda x, a: jnp.where(np.arange(6)[:, None] + 150 >= jnp.arange(200), x, -1e4),
    "shift": lambda x, a: x - x.max(-1, keepdims=True),
    "frozen scale": lambda x, a: x * stop_gradient(a.scalar),
    "jit": lambda x, a: jax.jit(lambda x: x + 1)(x),
}
# No option expresses these.
OBSTACLES = {
    "scale by class": lambda x, a: x * a.vector,
    "fill by entry": lambda x, a: jnp.where(a.holes, x, a.y),
    "clip": lambda x, a: jnp.clip(x, -3, 3),
    "reverse": lambda x, a: x[..., ::-1],
}
# These move every array alike.
VIEWS = {
    "as it is": lambda x: x,
    "slice": lambda x: x[:, 1:-1],
    "transpose": lambda x: x.swapaxes(0, 1),
    "flatten": lambda x: x[:, 1:].reshape(-1, *x.shape[2:]),
    "split": lambda x: x.reshape(2, 3, 2, *x.shape[2:]),
}
AFTER = {
    "softmax": lambda z, q, labels, t: softmax(z),
    "log_softmax": lambda z, q, labels, t: log_softmax(z),
    "logsumexp": lambda z, q, labels, t: logsumexp(z, -1),
    "loss": lambda z, q, labels, t: integer_loss(z, labels),
    "gather": lambda z, q, labels, t: pick(log_softmax(z), labels),
    "smoothed": lambda z, q, labels, t: ((jax.nn.one_hot(labels, 200) + 1e-3) * log_softmax(z)).sum(
        -1
    ),
    "entropy": lambda z, q, labels, t: (entropy(log_softmax(z)), pick(log_softmax(z), labels)),
    "divergence": lambda z, q, labels, t: kl(log_softmax(q), log_softmax(z)),
    "soft targets": lambda z, q, labels, t: (t * log_softmax(z)).sum(-1),
    "formula": lambda z, q, labels, t: jnp.log1p(softmax(z) * 99).sum(-1),
}


def chain(seed):
    rng = np.random.default_rng(seed)
    before = list(rng.choice(list(BEFORE), rng.integers(1, 4)))
    if rng.random() < 0.15:
        before.insert(rng.integers(len(before)), rng.choice(list(OBSTACLES)))
    view, after = rng.choice(list(VIEWS)), list(AFTER)[seed % len(AFTER)]

    def spelling(a):
        logits = [a.x, a.y]
        for step in before:
            logits = [(BEFORE | OBSTACLES)[step](x, a) for x in logits]
        return AFTER[after](*map(VIEWS[view], (*logits, a.wild, a.targets)))

    return spelling, f"{', '.join(before)}; {view}; {after}"


@pytest.mark.backends("cpu", "cuda")
def test_chains_keep_their_values_and_gradients(backend, request):
    seeds = range(100 if request.config.getoption("--large-draw") else 5)
    fused = 0
    for seed in seeds:
        spelling, description = chain(seed)
        function, arrays = on_operands(spelling), operands(seed=seed)
        try:
            try:
                kernels = check(function, *arrays, uses_kernels=None)
            except AssertionError:  # A chain that adds to a fill of 1e4 loses digits in stock JAX.
                kernels = check(function, *arrays, uses_kernels=None, is_exact=False)
            fused += bool(kernels)
        except Exception as error:
            error.add_note(f"Seed {seed}: {description}")
            raise
    assert fused >= len(seeds) / 4
