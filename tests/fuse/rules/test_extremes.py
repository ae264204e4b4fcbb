"""Inputs on which a plausible rewrite changes the meaning, each with its right value."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.nn import log_softmax, logsumexp, one_hot, softmax
from jax.sharding import AxisType, NamedSharding

from fuse.compare import assert_alike, fuse_small, kernels_in, with_gradients
from fuse.drawn import assert_like_either, whatever_it_costs
from fuse.spellings import entropy, integer_loss, pick
from support import random_values
from support.compiler import in_float64

pytestmark = pytest.mark.backends("cpu", "cuda")

LOW = float(jnp.finfo(jnp.float32).min)
ROWS, CLASSES = 4, 512
X = random_values((ROWS, CLASSES), spread=1).astype(np.float32)
LABELS = np.array([3, 100, 200, 400], np.int32)
HOT = np.eye(CLASSES, dtype=np.float32)[LABELS]
LEGAL = (np.arange(CLASSES) % 4 != 3) & (np.arange(ROWS)[:, None] != 1)  # The first label is not.


def run(function, *args, transform=lambda function: function, uses_kernels=True):
    lowered = jax.jit(transform(fuse_small(function))).lower(*args)
    assert uses_kernels in (None, bool(kernels_in(lowered))), fuse_small(function).explain(*args)
    return lowered.compile()(*args)


def assert_like_stock(function, *args, uses_kernels=True):
    """In values and gradients, entry by entry."""
    stock = with_gradients(function)
    actual = run(function, *args, transform=with_gradients, uses_kernels=uses_kernels)
    sides = zip(actual, jax.jit(stock)(*args), in_float64(stock, *args), strict=True)
    for name, side in zip(("value", "derivative"), sides, strict=True):
        for leaves in zip(*map(jax.tree.leaves, side), strict=True):
            assert_like_either(*leaves, 1e-5, name)
    return actual[0]


def with_entry(row, column, entry):
    x = X.copy()
    x[row, column] = entry
    return x


@pytest.mark.parametrize(
    "masked",
    [lambda x: jnp.where(LEGAL, x, -1e30) / 2, lambda x: x + (jnp.asarray(LEGAL) - 1.0) * 1e30],
    ids=["selected", "added"],
)
@pytest.mark.parametrize(
    "read", [lambda z: z, jnp.exp, lambda z: pick(z, LABELS)], ids=["stored", "exp", "gathered"]
)
def test_an_empty_row_less_its_logsumexp(masked, read, backend):
    """The fill absorbs the logarithm of the width, which a log_softmax would keep."""

    def function(x):
        return read(masked(x) - logsumexp(masked(x), -1, keepdims=True))

    result = assert_like_stock(function, X, uses_kernels=None)
    np.testing.assert_array_equal(result[1], read(jnp.zeros_like(X))[1])


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "constant"])
def test_smoothing_over_classes_at_the_lowest_float(is_traced, backend):
    def loss(x, smoothing):
        targets = optax.smooth_labels(one_hot(LABELS, CLASSES), smoothing if is_traced else 0.1)
        return optax.softmax_cross_entropy(jnp.where(jnp.arange(CLASSES) < 510, x, LOW), targets)

    np.testing.assert_allclose(assert_like_stock(loss, X, np.float32(0.1)), -LOW / 2560, 1e-5)
    if is_traced:
        assert_alike(run(loss, X, np.float32(0)), integer_loss(X[:, :510], LABELS))


@pytest.mark.parametrize(
    "others",
    [
        lambda hot, log_p: (1 - hot) * log_p,
        lambda hot, log_p: log_p - hot * log_p,
        lambda hot, log_p: jnp.where(hot == 1, 0, log_p),
    ],
    ids=["a product", "a difference", "a select"],
)
def test_an_extreme_label_does_not_cancel_the_other_classes(others, backend):
    x = with_entry(np.arange(ROWS), LABELS, LOW)
    means = assert_like_stock(
        lambda x: others(one_hot(LABELS, CLASSES), log_softmax(x)).mean(-1), x
    )
    np.testing.assert_allclose(means, -6.7, atol=0.1)


def test_two_sums_that_share_an_extreme_class_stay_together(backend):
    def ratio(x, y):
        return (log_softmax(x) - log_softmax(y)).mean(-1)

    x = with_entry(slice(None), 7, LOW)
    assert (assert_like_stock(ratio, x, x[::-1].copy(), uses_kernels=None) != 0).all()


@pytest.mark.parametrize("entry", [0.0, np.inf, np.nan])
@pytest.mark.parametrize("where", [None, LEGAL], ids=["no mask", "an empty row"])
def test_a_logit_keeps_its_gradient_beside_a_row_with_no_softmax(where, entry, backend):
    def taken(q):
        return pick(q, LABELS).sum(), logsumexp(q, -1, where=where)

    x = with_entry(2, 5, entry)
    gradient, _ = run(taken, x, transform=lambda f: jax.grad(f, has_aux=True))
    np.testing.assert_allclose(gradient, HOT, atol=1e-6)


@pytest.mark.parametrize("column", [5, LABELS[2]], ids=["elsewhere", "at the label"])
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("fill", [None, -2.0, -np.inf])
def test_a_difference_is_infinite_beside_an_infinity(fill, with_entropy, column, backend):
    def differences(x):
        z = x if fill is None else jnp.where(LEGAL[0], x, fill)
        log_probs = pick(z, LABELS) - logsumexp(z, -1)
        late = pick(z - logsumexp(z, -1, keepdims=True), LABELS)
        return (log_probs, entropy(log_softmax(z))) if with_entropy else (log_probs, late)

    x = with_entry(2, column, np.inf)
    with whatever_it_costs():
        log_probs, _ = assert_like_stock(differences, x)
    np.testing.assert_equal(float(log_probs[2]), -np.inf if column == 5 else np.nan)


def test_an_ignored_label_gives_a_formula_no_gradient(backend):
    def focal(x):
        hot = one_hot(np.array([3, -1, CLASSES, 400]), CLASSES)
        return (hot * (1 - softmax(x)) ** 2 * log_softmax(x)).sum()

    gradient = run(focal, with_entry(slice(None), [0, -1], -np.inf), transform=jax.grad)
    np.testing.assert_array_equal(gradient[1:3], 0)
    assert np.isfinite(gradient).all()


def test_a_label_that_both_masks_leave_out(backend):
    def loss(q):
        z = jnp.where(LEGAL, q, -jnp.inf) / 0.7
        return logsumexp(z, -1, where=LEGAL) - pick(z, LABELS)

    assert assert_like_stock(loss, X)[0] == np.inf


def test_a_shift_does_not_cancel_an_added_mask(backend):
    def loss(x):
        z = x + jnp.where(LEGAL, 0, LOW)
        return pick(
            log_softmax((z - jax.lax.stop_gradient(z.max(-1, keepdims=True))) * 1.0), LABELS
        )

    np.testing.assert_allclose(run(loss, X, uses_kernels=None)[1], -np.log(CLASSES), 1e-6)


def test_a_fill_gives_a_softmax_to_a_row_of_minus_infinity(backend):
    def log_prob(x):
        return pick(log_softmax(jnp.where(LEGAL[0], x, -5.0)), LABELS)

    assert assert_like_stock(log_prob, with_entry(2, slice(None), -np.inf))[2] == -np.inf


def test_a_test_of_each_weight_drops_a_row_of_nan(backend):
    def sums(x, targets):
        p, log_p, log_q = softmax(x), log_softmax(x), log_softmax(X)
        terms = [(p > 0, p * log_p), (p > 0, p * (log_p - log_q)), (targets != 0, targets * log_p)]
        return [jnp.where(test, term, 0).sum(-1) for test, term in terms]

    for place in range(3):
        x, targets = with_entry(1, 5, np.nan), LEGAL * np.float32(0.01)
        assert run(lambda *args, place=place: sums(*args)[place], x, targets)[1] == 0


MASKS = [("float16", -65504), ("float16", -1e4), ("bfloat16", -1e4), ("bfloat16", -3.38e38)]


@pytest.mark.parametrize("form", ["a select", "an array", "an array of the logits' shape"])
@pytest.mark.parametrize(("dtype", "fill"), MASKS)
def test_a_sixteen_bit_mask_absorbs_the_logits(dtype, fill, form, backend):
    is_whole = "shape" in form
    x = np.tile(np.arange(4), (1 if is_whole else 16, 2, 1)).astype(dtype)
    is_kept = np.array([[[0] * 4, [1, 1, 0, 0]]], bool)

    def weights(x, is_kept, bias):
        selected = jnp.where(is_kept, 0, fill).astype(dtype)
        return softmax(x + (selected if form == "a select" else bias))

    args = x, is_kept, np.where(is_kept, 0, fill).astype(dtype)
    actual, gradient = run(weights, *args, transform=with_gradients, uses_kernels=not is_whole)
    assert_alike(actual[0], [[0.25] * 4, [1 / (1 + np.e), 1 / (1 + 1 / np.e), 0, 0]], 2**-7)
    assert_alike(gradient, with_gradients(weights)(*args)[1], 2**-6)


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "a loss"])
def test_a_sixteen_bit_mask_absorbs_the_logits_of_a_logarithm(is_stored, backend):
    def log_probs(x, bias):
        entries = log_softmax(x + bias)
        return entries if is_stored else pick(entries, np.zeros(x.shape[:2], np.int32))[..., None]

    x = np.tile(np.arange(4), (16, 2, 1)).astype(np.float16)
    bias = np.array([[-65504] * 4, [0, -65504, -65504, -65504]], np.float16)
    with whatever_it_costs():
        actual = run(log_probs, x, bias, uses_kernels=not is_stored)
    assert_alike(actual[0, :, 0], [-np.log(4), 0], 2**-9)


def test_a_fill_keeps_its_rank_beside_a_sixteen_bit_mask(backend):
    def weights(x, bias):
        return softmax(jnp.where(np.arange(4) < 2, x + bias, -1e4))

    x, bias = np.tile(np.arange(4), (16, 1)).astype("bfloat16"), np.full(4, -1e4, "bfloat16")
    assert_alike(run(weights, x, bias)[0], [0.25] * 4)


@pytest.mark.parametrize("reader", [jnp.exp, lambda log_p: pick(log_p, LABELS)])
def test_a_narrowed_logsumexp_stays_narrowed(reader, backend):
    def rounded(x):
        return reader(x - logsumexp(x, -1, keepdims=True).astype(jnp.float8_e4m3fn).astype(x.dtype))

    expected = rounded(X)
    assert_alike(run(rounded, X, uses_kernels=None), expected)
    assert not np.allclose(expected, reader(log_softmax(X)), 1e-3)


@pytest.mark.parametrize(
    "loss",
    [lambda x, labels: log_softmax(x)[jnp.arange(ROWS), labels], integer_loss],
    ids=["an index", "optax"],
)
def test_checkify_sees_a_label_out_of_range(loss, backend):
    def checked(function):
        return checkify.checkify(with_gradients(function), checkify.index_checks)

    assert run(loss, X, LABELS, transform=checked)[0].get() is None
    wild = np.array([3, 600, 5, 7], np.int32)
    message = run(loss, X, wild, transform=checked)[0].get()
    assert message == checkify.checkify(loss, checkify.index_checks)(X, wild)[0].get()
    assert "index 600" in message


@pytest.mark.parametrize(
    "read", [log_softmax, lambda z: integer_loss(z, LABELS)], ids=["log_softmax", "loss"]
)
def test_a_bias_after_a_mask_has_a_gradient_where_it_is_masked(read, backend):
    def function(floats):
        return read(jnp.where(LEGAL[0], floats["x"], -jnp.inf) + floats["bias"])

    assert_like_stock(function, {"x": X, "bias": X[0]}, uses_kernels=None)


def test_a_nan_stays_out_of_the_gradients_that_do_not_read_it(backend):
    def own_and_joint(floats):
        p, q = softmax(floats["x"]), softmax(floats["y"])
        return jnp.log1p(p).sum(), jnp.sqrt(p * q).sum()

    def gradient(function):
        return jax.grad(function, has_aux=True)

    with whatever_it_costs():
        found, _ = run(own_and_joint, {"x": X, "y": with_entry(1, 5, np.nan)}, transform=gradient)
    np.testing.assert_array_equal(found["y"], 0)


def test_a_sum_of_zeros_keeps_its_second_derivative(backend):
    def ratio(x, targets):
        return (targets * (log_softmax(x) - log_softmax(X[::-1] * x))).sum()

    def along_targets(function):
        return lambda x, t: jax.jvp(lambda t: jax.grad(function)(x, t), (t,), (x * x,))[1]

    with whatever_it_costs():
        found = run(ratio, X, np.zeros_like(X), transform=along_targets)
    assert_alike(found, in_float64(along_targets(ratio), X, np.zeros_like(X)))


def test_a_logit_beside_an_entropy_takes_no_pass_of_its_own(backend):
    def function(x):
        return pick(x, LABELS), logsumexp(x, -1) - (softmax(x) * x).sum(-1)

    assert kernels_in(jax.jit(fuse_small(function)).lower(X)) == ["entropy"]


def sanitised(x):
    return jnp.where(jnp.isnan(x), -1e9, jnp.clip(x, -1e9, 1e9))


GUARDS = {
    "a clip and a swap of NaN": lambda x: sanitised(x[1:] / 0.9),
    "nan_to_num": lambda x: jnp.nan_to_num(x[1:], nan=-60.0, posinf=60.0, neginf=-60.0),
    "a clamp": lambda x: jax.lax.clamp(-60.0, x * 2, 60.0)[1:] / 4,
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_acts_when_the_data_need_it(guard, backend):
    def losses(x):
        z = GUARDS[guard](x)
        return pick(z, LABELS[1:]) - logsumexp(z, -1), entropy(log_softmax(z))

    stock = jax.jit(with_gradients(losses))
    fused = jax.jit(with_gradients(fuse_small(losses)))
    assert set(kernels_in(fused.lower(X))) == {"entropy", "loss_grad"}
    for entry in (0.0, np.nan, np.inf, -np.inf, 30.0, 2e9):
        for column in (5, LABELS[2]):
            x = with_entry(2, column, entry)
            for actual, expected in zip(*map(jax.tree.leaves, (fused(x), stock(x))), strict=True):
                name = "derivative" if actual.ndim == 2 else "value"
                assert_like_either(actual, expected, expected, 1e-5, name)


ON_A_MESH = {
    "a padded vocabulary": lambda x, y: integer_loss(x[:, :-6], y),
    "masked classes": lambda x, y: integer_loss(jnp.where(LEGAL[0], x, -1e9), y),
    "weighted classes": lambda x, y: (one_hot(y, CLASSES) * X[0] * log_softmax(x)).sum(-1),
    "a guard": lambda x, y: integer_loss(sanitised(x), y),
    "safe targets": lambda x, y: optax.safe_softmax_cross_entropy(x, jax.lax.cummax(x, 1)),
}


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ON_A_MESH)
def test_generated_steps_are_sharded_on_an_explicit_mesh(name, backend):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), whatever_it_costs():
        args = jax.device_put((X, LABELS), NamedSharding(mesh, jax.P("d")))
        lowered = jax.jit(with_gradients(fuse_small(ON_A_MESH[name]))).lower(*args)
        actual = lowered.compile()(*args)
    assert kernels_in(lowered) and "all-gather" not in lowered.compile().as_text()
    stock = jax.jit(with_gradients(ON_A_MESH[name]))(X, LABELS)
    for got, expected in zip(actual, stock, strict=True):
        assert got.sharding.spec[0] == "d"
        assert_alike(got, expected)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ["a guard", "safe targets"])
def test_a_test_of_the_data_stays_a_branch_under_vmap(name, backend):
    """A select in its place would run both sides, and JAX cannot shard one on an Explicit mesh."""

    def mapped(function):
        return with_gradients(jax.vmap(function, (1, None), 1))

    x = np.stack([X, with_entry(2, 5, 2e9)], 1)
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), whatever_it_costs():
        args = jax.device_put((x, LABELS), NamedSharding(mesh, jax.P("d")))
        lowered = jax.jit(mapped(fuse_small(ON_A_MESH[name]))).lower(*args)
        actual = lowered.compile()(*args)
    assert kernels_in(lowered) and "stablehlo.case" in lowered.as_text()
    for got, expected in zip(actual, mapped(ON_A_MESH[name])(x, LABELS), strict=True):
        assert_alike(got, expected)
