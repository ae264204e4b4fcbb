"""Programs that leave this process: lowered for other platforms, exported, or cached on disk."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from subjects import SUBJECTS, assert_trees_close, value_and_grad

import jax_softmax
from support import assert_close, custom_calls, oracle, random_mask, random_values, run_on
from support.compiler import in_float64
from support.processes import run_python

ROWS, MERGE, MERGE_GRAD = "jax_softmax_rows_v1", "jax_softmax_merge_v1", "jax_softmax_merge_grad_v1"
OUR_CALLS = [jax.export.DisabledSafetyCheck.custom_call(t) for t in (ROWS, MERGE, MERGE_GRAD)]
export = functools.partial(jax.export.export, disabled_checks=OUR_CALLS)

# `all_subjects`, exported for "cpu" and "cuda" on JAX 0.10.2: by jax_softmax 0.1.0, and with calls
# that name their results. Users hold such files. If one stops running, mend the handlers: never
# export it again.
KEPT_PROGRAMS = ("exported_v1.bin", "exported_v1_named_results.bin")

pytestmark = pytest.mark.backends("cpu", "cuda")
each_subject = pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)


def through_bytes(blob):
    pytest.importorskip("flatbuffers", reason="jax.export needs flatbuffers for bytes")
    return jax.export.deserialize(bytearray(blob()))


def all_subjects(function_of):
    def run(arrays):
        return {n: value_and_grad(function_of(SUBJECTS[n]))(arrays[n]) for n in arrays}

    return run


@each_subject
@pytest.mark.parametrize("requested", ["auto", "cuda"], ids="asked-{}".format)
def test_both_passes_lower_to_our_calls_for_cuda(subject, requested):
    traced = jax.jit(value_and_grad(subject.on(requested))).trace(subject.arrays())
    targets = custom_calls(traced.lower(lowering_platforms=("cuda",)))
    assert len(targets) >= 2
    assert set(targets) in ({ROWS}, {MERGE, MERGE_GRAD})


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_each_pass_is_one_call_and_no_arithmetic_on_cuda(name):
    def both_passes(x, cotangent, where):
        function = functools.partial(getattr(jax_softmax, name), where=where, scale=0.5)
        y, pullback = jax.vjp(function, x)
        return y, pullback(cotangent)

    x = jax.ShapeDtypeStruct((8, 50257), jnp.bfloat16)
    traced = jax.jit(both_passes).trace(x, x, np.ones(50257, bool))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    forward, backward = (line for line in lines if "stablehlo." in line and "8x50257" in line)
    assert f'op = "{name}"' in forward
    assert f'op = "{name}_grad"' in backward
    assert "tensor<8x196xf32>" in forward, "the scratch result"


@each_subject
def test_lowering_for_tpu_uses_the_definition(subject):
    traced = jax.jit(value_and_grad(subject.on("auto"))).trace(subject.arrays())
    assert custom_calls(traced.lower(lowering_platforms=("tpu",))) == []


@each_subject
def test_symbolic_shapes_and_a_vjp_survive_bytes(backend, subject):
    sizes = dict(zip("bqkp", jax.export.symbolic_shape("b, q, k, p"), strict=True))
    dtypes = {name: array.dtype for name, array in subject.arrays().items()}
    types = {n: jax.ShapeDtypeStruct(s, dtypes[n]) for n, s in subject.shapes(**sizes).items()}
    exported = export(jax.jit(subject.on("auto")), platforms=("cpu", "cuda", "tpu"))(types)
    assert "jax_softmax_" in exported.mlir_module()
    loaded = through_bytes(lambda: exported.serialize(vjp_order=1))
    assert "jax_softmax_" in loaded.vjp().mlir_module()
    arrays = subject.arrays(k=1100)
    expected = in_float64(value_and_grad(subject.reference), arrays)
    assert_trees_close(jax.jit(value_and_grad(loaded.call))(arrays), expected)


@pytest.mark.parametrize("file", KEPT_PROGRAMS)
def test_a_program_exported_earlier_still_runs(backend, file):
    loaded = through_bytes(Path(__file__).with_name(file).read_bytes)
    names = loaded.in_tree.unflatten(loaded.in_avals)[0][0]
    arrays = {name: SUBJECTS[name].arrays() for name in names}
    expected = in_float64(all_subjects(lambda subject: subject.reference), arrays)
    assert_trees_close(run_on(backend, loaded.call, arrays), expected)


@pytest.mark.parametrize("devices", [1, 4], ids="exported-for-{}".format)
@pytest.mark.parametrize("axis", [0, -1])
def test_an_exported_program_is_right_on_sharded_input(devices, axis):
    x, where = random_values((8, 4, 5)), random_mask((5,))
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    placed = jax.device_put(x, NamedSharding(mesh, jax.P(None, "x")))
    options = {"where": where} if axis else {}
    function = jax.jit(functools.partial(jax_softmax.softmax, axis=axis, **options))
    exported = export(function, platforms=("cpu",))(x if devices == 1 else placed)
    assert exported.nr_devices == devices
    assert_close(jax.jit(exported.call)(placed), oracle.softmax(x, axis, **options))


def test_the_persistent_cache_serves_another_process(backend, tmp_path):
    script = """
import sys
import jax, jax_softmax, numpy as np

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
with jax.default_device(jax.devices(sys.argv[2])[0]):
    first = lambda x: jax_softmax.softmax(x, backend=sys.argv[2])[0]
    gradient = jax.jit(jax.grad(first))(np.zeros(2, np.float32))
print(gradient.tolist(), "/jax/compilation_cache/cache_hits" in events)
"""
    outputs = [run_python("-c", script, tmp_path, backend) for _ in range(2)]
    assert outputs == ["[0.25, -0.25] False\n", "[0.25, -0.25] True\n"]
