"""What `fuse` decides for a GPU at real sizes, and the programs that XLA then compiles."""

import cProfile
import functools
import json

import jax
import jax.numpy as jnp
import pytest

import jax_softmax
from benchmarks.fuse_pipelines import PIPELINES
from examples import gpt2_model
from fuse.compare import assert_alike, kernels_in
from fuse.spellings import entropy, pick
from jax_softmax._fuse.engine.plan import Surroundings, make_plan
from jax_softmax._fuse.model import cost
from support import random_values
from support.h100 import compile_for_h100, printed_by

fuse = functools.partial(jax_softmax.fuse, platform="gpu")

KERNELS = {
    "lm_head": "linear_cross_entropy",
    "one_hot": "cross_entropy",
    "rl": "cross_entropy",
    "rl_entropy": "log_prob",
    "distillation_kl": "kl_divergence",
    "distillation_jsd": "logsumexp",
    "segmentation": "cross_entropy",
    "causal_attention": "attention",
    "sink_attention": "attention",
    "t5_attention": "attention",
    "alibi_attention": "attention",
    "sinkhorn": "logsumexp",
    "mixup": None,
    "clip": None,
    "crf": None,
    "min_p": None,
    "beam_step": None,
    "moe_router": None,
}
# The arrays of the logits' size that each must hold at once, and that size in megabytes.
TEMPORARIES = {
    "clip": (4, 128),
    "lm_head": (1, 786),
    "distillation_kl": (0, 1002),
    # JAX 0.10's XLA copies an array that one branch overwrites and the other reads.
    "guarded": (2 if jax.__version_info__ < (0, 11) else 1, 1187),
}


def guarded_step():
    """Log-probabilities and an entropy of clipped logits. Both branches must work in place."""

    def loss(hidden, kernel, labels):
        z = (hidden @ kernel).astype(jnp.float32) / 0.9
        z = jnp.where(jnp.isnan(z), -1e9, jnp.clip(z, -1e9, 1e9))
        log_probs = pick(z, labels) - jax.nn.logsumexp(z, -1)
        return (jnp.exp(log_probs) + entropy(jax.nn.log_softmax(z))).mean()

    floats = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((4096, 1024), (1024, 151936))]
    return jax.value_and_grad(fuse(loss), (0, 1)), *floats, jax.ShapeDtypeStruct((4096,), "int32")


def operands_of(name):
    return PIPELINES[name].shapes()


@pytest.mark.parametrize("name", KERNELS)
def test_each_pipeline_gets_its_kernel(name):
    report = fuse(PIPELINES[name].function).explain(*operands_of(name))
    unused = "forward" if PIPELINES[name].gradient else "training"
    kernels = {finding.kernel for finding in report if finding.when != unused} - {None}
    assert report and kernels == {KERNELS[name]} - {None}, report


def test_float32_attention_runs_in_xla_until_it_is_differentiated():
    function = fuse(PIPELINES["causal_attention"].function)
    operands = jax.tree.map(lambda a: a.update(dtype="float32"), operands_of("causal_attention"))
    assert not kernels_in(jax.jit(function).lower(*operands))
    assert set(kernels_in(jax.jit(jax.grad(function)).lower(*operands))) == {
        "softmax",
        "softmax_grad",
    }


@pytest.mark.parametrize("name", ["causal_attention", "clip"])
@pytest.mark.backends("cpu")
def test_both_ways_of_a_conditional_rewrite_give_stock_results(name, monkeypatch, backend):
    pipeline = PIPELINES[name]
    operands = jax.tree.map(
        lambda a: random_values(a.shape, spread=0.5).astype("float32"),
        pipeline.shapes(max_elements=4096),
    )
    mode = "forward" if name == "clip" else "training"
    monkeypatch.setattr(cost, "objection", lambda _, asked, speeds: None if asked == mode else "no")

    def both(function):
        return jax.jit(lambda *a: (function(*a), jax.grad(function)(*a)))

    assert kernels_in(both(fuse(pipeline.function)).lower(*operands))
    sides = (both(f)(*operands) for f in (fuse(pipeline.function), pipeline.function))
    for actual, expected in zip(*map(jax.tree.leaves, sides), strict=True):
        assert_alike(actual, expected)


def test_a_divergence_is_taken_in_either_16_bit_dtype():
    def divergence(p, q):
        log_p, log_q = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (p, q))
        return jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1)

    def uses(dtype):
        logits = jax.ShapeDtypeStruct((4096, 128256), dtype)
        return {(found.kernel, found.when) for found in fuse(divergence).explain(logits, logits)}

    assert uses(jnp.bfloat16) == {("kl_divergence", "always")}
    assert uses(jnp.float16) == {("kl_divergence", "always")}


@pytest.mark.parametrize("size", [6144, 8192, 16384])
def test_large_sinkhorn_iterations_are_left(size):
    """XLA shares such long columns among its blocks, and is then faster than the kernel."""
    costs = jax.ShapeDtypeStruct((size, size), jnp.float32)
    assert [f.kernel for f in fuse(PIPELINES["sinkhorn"].function).explain(costs)] == [None, None]


def test_small_arrays_and_small_slices_are_left():
    def loss(logits):
        return jax.nn.logsumexp(logits[:, -1] * 2, -1)

    for shape in [(8, 1, 1000), (8, 512, 50000)]:
        (finding,) = fuse(loss).explain(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        assert finding.kernel is None


def test_planning_grows_linearly_with_the_layers():
    def calls(layers):
        config = gpt2_model.Config(layers=layers, dtype=jnp.bfloat16)
        shapes = gpt2_model.parameter_shapes(config)
        params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        loss = functools.partial(gpt2_model.loss, config=config, ops=gpt2_model.STOCK)
        jaxpr = jax.make_jaxpr(loss)(params, jax.ShapeDtypeStruct((8, 1025), jnp.int32))
        with cProfile.Profile() as profile:
            plan = make_plan(jaxpr, Surroundings("gpu"))
        assert sum(finding.kernel == "attention" for finding in plan.findings()) == layers
        return sum(entry.callcount for entry in profile.getstats())

    _, few, more, most = map(calls, (1, 2, 4, 20))  # The first fills JAX's caches.
    assert (most - more) / 16 < 1.05 * (more - few) / 2


def test_no_needless_temporary_appears_on_an_h100():
    for name, megabytes in printed_by(__name__).items():
        count, size = TEMPORARIES[name]
        assert megabytes < (count + 0.05) * size, name


if __name__ == "__main__":
    steps = {n: (PIPELINES[n].step(fuse), *operands_of(n)) for n in TEMPORARIES if n in PIPELINES}
    programs = {n: compile_for_h100(*s) for n, s in (steps | {"guarded": guarded_step()}).items()}
    sizes = {n: p.memory_analysis().temp_size_in_bytes / 2**20 for n, p in programs.items()}
    print(json.dumps(sizes))
