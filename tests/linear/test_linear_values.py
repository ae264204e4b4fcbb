"""linear_cross_entropy's values, gradients, refusals and transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from two_steps import (
    CLASSES,
    IGNORED,
    assert_matches,
    inputs,
    pair_for,
    spare,
    two_steps,
    with_gradients,
)

from jax_softmax import cross_entropy, explain, linear_cross_entropy
from jax_softmax._ops.linear import chunks
from support import assert_close, assert_gradient_close, random_values, run_on
from support.compiler import in_float64

pytestmark = pytest.mark.backends("cpu", "cuda")

EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "scale": 0.7, "softcap": 5.0}


def check(backend, floats, labels, **options):
    options = {"ignore_index": IGNORED, "chunk_size": 4, "backend": backend} | options
    actual = run_on(backend, with_gradients(linear_cross_entropy, **options), floats, labels)
    assert_matches(actual, in_float64(with_gradients(two_steps, **options), floats, labels))


@pytest.mark.parametrize(
    ("reduction", "options"),
    [("mean", {}), ("sum", EVERY_OPTION), ("none", EVERY_OPTION)],
    ids=["mean", "sum", "none"],
)
def test_each_reduction(backend, reduction, options):
    check(backend, *inputs(), reduction=reduction, **options)


@pytest.mark.parametrize("shift", [0, 1e-7, -0.25], ids=["sum 0", "sum near 0", "sum under 0"])
def test_a_mean_under_signed_weights_divides_by_their_sizes(backend, shift):
    floats, labels = inputs((4,))
    floats["weights"] = np.float32([1, -1, 0.5, -0.5]) + np.float32(shift)
    check(backend, floats, np.abs(labels) % CLASSES)


@pytest.mark.backends("xla")
def test_with_no_kernel(backend):
    check(backend, *inputs(), **EVERY_OPTION)


@pytest.mark.parametrize(
    ("tokens", "chunk_size"), [((), None), spare((67,), 1), spare((300,), 256)], ids=str
)
def test_any_chunks(backend, tokens, chunk_size):
    floats, labels = inputs(tokens)
    del floats["weights"], floats["bias"]
    check(backend, floats, labels, chunk_size=chunk_size)


@pytest.mark.parametrize(("reduction", "shape"), [("mean", (CLASSES,)), spare("none", (2, 7, 1))])
def test_a_learned_scale_and_coefficients_have_gradients(backend, reduction, shape):
    floats, labels = inputs()
    learned = {"label_smoothing": np.float32(0.2), "z_loss": np.float32(0.1)}
    floats |= learned | {"scale": random_values(shape, spread=1)}
    check(backend, floats, labels, reduction=reduction)


def test_a_tied_embedding_and_labels_from_the_host(backend):
    floats, labels = inputs()
    wide = np.where(labels == IGNORED, 2**32 - 1, labels.astype(np.int64))

    def tied(embedding):
        options = {"ignore_index": 2**32 - 1, "chunk_size": 5, "backend": backend}
        return linear_cross_entropy(floats["hidden"], embedding.T, wide, **options)

    def exact(embedding, hidden):
        return two_steps(hidden, embedding.T, labels, ignore_index=IGNORED)

    expected = in_float64(jax.value_and_grad(exact), floats["kernel"].T, floats["hidden"])
    assert_matches(run_on(backend, jax.value_and_grad(tied), floats["kernel"].T), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_bfloat16_gradients_add_up_in_float32(backend, reduction):
    """In bfloat16, a sum of 600 equal terms would stop at 256 of them."""
    hidden, labels = np.ones((600, 1), jnp.bfloat16), np.zeros(600, np.int32)
    floats = {"kernel": np.zeros((1, 2), jnp.bfloat16), "bias": np.zeros(2, jnp.bfloat16)}

    def loss(floats):
        options = {"reduction": reduction, "chunk_size": 1, "backend": backend}
        return linear_cross_entropy(hidden, labels=labels, **floats, **options).mean()

    for gradient in run_on(backend, jax.grad(loss), floats).values():
        assert gradient.dtype == jnp.bfloat16
        assert_gradient_close(gradient.ravel(), [-0.5, 0.5])


@pytest.mark.parametrize(
    ("dtypes", "loss_scale"),
    [(("bfloat16", "bfloat16"), 1), (("bfloat16", "float32"), 1), (("float16", "float16"), 2**24)],
    ids=["bfloat16", "mixed", "float16 with a loss scale"],
)
def test_narrow_types_match_cross_entropy_of_the_product(backend, dtypes, loss_scale):
    floats, labels = inputs()
    # Small whole numbers, so that no product is rounded.
    arrays = [
        floats[n].round().astype(t) for n, t in zip(("hidden", "kernel"), dtypes, strict=True)
    ]
    weights, options = floats["weights"] / loss_scale, {"ignore_index": IGNORED, "backend": backend}

    def ours(*arrays):
        keywords = {"weights": weights, "reduction": "sum", "chunk_size": 4, **options}
        return loss_scale * linear_cross_entropy(*arrays, labels, **keywords)

    def whole(hidden, kernel):
        return loss_scale * (weights * cross_entropy(hidden @ kernel, labels, **options)).sum()

    actual, expected = (
        run_on(backend, jax.value_and_grad(f, (0, 1)), *arrays) for f in (ours, whole)
    )
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_matches(actual, expected)


@pytest.mark.parametrize("narrow", ["hidden", "kernel", "bias"])
def test_a_loss_scale_reaches_any_one_operand_in_float16(backend, narrow):
    """The weights are those of a mean over 2**24 tokens."""
    floats, labels = inputs()
    floats[narrow], floats["weights"] = np.float16(floats[narrow]), floats["weights"] / 2**24

    def scaled(function):
        options = {"ignore_index": IGNORED, "reduction": "sum", "backend": backend}
        return jax.value_and_grad(lambda x: 2.0**24 * function(labels=labels, **x, **options))

    actual = run_on(backend, scaled(linear_cross_entropy), floats)
    assert_matches(actual, in_float64(scaled(two_steps), floats))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_cotangent_of_zero_gives_zeros_whatever_the_loss(backend, reduction):
    floats, labels = inputs()
    floats["scale"], floats["hidden"][1, 0], labels[0, 0] = np.float32(2), np.nan, CLASSES

    def masked(floats):
        loss = linear_cross_entropy(labels=labels, **floats, reduction=reduction, backend=backend)
        return jnp.where(jnp.isnan(loss).any(), 0, loss.sum())

    assert not any(np.any(x) for x in run_on(backend, jax.grad(masked), floats).values())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_token_that_does_not_count_may_hold_anything(backend, reduction):
    floats, labels = inputs((14,))
    is_masked, weights = np.arange(14) == 3, floats.pop("weights") * (np.arange(14) != 2)

    def loss(function, floats, labels):
        options = {"ignore_index": IGNORED, "chunk_size": 4, "backend": backend}
        if reduction == "mean":
            return function(labels=labels, weights=weights * ~is_masked, **floats, **options)
        losses = function(labels=labels, weights=weights, reduction="none", **floats, **options)
        return jnp.where(is_masked, 0, losses).sum()

    expected = in_float64(jax.value_and_grad(functools.partial(loss, two_steps)), floats, labels)
    floats["hidden"][1:4], labels[2:4] = np.nan, CLASSES
    ours = jax.jit(jax.value_and_grad(functools.partial(loss, linear_cross_entropy)))
    assert_matches(ours(floats, labels), expected)

    labels[0] = CLASSES
    value, gradients = ours(floats, labels)
    assert np.isnan(value)
    assert np.isnan(gradients["kernel"]).any()
    assert_gradient_close(gradients["hidden"][1:], expected[1]["hidden"][1:])


@pytest.mark.parametrize("tokens", [(9,), (0, 3)], ids=["all ignored", "none"])
def test_with_no_token_counted_everything_is_zero(backend, tokens):
    floats, labels = inputs(tokens)
    run = with_gradients(linear_cross_entropy, ignore_index=IGNORED, chunk_size=4, backend=backend)
    results = jax.jit(run)(floats, np.full_like(labels, IGNORED))
    assert not any(np.any(result) for result in jax.tree.leaves(results))


def _direction(floats):
    return jax.tree.map(lambda x: random_values(x.shape, seed=5, spread=1).astype(x.dtype), floats)


def _of_total(f):
    return jax.grad(lambda x: (f(x) ** 2).sum())


TRANSFORMS = {
    "forward mode": lambda f, x: jax.jvp(f, (x,), (_direction(x),))[1],
    "forward over reverse": lambda f, x: jax.jvp(_of_total(f), (x,), (_direction(x),))[1],
    "reverse over reverse": lambda f, x: jax.vjp(_of_total(f), x)[1](_direction(x)),
    "vmap of grad": lambda f, x: jax.vmap(lambda h: _of_total(f)(x | {"hidden": h}))(
        jnp.stack([x["hidden"], -x["hidden"]])
    ),
    "grad of vmap under remat": lambda f, x: _of_total(
        jax.checkpoint(jax.vmap(lambda k: f(x | {"kernel": k})))
    )(jnp.stack([x["kernel"], -x["kernel"]])),
}


@pytest.mark.parametrize(
    ("name", "reduction"),
    [
        ("forward mode", "none"),
        ("forward over reverse", "mean"),
        ("vmap of grad", "none"),
        ("grad of vmap under remat", "mean"),
        spare("forward mode", "mean"),
        spare("forward over reverse", "none"),
        spare("vmap of grad", "mean"),
        spare("grad of vmap under remat", "none"),
        spare("reverse over reverse", "mean"),
        spare("reverse over reverse", "none"),
        ("forward over reverse", "policy"),
        ("grad of vmap under remat", "policy"),
        *(
            spare(name, "policy")
            for name in ("forward mode", "vmap of grad", "reverse over reverse")
        ),
    ],
)
def test_transformations(backend, name, reduction):
    floats, labels = inputs((5,))
    options = {"reduction": reduction, "ignore_index": IGNORED, "chunk_size": 3, "backend": backend}

    def transformed(function):
        return functools.partial(
            TRANSFORMS[name], lambda x: function(labels=labels, **x, **options)
        )

    ours, exact = map(transformed, pair_for(reduction))
    jax.tree.map(assert_gradient_close, run_on(backend, ours, floats), in_float64(exact, floats))


@pytest.mark.parametrize(
    ("name", "reduction"),
    [
        ("forward over reverse", "mean"),
        ("reverse over reverse", "none"),
        spare("forward over reverse", "none"),
        spare("reverse over reverse", "mean"),
    ],
)
def test_a_token_that_does_not_count_spoils_no_hessian_product(backend, name, reduction):
    floats, labels = inputs((7,))
    options = {"reduction": reduction, "ignore_index": IGNORED, "chunk_size": 4, "backend": backend}
    counts = ~np.isin(np.arange(7), [2, 3])

    def product(function, floats, labels):
        def loss(x):
            if reduction == "mean":  # By a weight of 0, and otherwise by a mask afterwards.
                return function(labels=labels, **x | {"weights": x["weights"] * counts}, **options)
            return jnp.where(counts, function(labels=labels, **x | {"weights": 1.0}, **options), 0)

        return TRANSFORMS[name](loss, floats)

    expected = in_float64(functools.partial(product, two_steps), floats, labels)
    floats["hidden"][1:3], labels[3] = np.nan, CLASSES
    actual = run_on(backend, functools.partial(product, linear_cross_entropy), floats, labels)
    jax.tree.map(assert_gradient_close, actual, expected)


@pytest.mark.parametrize("reduction", ["mean", spare("policy")])
def test_export_with_any_number_of_tokens(backend, reduction):
    def with_total(function):
        options = {"ignore_index": IGNORED, "chunk_size": 4, "backend": backend}
        return jax.value_and_grad(lambda *arrays: function(*arrays, **options).sum(), (0, 1))

    step, exact = map(with_total, pair_for(reduction))
    floats, labels = inputs((11,))
    arrays = floats["hidden"], floats["kernel"], labels
    exported = jax.export.export(
        jax.jit(step),
        platforms=[backend],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jax_softmax_rows_v1")],
    )(*jax.export.symbolic_args_specs(arrays, ("t, _", "_, _", "t")))
    for tokens in 3, 11:
        some = arrays[0][:tokens], arrays[1], labels[:tokens]
        assert_matches(exported.call(*some), in_float64(exact, *some))


@pytest.mark.parametrize(
    ("reduction", "wanted", "products"),
    [
        ("mean", (), 1),
        ("mean", (0,), 2),
        ("mean", (1,), 2),
        ("mean", (0, 1), 3),
        ("none", (0, 1), 4),
    ],
)
def test_it_does_only_the_products_that_are_needed(reduction, wanted, products):
    floats, labels = inputs()

    def loss(hidden, kernel):
        return linear_cross_entropy(hidden, kernel, labels, reduction=reduction).sum()

    function = jax.value_and_grad(loss, wanted) if wanted else loss
    text = jax.jit(function).lower(floats["hidden"], floats["kernel"]).as_text()
    assert text.count("stablehlo.dot_general") == products


def test_precision_reaches_every_product():
    floats, labels = inputs()
    step = with_gradients(linear_cross_entropy, precision=jax.lax.Precision.HIGH)
    text = jax.jit(step).lower(floats, labels).as_text()
    in_a_context = jax.default_matmul_precision("high")(with_gradients(linear_cross_entropy))
    for program in text, jax.jit(in_a_context).lower(floats, labels).as_text():
        assert re.findall(r"dot_general.*precision = \[(\w+)", program) == ["HIGH"] * 3


@pytest.mark.parametrize("function", ["linear_cross_entropy", "linear_log_prob"])
def test_explain_gives_the_chunks_and_their_backend(backend, function):
    shapes = (10000, 64), (64, 256000)
    hidden, kernel = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    found = explain(hidden, function=function, kernel=kernel)
    assert found.backend == backend
    assert "2048 at a time, in 5 chunks" in found.reason


def test_an_eager_call_with_no_implicit_promotion():
    floats, labels = inputs()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = linear_cross_entropy(labels=labels, ignore_index=IGNORED, **floats)
    expected = in_float64(lambda x: two_steps(labels=labels, ignore_index=IGNORED, **x), floats)
    assert_close(actual, expected)


@pytest.mark.parametrize("tokens", [1, 127, 2048, 2049, 8191, 81920])
@pytest.mark.parametrize("chunk_size", [None, 1, 100, 1000])
def test_chunks_cover_the_tokens_within_the_limit(tokens, chunk_size):
    _, size, number = chunks.cut(tokens, 2 * 256000, chunk_size)
    assert size <= min(tokens, chunk_size or 2048)
    assert (number - 1) * size < tokens <= number * size
    assert number == -(-tokens // (chunk_size or 2048))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": np.zeros((44, 6))}, ValueError, r"shape \(6, classes\).*transpose"),
        ({"kernel": np.zeros((6, 4, 2))}, ValueError, r"shape \(6, classes\)"),
        ({"kernel": np.zeros((6, 0))}, ValueError, "at least one class"),
        ({"kernel": None}, TypeError, "kernel must be an array"),
        ({"hidden": 1.0}, ValueError, "hidden must have shape"),
        ({"hidden": np.zeros((2, 7, 6), complex)}, TypeError, "hidden must be real"),
        ({"bias": np.zeros(6)}, ValueError, r"bias must have shape \(44,\)"),
        ({"labels": np.zeros(14, int)}, ValueError, r"labels of shape \(14,\).*\(2, 7\)"),
        ({"labels": np.zeros((2, 7))}, TypeError, "labels must be integers"),
        ({"weights": np.zeros(3)}, ValueError, "weights of shape"),
        ({"scale": np.zeros((2, 7, 44))}, ValueError, "scale of shape"),
        ({"reduction": "avg"}, ValueError, '"mean", "sum" or "none"'),
        ({"chunk_size": 0}, ValueError, "chunk_size .* at least 1"),
        ({"chunk_size": 2.5}, TypeError, "chunk_size must be an integer"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing"),
        ({"softcap": -1.0}, ValueError, "softcap"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    floats, labels = inputs()
    with pytest.raises(error, match=message):
        linear_cross_entropy(**floats | {"labels": labels} | change)
