"""Process set-up, command-line options, and the `backend` fixture that the whole suite shares."""

import os
import re

import jax
import pytest

pytest.register_assert_rewrite("support")

KERNEL_BACKENDS = ("cpu", "cuda", "ascend")
ALL_BACKENDS = (*KERNEL_BACKENDS, "xla")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help=f"which of {','.join(ALL_BACKENDS)} the per-backend tests run on (default: all). "
        "Once named here, an Ascend backend that cannot run fails its tests.",
    )
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption(
        "--large-draw", action="store_true", help="draw far more examples in the property tests"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, which becomes the default device")
    config.addinivalue_line("markers", "huge: needs a 60 GB GPU to itself; runs only with -m huge")
    config.addinivalue_line("markers", "backends(*names): what the `backend` fixture runs over")
    if unknown := _chosen_backends(config) - set(ALL_BACKENDS):
        raise pytest.UsageError(f"--backends takes {ALL_BACKENDS}, not {sorted(unknown)}")

    # Parallel workers share the GPU. The huge tests run alone and need one unfragmented pool.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(_runs_huge_tests(config)).lower())
    os.environ.pop("JAX_SOFTMAX_BACKEND", None)
    jax.config.update("jax_num_cpu_devices", 4)


def pytest_generate_tests(metafunc):
    parametrized = str([mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")])
    if "backend" in metafunc.fixturenames and not re.search(r"\bbackend\b", parametrized):
        mark = metafunc.definition.get_closest_marker("backends")
        names = mark.args if mark else KERNEL_BACKENDS
        metafunc.parametrize("backend", names, indirect=True)


@pytest.hookimpl(tryfirst=True)  # Before -m looks at the markers.
def pytest_collection_modifyitems(config, items):
    chosen = _chosen_backends(config)
    kept, dropped = [], []
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "cuda" or item.get_closest_marker("huge"):
            item.add_marker("gpu")
        if item.get_closest_marker("huge") and not _runs_huge_tests(config):
            item.add_marker(pytest.mark.skip("needs the GPU to itself: run `pytest -m huge`"))
        (dropped if backend in ALL_BACKENDS and backend not in chosen else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _gpu() is None:
        reason = "JAX sees no NVIDIA GPU"
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu was given, but {reason}", pytrace=False)
        pytest.skip(reason)


@pytest.fixture
def backend(request):
    """A backend's name, with the default device set to match."""
    name = request.param
    if name == "ascend":
        from jax_softmax.ascend._diagnostics import unavailable_reason

        if reason := unavailable_reason():
            was_asked_for = request.config.getoption("--backends") is not None
            (pytest.fail if was_asked_for else pytest.skip)(reason)
    with jax.default_device(_gpu() if name == "cuda" else jax.devices("cpu")[0]):
        yield name


def _chosen_backends(config):
    names = config.getoption("--backends")
    return set(ALL_BACKENDS if names is None else names.split(","))


def _runs_huge_tests(config):
    return config.getoption("markexpr") == "huge"


def _gpu():
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None
