"""What a call allocates and keeps, read from the compiled program. Nothing large is run."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_softmax
from support import assert_same_bits, backend_of, custom_calls, random_mask, random_values
from support.checks import DISTRIBUTIONS, DROP_INS, FUNCTIONS, KERNELS, NATIVE, NORMALISERS, over

SCORES = (8, 12, 1024, 1024)
LOGITS = (2048, 50257)


def abstract(shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def bind(name, backend, **options):
    """The function of (x, options that are arrays), and those options."""
    arrays = {key: a for key, a in options.items() if hasattr(a, "shape") and key != "dtype"}
    function = getattr(jax_softmax, name)
    return lambda x, arrays: function(x, backend=backend, **options | arrays), arrays


def assert_little_scratch(x, function, *args):
    """A copy, an expanded operand or a widened input would each be scratch of the input's order."""
    lowered = jax.jit(function).lower(*args)
    assert backend_of(lowered) == "native"
    scratch = lowered.compile().memory_analysis().temp_size_in_bytes
    assert scratch <= 0.01 * math.prod(x.shape) * x.dtype.itemsize + 1e6


def assert_both_passes_use_little_scratch(function, x, arrays):
    def forward(x, arrays):
        return jax.vjp(lambda x: function(x, arrays), x)

    assert_little_scratch(x, function, x, arrays)
    assert_little_scratch(x, forward, x, arrays)
    cotangent, pullback = jax.eval_shape(forward, x, arrays)
    assert_little_scratch(x, lambda pullback, cotangent: pullback(cotangent), pullback, cotangent)


@over(*NORMALISERS, backends=NATIVE)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2**24, 8), -1),
        ((2**16, 2048), -1),
        (LOGITS, -1),
        ((1, 2**26), -1),
        ((8192, 8192), 0),
        ((16, 21, 262144), 1),
        ((64, 1024, 1024), 1),
        ((8, 64, 64, 512), (1, 2)),
        ((8192, 8192), None),
    ],
    ids=str,
)
def test_any_axis_needs_little_scratch_and_no_transposed_copy(name, backend, shape, axis):
    function, arrays = bind(name, backend, axis=axis)
    assert_both_passes_use_little_scratch(function, abstract(shape), arrays)


OPTIONS = {
    "a padding mask": {"where": abstract((8, 1, 1, 1024), bool)},
    "a mask for all heads": {"where": abstract((8, 1, 1024, 1024), bool)},
    "a mask of rows": {"where": abstract((1024, 1), bool)},
    "a full mask": {"where": abstract(SCORES, bool)},
    "a mask on another axis": {"where": abstract((8, 1, 1024, 1024), bool), "axis": 2},
    "a float32 result": {"dtype": "float32"},
    "every option": {
        "where": abstract((8, 1, 1024, 1024), bool),
        "scale": abstract((12, 1, 1), "float32"),
        "softcap": 30.0,
        "bias": abstract((12, 1024, 1024)),
        "causal": True,
        "lengths": abstract((8, 1, 1), "int32"),
    },
    "a window, a fill and sinks": {
        "window": 128,
        "query_offset": abstract((8, 1), "int32"),
        "fill": -1e30,
        "sink": abstract((12, 1), "float32"),
    },
}


@over(*NORMALISERS, backends=NATIVE)
@pytest.mark.parametrize("case", OPTIONS)
def test_no_operand_is_expanded(name, backend, case):
    function, arrays = bind(name, backend, **OPTIONS[case])
    assert_both_passes_use_little_scratch(function, abstract(SCORES), arrays)


@over("logsumexp", backends=NATIVE)
@pytest.mark.parametrize("axis", [1, 0, None])
def test_logsumexp_writes_nothing_of_the_input_size(name, backend, axis):
    function, arrays = bind(name, backend, axis=axis)
    assert_both_passes_use_little_scratch(function, abstract((8192, 8192)), arrays)


@over("cross_entropy", backends=NATIVE)
@pytest.mark.parametrize("with_options", [False, True])
def test_the_loss_writes_nothing_of_the_logits_size_but_the_gradient(name, backend, with_options):
    options = {"labels": abstract(LOGITS[:1], "int32")}
    if with_options:
        options |= {"where": abstract(LOGITS[1:], bool), "scale": 0.5, "softcap": 30.0}
        options |= {"ignore_index": -100, "label_smoothing": 0.1, "z_loss": 1e-4}
    function, arrays = bind(name, backend, **options)
    x = abstract(LOGITS)
    step = jax.value_and_grad(lambda x, arrays: function(x, arrays).mean())
    assert_little_scratch(x, function, x, arrays)
    assert_little_scratch(x, step, x, arrays)
    assert jax.eval_shape(step, x, arrays)[1].dtype == x.dtype


