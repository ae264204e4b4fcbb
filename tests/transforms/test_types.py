"""A result keeps the parts of its input's type, and operands may bring a mesh of their own."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from subjects import ROW_SUBJECTS, SUBJECTS, assert_trees_close, over_floats

import jax_softmax
from support.compiler import in_float64

# A function of each file in the API.
EACH_KIND = ("softmax-attention", "logsumexp-inner-axis", "cross_entropy-options", "kl_divergence")
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def explicit_mesh(*sizes):
    return jax.make_mesh(sizes, ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))


def pulled_back(function):
    """The results, and the gradients with themselves as cotangents."""

    def run(f, floats):
        results, pullback = jax.vjp(f, floats)
        return results, pullback(results)

    return over_floats(lambda f: functools.partial(run, f))(function)


TYPES = {
    "reduced": ((2, 2), {"reduced": {"y"}}, None, 2),
    "a sharded axis of size 1": ((1, 4), {}, None, 1),
    "host memory": ((2, 2), {}, "pinned_host", 2),
}


@pytest.mark.parametrize("name", [*EACH_KIND, "merge_attention"])
@pytest.mark.parametrize("kind", TYPES)
def test_a_result_has_the_type_of_its_input(name, kind):
    sizes, extras, memory_kind, batch = TYPES[kind]
    subject, mesh = SUBJECTS[name], explicit_mesh(*sizes)
    arrays = subject.arrays(b=batch)
    first, axes = next(iter(subject.axes.items()))

    def sharding(axes):
        spec = jax.P(*("x" if axis == "b" else None for axis in axes), **extras)
        return NamedSharding(mesh, spec, memory_kind=memory_kind)

    with jax.set_mesh(mesh):
        results = subject.on("cpu")(arrays | {first: jax.device_put(arrays[first], sharding(axes))})
    for result, axes in zip(jax.tree.leaves(results), subject.result_axes, strict=True):
        assert jax.typeof(result) == jax.typeof(jax.device_put(np.asarray(result), sharding(axes)))
    assert_trees_close(results, in_float64(subject.reference, arrays))


def test_the_gradient_of_a_reduced_input_is_unreduced():
    mesh, x = explicit_mesh(2, 2), ROW_SUBJECTS["softmax"].arrays()["x"]

    def first(module, x):
        return (
            module.softmax(x)[0, 0, 0] if module is jax.nn else gathered(module.softmax(x))[0, 0, 0]
        )

    with jax.set_mesh(mesh):
        gathered = functools.partial(jax.reshard, out_shardings=jax.P())
        placed = jax.device_put(x, jax.P("x", reduced={"y"}))
        gradient = jax.jit(jax.grad(functools.partial(first, jax_softmax)))(placed)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"y"}
        gradient = jax.jit(gathered)(gradient)
    assert_trees_close(gradient, in_float64(jax.grad(functools.partial(first, jax.nn)), x))


@pytest.mark.parametrize(
    ("name", "operand"),
    [
        ("softmax-attention", "bias"),
        ("cross_entropy-options", "labels"),
        ("kl_divergence", "temperature"),
        ("merge_attention", "lse"),
    ],
)
def test_vmap_over_a_sharded_operand_while_the_others_have_no_mesh(name, operand):
    subject = SUBJECTS[name]
    arrays = subject.arrays()
    stacked = np.stack([subject.arrays(seed)[operand] for seed in range(2)])

    def mapped(function, arrays):
        axes = {key: 0 if key == operand else None for key in arrays}
        return pulled_back(jax.vmap(function, (axes,)))(arrays)

    placed = jax.device_put(stacked, NamedSharding(explicit_mesh(2, 2), jax.P("x")))
    actual = jax.jit(functools.partial(mapped, subject.on("cpu")))(arrays | {operand: placed})
    expected = in_float64(functools.partial(mapped, subject.reference), arrays | {operand: stacked})
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("name", ["merge_attention", "splitk_reduce", "cross_entropy-options"])
def test_gradients_under_a_partial_shard_map_on_an_explicit_mesh(name):
    subject, mesh = SUBJECTS[name], explicit_mesh(2, 2)
    arrays = subject.arrays(q=4)

    def specs(all_axes, **sharded):
        return jax.tree.map(lambda axes: jax.P(*map(sharded.get, axes)), all_axes)

    results = specs(subject.result_axes, b="x")
    mapped = jax.shard_map(
        subject.on("cpu"),
        in_specs=(specs(subject.axes, b="x"),),
        out_specs=results if len(results) > 1 else results[0],
        axis_names={"x"},
    )
    with jax.set_mesh(mesh):
        actual = jax.jit(pulled_back(mapped))(
            jax.device_put(arrays, specs(subject.axes, b="x", q="y"))
        )
    assert_trees_close(actual, in_float64(pulled_back(subject.reference), arrays))
