"""A product and its loss become one chunked call, and mean what they meant."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.nn import log_softmax, logsumexp, one_hot
from jax.sharding import AxisType, NamedSharding

from fuse import drawn
from fuse.compare import assert_alike, check, fuse_small, on_operands, wide, with_gradients
from jax_softmax import fuse
from jax_softmax._fuse.model import cost
from jax_softmax._fuse.model.speeds import SPEEDS
from support import random_values
from support.compiler import in_float64

optax = pytest.importorskip("optax")
ce = optax.softmax_cross_entropy_with_integer_labels

BATCH, LENGTH, FEATURES, CLASSES = 4, 24, 3, 200


@pytest.fixture
def small_gigabyte(monkeypatch):
    """So that a test's logits are worth freeing, and its products as dear as a model's."""
    monkeypatch.setattr(cost, "GIGABYTE", 1000)
    monkeypatch.setitem(SPEEDS, "cpu", dataclasses.replace(SPEEDS["cpu"], flops_a_byte=0.05))
    with jax.default_matmul_precision("highest"):
        yield


def operands(dtype="float32"):
    rng = np.random.default_rng(0)
    floats = {
        "hidden": random_values((BATCH, LENGTH, FEATURES), spread=1),
        "kernel": random_values((FEATURES, CLASSES), seed=1, spread=1),
        "table": random_values((CLASSES, FEATURES), seed=2, spread=1),
        "bias": random_values((CLASSES,), seed=3, spread=1),
        "weights": random_values((BATCH, LENGTH), seed=4, spread=1),
        "scalar": np.array(0.7),
    }
    labels = rng.integers(CLASSES - 10, size=(BATCH, LENGTH), dtype=np.int32)
    labels[0] = (floats["hidden"][0] @ floats["kernel"]).argmax(-1)  # For an accuracy above 0.
    mask = rng.random(labels.shape) < 0.8
    fixed = {"labels": labels, "mask": mask, "padded": np.where(mask, labels, -100)}
    fixed["wild"] = np.where(mask, labels, CLASSES + 5)
    return {name: np.asarray(array).astype(dtype) for name, array in floats.items()}, fixed


def logits(a):
    return a.hidden @ a.kernel


def picked(log_p, labels):
    return jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]


def with_accuracy(a, z, labels):
    guesses = z.argmax(-1)
    return ce(z, labels).mean(), (guesses == labels).mean(dtype=jnp.float32), guesses


def masked_mean(a):
    return (ce(wide(logits(a)), a.labels) * a.mask).sum() / a.mask.sum()


def with_z_loss(a):
    z = logits(a)
    return (ce(z, a.labels) * a.mask).sum() / 9 + 0.1 * (logsumexp(z, -1) ** 2).mean()


def z_loss_by_hand(a):
    log_z = logsumexp(z := logits(a), -1)
    return (log_z + 0.1 * jnp.square(log_z) - picked(z, a.labels)).mean()


def shifted_by_hand(a):
    z = logits(a)
    z -= jax.lax.stop_gradient(z.max(-1, keepdims=True))
    return jnp.where(a.mask, jnp.log(jnp.exp(z).sum(-1)) - picked(z, a.wild), 0).mean()


def token_by_token(a):
    def loss(hidden, label):
        return -log_softmax(a.table @ hidden)[label]

    return jax.vmap(jax.vmap(loss))(a.hidden, a.labels).mean()


def with_entropy(a, keep=lambda entropy: entropy):
    log_p = log_softmax(logits(a) / 0.7)
    entropy = -(jnp.exp(log_p) * log_p).sum(-1)
    return -(picked(log_p, a.labels) * a.weights).mean() - 0.1 * keep(entropy).mean()


def with_each_loss(a):
    losses = ce(logits(a), a.labels)
    return losses.mean(), losses, jnp.exp(losses.mean())


def shifted_with_a_full_argmax(a):
    z = logits(a)
    return ce(z[:, :-1], a.labels[:, 1:]).mean(), z.argmax(-1)


def self_weighted(a):
    losses = ce(logits(a), a.labels)
    return (jax.lax.stop_gradient(losses) * losses).mean()


TOTALS = {
    "a masked mean": masked_mean,
    "tied and shifted, with a one-hot": lambda a: optax.softmax_cross_entropy(
        (a.hidden @ a.table.T)[:, :-1], one_hot(a.labels[:, 1:], CLASSES)
    ).mean(),
    "a softcap and an accuracy": lambda a: with_accuracy(a, 3 * jnp.tanh(logits(a) / 3), a.labels),
    "a z-loss": with_z_loss,
    "each loss beside the mean": with_each_loss,
    "a bias and ignored labels": lambda a: jnp.where(
        a.padded == -100, 0, ce(logits(a) + a.bias, a.padded)
    ).sum(),
    "a one-hot of nothing, less a logsumexp": lambda a: (
        logsumexp(z := logits(a), -1) - (one_hot(a.wild, CLASSES) * z).sum(-1)
    ).mean(),
    "a learned temperature": lambda a: ce(logits(a) / a.scalar, a.labels).mean(),
    "a z-loss by hand": z_loss_by_hand,
    "shifted by hand": shifted_by_hand,
    "token by token": token_by_token,
    "learned weights": lambda a: jnp.vdot(ce(logits(a), a.labels), a.weights) / a.scalar,
    "an entropy bonus": with_entropy,
    "an entropy with no gradient": lambda a: with_entropy(a, jax.lax.stop_gradient),
    "one sum over all": lambda a: -(one_hot(a.wild, CLASSES) * log_softmax(logits(a))).sum(),
    "a mean of each sequence's mean": lambda a: (
        -picked(log_softmax(logits(a)), a.labels).mean(1, where=a.mask).mean()
    ),
    "smoothing": lambda a: optax.softmax_cross_entropy(
        logits(a), optax.smooth_labels(one_hot(a.labels, CLASSES), 0.1)
    ).mean(),
    "a padded vocabulary": lambda a: ce(logits(a)[..., :-4], a.labels % 190).mean(),
    "masked classes": lambda a: ce(
        jnp.where(jnp.arange(CLASSES) < 195, logits(a), -1e9), a.labels % 190
    ).mean(),
    "a temperature for each token": lambda a: ce(
        logits(a) / (1 + a.weights**2)[..., None], a.labels
    ).mean(),
    "flattened": lambda a: with_accuracy(a, logits(a).reshape(-1, CLASSES), a.labels.ravel()),
    "indexed": lambda a: (
        -log_softmax(logits(a).reshape(-1, CLASSES))[
            jnp.arange(BATCH * LENGTH), a.wild.ravel()
        ].mean()
    ),
    "a label out of range": lambda a: ce(logits(a), a.wild).mean(),
    "time first": lambda a: ce(jnp.einsum("btf,cf->tbc", a.hidden, a.table), a.labels.T).mean(),
    "classes first": lambda a: ce(
        jnp.einsum("cf,btf->cbt", a.table, a.hidden), a.labels, axis=0
    ).mean(),
    "an argmax of the unshifted logits": shifted_with_a_full_argmax,
    "two heads": lambda a: masked_mean(a) + ce(a.hidden @ a.table.T, a.labels).mean(),
    "under remat": lambda a: jax.checkpoint(lambda: masked_mean(a))(),
    "in a scan": lambda a: jax.lax.scan(
        lambda total, x: (total + ce(x[0] @ a.kernel, x[1]).sum(), None),
        jnp.zeros((), a.kernel.dtype),
        (a.hidden, a.labels),
    )[0],
}
# With a gradient these would take a fourth product.
NO_TOTALS = {
    "a ratio": lambda a: jnp.exp(picked(log_softmax(logits(a)), a.labels) - a.weights).mean(),
    "each loss": lambda a: ce(logits(a), a.labels),
    "a sigmoid of each sequence's sum": lambda a: jax.nn.sigmoid(
        ce(logits(a), a.labels).sum(1) / 100
    ).sum(),
    "weights from the loss": self_weighted,
}
NEAR_MISSES = {
    "the logits are returned": lambda a: (ce(z := logits(a), a.labels).mean(), z),
    "a penalty on the logits": lambda a: ce(z := logits(a), a.labels).mean() + (z**2).mean(),
    "a top-5 accuracy": lambda a: (ce(z := logits(a), a.labels).mean(), jax.lax.top_k(z, 5)[1]),
    "an argmax over the tokens": lambda a: (ce(z := logits(a), a.labels).mean(), z.argmax(1)),
    "labels from the logits": lambda a: ce(z := logits(a), z.argmax(-1)).mean(),
    "a kernel for each sequence": lambda a: ce(
        jnp.einsum("btf,bfc->btc", a.hidden, jnp.stack([a.kernel] * BATCH)), a.labels
    ).mean(),
    "a bias for each token and class": lambda a: ce(
        logits(a) + a.weights[..., None] * a.bias, a.labels
    ).mean(),
    "a sum of two products": lambda a: ce(logits(a) + a.hidden @ a.table.T, a.labels).mean(),
}


def findings(spelling, dtype="float32"):
    return fuse_small(on_operands(spelling)).explain(*operands(dtype))


def sampled(table, first):
    marks = ([pytest.mark.exhaustive] * (place >= first) for place in range(len(table)))
    return [pytest.param(name, marks=mark) for name, mark in zip(table, marks, strict=True)]


@pytest.mark.usefixtures("small_gigabyte")
class TestMeaning:
    @pytest.mark.parametrize("name", TOTALS)
    def test_a_weighted_sum_becomes_the_linear_loss(self, name):
        report = findings(TOTALS[name])
        assert {(f.kernel, f.when) for f in report} == {("linear_cross_entropy", "always")}, report

    @pytest.mark.backends("cpu", "cuda")
    @pytest.mark.parametrize("name", sampled(TOTALS, 7))
    def test_values_and_gradients(self, name, backend):
        assert findings(TOTALS[name])[0].kernel == "linear_cross_entropy"
        check(on_operands(TOTALS[name]), *operands())

    @pytest.mark.backends("cpu", "cuda")
    def test_bfloat16(self, backend):
        check(on_operands(masked_mean), *operands(jnp.bfloat16))

    @pytest.mark.parametrize("name", NO_TOTALS)
    def test_another_loss_is_chunked_with_no_gradient_and_names_the_cure(self, name):
        forward, training = findings(NO_TOTALS[name])
        assert (forward.kernel, forward.when) == ("linear_log_prob", "forward")
        assert training.kernel == "cross_entropy"
        assert "jax_softmax.linear_log_prob" in training.notes[0]

    @pytest.mark.parametrize("name", sampled(NO_TOTALS, 1))
    def test_another_loss_keeps_its_values(self, name):
        for transform in with_gradients, lambda function: function:
            check(on_operands(NO_TOTALS[name]), *operands(), transform=transform)

    def test_float16_keeps_its_loss_scale(self):
        report = findings(masked_mean, "float16")
        assert "linear_cross_entropy" not in {finding.kernel for finding in report}
        assert "loss scale" in str(report)

    @pytest.mark.parametrize("name", NEAR_MISSES)
    def test_a_near_miss_keeps_its_logits(self, name):
        report = findings(NEAR_MISSES[name])
        assert not any(str(finding.kernel).startswith("linear") for finding in report), report

    @pytest.mark.parametrize("spelling", [masked_mean, with_z_loss, with_each_loss])
    def test_a_gradient_takes_three_products(self, spelling, on_the_cpu):
        def first(*arrays):
            loss, *others = jax.tree.leaves(fuse_small(on_operands(spelling))(*arrays))
            return loss, others

        step = jax.jit(jax.value_and_grad(first, has_aux=True))
        assert step.lower(*operands()).compile().as_text().count(" dot(") == 3

    @pytest.mark.parametrize(
        "transform",
        [
            lambda f: lambda x, fixed: jax.jvp(lambda x: jax.grad(f)(x, fixed), (x,), (x,)),
            pytest.param(
                lambda f: lambda x, fixed: jax.jvp(lambda x: f(x, fixed), (x,), (x,)),
                marks=pytest.mark.exhaustive,
            ),
            pytest.param(
                lambda f: (
                    lambda x, fixed: jax.vmap(jax.value_and_grad(f), (0, None))(
                        jax.tree.map(lambda array: jnp.stack([array, 2 * array]), x), fixed
                    )
                ),
                marks=pytest.mark.exhaustive,
            ),
        ],
        ids=["a Hessian product", "forward mode", "vmap"],
    )
    def test_transformations(self, transform):
        check(on_operands(TOTALS["learned weights"]), *operands(), transform=transform)

    def test_checkify_still_sees_a_bad_label(self):
        fused = fuse_small(on_operands(TOTALS["indexed"]))
        error, _ = jax.jit(checkify.checkify(fused, checkify.index_checks))(*operands())
        assert "out-of-bounds" in error.get()

    @pytest.mark.usefixtures("on_the_cpu")
    @pytest.mark.parametrize(
        ("kind", "kernel_spec"),
        [
            (AxisType.Auto, jax.P("x")),
            (AxisType.Explicit, jax.P(None, "y")),
            pytest.param(AxisType.Auto, jax.P(None, "y"), marks=pytest.mark.exhaustive),
            pytest.param(AxisType.Explicit, jax.P(), marks=pytest.mark.exhaustive),
        ],
        ids=str,
    )
    def test_on_a_mesh(self, kind, kernel_spec):
        def loss(floats, labels, mask):
            z = (floats["hidden"] @ floats["kernel"])[:, :-1]
            losses = optax.softmax_cross_entropy(z, one_hot(labels[:, 1:], CLASSES))
            return (losses * mask[:, 1:]).sum() / mask.sum(), z.argmax(-1)

        _, fixed = operands()
        floats = {
            "hidden": random_values((BATCH, LENGTH, 2)),
            "kernel": random_values((2, CLASSES), seed=1, spread=0.3),
        }
        arrays = floats, fixed["labels"], fixed["mask"]
        mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
        specs = {"hidden": jax.P("x"), "kernel": kernel_spec}, jax.P("x"), jax.P("x")
        placed = jax.device_put(arrays, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
        with jax.set_mesh(mesh):
            assert fuse_small(loss).explain(*placed)[0].kernel == "linear_cross_entropy"
            actual = jax.jit(with_gradients(fuse_small(loss)))(*placed)
        jax.tree.map(assert_alike, actual, in_float64(with_gradients(loss), *arrays))

    @pytest.mark.exhaustive
    @pytest.mark.usefixtures("on_the_cpu")
    @pytest.mark.parametrize("name", drawn.TRANSFORMATIONS)
    def test_transformations_on_an_explicit_mesh(self, name):
        def loss(floats, fixed):
            z = floats["hidden"] @ floats["kernel"]
            losses = optax.softmax_cross_entropy(z, one_hot(fixed["labels"], CLASSES))
            return (losses * floats["weights"]).sum()[None], (losses, z.argmax(-1))

        arrays, transform = operands(), drawn.TRANSFORMATIONS[name]
        specs = jax.tree.map(lambda a: jax.P("x") if a.shape[:1] == (BATCH,) else jax.P(), arrays)
        with jax.set_mesh(
            jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
        ):
            placed = jax.device_put(arrays, specs)
            assert fuse_small(loss).explain(*placed)[0].kernel == "linear_cross_entropy"
            actual = jax.jit(transform(fuse_small(loss)))(*placed)
        jax.tree.map(assert_alike, actual, in_float64(transform(loss), *arrays))

    @pytest.mark.usefixtures("on_the_cpu")
    def test_inside_shard_map(self):
        def local(floats, labels):
            return jax.lax.pmean(ce(floats["hidden"] @ floats["kernel"], labels).mean(), "x")

        floats, fixed = operands()
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        specs = dict.fromkeys(floats, jax.P()) | {"hidden": jax.P("x")}, jax.P("x")
        loss = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P())
        assert fuse_small(loss).explain(floats, fixed["labels"])[0].kernel == "linear_cross_entropy"
        check(loss, floats, fixed["labels"])


def language_loss(hidden, table, tokens, mask):
    z, labels = (hidden @ table.T).astype(jnp.float32)[:, :-1], tokens[:, 1:]
    loss = (ce(z, labels) * mask[:, 1:]).sum() / mask.sum()
    return loss, (z.argmax(-1) == labels).mean()


def real_operands(batch, length=4096, features=2048, classes=151936):
    types = [((batch, length, features), "bfloat16"), ((classes, features), "bfloat16")]
    types += [((batch, length), "int32"), ((batch, length), "bool")]
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in types]


def test_logits_that_are_not_worth_a_gigabyte_stay():
    (finding,) = fuse(language_loss, platform="gpu").explain(*real_operands(1, classes=50304))
    assert (finding.kernel, finding.notes) == ("cross_entropy", ())


def test_explain_says_why_a_head_is_chunked_only_with_no_gradient():
    operands = real_operands(3, features=4096, classes=128256)
    forward, training = fuse(language_loss, platform="gpu").explain(*operands)
    assert (forward.kernel, training.kernel) == ("linear_cross_entropy", "cross_entropy")
    assert training.notes == ("no chunked head: cross_entropy gains more",)


@pytest.mark.parametrize("batch", [8, 80])
def test_an_h100_holds_one_chunk_however_many_tokens(batch):
    pytest.importorskip("jax_cuda13_plugin", reason="compiling for an H100 needs JAX's CUDA plugin")
    from support.h100 import compile_for_h100

    step = jax.value_and_grad(fuse(language_loss, platform="gpu"), (0, 1), has_aux=True)
    arrays = real_operands(batch)
    program = compile_for_h100(step, *arrays)
    more_states = 2 * (batch - 8) * 4096 * 2048
    assert program.memory_analysis().temp_size_in_bytes < 3e9 + more_states
    assert max(map(int, re.findall(r"\[(\d+),151936\]", program.as_text()))) < 4096
