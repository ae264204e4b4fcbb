"""A model on a mesh gets the kernels that one device gets, and no collective more than stock."""

import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_softmax
from fuse.attention_checks import at_any_size, attention_calls, for_a_gpu
from fuse.compare import assert_alike, fuse_small, kernels_in, wide
from support import h100, random_values

__all__ = ["at_any_size"]
pytestmark = pytest.mark.usefixtures("on_the_cpu")

P = jax.P
B, T, K, G, D, WIDTH = 4, 64, 2, 2, 8, 16
SPECS = {  # Of the batch, the heads' projections and the embedding.
    "data-parallel": (P(("data", "model")), P(), P()),
    "FSDP": (P(("data", "model")), P(("data", "model")), P(None, ("data", "model"))),
    "heads and classes split": (P("data"), P(None, "model"), P("model")),
}
_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
_COLLECTIVE = rf"= (.*?) (?:{_KINDS})(?:-start)?\("


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def attend(q, k, v, is_token, mark=lambda scores: scores):
    scores = jnp.einsum("bthd,bshd->bhts", q, jnp.repeat(k, G, 2))
    mask = jnp.tri(q.shape[1], dtype=bool) & is_token[:, None, None]
    weights = jax.nn.softmax(jnp.where(mask, wide(mark(scores)), -1e30)).astype(v.dtype)
    return jnp.einsum("bhts,bshd->bthd", weights, jnp.repeat(v, G, 2))


def loss(params, x, labels):
    q, k, v = (jnp.einsum("btw,whd->bthd", x, params[name]) for name in "qkv")
    x = jnp.einsum("bthd,whd->btw", attend(q, k, v, labels > 20), params["q"])
    log_probs = jax.nn.log_softmax(wide(x @ params["embedding"].T))
    return -(jax.nn.one_hot(labels, log_probs.shape[-1]) * log_probs).sum(-1).mean()


def arguments(layout, classes, dtype):
    batch, heads, embedding = SPECS[layout]

    def placed(shape, spec):
        array = random_values(shape, spread=0.4, seed=shape[1]).astype(dtype)
        return jax.device_put(array, NamedSharding(mesh_of(), spec))

    params = {n: placed((WIDTH, K * (G if n == "q" else 1), D), heads) for n in "qkv"}
    params["embedding"] = placed((classes, WIDTH), embedding)
    labels = np.arange(B * T, dtype=np.int32).reshape(B, T)
    return (
        params,
        placed((B, T, WIDTH), batch),
        jax.device_put(labels, NamedSharding(mesh_of(), batch)),
    )


def collectives(program):
    """The most entries of an array in each."""
    shapes = (re.findall(r"\[([\d,]*)\]", types) for types in re.findall(_COLLECTIVE, program))
    return [max(math.prod(map(int, filter(None, s.split(",")))) for s in own) for own in shapes]


def compare(function, fused, *args):
    """Returns the lowered program, and the collectives of stock's and of ours."""
    lowered = [jax.jit(jax.value_and_grad(f)).lower(*args) for f in (function, fused)]
    programs = [program.compile() for program in lowered]
    for expected, actual in zip(*(jax.tree.leaves(p(*args)) for p in programs), strict=True):
        assert_alike(actual, expected, 3e-5 if actual.dtype == "float32" and actual.ndim else 2**-6)
    return lowered[1], *(collectives(program.as_text()) for program in programs)


@pytest.mark.parametrize(
    ("layout", "classes", "platform"),
    [
        ("data-parallel", 509, "cpu"),
        pytest.param("data-parallel", 510, "gpu", marks=pytest.mark.exhaustive),
        pytest.param("FSDP", 512, "cpu", marks=pytest.mark.exhaustive),
        ("FSDP", 509, "gpu"),
        ("heads and classes split", 510, "cpu"),
        pytest.param("heads and classes split", 512, "gpu", marks=pytest.mark.exhaustive),
    ],
)
def test_a_training_step_on_an_auto_mesh(layout, classes, platform, at_any_size):
    args = arguments(layout, classes, "float32" if platform == "cpu" else jnp.bfloat16)
    fused = jax_softmax.fuse(loss, platform=platform)
    lowered, stock, ours = compare(loss, fused, *args)
    if platform == "cpu":
        assert {"softmax", "softmax_grad", "loss"} <= set(kernels_in(lowered))
    else:
        assert attention_calls(fused, *args)
    assert len(ours) <= len(stock)
    assert max(ours) <= max(stock) < B * T * classes // 4


