"""sample and filter_logits under JAX's transformations and on meshes, and their errors."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

from jax_softmax import explain, filter_logits, sample
from support import assert_gradient_close, custom_calls, run_on
from support import sample_oracle as oracle
from support.graphs import compile_as_graph

pytestmark = pytest.mark.backends("cpu", "cuda")

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 2, (4, 6, 40)).astype(np.float32)
TEMPERATURE = RNG.uniform(0.5, 2, (4, 6)).astype(np.float32)
WHERE = RNG.random(40) < 0.8
KEY_DATA = RNG.integers(0, 2**32, (4, 6, 2), np.uint32)  # As jax.random.PRNGKey makes them.
FILTERS = {"top_k": 12, "top_p": 0.9, "where": WHERE}
TARGETS = ["jax_softmax_sample_v1", "jax_softmax_filter_logits_v1"]


def both(key, logits, temperature, backend=None):
    options = {"temperature": temperature, "backend": backend, **FILTERS}
    return *sample(key, logits, return_log_prob=True, **options), filter_logits(logits, **options)


@functools.cache
def expected():
    return jax.tree.map(np.asarray, both(KEY_DATA, LOGITS, TEMPERATURE, "xla"))


def assert_as_defined(results):
    for result, definition in zip(results, expected(), strict=True):
        np.testing.assert_allclose(result, definition, rtol=1e-5, atol=1e-6)


def test_a_program_exported_earlier_still_runs(backend):
    """It is `both`, and then both calls on bfloat16 with the other options, exported for "cpu" and
    "cuda" by jax_softmax 0.1.0 on JAX 0.10.2. If it stops running, mend the handlers: never export
    it again."""
    pytest.importorskip("flatbuffers", reason="jax.export needs flatbuffers for bytes")
    blob = Path(__file__).with_name("exported_sampling_v1.bin").read_bytes()
    loaded = jax.export.deserialize(bytearray(blob))
    assert [loaded.mlir_module().count(f"@{target}") for target in TARGETS] == [4, 4]
    results, (tokens, log_probs, filtered) = run_on(
        backend, loaded.call, KEY_DATA, LOGITS, TEMPERATURE
    )
    assert_as_defined(results)
    logits = LOGITS.astype(jnp.bfloat16)
    keep = oracle.assert_filtered(filtered, logits, temperature=0.7, min_p=0.05, softcap=4.0)
    oracle.assert_drawn(tokens, log_probs, oracle.scaled(logits, 0.7, 4.0), keep)
    assert tokens[0].tolist() == [39, 39, 36, 19, 25, 32]


def test_vmap(backend):
    mapped = jax.vmap(jax.vmap(both), in_axes=1, out_axes=1)
    assert_as_defined(run_on(backend, mapped, KEY_DATA, LOGITS, TEMPERATURE))


def test_vmap_over_keys_alone(backend):
    keys = jax.random.split(jax.random.key(1), 5)
    tokens = run_on(backend, jax.vmap(lambda key: sample(key, LOGITS, **FILTERS)), keys)
    np.testing.assert_array_equal(tokens, [sample(key, LOGITS, **FILTERS) for key in keys])
    assert (tokens[0] != tokens[1]).any()


def test_a_decoding_loop(backend):
    def step(state):
        position, token = state
        key = jax.random.fold_in(jax.random.key(2), position)
        return position + 1, sample(key, jnp.asarray(LOGITS[0])[token % 6], top_k=position + 2)

    state = start = (jnp.int32(0), jnp.int32(0))
    for _ in range(5):
        state = step(state)
    assert (
        run_on(backend, lambda s: jax.lax.while_loop(lambda s: s[0] < 5, step, s), start) == state
    )


@pytest.mark.backends("cuda")
def test_a_graph_replays_with_new_operands(backend):
    logits = RNG.normal(0, 2, (3, 70001)).astype(jnp.bfloat16)
    draw = jax.jit(lambda key, top_p: sample(key, logits, top_p=top_p))
    graph = compile_as_graph(draw.lower(jax.random.key(0), 0.5))
    for seed, top_p in enumerate([0.5, 0.99, 1e-6]):
        key = jax.random.key(seed)
        np.testing.assert_array_equal(graph(key, top_p), draw(key, top_p))


def test_derivatives_pass_through_the_kept_entries(backend):
    keep = oracle.kept(LOGITS, TEMPERATURE, softcap=5.0, **FILTERS)
    options = {"softcap": 5.0, "backend": backend, **FILTERS}
    cotangent = np.where(keep, RNG.normal(size=keep.shape), 0).astype(np.float32)
    logits = np.where(WHERE, LOGITS, np.nan)

    def total(logits, temperature):
        filtered = filter_logits(logits, temperature=temperature, **options)
        drawn = sample(KEY_DATA, logits, temperature=temperature, return_log_prob=True, **options)
        return jnp.sum(jnp.where(keep, filtered * cotangent, 0)) + drawn[1].sum(), drawn[0]

    gradients, tokens = run_on(backend, jax.grad(total, (0, 1), has_aux=True), logits, TEMPERATURE)
    z = oracle.scaled(LOGITS, TEMPERATURE, 5.0)
    d_z = cotangent + np.eye(40)[np.asarray(tokens)] - oracle.probabilities(z, keep)
    slope = (1 - np.tanh(LOGITS.astype(np.float64) / 5) ** 2) / TEMPERATURE[..., None]
    assert_gradient_close(gradients[0], d_z * slope)
    assert_gradient_close(gradients[1], -(d_z * z).sum(-1) / TEMPERATURE)


def test_special_rows_have_finite_derivatives_and_need_no_sort(backend):
    logits = np.float32([[1, 2, -np.inf], [1, np.inf, 0], [np.nan, 1, 2], [3, 1, 2]])

    def tangent(logits, temperature):
        def run(logits, temperature):
            return filter_logits(logits, temperature=temperature, top_k=2)

        return jax.jvp(run, (logits, temperature), (jnp.ones_like(logits), jnp.ones(4)))[1]

    temperature = np.float32([1, 1, 1, 0])
    found = run_on(backend, tangent, logits, temperature)
    np.testing.assert_array_equal(found, [[0, -1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]])
    assert "stablehlo.sort" not in jax.jit(tangent).lower(logits, temperature).as_text()


def test_export_with_any_batch_and_width(backend):
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]

    def unmasked(key, logits):
        return sample(key, logits, top_p=0.9), filter_logits(logits, top_k=3)

    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, width"), np.float32)
    export = jax.export.export(
        jax.jit(unmasked), platforms=["cpu", "cuda", "tpu"], disabled_checks=checks
    )
    exported = export(KEY_DATA[0, 0], logits)
    assert all(target in exported.mlir_module() for target in TARGETS)
    arguments = KEY_DATA[0, 0], LOGITS[0]
    jax.tree.map(np.testing.assert_array_equal, exported.call(*arguments), unmasked(*arguments))


def test_other_platforms_and_float64_get_the_definition():
    traced = jax.jit(both).trace(KEY_DATA, LOGITS, TEMPERATURE)
    assert not set(TARGETS) & set(custom_calls(traced.lower(lowering_platforms=("tpu",))))
    with jax.enable_x64():
        filtered = filter_logits(1 + 1e-12 * np.arange(4.0), top_k=2)
        assert filtered.dtype == "float64"
        assert (filtered > -np.inf).tolist() == [False, False, True, True]


def on_mesh(kind, spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    specs = P(*spec[:2]), P(*spec), P(*spec[:2])
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return mesh, jax.device_put((KEY_DATA, LOGITS, TEMPERATURE), shardings)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.parametrize("spec", [("x", "y", None), ("x", None, "y")], ids=["batch", "vocabulary"])
def test_only_a_sharded_vocabulary_is_gathered(kind, spec):
    mesh, arrays = on_mesh(kind, spec)
    with jax.set_mesh(mesh):
        compiled = jax.jit(both).lower(*arrays).compile()
        results = compiled(*arrays)
    assert_as_defined(results)
    program = compiled.as_text()
    assert all(target in program for target in TARGETS)
    if spec[-1] is None:
        assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", program)
    assert "f32[4,6,40]" not in program.partition("\n")[2]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_one_key_gives_the_same_tokens_on_any_mesh(kind):
    draw = functools.partial(sample, KEY_DATA[0, 0], temperature=0.7, **FILTERS)
    alone = np.asarray(draw(LOGITS))
    _, (_, logits, _) = on_mesh(kind, ("x", "y", None))
    np.testing.assert_array_equal(draw(logits), alone)


@pytest.mark.parametrize("requested", ["cpu", "xla"])
def test_results_keep_their_explicit_sharding_where_no_mesh_is_set(requested):
    _, (keys, logits, _) = on_mesh(AxisType.Explicit, ("x", "y", None))
    options = {"temperature": 0.7, "min_p": 0.1, "backend": requested, **FILTERS}

    def run(keys, logits):
        drawn = sample(keys, logits, return_log_prob=True, **options)
        return *drawn, filter_logits(logits, **options)

    traced = jax.jit(run).trace(keys, logits)
    traced.lower()
    for result in traced.jaxpr.out_avals:
        assert result.sharding.spec[:2] == ("x", "y")


def test_shard_map():
    mesh, arrays = on_mesh(AxisType.Auto, ("x", "y", None))
    assert_as_defined(
        jax.jit(jax.shard_map(both, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y")))(
            *arrays
        )
    )


def test_explain(backend):
    logits = jax.ShapeDtypeStruct((2, 1000), jnp.bfloat16)
    for function in ("sample", "filter_logits"):
        found = explain(logits, function=function, top_p=0.9)
        assert (found.backend, found.schedule) == (
            backend,
            {"cpu": "rows", "cuda": "staged"}[backend],
        )


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "temperature must be 0 or more", {"temperature": -1}),
        (ValueError, "temperature must be 0 or more", {"temperature": np.float32("nan")}),
        (ValueError, "top_p must be above 0", {"top_p": 0.0}),
        (ValueError, "min_p must be from 0 to 1", {"min_p": 1.5}),
        (TypeError, "top_k must be integers", {"top_k": 0.9}),
        (TypeError, "top_p must be an array", {"top_p": [0.9]}),
        (TypeError, "temperature must be an array", {"temperature": None}),
        (ValueError, r"top_p of shape \(4, 6, 2\)", {"top_p": np.ones((4, 6, 2))}),
        (ValueError, "where of shape", {"where": np.ones(39, bool)}),
        (ValueError, "where must be a boolean", {"where": np.ones(40)}),
        (ValueError, "softcap must be positive", {"softcap": 0}),
        (ValueError, "logits must be .* not a scalar", {"logits": 1.0}),
        (TypeError, "logits must be real", {"logits": LOGITS * 1j}),
        (TypeError, "key must come from", {"key": 0}),
        (ValueError, r"one a row, of shape \(4, 6\)", {"key": KEY_DATA[0]}),
        (NotImplementedError, "no Ascend kernel", {"backend": "ascend"}),
    ],
)
def test_a_bad_argument_is_named(error, message, changes):
    with pytest.raises(error, match=message):
        sample(**{"key": KEY_DATA, "logits": LOGITS} | changes)


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="first argument"):
        sample(LOGITS, jax.random.key(0))
