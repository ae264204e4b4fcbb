"""Process set-up, command-line options, and the `backend` fixture that the whole suite shares."""

import collections
import functools
import gc
import os
import re

import jax
import pytest

pytest.register_assert_rewrite("support")

from support import compiler  # noqa: E402

KERNEL_BACKENDS = ("cpu", "cuda", "ascend")
ALL_BACKENDS = (*KERNEL_BACKENDS, "xla")
_OBSTACLE = pytest.StashKey()
_MOST_WORKERS = 8  # Each takes some gigabytes, on the GPU too.


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help=f"which of {','.join(ALL_BACKENDS)} the per-backend tests run on (default: all). "
        "Once named here, an Ascend backend that cannot run fails its tests.",
    )
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption(
        "--large-draw",
        action="store_true",
        help="draw far more examples in the property tests, run the exhaustive ones, and "
        "compile all as a user's program does",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, which becomes the default device")
    config.addinivalue_line("markers", "huge: needs a 60 GB GPU to itself; runs only with -m huge")
    config.addinivalue_line("markers", "exhaustive: repeats others; runs only with --large-draw")
    config.addinivalue_line("markers", "optimised: compiles for the CPU as a user's program does")
    config.addinivalue_line("markers", "backends(*names): what the `backend` fixture runs over")
    config.pluginmanager.register(_OneSkipForEachObstacle())
    if unknown := _chosen_backends(config) - set(ALL_BACKENDS):
        raise pytest.UsageError(f"--backends takes {ALL_BACKENDS}, not {sorted(unknown)}")

    # Parallel workers share the GPU. The huge tests run alone and need one unfragmented pool.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(_runs_huge_tests(config)).lower())
    os.environ.pop("JAX_SOFTMAX_BACKEND", None)
    jax.config.update("jax_num_cpu_devices", 4)
    compiler.prefer_the_quick_emitter()
    # Tracing makes millions of objects, and Python would search them for cycles far too often.
    gc.set_threshold(100_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    return 0 if _runs_huge_tests(config) else min(_MOST_WORKERS, len(os.sched_getaffinity(0)))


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
        backend = _backend_of(item)
        if backend == "cuda" or item.get_closest_marker("huge"):
            item.add_marker("gpu")
        is_spare = item.get_closest_marker("exhaustive") and not config.getoption("--large-draw")
        is_unwanted = backend in ALL_BACKENDS and backend not in chosen
        (dropped if is_spare or is_unwanted else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


class _OneSkipForEachObstacle:
    """Of the tests that cannot run for one reason, the first reports it and the others leave."""

    @pytest.hookimpl(trylast=True)  # After -k and -m.
    def pytest_collection_modifyitems(self, config, items):
        obstacles = {item: _obstacle(item) for item in items}
        counts = collections.Counter(obstacles.values())
        kept, dropped = [], []
        for item, obstacle in obstacles.items():
            if obstacle and (count := counts.pop(obstacle, 0)):
                item.stash[_OBSTACLE] = obstacle, count
            (kept if not obstacle or _OBSTACLE in item.stash else dropped).append(item)
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if _OBSTACLE in item.stash:
            (reason, is_failure), count = item.stash[_OBSTACLE]
            message = f"{count} tests cannot run: {reason}"
            if is_failure:
                pytest.fail(message, pytrace=False)
            pytest.skip(message)


@pytest.fixture(autouse=True)
def _optimiser(request):
    """support/compiler.py says why it is mostly off."""
    test = request.node
    is_marked = test.get_closest_marker("gpu") or test.get_closest_marker("optimised")
    with compiler.optimising(bool(is_marked) or request.config.getoption("--large-draw")):
        yield


@pytest.fixture
def backend(request):
    """A backend's name, with the default device set to match."""
    name = request.param
    with jax.default_device(_gpu() if name == "cuda" else jax.devices("cpu")[0]):
        yield name


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _obstacle(item):
    """Why the test cannot run here, and whether the command line makes that a failure."""
    config = item.config
    if item.get_closest_marker("huge") and not _runs_huge_tests(config):
        return "they need the GPU to themselves. Run `pytest -m huge`.", False
    if item.get_closest_marker("gpu") and _gpu() is None:
        return "JAX sees no NVIDIA GPU.", config.getoption("--require-gpu")
    if _backend_of(item) == "ascend" and (reason := _ascend_obstacle()):
        return reason, config.getoption("--backends") is not None
    return None


@functools.cache
def _ascend_obstacle():
    from jax_softmax.ascend._diagnostics import unavailable_reason

    return unavailable_reason()


def _chosen_backends(config):
    names = config.getoption("--backends")
    return set(ALL_BACKENDS if names is None else names.split(","))


def _runs_huge_tests(config):
    return config.getoption("markexpr") == "huge"


@functools.cache
def _gpu():
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None