@over("softmax", backends=KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": 1},
        {"where": random_mask((5, 16)), "scale": 0.5, "causal": True, "query_offset": 0},
    ],
    ids=["plain", "axis", "options"],
)
def test_the_only_large_residual_is_the_output(name, backend, options):
    x = random_values((3, 5, 16), "bfloat16")
    y, pullback = jax.vjp(lambda x: jax_softmax.softmax(x, backend=backend, **options), x)
    (residual,) = [leaf for leaf in jax.tree.leaves(pullback) if np.size(leaf) >= x.size]
    assert_same_bits(np.sort(residual, None), np.sort(y, None))


@over(*NORMALISERS, backends=NATIVE)
def test_unused_gradients_of_scale_and_bias_cost_nothing(name, backend):
    def gradient(x, scale, bias, cotangent):
        def function(x, scale, bias):
            return getattr(jax_softmax, name)(x, scale=scale, bias=bias, backend=backend)

        y, pullback = jax.vjp(function, x, scale, bias)
        return y, pullback(cotangent)[0]

    x = abstract(SCORES)
    args = (x, abstract((), "float32"), abstract(SCORES[1:]), x)
    assert_little_scratch(x, gradient, *args)
    lowered = jax.jit(gradient).lower(*args)
    assert len(custom_calls(lowered)) == 2  # One kernel each way.
    assert "stablehlo.reduce" not in lowered.as_text()


def kernel_calls(function, *args):
    """Each call's op, and the names of its results."""
    text = jax.jit(function).lower(*args).as_text()
    return re.findall(r'op = "(\w+)", operands = "[\w,]+->([\w,]+?)(?:,scratch)?"', text)


SECOND = {
    "log_prob": {"labels": abstract(LOGITS[:1], "int32")},
    "kl_divergence": {"q_logits": abstract(LOGITS, "float32")},
    "soft_cross_entropy": {"targets": abstract(LOGITS, "float32")},
}


@over(*DISTRIBUTIONS, backends=NATIVE)
def test_a_distribution_writes_only_the_gradients_that_are_asked_for(name, backend):
    options = {"where": abstract(LOGITS[1:], bool), "temperature": abstract((2048, 1), "float32")}
    function, arrays = bind(name, backend, softcap=30.0, **options, **SECOND.get(name, {}))
    x = abstract(LOGITS)

    def step(x, arrays):
        def loss(x, temperature):
            return function(x, arrays | {"temperature": temperature}).mean()

        return jax.value_and_grad(loss, (0, 1))(x, arrays["temperature"])

    assert_little_scratch(x, step, x, arrays)
    _, (_, written) = kernel_calls(step, x, arrays)
    assert written == "d_logits,d_rate"


@over("kl_divergence", backends=NATIVE)
def test_a_gradient_that_is_dropped_afterwards_is_not_written(name, backend):
    gradients = jax.grad(lambda *both: jax_softmax.kl_divergence(*both).sum(), (0, 1))
    calls = kernel_calls(lambda *both: gradients(*both)[1], abstract(LOGITS), abstract(LOGITS))
    assert calls[1:] == [("kl_grad", "d_other_logits")]


@over("log_prob", backends=NATIVE)
def test_an_entropy_that_is_only_logged_costs_the_backward_pass_nothing(name, backend):
    def loss(x):
        log_prob, entropy = jax_softmax.log_prob(x, 0, return_entropy=True)
        return log_prob.sum(), entropy

    step = jax.jit(jax.grad(loss, has_aux=True))
    assert [op for op, _ in kernel_calls(step, abstract(LOGITS))] == ["entropy", "loss_grad"]
    assert "tilt" not in step.lower(abstract(LOGITS)).as_text()


@over(*FUNCTIONS, backends=NATIVE)
@pytest.mark.parametrize("shape", [(), (2048, 1)], ids=["scalar", "one a row"])
def test_the_gradient_of_a_scale_comes_out_of_the_kernel(name, backend, shape):
    labels = {"labels": 0} if name == "cross_entropy" else {}
    function, _ = bind(name, backend, axis=-1, **labels)

    def backward(x, scale, cotangent):
        return jax.vjp(lambda x, scale: function(x, {"scale": scale}), x, scale)[1](cotangent)

    x = abstract(LOGITS)
    assert_little_scratch(
        x, backward, x, abstract(shape, "float32"), jax.eval_shape(function, x, {})
    )


@over(*DROP_INS, backends=["cuda"])  # XLA:CPU does not always fuse the terms into their sum.
@pytest.mark.parametrize("options", [{}, {"scale": 0.5}, {"softcap": 30.0}], ids=str)
def test_the_gradient_of_a_bias_needs_no_temporary_of_the_input_size(name, backend, options):
    function, _ = bind(name, backend, axis=-1, **options)

    def forward(x, bias):
        return jax.vjp(lambda x, bias: function(x, {"bias": bias}), x, bias)

    x = abstract(LOGITS)
    cotangent, pullback = jax.eval_shape(forward, x, abstract(LOGITS[1:], "float32"))
    assert_little_scratch(x, lambda pullback, cotangent: pullback(cotangent), pullback, cotangent)
