"""What surrounds a softmax keeps its meaning: control flow, rules, remat, effects, state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.nn import log_softmax, softmax

from fuse.compare import assert_alike, check, fuse_small, kernels_in, operands
from fuse.spellings import integer_loss, jensen_shannon, pick
from jax_softmax import fuse

FLOATS, FIXED = operands()
X, Y, LABELS = FLOATS["x"], FLOATS["y"], FIXED["labels"]


@jax.custom_vjp
def reversed_gradient(x):
    return softmax(x)


reversed_gradient.defvjp(lambda x: (softmax(x), None), lambda _, cotangent: (-cotangent,))


@jax.custom_jvp
def linear_in_its_tangent(x):
    return integer_loss(x, LABELS)


@linear_in_its_tangent.defjvp
def _(primals, tangents):
    return integer_loss(*primals, LABELS), (tangents[0] * log_softmax(-primals[0])).sum(-1)


def large(x):
    return softmax(x) + sum(jnp.sin(x[0, 0, index]) for index in range(15))


CONTAINERS = {
    "scan": lambda x: jax.lax.scan(lambda c, row: (softmax(c), softmax(row)), x[0], x),
    "cond": lambda x: jax.lax.cond(x[0, 0, 0] > 0, softmax, lambda x: softmax(-x), x),
    "remat": jax.checkpoint(jax.jit(lambda x: softmax(x + FLOATS["bias"]))),
    "custom_vjp": reversed_gradient,
    "custom_jvp": linear_in_its_tangent,
    "jit with donation": jax.jit(softmax, donate_argnums=0),
    "nested": jax.checkpoint(lambda x: jax.lax.fori_loop(0, 2, lambda _, c: softmax(c), x)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_it_looks_inside(name):
    check(CONTAINERS[name], X)


def test_it_looks_inside_while():
    def loop(x):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, softmax(c[1])), (0, x))[
            1
        ]

    check(loop, X, transform=lambda function: function)


def second_derivative(function):
    gradient = jax.grad(lambda x: jnp.square(function(x)).sum())
    return lambda x: jax.jvp(gradient, (x,), (jnp.cos(x),))[1]


TRANSFORMS = {
    "second derivative": second_derivative,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
}
FORMS = {
    "loss": lambda x: integer_loss(x, LABELS),
    "formula": lambda x: jensen_shannon(log_softmax(x), log_softmax(Y)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformations_outside(form, transform):
    check(FORMS[form], X, transform=TRANSFORMS[transform])


def test_a_remat_policy_saves_what_it_names():
    policy = jax.checkpoint_policies.save_only_these_names("scores")

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x):
        return softmax(checkpoint_name(x @ Y[0].T, "scores") * 2) @ Y[0]

    def saved(function):
        pullback = jax.eval_shape(lambda x: jax.vjp(function, x)[1], X)
        return sorted(leaf.shape for leaf in jax.tree.leaves(pullback))

    assert fuse_small(layer).explain(X)[0].kernel == "softmax"
    assert saved(fuse_small(layer)) == saved(layer)


def test_effects_keep_their_order():
    seen = []

    def noisy(x, labels):
        note = functools.partial(jax.debug.callback, lambda n: seen.append(int(n)), ordered=True)
        box = jax.new_ref(jnp.zeros_like(labels))
        log_probs = log_softmax(x)
        note(1)
        box[...] = labels
        picked = pick(log_probs, box[...])
        box[...] = labels * 0
        note(2)
        return picked

    lowered = jax.jit(fuse_small(noisy)).lower(X, LABELS)
    assert kernels_in(lowered)
    assert_alike(lowered.compile()(X, LABELS), pick(log_softmax(X), LABELS))
    jax.effects_barrier()
    assert seen == [1, 2]


def test_labels_that_depend_on_the_normaliser():
    def circular(x):
        normaliser = jax.nn.logsumexp(x, -1)
        return normaliser - pick(x, (normaliser > 9).astype(int))

    assert "depend on its result" in fuse_small(circular).explain(X)[0].reason
    check(circular, X, uses_kernels=False)


def test_eager_calls_keep_python_values_and_compile_once(caplog):
    inner = jax.jit(lambda x: softmax(x * 2))

    @fuse_small
    def function(x, mode, *, times):
        return {"mode": mode, "weights": [inner(x) for _ in range(times)], "none": None}

    assert function.explain(X, "fast", times=1)[0].kernel == "softmax"
    result = function(jnp.asarray(X), "fast", times=2)
    with jax.log_compiles():
        function(jnp.asarray(X), "fast", times=2)
    assert "Compiling" not in caplog.text
    assert (result["mode"], result["none"], function.__name__) == ("fast", None, "function")
    assert_alike(result["weights"][1], inner(X))


def test_a_large_repeated_function_stays_one_call():
    layer = jax.jit(large)
    lowered = jax.jit(fuse_small(lambda x: layer(layer(layer(x))))).lower(X)
    assert lowered.as_text().count("stablehlo.sine") <= 2 * 15


def test_names_reach_the_kernel():
    function = fuse_small(jax.named_scope("my_layer")(lambda x: softmax(x)))
    assert "my_layer/jit(_normalise)" in jax.jit(function).lower(X).as_text(debug_info=True)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert "jax_softmax" in str(jax.make_jaxpr(fuse_small(FORMS["loss"]))(X))


def test_symbolic_shapes_are_left():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 200"), jnp.float32)
    exported = jax.export.export(jax.jit(fuse_small(softmax)))(rows)
    assert_alike(exported.call(X[0]), softmax(X[0]))


def test_float64_is_left():
    with jax.enable_x64():
        assert "float64" in fuse_small(softmax).explain(X.astype(np.float64))[0].reason
        assert fuse_small(FORMS["loss"]).explain(X)[0].kernel == "cross_entropy"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["directly", "in a jit"])
def test_a_differentiated_function_gets_a_warning(wrap):
    gradient = jax.grad(wrap(lambda x: integer_loss(x, LABELS).sum()))
    with pytest.warns(UserWarning, match=r"write jax.grad\(fuse\(f\)\)"):
        assert not kernels_in(jax.jit(fuse_small(gradient)).lower(X))


def test_the_environment_can_switch_it_off(monkeypatch):
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "xla")
    assert "JAX_SOFTMAX_BACKEND" in fuse_small(softmax).explain(X)[0].reason


def test_other_platforms_are_left(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.default_device(None):
        assert "tpu" in fuse(softmax).explain(X)[0].reason


def test_an_unknown_platform_is_an_error():
    with pytest.raises(ValueError, match=r"platform must be .* not 'cuda'"):
        fuse(softmax, platform="cuda")


def test_it_takes_only_functions():
    with pytest.raises(TypeError, match="fuse takes a function, not ndarray"):
        fuse(X)


def test_explain_prints_a_table():
    def model(x):
        weights = [softmax(jnp.where(FIXED["mask"], x * scale, -1e9)) for scale in (2, 3)]
        return weights, softmax(jnp.sin(x))

    lines = str(fuse_small(model).explain(jax.ShapeDtypeStruct(X.shape, "bfloat16"))).splitlines()
    line = model.__code__.co_firstlineno
    assert [" ".join(text.split()) for text in lines] == [
        "Source Found Became Absorbed, or why it was left",
        f"test_meaning.py:{line + 1} (2 times) softmax bfloat16[2, 6, 200] softmax scale, mask",
        f"test_meaning.py:{line + 2} softmax bfloat16[2, 6, 200] left to XLA XLA computes these "
        "logits as it goes, and a kernel would need them in memory",
    ]
    assert str(fuse_small(jnp.sin).explain(X)) == "No softmax was found."
