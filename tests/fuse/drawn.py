"""Runs a drawn program in a drawn setting, with and without `fuse`, and in float64.

A rule's test supplies `draw(rng) -> Program`. This adds what surrounds the program: a loop or a
call inside `fuse`, a transformation outside it, and a mesh.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from jax_softmax import fuse
from jax_softmax._fuse.model import cost
from support.compiler import in_float64

DEVICES = 4
_MOST_TRIES = 50


@dataclasses.dataclass
class Program:
    """`function(floats, fixed)` returns two pytrees: results with a gradient, and auxiliary ones.

    Both arguments are dicts of NumPy arrays. One whose first axis has the size `DEVICES` is
    sharded along it, and every result must have that axis first.
    """

    function: Callable
    floats: dict
    fixed: dict
    description: str
    tolerance: float = 1e-4  # Of an entry, over the size of its row.
    platform: str = "cpu"  # The one that `fuse` plans for.


def _pattern(array):
    """Fixed and uneven, with some zeros. It serves as a cotangent and as a direction."""
    steps = (np.arange(array.size).reshape(array.shape) % 7 - 2) / 4
    return jnp.zeros_like(array) + steps.astype(array.dtype)


def _gradient(function):
    def run(floats, fixed):
        results, pullback, extras = jax.vjp(lambda f: function(f, fixed), floats, has_aux=True)
        return results, extras, {"derivative": pullback(jax.tree.map(_pattern, results))}

    return run


def _tangent(function):
    def run(floats, fixed):
        directions = jax.tree.map(_pattern, floats)
        results, tangents = jax.jvp(lambda f: function(f, fixed)[0], (floats,), (directions,))
        return results, {"derivative": tangents}

    return run


def _second_derivative(function):
    return _tangent(lambda *args: (_gradient(function)(*args)[2], None))


def _doubled(floats):
    return jax.tree.map(lambda array: jnp.stack([array, array / 2]), floats)


def _gradient_of_vmap(function):
    mapped = jax.vmap(function, (0, None), 1)
    return _gradient(lambda floats, fixed: mapped(_doubled(floats), fixed))


def _vmap_of_gradient(function):
    return lambda floats, fixed: jax.vmap(_gradient(function), (0, None))(_doubled(floats), fixed)


TRANSFORMATIONS = {
    "gradient": _gradient,
    "value": lambda function: function,
    "tangent": _tangent,
    "gradient of a checkpoint": lambda function: _gradient(jax.checkpoint(function)),
    "second derivative": _second_derivative,
    "gradient of vmap": _gradient_of_vmap,
    "vmap of gradient": _vmap_of_gradient,
}


def _in_scan(function):
    def run(floats, fixed):
        results = jax.lax.scan(lambda c, _: (c, function(c, fixed)), floats, length=2)[1]
        return jax.tree.map(lambda stacked: stacked[1], results)

    return run


def _in_cond(function):
    def run(floats, fixed):
        def other(floats):
            return function(jax.tree.map(lambda array: array / 2, floats), fixed)

        return jax.lax.cond(fixed["true"], lambda floats: function(floats, fixed), other, floats)

    return run


def _in_while(function):
    def run(floats, fixed):
        def again(state):
            return ~state[0], function(floats, fixed)

        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, floats, fixed))
        return jax.lax.while_loop(lambda state: state[0], again, (fixed["true"], start))[1]

    return run


def _in_shard_map(function):
    def run(floats, fixed):
        if jax.sharding.get_abstract_mesh().empty:
            return function(floats, fixed)
        specs = jax.tree.map(_spec, (floats, fixed))
        return jax.shard_map(function, in_specs=specs, out_specs=jax.P("d"))(floats, fixed)

    return run


CONTAINERS = {
    "directly": lambda function: function,
    "in a jit": jax.jit,
    "in a checkpoint": jax.checkpoint,
    "in a scan": _in_scan,
    "in a cond": _in_cond,
    "in a while loop": _in_while,
    "in a shard_map": _in_shard_map,
}
MESHES = {"no mesh": None, "Explicit": AxisType.Explicit, "Auto": AxisType.Auto}


def _spec(array):
    return jax.P("d") if array.shape[:1] == (DEVICES,) else jax.P()


def _setting(seed, rng):
    """The transformations come in turn, so that a short run has them all."""
    transformation = list(TRANSFORMATIONS)[seed % len(TRANSFORMATIONS)]
    container = rng.choice(["directly", *CONTAINERS])
    if container == "in a while loop":  # It has no reverse mode.
        transformation = rng.choice(["value", "tangent"])
    meshes = ["no mesh"] * 2 * (container != "in a shard_map") + ["Explicit", "Auto"]
    return str(transformation), str(container), str(rng.choice(meshes))


@contextlib.contextmanager
def _placed(arguments, kind):
    if kind is None:
        yield arguments
        return
    mesh = jax.make_mesh((DEVICES,), ("d",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        yield jax.tree.map(lambda a: jax.device_put(a, NamedSharding(mesh, _spec(a))), arguments)


def whatever_it_costs():
    """A rewrite that loses on a test's sizes may win on others, so it must be right too."""
    return mock.patch.object(cost, "objection", return_value=None)


