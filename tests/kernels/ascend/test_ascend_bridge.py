"""backend="ascend" from JAX. The contract suite checks its values; this checks the way there."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_arrays import to_torch, torch

import jax_softmax
from support import (
    DTYPES,
    assert_close,
    assert_gradient_close,
    assert_same_bits,
    backend_of,
    oracle,
    random_mask,
    random_values,
    run_on,
)
from support.checks import NORMALISERS, check

pytestmark = [pytest.mark.backends("ascend"), pytest.mark.usefixtures("device", "jax_device")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def jax_device(request, backend):
    """Where JAX's arrays live. Beside an NPU that is the host."""
    with jax.default_device(jax.devices(request.param)[0]):
        yield


def softmax(x, **options):
    return jax_softmax.softmax(x, backend="ascend", **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_1823_by_781_equals_torch_softmax(launches, dtype):
    x = random_values((1823, 781), dtype)
    expected = torch.softmax(to_torch(x, "cpu").double(), -1).numpy()
    assert_close(softmax(x), expected)
    assert len(launches) == 1


@pytest.mark.parametrize("name", NORMALISERS)
@pytest.mark.parametrize(("width", "kernel"), [(9, "fused_rows"), (4097, "chunked_rows")])
def test_both_passes_run_a_kernel(launches, name, width, kernel):
    check(name, "ascend", random_values((2, 3, width), "bfloat16"), where=random_mask((3, width)))
    assert [launched for launched, _ in launches] == [kernel, kernel]


@pytest.mark.parametrize("name", NORMALISERS)
def test_all_options_together(name):
    check(
        name,
        "ascend",
        random_values((2, 9, 9), "bfloat16"),
        where=random_mask((2, 1, 9)),
        scale=random_values((2, 1, 1), seed=1),
        softcap=3.0,
        bias=random_values((9, 9), seed=2),
        causal=True,
        query_offset=0,
        lengths=np.array([[9], [4]], np.int32),
        dtype=jnp.float16,
    )


def test_vmap_of_grad_is_one_launch_a_pass(launches):
    x, weights = random_values((5, 3, 9)), random_values((5, 9), seed=1)
    gradient = jax.vmap(jax.grad(lambda x: jnp.vdot(softmax(x), weights)), 1, 1)(x)
    assert_gradient_close(gradient, oracle.gradients("softmax", x, weights[:, None])["x"])
    assert len(launches) == 2


def test_the_kernel_is_ordered_with_the_work_around_it():
    def step(x, _, softmax=softmax):
        return 3 * softmax(x[::-1] + x), None

    x = random_values((4096, 9))
    result = run_on("ascend", lambda x: jax.lax.scan(step, x, length=3)[0], x)
    for _ in range(3):
        x, _ = step(x, None, oracle.softmax)
    assert_close(result, x)


def test_each_device_launches_on_its_shard_under_shard_map(launches):
    mesh = jax.sharding.Mesh(jax.devices(jax.config.jax_default_device.platform), "rows")
    x, spec = random_values((2 * mesh.size, 9)), jax.sharding.PartitionSpec("rows")
    result = jax.jit(jax.shard_map(softmax, mesh=mesh, in_specs=spec, out_specs=spec))(x)
    assert_close(result, oracle.softmax(x))
    assert len(launches) == mesh.size


def test_threads_get_the_bits_of_a_lone_call():
    # Two sizes, so that concurrent launches differ in their grids.
    inputs = [random_values((3000 if seed % 2 else 5, 9), seed=seed) for seed in range(16)]
    devices = jax.devices(jax.config.jax_default_device.platform)
    function = jax.jit(softmax)

    def call(index):
        return np.asarray(function(jax.device_put(inputs[index], devices[index % len(devices)])))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(len(inputs))))
    for index, result in enumerate(results):
        assert_close(result, oracle.softmax(inputs[index]))
        assert_same_bits(result, call(index))


def test_the_variable_moves_an_unchanged_model(monkeypatch, launches):
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "ascend")
    x = random_values((3, 9))
    assert_close(run_on("ascend", lambda x: jax_softmax.softmax(x), x), oracle.softmax(x))
    assert len(launches) == 1


def test_a_function_without_a_kernel_runs_as_auto_under_the_variable(monkeypatch):
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "ascend")
    x = random_values((3, 9))

    def lowered(backend):
        return jax.jit(lambda x: jax_softmax.logsumexp(x, -1, backend=backend)).lower(x)

    assert backend_of(lowered(None)) == backend_of(lowered("auto")) != "ascend"
    assert_close(lowered(None).compile()(x), oracle.logsumexp(x, -1), log_form=True)
    assert "no Ascend kernel" in jax_softmax.explain(x, function="logsumexp").reason


@pytest.mark.parametrize(
    ("width", "masked", "schedule"),
    [(8192, False, "fused"), (8193, False, "chunked"), (4097, True, "chunked")],
)
def test_explain_names_the_kernel_that_runs(launches, width, masked, schedule):
    x, where = random_values((1, width)), random_mask(width) if masked else None
    explanation = jax_softmax.explain(x, where=where, backend="ascend")
    softmax(x, where=where).block_until_ready()
    assert (explanation.backend, explanation.schedule) == ("ascend", schedule)
    assert launches == [(f"{schedule}_rows", 1)]