@pytest.mark.parametrize(
    ("classes", "devices"), [(50257, 2), (30522, 8), (32000, 32), (151936, 256), (1000, 8)]
)
def test_a_loss_of_any_width_is_taken_on_an_auto_mesh(classes, devices):
    def head(logits, labels):
        return jnp.take_along_axis(jax.nn.log_softmax(wide(logits)), labels, -1).mean()

    mesh = jax.sharding.AbstractMesh((devices,), ("data",), (AxisType.Auto,))
    logits, labels = (
        jax.ShapeDtypeStruct((256, n), dtype, sharding=NamedSharding(mesh, P("data")))
        for n, dtype in ((classes, jnp.bfloat16), (1, jnp.int32))
    )
    traced = jax.jit(jax.grad(fuse_small(head))).trace(logits, labels)
    assert "loss" in kernels_in(traced.lower(lowering_platforms=("cpu",)))


def test_a_direct_softmax_keeps_its_kernel_on_an_auto_mesh():
    x = jax.device_put(jnp.ones((8, 512)), NamedSharding(mesh_of(), P("data")))
    function = fuse_small(lambda x: jax_softmax.softmax(x * 2))
    assert kernels_in(jax.jit(function).lower(x)) == ["softmax"]


def attention_inputs(mesh, spec):
    qkv = [random_values((B, T, h, D), spread=1, seed=n) for n, h in enumerate((K * G, K, K))]
    qkv = [jax.device_put(x.astype(jnp.bfloat16), NamedSharding(mesh, spec)) for x in qkv]
    is_token = np.arange(T) >= np.arange(B)[:, None]
    return qkv, jax.device_put(is_token, NamedSharding(mesh, P(spec[0])))


def energy(function):
    return lambda qkv, is_token: jnp.square(wide(function(*qkv, is_token))).sum()


def test_a_split_sequence_gives_the_right_result(at_any_size):
    function, args = energy(attend), attention_inputs(mesh_of(), P("data", "model"))
    assert attention_calls(for_a_gpu(function), *args)
    compare(function, for_a_gpu(function), *args)


@pytest.mark.parametrize("is_split", [False, True])
def test_a_constraint_on_the_scores_is_kept(is_split, at_any_size):
    spec = P("data", None, None, "model") if is_split else P("data", "model")

    def mark(scores):
        return jax.lax.with_sharding_constraint(scores, NamedSharding(mesh_of(), spec))

    fused = for_a_gpu(energy(lambda *arrays: attend(*arrays, mark)))
    args = attention_inputs(mesh_of(), P(None))
    assert ("a sequence is split" in str(fused.explain(*args))) == is_split
    if not is_split:
        assert '[{"data"}, {}, {"model"}, {}]' in jax.jit(fused).lower(*args).as_text()


def test_attention_on_an_explicit_mesh(at_any_size):
    def grouped(q, k, v, is_token):
        scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(B, T, K, G, D), k).reshape(B, T, -1, T)
        weights = jax.nn.softmax(jnp.where(is_token[:, None, None], wide(scores), -1e30))
        return jnp.einsum("btkgs,bskd->btkgd", weights.astype(v.dtype).reshape(B, T, K, G, T), v)

    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        function, args = energy(grouped), attention_inputs(mesh, P("data", None, "model"))
        assert attention_calls(for_a_gpu(function), *args)
        _, stock, ours = compare(function, for_a_gpu(function), *args)
    assert ours == stock


def test_attention_inside_shard_map(at_any_size):
    spec = P("data", None, "model")
    local = jax.shard_map(attend, mesh=mesh_of(), in_specs=(*[spec] * 3, P("data")), out_specs=spec)
    function, args = energy(local), attention_inputs(mesh_of(), spec)
    assert attention_calls(for_a_gpu(function), *args)
    _, stock, ours = compare(function, for_a_gpu(function), *args)
    assert ours == stock


@pytest.mark.exhaustive
def test_the_cuda_kernels_are_split_over_four_h100s():
    for layout, (stock, ours, kernels) in h100.printed_by(__name__).items():
        assert kernels == 2, layout
        assert len(ours) <= len(stock) and sum(ours) <= 1.01 * sum(stock), layout


def compiled_for_h100s(layout):
    """The collectives of stock's step and of ours, and our calls of the attention kernels."""
    mesh = jax.sharding.Mesh(np.reshape(h100.devices(4), (2, 2)), ("data", "model"))
    batch, heads, embedding = SPECS[layout]

    def typed(shape, spec, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    params = {name: typed((256, 8 if name == "q" else 4, 64), heads) for name in "qkv"}
    params["embedding"] = typed((8190, 256), embedding)
    args = params, typed((8, 1024, 256), batch), typed((8, 1024), batch, jnp.int32)
    stock, ours = (
        jax.jit(jax.value_and_grad(function)).lower(*args).compile().as_text()
        for function in (loss, for_a_gpu(loss))
    )
    return collectives(stock), collectives(ours), ours.count('target="jax_softmax_attention')


if __name__ == "__main__":
    print(json.dumps({layout: compiled_for_h100s(layout) for layout in SPECS}))