def _is_rewritten(program):
    """One that `fuse` leaves as it is would test nothing."""
    with whatever_it_costs():
        report = fuse(program.function, platform=program.platform).explain(
            program.floats, program.fixed
        )
    return any(finding.kernel for finding in report)


def check_draw(draw, seed):
    """Returns the text of the fused program, so that the caller can see which kernels ran."""
    rng = np.random.default_rng(seed)
    program = next(filter(_is_rewritten, (draw(rng) for _ in range(_MOST_TRIES))))
    transformation, container, mesh = _setting(seed, rng)
    transform, function = TRANSFORMATIONS[transformation], CONTAINERS[container](program.function)
    arguments = program.floats, program.fixed | {"true": np.array(True)}
    try:
        exact = in_float64(transform(program.function), *arguments)
        try:
            with _placed(arguments, MESHES[mesh]) as placed:
                stock = jax.jit(transform(function))(*placed)
        except Exception as error:
            if mesh != "Explicit" or "shard" not in f"{type(error)} {error}".lower():
                raise
            mesh = "no mesh"  # JAX has no rule for some of the program's own steps.
            stock = jax.jit(transform(function))(*arguments)
        with _placed(arguments, MESHES[mesh]) as placed, whatever_it_costs():
            lowered = jax.jit(transform(fuse(function, platform=program.platform))).lower(*placed)
            actual = lowered.compile()(*placed)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, stock)
        _assert_all_alike(actual, stock, exact, program.tolerance)
    except Exception as error:
        error.add_note(f"Seed {seed}: {program.description}; {container}; {transformation}; {mesh}")
        raise
    return lowered.as_text()


def _assert_all_alike(actual, stock, exact, tolerance):
    stock = {jax.tree_util.keystr(p): np.asarray(a) for p, a in jax.tree.leaves_with_path(stock)}
    # Where one operand's second derivative is NaN, so may be that of another of its shape.
    second = [name for name in stock if name.count("derivative") > 1]
    for name, other in itertools.product(second, second):
        if stock[name].shape == stock[other].shape:
            stock[name] = np.where(np.isnan(stock[other]), stock[other], stock[name])
    for name, got, precise in zip(stock, *map(jax.tree.leaves, (actual, exact)), strict=True):
        assert_like_either(got, stock[name], precise, tolerance, name)


def assert_like_either(actual, stock, exact, tolerance, name=""):
    """Each entry is near float64's, or near stock's where the code's own dtype decides.

    An entry is free where stock has NaN, and in a derivative so is the rest of that row.
    """
    actual, stock, exact = (np.atleast_1d(a).astype(np.float64) for a in (actual, stock, exact))
    is_free = np.isnan(stock)
    if "derivative" in name:
        is_free |= ~np.isfinite(stock).all(-1, keepdims=True)

    def largest_in_row(array):
        return np.where(np.abs(array) < 1e3, np.abs(array), 0).max(-1, keepdims=True)

    with np.errstate(invalid="ignore"):
        size = largest_in_row(exact) + 1e-2
        if "derivative" in name:  # Two readers' gradients may cancel, after each was rounded.
            size = np.maximum(size, np.median(size))
        # Where the code rounds badly, as beside a fill of 1e4, two right results differ as much.
        slack = np.minimum(4 * largest_in_row(stock - exact), size / 8)
        is_near = [
            (actual == wanted)
            | np.isfinite(wanted)
            & (np.abs(actual - wanted) <= tolerance * (size + np.abs(wanted)) + slack)
            for wanted in (stock, exact)
        ]
    wrong = np.argwhere(~(is_free | is_near[0] | is_near[1]))
    at = tuple(wrong[:4].T)
    assert not len(wrong), (
        f"{name} at {wrong[:4].tolist()}: {actual[at]}, against {stock[at]}, "
        f"and {exact[at]} in float64"
    )


def check_draws(draw, request, quick, large):
    """`quick` seeds, or `large` under --large-draw. Returns the fused programs' texts."""
    count = large if request.config.getoption("--large-draw") else quick
    return [check_draw(draw, seed) for seed in range(count)]
