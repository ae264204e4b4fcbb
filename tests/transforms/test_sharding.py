"""On four CPU devices, each runs the kernel on its own shard, and no operand is gathered."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from subjects import (
    ROW_SUBJECTS,
    SUBJECTS,
    assert_trees_close,
    over_floats,
)

import jax_softmax
from support import assert_close, oracle, random_mask, random_values
from support.checks import DISTRIBUTIONS, crossed, judge_gradients, second_inputs
from support.compiler import in_float64

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SIZES = {"b": 12, "q": 6, "k": 8}
BATCH = {"b": "x", "q": "y"}  # Which mesh axis shards each of a subject's axes.
CLASSES = {"b": "x", "k": "y"}

all_subjects = pytest.mark.parametrize("name", SUBJECTS)
row_subjects = pytest.mark.parametrize("name", ROW_SUBJECTS)
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def make_mesh(*kinds):
    return jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu"))


def spec_of(axes, sharded):
    return jax.P(*map(sharded.get, axes))


def specs_of(subject, sharded):
    inputs = {name: spec_of(axes, sharded) for name, axes in subject.axes.items()}
    results = tuple(spec_of(axes, sharded) for axes in subject.result_axes)
    return inputs, results if len(results) > 1 else results[0]


def place(arrays, mesh, specs):
    return jax.tree.map(lambda a, spec: jax.device_put(a, NamedSharding(mesh, spec)), arrays, specs)


def with_gradients(function):
    """Needs no loss, whose sum would move data between devices."""

    def run(floats, f):
        results, pullback = jax.vjp(f, floats)
        cotangents = jax.tree.map(lambda r: jnp.zeros_like(r) + random_values(r.shape), results)
        return results, pullback(cotangents)

    return over_floats(lambda f: functools.partial(run, f=f))(function)


@functools.cache
def case(name, **sizes):
    arrays = SUBJECTS[name].arrays(**SIZES | sizes)
    return arrays, in_float64(with_gradients(SUBJECTS[name].reference), arrays)


def run_sharded(function, arrays, *, shard_size):
    """Reads the compiled program: the kernels see a shard, and only sums cross devices."""
    compiled = jax.jit(function).lower(arrays).compile()
    program = compiled.as_text()
    assert not re.findall(r"all-gather|all-to-all|collective-permute", program)
    firsts = re.findall(r'"jax_softmax_\w+", operand_layout_constraints={\w+\[([\d,]+)\]', program)
    assert firsts
    assert max(math.prod(map(int, shape.split(","))) for shape in firsts) == shard_size
    return compiled(arrays)


def largest(arrays):
    return max(array.size for array in jax.tree.leaves(arrays))


@crossed(
    ("name", "kinds"), SUBJECTS, [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], one_in=2
)
def test_sharded_batch_axes(name, kinds):
    subject, mesh, (arrays, expected) = SUBJECTS[name], make_mesh(*kinds), case(name)
    placed = place(arrays, mesh, specs_of(subject, BATCH)[0])
    with jax.set_mesh(mesh):
        function = with_gradients(subject.on("cpu"))
        assert_trees_close(run_sharded(function, placed, shard_size=largest(arrays) // 4), expected)


@crossed(("name", "kind"), SUBJECTS, [AUTO, EXPLICIT], one_in=2)
def test_an_eager_call_with_only_the_input_sharded_and_no_mesh_set(name, kind):
    subject, (arrays, (expected, _)) = SUBJECTS[name], case(name)
    mesh, first = make_mesh(kind, kind), next(iter(arrays))
    inputs, outputs = specs_of(subject, {"b": ("x", "y")})
    results = subject.on("cpu")(arrays | {first: place(arrays[first], mesh, inputs[first])})
    assert_trees_close(results, expected)
    for result, spec in zip(jax.tree.leaves(results), jax.tree.leaves(outputs), strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)


@crossed(("name", "how"), SUBJECTS, ["checked", "unchecked", "partial"], one_in=3)
def test_shard_map_over_the_batch(name, how):
    manual, check_vma = {"x"} if how == "partial" else {"x", "y"}, how != "unchecked"
    subject, mesh, (arrays, expected) = SUBJECTS[name], make_mesh(AUTO, AUTO), case(name)
    # `causal` would count each shard's queries from 0, so they are never manual.
    inputs, outputs = specs_of(subject, {"b": tuple(sorted(manual))})
    mapped = jax.shard_map(
        subject.on("cpu"),
        mesh=mesh,
        in_specs=(inputs,),
        out_specs=outputs,
        axis_names=manual,
        check_vma=check_vma,
    )
    placed = place(arrays, mesh, inputs if "y" in manual else specs_of(subject, BATCH)[0])
    actual = run_sharded(with_gradients(mapped), placed, shard_size=largest(arrays) // 4)
    assert_trees_close(actual, expected)


@crossed(("name", "how"), SUBJECTS, ["pmap", "vmap"], one_in=2)
def test_pmap_and_vmap_over_a_sharded_axis(name, how):
    subject, mesh = SUBJECTS[name], make_mesh(EXPLICIT, EXPLICIT)
    arrays = jax.tree.map(lambda *a: np.stack(a), *map(subject.arrays, range(4)))
    function = with_gradients(subject.on("cpu"))
    expected = in_float64(jax.vmap(with_gradients(subject.reference)), arrays)
    if how == "pmap":
        actual = jax.pmap(function, devices=jax.devices("cpu"))(arrays)
    else:
        placed = jax.device_put(arrays, NamedSharding(mesh, jax.P(("x", "y"))))
        with jax.set_mesh(mesh):
            actual = run_sharded(jax.vmap(function), placed, shard_size=largest(arrays) // 4)
    assert_trees_close(actual, expected)


def split_rows(subject, mesh, backend="cpu", check_vma=True):
    inputs, outputs = specs_of(subject, CLASSES)
    function = subject.on(backend, axis_name="y")
    return jax.shard_map(
        function, mesh=mesh, in_specs=(inputs,), out_specs=outputs, check_vma=check_vma
    )


@row_subjects
@pytest.mark.parametrize("how", ["explicit", "axis_name", "axis_name-unchecked"])
def test_a_sharded_softmax_axis(name, how):
    subject, (arrays, expected) = SUBJECTS[name], case(name)
    mesh = make_mesh(*[EXPLICIT if how == "explicit" else AUTO] * 2)
    placed = place(arrays, mesh, specs_of(subject, CLASSES)[0])
    is_checked = how == "axis_name"
    ours = subject.on("cpu") if how == "explicit" else split_rows(subject, mesh, "cpu", is_checked)
    with jax.set_mesh(mesh):
        actual = run_sharded(with_gradients(ours), placed, shard_size=largest(arrays) // 4)
    assert_trees_close(actual, expected)


@all_subjects
def test_gradients_along_an_explicit_axis_with_no_mesh_set(name):
    subject, (arrays, expected) = SUBJECTS[name], case(name)
    placed = place(arrays, make_mesh(EXPLICIT, EXPLICIT), specs_of(subject, CLASSES)[0])
    assert_trees_close(jax.jit(with_gradients(subject.on("cpu")))(placed), expected)


@crossed(("name", "how"), ROW_SUBJECTS, ["explicit", "axis_name"], one_in=2)
def test_second_derivatives_along_a_sharded_axis(name, how):
    @over_floats
    def twice(f):
        return lambda a: jax.jvp(with_gradients(f), (a,), (jax.tree.map(jnp.cos, a),))

    subject, mesh = SUBJECTS[name], make_mesh(EXPLICIT, EXPLICIT)
    arrays = subject.arrays(k=8)
    ours = subject.on("cpu") if how == "explicit" else split_rows(subject, mesh)
    placed = place(arrays, mesh, specs_of(subject, CLASSES)[0])
    with jax.set_mesh(mesh):
        actual = run_sharded(twice(ours), placed, shard_size=largest(arrays) // 4)
    assert_trees_close(actual, in_float64(twice(subject.reference), arrays))


@row_subjects
def test_a_sharded_softmax_axis_on_an_auto_mesh(name):
    """The reductions run on shards. softmax and log_softmax gather the rows, and stay right."""
    subject, mesh = SUBJECTS[name], make_mesh(AUTO, AUTO)
    arrays, expected = case(name, b=2, q=3, k=4096)
    placed = place(arrays, mesh, specs_of(subject, CLASSES)[0])
    function = with_gradients(subject.on("cpu"))
    if "k" in subject.result_axes[0]:
        assert_trees_close(jax.jit(function)(placed), expected)
    else:
        assert_trees_close(run_sharded(function, placed, shard_size=largest(arrays) // 4), expected)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("backend_name", ["cpu", pytest.param("xla", marks=pytest.mark.optimised)])
def test_special_values_in_some_devices_pieces(name, backend_name):
    inf, nan, lowest = np.inf, np.nan, np.finfo(np.float32).min
    rows = [[-inf, -inf, 1, 2], [-inf] * 4, [1, inf, 2, 3], [1, 2, 3, nan], [lowest] * 4]
    x = np.float32([*rows, [nan, inf, 1e4, 1e4 + 1], [nan] * 4])
    where = np.array([[True] * 4] * len(rows) + [[False, False, True, True], [False] * 4])
    function = functools.partial(getattr(jax_softmax, name), axis_name="i", backend=backend_name)
    mapped = jax.pmap(
        lambda x, w: function(x, -1, where=w), "i", in_axes=1, devices=jax.devices("cpu")
    )
    pieces = np.asarray(mapped(x[..., None], where[..., None]))
    actual = pieces[0] if name == "logsumexp" else pieces[..., 0].T
    assert_close(actual, getattr(oracle, name)(x, -1, where=where), log_form=name != "softmax")


@pytest.mark.parametrize("name", ["log_softmax", "cross_entropy", *DISTRIBUTIONS])
def test_rows_whose_pieces_lie_far_apart(name):
    """Pieces that are empty, all stand-ins or far below the others, and one confident row."""
    x = random_values((5, 4, 3))
    x[0, 1:3], x[1, 2], x[2] = -np.inf, np.finfo(np.float32).min, x[2] + [[-50], [0], [9], [-1e9]]
    x[3], x[4, 0, 1] = x[3] + 1e7, 25
    x = x.reshape(5, 12)
    arrays = {"x": x} | second_inputs(name, x)
    if "q_logits" in arrays:
        arrays["q_logits"] += x
    if "targets" in arrays:
        arrays["targets"][:3, 3:] = 0
    if "labels" in arrays:
        arrays["labels"][:] = 1
    options = {"cross_entropy": {"label_smoothing": 0.1}, "log_softmax": {"sink": 1.0}}
    options = options.get(name, {"temperature": 0.7})
    exact = oracle.Call(name, **arrays, **options)
    cotangent = random_values(exact.value.shape, seed=1)

    def with_gradient(x, **others):
        call = functools.partial(getattr(jax_softmax, name), backend="cpu", **others, **options)
        value, pullback = jax.vjp(call, x)
        return value, pullback(jnp.zeros_like(value) + cotangent)[0]

    placed = place(x, make_mesh(EXPLICIT, EXPLICIT), jax.P(None, ("x", "y")))
    value, gradient = jax.jit(with_gradient)(**arrays | {"x": placed})
    assert_close(value, exact.value, log_form=True)
    judge_gradients(exact, cotangent, {"x": np.asarray(gradient)})


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("wrt", ["x", "scale"])
def test_a_sink_along_a_row_that_vmap_names(name, wrt):
    arrays = {
        "x": random_values((3, 8)),
        "scale": np.array(0.7, "f4"),
        "sink": np.float32([0, 1, 9]),
    }
    cotangent = random_values((3, 8), seed=1)

    def whole(varied):
        x, scale, sink = (arrays | varied).values()
        piece = functools.partial(getattr(jax_softmax, name), scale=scale, sink=sink, axis_name="i")
        return jax.vmap(piece, 1, 1, "i")(x.reshape(3, 2, 4)).reshape(3, 8)

    varied = {key: arrays[key] for key in (wrt, "sink")}
    (gradients,) = jax.jit(lambda varied: jax.vjp(whole, varied)[1](cotangent))(varied)
    judge_gradients(oracle.Call(name, **arrays), cotangent, jax.tree.map(np.asarray, gradients))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_several_reduced_axes_with_the_first_sharded(kind):
    x, mesh = random_values((4, 2, 1024)), make_mesh(kind, kind)
    placed = place(x, mesh, jax.P(("x", "y")))
    function = functools.partial(jax_softmax.logsumexp, backend="cpu")
    actual = run_sharded(function, placed, shard_size=x.size // 4)
    assert_close(actual, oracle.logsumexp(x), log_form=True)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "spec", [jax.P("x", "y"), jax.P(("x", "y")), jax.P(None, "y", "x")], ids=str
)
def test_every_device_gets_a_broadcast_mask(kind, spec):
    """XLA would send a broadcast axis of size 1 to the first device, and padding to the others."""
    x, where = random_values((16, 10, 4, 5)), random_mask((4, 5))
    function = functools.partial(jax_softmax.softmax, where=where, scale=0.5, backend="cpu")
    actual = run_sharded(function, place(x, make_mesh(kind, kind), spec), shard_size=x.size // 4)
    assert_close(actual, oracle.softmax(x, where=where, scale=0.5))


def test_a_broadcast_operand_on_an_unevenly_sharded_batch():
    x, bias = random_values((7, 3, 5)), random_values((5,), seed=1)
    sharding = NamedSharding(make_mesh(AUTO, AUTO), jax.P(("x", "y")))

    def function(x):
        x = jax.lax.with_sharding_constraint(x, sharding)
        return jax_softmax.softmax(x, bias=bias, backend="cpu")

    assert_close(jax.jit(function)(x), oracle.softmax(x, bias=bias))


def test_copies_of_a_broadcast_operand_respect_the_handlers_limit_on_switches():
    """Axes of size 2 are copied in full, and those of size 5 are not."""
    x = random_values((2, 5) * 4 + (3,))
    function = functools.partial(jax_softmax.softmax, scale=0.5, backend="cpu")
    placed = place(x, make_mesh(AUTO, AUTO), jax.P("x", None, "y"))
    assert_close(
        run_sharded(function, placed, shard_size=x.size // 4), oracle.softmax(x, scale=0.5)
    )


def test_scratch_is_sharded_with_the_rows_on_cuda():
    sharding = NamedSharding(make_mesh(AUTO, AUTO), jax.P("x"))
    x = jax.ShapeDtypeStruct((8, 2**16), jnp.float32, sharding=sharding)
    text = jax.jit(jax_softmax.softmax).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "([i, j])->([i, k], [i, l]) {i=8, j=65536, k=65536, l=512}" in text
