"""The linear functions on four CPU devices: their values, and what crosses between them."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from two_steps import (
    FEATURES,
    IGNORED,
    assert_matches,
    inputs,
    pair_for,
    spare,
    two_steps,
    with_gradients,
)

from jax_softmax import linear_cross_entropy
from support.compiler import in_float64

TOKENS, CLASSES, CHUNK = (4, 26), 4096, 8
OPTIONS = {"ignore_index": IGNORED, "label_smoothing": 0.1, "chunk_size": CHUNK}
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("

# The mesh axes of the batch, of the kernel's features, and of the classes.
LAYOUTS = {
    "tokens": (("x", "y"), None, None),
    "tokens and classes": ("x", None, "y"),
    "classes": (None, None, ("x", "y")),
    "tokens and a sharded kernel": (("x", "y"), ("x",), None),
}


pytestmark = pytest.mark.usefixtures("on_the_cpu")


def specs_of(batch, features, classes):
    floats = {
        "hidden": jax.P(batch),
        "kernel": jax.P(features, classes),
        "bias": jax.P(classes),
        "weights": jax.P(batch),
    }
    return floats, jax.P(batch)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def place(arrays, mesh, layout):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs_of(*layout))
    return jax.device_put(arrays, shardings)


def largest(types):
    shapes = re.findall(r"\[([\d,]+)\]", types)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)


def crossings(text):
    """The elements of each collective's largest array, inside the loops and outside them."""
    inside, outside = [], []
    for computation in text.split("\n}\n"):
        sizes = outside if "\nENTRY " in computation else inside
        sizes += map(largest, re.findall(COLLECTIVE, computation))
    return inside, outside


def run_and_read(function, mesh, layout, reduction):
    arrays = inputs(TOKENS, classes=CLASSES)
    placed = place(arrays, mesh, layout)
    step = with_gradients(function, reduction=reduction, **OPTIONS)
    compiled = jax.jit(step).lower(*placed).compile()
    exact = with_gradients(pair_for(reduction)[1], reduction=reduction, **OPTIONS)
    assert_matches(compiled(*placed), in_float64(exact, *arrays))

    text = compiled.as_text()
    assert " while(" in text  # Unrolled chunks have loops of one turn.
    batch_devices, _, class_devices = (2 ** np.size(axes or ()) for axes in layout)
    kernel_shard = FEATURES * CLASSES // class_devices
    logits = [largest(types) for types in re.findall(r"= (.*?) custom-call\(.*jax_softmax", text)]
    assert CLASSES // class_devices <= max(logits) <= CHUNK * CLASSES

    inside, outside = crossings(text)
    assert max(inside, default=0) < (CLASSES // class_devices if class_devices > 1 else 1)
    assert max(outside, default=0) <= kernel_shard
    assert outside.count(kernel_shard) == (batch_devices > 1) + (layout[1] is not None)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("layout", "reduction"),
    [
        ("tokens and classes", "none"),
        ("tokens and a sharded kernel", "mean"),
        ("tokens and classes", "policy"),
        *(spare(name, "sum") for name in LAYOUTS),
        *(spare(name, "policy") for name in LAYOUTS if name != "tokens and classes"),
    ],
)
def test_on_a_mesh(kind, layout, reduction):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        run_and_read(pair_for(reduction)[0], mesh, LAYOUTS[layout], reduction)


@pytest.mark.usefixtures("unrolled")
@pytest.mark.parametrize("kind", [AxisType.Auto, spare(AxisType.Explicit)], ids=str)
def test_unrolled_chunks_on_a_mesh_that_is_not_set(kind):
    def uncached(**arguments):
        return linear_cross_entropy(**arguments | {"chunk_size": CHUNK - 1})

    run_and_read(uncached, make_mesh(kind), LAYOUTS["tokens"], "sum")


def test_tokens_that_fit_one_chunk_stay_on_their_devices():
    arrays, mesh = inputs((4, CHUNK), classes=CLASSES), make_mesh(AxisType.Auto)
    placed = place(arrays, mesh, LAYOUTS["tokens"])
    compiled = jax.jit(with_gradients(linear_cross_entropy, **OPTIONS)).lower(*placed).compile()
    assert_matches(compiled(*placed), in_float64(with_gradients(two_steps, **OPTIONS), *arrays))
    assert set(re.findall(r" (all-\w+|collective-\w+|while)\S*\(", compiled.as_text())) == {
        "all-reduce"
    }


@pytest.mark.parametrize(
    ("reduction", "check_vma"),
    [
        ("sum", True),
        ("none", False),
        ("policy", False),
        spare("sum", False),
        spare("none", True),
        spare("policy", True),
    ],
)
def test_under_shard_map(reduction, check_vma):
    mesh, layout = make_mesh(AxisType.Explicit), LAYOUTS["tokens and classes"]

    def sharded(labels, hidden, kernel, bias, weights, **options):
        def local(floats, labels):
            loss = pair_for(reduction)[0](labels=labels, **floats, **options, axis_name="y")
            return jax.lax.psum(loss, "x") if reduction == "sum" else loss

        return jax.shard_map(
            local,
            in_specs=specs_of(*layout),
            out_specs=jax.P() if reduction == "sum" else jax.P("x"),
            check_vma=check_vma,
        )({"hidden": hidden, "kernel": kernel, "bias": bias, "weights": weights}, labels)

    with jax.set_mesh(mesh):
        run_and_read(sharded, mesh, layout, reduction)


@pytest.mark.parametrize("check_vma", [False, spare(True)])
def test_learned_options_under_shard_map(check_vma):
    floats, labels = inputs()
    floats |= {
        "label_smoothing": np.float32(0.2),
        "z_loss": np.float32(0.1),
        "scale": np.float32(0.8),
    }
    specs = dict.fromkeys(floats, jax.P()) | {"kernel": jax.P(None, "y"), "bias": jax.P("y")}
    options = {"ignore_index": IGNORED, "chunk_size": CHUNK}

    def sharded(labels, **floats):
        def local(floats):
            return linear_cross_entropy(labels=labels, **floats, **options, axis_name="y")

        mesh = make_mesh(AxisType.Auto)
        return jax.shard_map(
            local, mesh=mesh, in_specs=(specs,), out_specs=jax.P(), check_vma=check_vma
        )(floats)

    expected = in_float64(with_gradients(two_steps, **options), floats, labels)
    assert_matches(jax.jit(with_gradients(sharded))(floats, labels), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("reduction", ["mean", "policy"])
def test_classes_along_a_named_axis_of_vmap(reduction):
    ours, exact = pair_for(reduction)

    def split(labels, kernel, bias, **rest):
        def local(kernel, bias):
            return ours(labels=labels, kernel=kernel, bias=bias, axis_name="i", **rest)

        halves = kernel.reshape(FEATURES, 2, -1), bias.reshape(2, -1)
        return jax.vmap(local, (1, 0), None, axis_name="i")(*halves)

    arrays = inputs()
    expected = in_float64(with_gradients(exact, **OPTIONS), *arrays)
    assert_matches(jax.jit(with_gradients(split, **OPTIONS))(*arrays), expected)
