"""Holds a fused function against the same code in float64, and proves which kernels ran."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np

import jax_softmax
from support import random_values
from support.compiler import in_float64

SHAPE = BATCH, LENGTH, CLASSES = 2, 6, 200


def operands(dtype="float32", seed=0):
    """The arrays that the spellings share. Row (0, 1) of `holes` keeps nothing."""
    rng = np.random.default_rng(seed)
    holes = rng.random(SHAPE) < 0.7
    holes[0, 1] = False
    labels = rng.integers(CLASSES, size=SHAPE[:2]).astype(np.int32)
    wild = labels.copy()
    wild[0, :3] = -1, -CLASSES - 1, CLASSES
    mask = rng.random(CLASSES) < 0.7
    mask[labels] = True
    floats = {
        "x": random_values(SHAPE, seed=seed),
        "y": random_values(SHAPE, seed=seed + 1),
        "targets": rng.random(SHAPE) * (rng.random(SHAPE) < 0.8) / 80,
        "bias": rng.normal(size=SHAPE[1:]),
        "vector": rng.random(CLASSES),
        "column": rng.random((BATCH, LENGTH, 1)) + 0.5,
        "scalar": np.array(0.7),
    }
    fixed = {"labels": labels, "wild": wild, "mask": mask, "holes": holes, "tokens": labels % 3 > 0}
    return {name: np.asarray(array).astype(dtype) for name, array in floats.items()}, fixed


def on_operands(spelling):
    return lambda floats, fixed: spelling(types.SimpleNamespace(**floats, **fixed))


def wide(x):
    """`astype(float32)`, which leaves the reference in float64."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def kernels_in(lowered):
    """The ops of the program's custom calls."""
    return re.findall(r'custom_call @jax_softmax_rows_v1.*? op = "(\w+)"', lowered.as_text())


def fuse_small(function):
    """On a GPU a launch outweighs a test's arrays, so tests of meaning plan as for a CPU."""
    return jax_softmax.fuse(function, platform="cpu")


def with_gradients(function):
    """The results, and the first argument's gradient under fixed, uneven cotangents."""

    def cotangent(result):
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return np.zeros(result.shape, jax.dtypes.float0)
        steps = np.arange(result.size).reshape(result.shape) % 7 / 4 - 0.625
        return jnp.zeros_like(result) + steps.astype(result.dtype)

    def run(first, *others):
        results, pullback = jax.vjp(lambda first: function(first, *others), first)
        return results, pullback(jax.tree.map(cotangent, results))[0]

    return run


def check(function, *args, transform=with_gradients, uses_kernels=True, is_exact=True):
    """Compares `transform(fuse(function))` with `transform(function)`. Returns the kernels.

    Code that loses digits itself is not `is_exact`, and runs in its own dtypes, not in float64.
    """
    lowered = jax.jit(transform(fuse_small(function))).lower(*args)
    kernels = kernels_in(lowered)
    assert uses_kernels in (None, bool(kernels)), fuse_small(function).explain(*args)
    actual = lowered.compile({"xla_backend_optimization_level": 0})(*args)
    types = jax.eval_shape(transform(function), *args)
    assert jax.tree.map(_type, actual) == jax.tree.map(_type, types)

    dtypes = [leaf.dtype for leaf in jax.tree.leaves(args) if _is_float(leaf)]
    tolerance = 3e-5 if min(dtype.itemsize for dtype in dtypes) == 4 else 2**-6
    stock = transform(function)
    expected = in_float64(stock, *args) if is_exact else jax.jit(stock)(*args)
    for (path, wanted), got in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True
    ):
        assert_alike(got, wanted, tolerance, jax.tree_util.keystr(path))
    return kernels


def assert_alike(actual, expected, tolerance=3e-5, name=""):
    """By norm. Special values match in place, but for a gradient that the code makes NaN."""
    actual, expected = (np.asarray(array).astype(float) for array in (actual, expected))
    is_huge = ~(np.abs(expected) < 1e8)
    is_free = np.isnan(expected) & name.startswith("[1]")
    special = is_huge & ~is_free
    np.testing.assert_allclose(actual[special], expected[special], tolerance, err_msg=name)
    error, size = (
        np.linalg.norm(a[~is_huge])
        for a in (np.where(is_huge, 0, actual) - np.where(is_huge, 0, expected), expected)
    )
    assert error <= tolerance * size + 2e-6, f"{name} is off by {error}, of {size}"


def _type(array):
    return array.shape, array.dtype


def _is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)
