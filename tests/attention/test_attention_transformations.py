"""Attention under JAX's transformations, against the same call made plainly or in float64."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import (
    BACKWARD,
    FORWARD,
    LOWEST,
    assert_right,
    attend,
    cotangents,
    inputs,
    normal,
    split,
    with_gradients,
)

import jax_softmax
from support import custom_calls
from support.compiler import in_float64

pytestmark = pytest.mark.backends("cpu", "cuda")
rng = np.random.default_rng(0)


def with_every_option(batch):
    return inputs(40, 72, batch=batch) | {
        "scale": np.asarray(0.2, np.float32),
        "softcap": 8.0,
        "bias": normal(rng, (*batch, 4, 40, 72)),
        "where": rng.random((*batch, 1, 40, 72)) < 0.8,
        "causal": True,
        "query_offset": np.full(batch, 30, np.int32),
        "lengths": np.asarray(rng.integers(50, 72, batch), np.int32),
        "sink": normal(rng, 4),
        "dropout_mask": rng.random((40, 72)) < 0.9,
        "return_lse": True,
    }


@pytest.mark.parametrize(
    "mapped",
    [("query",), ("key", "value", "lengths"), ("where", "query_offset"), ("scale", "sink", "bias")],
    ids="-".join,
)
def test_vmap_gives_each_example_its_own_gradients(backend, mapped):
    calls = [with_every_option(()) for _ in range(2)]
    calls[1] = calls[0] | {
        name: np.roll(x, 1) if (x := calls[1][name]).ndim else np.asarray(x - x.dtype.type(3))
        for name in mapped
    }
    arrays, static = split(calls[0] | {"backend": backend})
    arrays |= {name: np.stack([call[name] for call in calls]) for name in mapped}
    axes = {name: 0 if name in mapped else None for name in arrays}
    found = jax.jit(jax.vmap(with_gradients(static), (axes, None)))(arrays, cotangents(calls[0]))
    for number, call in enumerate(calls):
        assert_right({name: x[number] for name, x in found.items()}, call)


def test_the_gradient_of_vmap_sums_over_what_is_shared(backend):
    call = inputs(40, 72) | {"bias": normal(rng, (4, 40, 72)), "sink": normal(rng, 4)}

    def each(query, key, value, **shared):
        one = functools.partial(jax_softmax.attention, **shared, backend=backend)
        return {"output": jax.vmap(one)(query, key, value)}

    assert_right(jax.jit(with_gradients({}, each))(call, cotangents(call)), call)


def stock(query, key, value):
    key, value = (jnp.repeat(x, 2, -2) for x in (key, value))
    scores = jnp.einsum("bthd,bshd->bhts", query, key) / 8
    weights = jax.nn.softmax(scores, where=np.tri(24, dtype=bool))
    return jnp.einsum("bhts,bshd->bthd", weights, value)


def squares(function):
    return lambda *arrays: jnp.sum(function(*arrays).astype(float) ** 2)


def forward_mode(function):
    return lambda q, k, v: jax.jvp(function, (q, k, v), (q[::-1], v, k))[1]


def scanned(function):
    def step(query, key, value):
        layer = jax.checkpoint(lambda x, _: (x + function(x, key, value), None))
        return jax.lax.scan(layer, query, length=2)[0]

    return step


TRANSFORMATIONS = {
    "jvp": forward_mode,
    "jvp of grad": lambda f: forward_mode(jax.grad(squares(f), 1)),
    "grad of grad": lambda f: jax.grad(squares(jax.grad(squares(f))), 1),
    "grad of jvp": lambda f: jax.grad(squares(forward_mode(f))),
    "remat in scan": lambda f: jax.grad(squares(scanned(f)), 2),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_derivatives(backend, transform):
    arrays = list(inputs(24, 24, dtype=jnp.float16).values())
    ours = functools.partial(jax_softmax.attention, causal=True, backend=backend)
    got, want = jax.jit(transform(ours))(*arrays), in_float64(transform(stock), *arrays)
    assert np.linalg.norm(np.asarray(got, np.float64) - want) < 2**-8 * np.linalg.norm(want)


def test_an_export_for_both_platforms(backend):
    call = with_every_option((2,))
    arrays, static = split(call)
    export = jax.export.export(
        jax.jit(with_gradients(static)),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_softmax.EXPORT_CHECKS,
    )
    exported = export(arrays, cotangents(call))
    assert FORWARD in exported.mlir_module() and BACKWARD in exported.mlir_module()
    assert_right(exported.call(arrays, cotangents(call)), call)


def kept_program(trains_on, cotangents, decodes_on):
    """What exported_attention.bin holds, for "cpu" and "cuda"."""
    static = split(with_every_option((2,)))[1]
    return with_gradients(static)(trains_on, cotangents), attend(**decodes_on, fill=LOWEST)


def kept_calls():
    decoding = inputs(1, 1024) | {"where": np.arange(1024) < np.reshape([0, 700], (2, 1, 1, 1))}
    return with_every_option((2,)), decoding


def test_a_program_exported_earlier_still_runs(backend):
    """Users hold such files. If it stops running, mend the handlers: never export it again."""
    pytest.importorskip("flatbuffers", reason="jax.export needs flatbuffers for bytes")
    kept = Path(__file__).with_name("exported_attention.bin")
    loaded = jax.export.deserialize(bytearray(kept.read_bytes()))
    assert all(name in loaded.mlir_module() for name in (FORWARD, BACKWARD, "pack_mask_v1"))
    training, decoding = kept_calls()
    trained, decoded = loaded.call(split(training)[0], cotangents(training), decoding)
    assert_right(trained, training)
    assert_right(decoded, decoding | {"fill": LOWEST})


def test_an_export_with_symbolic_sizes(backend):
    call = inputs(150, 150) | {"causal": True, "where": rng.random((2, 1, 1, 150)) < 0.9}
    arrays, static = split(call | {"backend": backend})
    shapes = dict.fromkeys(("query", "key", "value"), "b, t, ...") | {"where": "b, 1, 1, t"}
    operands = arrays, cotangents(call)
    types = jax.export.symbolic_args_specs(operands, (shapes, "b, t, ..."))
    step = jax.jit(with_gradients(static))
    exported = jax.export.export(step, disabled_checks=jax_softmax.EXPORT_CHECKS)(*types)
    assert_right(exported.call(*operands), call)


def test_on_cuda_each_pass_is_one_call_and_no_product():
    call = with_every_option((2,))
    arrays, static = split(call)
    traced = jax.jit(with_gradients(static)).trace(arrays, cotangents(call))
    lowered = traced.lower(lowering_platforms=("cuda",))
    assert [name for name in custom_calls(lowered) if "attention" in name] == [FORWARD, BACKWARD]
    assert "dot_general" not in lowered.as_text()
