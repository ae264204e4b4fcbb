"""Attention on meshes. Values come from CPU devices, and the CUDA calls' shards from a compiler."""

import re

import jax
import numpy as np
import pytest
from attention_cases import (
    BACKWARD,
    FORWARD,
    assert_right,
    attend,
    cotangents,
    inputs,
    normal,
    split,
    with_gradients,
)
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

from support import h100

rng = np.random.default_rng(0)
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
BY_HEADS = P("data", None, "model")
SPECS = {
    **dict.fromkeys(("query", "key", "value", "output", "lse"), BY_HEADS),
    **dict.fromkeys(("where", "lengths"), P("data")),
    **dict.fromkeys(("bias", "sink"), P("model")),
}


def sharded_call(key_heads=2, tokens=24):
    return inputs(tokens, tokens, batch=(4,), heads=(4, key_heads)) | {
        "scale": np.asarray(0.1, np.float32),
        "bias": normal(rng, (4, tokens, tokens)),
        "where": rng.random((4, 1, tokens, tokens)) < 0.8,
        "lengths": np.array([24, 3, 10, 20], np.int32),
        "sink": normal(rng, 4),
        "causal": True,
        "return_lse": True,
    }


def mesh_of(kind, devices):
    return Mesh(np.reshape(devices[:4], (2, 2)), ("data", "model"), (kind, kind))


def lowered_on(mesh, call, specs, function=attend):
    arrays, static = split(call)

    def types(arrays):
        return {
            name: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(name, P()))
            )
            for name, x in arrays.items()
        }

    return jax.jit(with_gradients(static, function)).lower(types(arrays), types(cotangents(call)))


def checked_on(mesh, call, specs, function=attend):
    compiled = lowered_on(mesh, call, specs, function).compile()
    assert_right(compiled(split(call)[0], cotangents(call)), call)
    return compiled.as_text()


def moves(text):
    return re.findall(r"all-gather|all-to-all|collective-permute", text)


@each_kind
def test_batch_and_heads_stay_local(kind):
    assert not moves(checked_on(mesh_of(kind, jax.devices("cpu")), sharded_call(), SPECS))


@each_kind
def test_one_key_head_for_heads_that_are_split(kind):
    specs = SPECS | {"key": P("data"), "value": P("data")}
    checked_on(mesh_of(kind, jax.devices("cpu")), sharded_call(key_heads=1), specs)


@each_kind
def test_a_split_sequence_is_right(kind):
    specs = dict.fromkeys(("query", "key", "value", "output", "lse"), P("data", "model"))
    checked_on(mesh_of(kind, jax.devices("cpu")), sharded_call(), specs)


@pytest.mark.parametrize("check_vma", [True, False])
def test_under_shard_map(check_vma):
    mesh = mesh_of(AxisType.Auto, jax.devices("cpu"))

    def on_each(causal, return_lse, **arrays):
        return jax.shard_map(
            lambda arrays: attend(causal=causal, return_lse=return_lse, **arrays),
            mesh=mesh,
            in_specs=({name: SPECS.get(name, P()) for name in arrays},),
            out_specs=BY_HEADS,
            check_vma=check_vma,
        )(arrays)

    assert not moves(checked_on(mesh, sharded_call(), SPECS, on_each))


@each_kind
def test_each_gpu_calls_the_kernels_on_its_own_shard(kind):
    pytest.importorskip("jax_cuda13_plugin", reason="compiling for an H100 needs the CUDA plugin")
    call = sharded_call(tokens=256)
    text = lowered_on(mesh_of(kind, h100.devices(4)), call, SPECS).compile().as_text()
    assert not moves(text)
    for target in (FORWARD, BACKWARD):
        (line,) = (line for line in text.splitlines() if f'"{target}"' in line)
        assert "bf16[2,1,256,2,64]" in line.partition("custom-call(")[0]
