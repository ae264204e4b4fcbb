"""Which backend a call gets, what `explain` says of it, and what happens when one is missing."""

import functools
import re
import timeit
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from subjects import SUBJECTS

import jax_softmax
from jax_softmax import explain, softmax
from jax_softmax._backends import choice, extension
from jax_softmax._testing import force_schedule
from support import assert_close, backend_of, oracle, random_values, run_on
from support.processes import run_python

pytestmark = pytest.mark.backends("cpu", "cuda")

X = random_values((3, 5))


def lowered_for(platform, function, x=X):
    return jax.jit(lambda x: function(x)).trace(x).lower(lowering_platforms=(platform,))


@pytest.fixture
def broken_kernels(monkeypatch):
    """As on a machine that has the device, with a build that cannot use it."""
    monkeypatch.setattr(extension, "unavailable_reason", lambda platform: "Cause. Cure.")
    monkeypatch.setattr(choice, "has_devices", lambda platform: True)
    choice.warn_once.cache_clear()
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_auto_follows_the_device(backend):
    assert_close(run_on(backend, lambda x: softmax(x), X), oracle.softmax(X))
    assert explain(X).backend == backend


def test_the_variable_is_read_on_each_call_and_the_argument_beats_it(backend, monkeypatch):
    for value, expected in [("xla", "xla"), (backend, "native"), ("", "native")]:
        monkeypatch.setenv("JAX_SOFTMAX_BACKEND", value)
        assert backend_of(lowered_for(backend, softmax)) == expected
    assert backend_of(lowered_for(backend, functools.partial(softmax, backend="xla"))) == "xla"
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"JAX_SOFTMAX_BACKEND must be one of auto, cuda.*'gpu'"):
        softmax(X)


@pytest.mark.parametrize(
    ("requested", "platform"), [("cpu", "cuda"), ("cuda", "cpu"), ("cpu", "tpu")]
)
def test_a_named_backend_refuses_another_platform(requested, platform):
    with pytest.raises(RuntimeError, match=f'backend="{requested}" cannot run'):
        lowered_for(platform, functools.partial(softmax, backend=requested))


def test_a_dtype_without_a_kernel_falls_back_only_under_auto(backend):
    x = X.astype(jnp.float8_e5m2)
    assert backend_of(lowered_for(backend, softmax, x)) == "xla"
    assert str(explain(x)) == "xla backend. There is no kernel for float8_e5m2."
    with pytest.raises(TypeError, match="none for float8_e5m2"):
        softmax(x, backend=backend)


def test_kernels_that_cannot_run_give_one_warning_and_the_right_answer(backend, broken_kernels):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(run_on("xla", softmax, X), oracle.softmax(X))
        run_on("xla", jax.grad(jax_softmax.logsumexp), X)
    assert [str(warning.message) for warning in caught] == [
        f"jax_softmax is using plain XLA. The {backend} kernels cannot run. Cause. Cure."
    ]
    with pytest.raises(RuntimeError, match=r"Cause\. Cure\."):
        softmax(X, backend=backend)


def test_a_gpu_that_the_build_cannot_use_gets_the_warning(broken_kernels):
    with pytest.warns(RuntimeWarning, match=r"cuda kernels cannot run\. Cause\. Cure\."):
        assert backend_of(lowered_for("cuda", softmax)) == "xla"


@pytest.mark.parametrize("name", SUBJECTS)
def test_explain_needs_only_shapes(backend, name):
    arrays = SUBJECTS[name].arrays()
    x, *others = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays.values())
    options = dict(zip(list(arrays)[1:], others, strict=True))
    explanation = explain(x, function=name.split("-")[0], **options)
    assert explanation.backend == backend
    assert str(explanation).startswith(f"{backend} backend, {explanation.schedule} schedule. The")


@pytest.mark.backends("cuda")
def test_explain_follows_shape_and_options_on_cuda(backend):
    narrow, wide = (jax.ShapeDtypeStruct((4096, width), jnp.bfloat16) for width in (64, 131072))
    assert explain(narrow).schedule != explain(wide).schedule
    assert explain(wide, 0).schedule.startswith("columns")
    assert explain(wide, block_size=64).schedule == "online"
    assert explain(jax.device_put(X, jax.devices("cpu")[0])).backend == "cpu"


def test_explain_knows_the_calls_that_run_no_kernel(backend, monkeypatch):
    assert explain(X, function="logsumexp", b=X).backend == "xla"
    assert explain(X[:0]).schedule == "none"
    monkeypatch.setenv("JAX_SOFTMAX_BACKEND", "ascend")
    explanation = explain(X, function="cross_entropy")
    assert explanation.backend == backend
    assert explanation.reason.startswith('cross_entropy has no Ascend kernel, so it runs as "auto"')


def test_explain_checks_its_arguments_as_the_call_would():
    with pytest.raises(ValueError, match="out of bounds"):
        explain(X, 2)
    with pytest.raises(ValueError, match="function must be one of softmax"):
        explain(X, function="sigmoid")


def test_a_forced_schedule_reaches_both_passes_past_every_cache():
    jitted = jax.jit(jax.grad(lambda x: softmax(x)[0, 0]))

    def schedules():
        text = jitted.trace(X).lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r'schedule = "(\w*)"', text), "3x64xf32" in text

    assert schedules() == (["", ""], False)
    with force_schedule("split"):
        assert schedules() == (["split", "split"], True)
    assert schedules() == (["", ""], False)
    with pytest.raises(ValueError, match="must be one of online"):
        force_schedule("fastest")


def test_an_eager_call_is_no_slower_than_jax_nn(backend):
    x = jnp.asarray(X)

    def seconds(function):
        return timeit.timeit(lambda: function(x).block_until_ready(), number=5)

    # In turns, so that both meet the same load from other processes.
    ours, stock = np.min([(seconds(softmax), seconds(jax.nn.softmax)) for _ in range(100)], axis=0)
    assert ours <= stock


def test_python_m_reports_backends_errors_and_times(backend):
    output = run_python("-m", "jax_softmax", JAX_PLATFORMS=backend)
    assert re.search(rf"^  {backend} +works$", output, re.MULTILINE)
    assert re.search(r"^  ascend +(works|unavailable: \w)", output, re.MULTILINE)
    assert f"{backend} backend" in output
    errors = re.findall(r"(\S+e-\d+) +[\d.]+ ms +[\d.]+ ms", output)
    assert len(errors) == 2
    assert all(0 < float(error) < 2e-5 for error in errors)
    assert re.search(r"log_softmax .* cross_entropy", output)
    stock, fused = map(float, re.findall(r"(?:as written|with fuse) +([\d.]+)", output))
    assert fused == pytest.approx(stock, rel=1e-3)


def test_python_m_fails_when_the_chosen_backend_cannot_run():
    environment = {"JAX_PLATFORMS": "cpu", "JAX_SOFTMAX_BACKEND": "cuda"}
    errors = run_python("-m", "jax_softmax", expected_status=1, **environment)
    assert 'backend="cuda" cannot run' in errors
    assert "Traceback" not in errors
