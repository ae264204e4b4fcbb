"""A machine that cannot run the kernels gets the cause and the cure, and keeps a working JAX."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jaxlib
import pytest

from jax_softmax._backends import driver as _driver
from jax_softmax._backends import extension
from jax_softmax._backends.extension import native

RELEASE = ["75-real", "80-real", "90-real", "100-real", "120"]
JAX_WORKS = "print('JAX gives', jax.nn.softmax(jax.numpy.zeros(2)))"


def run_python(*pieces, cwd=None):
    code = "\n".join(["import jax", *map(textwrap.dedent, pieces)])
    command, env = [sys.executable, "-c", code], os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


IMPORT_AND_REPORT = """
    try:
        import jax_softmax
    except ImportError as error:
        print(error)
"""


def test_old_jax_is_refused():
    pretend = "jax.__version__, jax.__version_info__ = '0.9.0', (0, 9, 0)"
    output = run_python(pretend, IMPORT_AND_REPORT, JAX_WORKS)
    assert "needs JAX 0.10.2 or newer, and this is 0.9.0. Run `pip install --upgrade" in output
    assert "JAX gives [0.5 0.5]" in output


def test_source_folder_without_extension_says_so(tmp_path):
    package = Path(extension.__file__).parents[1]
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(package, tmp_path / package.name, ignore=built)
    # An editable install's finder would supply the extension.
    plain_finders = "import sys; sys.meta_path[:] = filter(callable, sys.meta_path)"
    output = run_python(plain_finders, IMPORT_AND_REPORT, cwd=tmp_path)
    assert "hides the installed package: start Python in another folder" in output


def test_handlers_for_a_newer_ffi_are_not_registered(tmp_path):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 1\n")
    script = f"""
        jax.ffi.include_dir = lambda: {str(tmp_path)!r}
        jax.ffi.register_ffi_target = None
        import jax_softmax
        try:
            jax_softmax.softmax(jax.numpy.zeros(2), backend="cpu")
        except RuntimeError as error:
            print(error)
    """
    output = run_python(script, JAX_WORKS)
    assert "does not accept. Rebuild for this JAX" in output
    assert "JAX gives [0.5 0.5]" in output


def test_handlers_for_too_old_an_ffi_are_not_registered():
    # A handler that fills in no metadata has FFI 0.0, which XLA itself refuses.
    script = f"""
        import ctypes, importlib.util, sys
        spec = importlib.util.spec_from_file_location("jax_softmax._native", {native.__file__!r})
        native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
        silent = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
        native.handlers = lambda platform: dict(jax_softmax_rows_v1=jax.ffi.pycapsule(silent))
        native.ffi_api_version = (0, 0)
        import jax_softmax
        try:
            jax_softmax.softmax(jax.numpy.zeros(2), backend="cpu")
        except RuntimeError as error:
            print(error)
    """
    output = run_python(script, JAX_WORKS)
    assert "built for XLA's FFI 0.0" in output
    assert f"set JAX_SOFTMAX_JAXLIB={jaxlib.__version__}" in output
    assert "JAX gives [0.5 0.5]" in output


def test_this_xla_accepts_the_handlers():
    assert extension._xla_accepts_older_handlers()


def test_import_starts_no_backend():
    # This setting is refused once a backend has started.
    script = "import jax_softmax; jax.config.update('jax_num_cpu_devices', 3)"
    assert run_python(script, "print(jax.device_count('cpu'))").strip() == "3"


def test_this_jaxlib_states_its_ffi_version():
    assert extension._jaxlib_ffi_version() >= native.ffi_api_version >= (0, 3)


@pytest.fixture
def reason_on(monkeypatch):
    """The CUDA reason on a pretended machine, for a pretended build."""

    def reason(driver, gpus, built=RELEASE):
        def architectures():
            if not gpus:
                raise _driver.DriverError("no CUDA-capable device is detected")
            return gpus

        monkeypatch.setattr(_driver, "cuda_version", lambda: driver)
        monkeypatch.setattr(_driver, "architectures", architectures)
        monkeypatch.setattr(native, "has_cuda", bool(built))
        monkeypatch.setattr(native, "cuda_version", (13, 1))
        monkeypatch.setattr(native, "cuda_architectures", built)
        return extension.cuda_unavailable_reason.__wrapped__()

    return reason


@pytest.mark.parametrize(
    ("driver", "gpus", "built", "cause", "cure"),
    [
        ((13, 1), [90], [], "built without CUDA", "Rebuild"),
        (None, [], RELEASE, "No NVIDIA driver", "Install one"),
        ((12, 8), [90], RELEASE, "runs CUDA up to 12.8", "Upgrade the driver"),
        ((13, 1), [], RELEASE, "no CUDA-capable device", "CUDA_VISIBLE_DEVICES"),
        ((13, 1), [70], RELEASE, "need sm_75", 'backend="xla"'),
        ((13, 1), [80], ["90"], "is sm_80", "Rebuild"),
        ((13, 1), [100], ["90-real"], "is sm_100", "Rebuild"),
        ((13, 1), [87], RELEASE, "is sm_87", "Rebuild"),
        ((13, 1), [89], ["87-real"], "is sm_89", "Rebuild"),
        ((13, 0), [100], ["90"], "with CUDA 13.1", "Rebuild"),  # PTX newer than the driver.
    ],
)
def test_unusable_cuda_names_cause_and_cure(reason_on, driver, gpus, built, cause, cure):
    reason = reason_on(driver, gpus, built)
    assert cause in reason
    assert cure in reason
    assert extension.unavailable_reason("cpu") is None


@pytest.mark.parametrize("gpu", [75, 80, 86, 89, 90, 100, 103, 120, 121])
def test_release_has_machine_code_for(reason_on, gpu):
    assert reason_on((13, 0), [gpu]) is None


@pytest.mark.parametrize("built", ["87-real", "80"])
def test_a_jetson_runs_its_own_machine_code_or_ptx(reason_on, built):
    assert reason_on((13, 1), [87], [built]) is None


def test_later_gpu_runs_the_ptx(reason_on):
    assert reason_on((14, 0), [140]) is None


def test_old_display_gpu_does_not_block_a_good_one(reason_on):
    assert reason_on((13, 1), [61, 90]) is None


@pytest.mark.gpu
def test_driver_agrees_with_jax():
    gpu = jax.devices("cuda")[0]
    assert int(gpu.compute_capability.replace(".", "")) in _driver.architectures()
    assert extension.unavailable_reason("cuda") is None
    with _driver.on_device(gpu.local_hardware_id):
        facts = native.device_facts()
        plan = native.plan_cuda((64, 4096, 1), "float32")
    assert facts["multiprocessors"] == gpu.core_count
    assert plan == native.plan_cuda((64, 4096, 1), "float32", device=facts)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("sizes above 0", {"shape": (4, 0, 1)}),
        (r"under 2\*\*61", {"shape": (2**40, 2**40, 1)}),
        ("unknown dtype 'float64'", {"dtype": "float64"}),
        ("unknown option 'causal'", {"options": ["causal"]}),
        ("unknown device fact 'cores'", {"device": {"cores": 1}}),
        ("multiprocessors is out of range", {"device": {"multiprocessors": 0}}),
        ("must not be negative", {"scratch_words": -1}),
    ],
)
def test_malformed_plan_request_is_refused(message, changes):
    with pytest.raises(ValueError, match=message):
        native.plan_cuda(**{"shape": (4, 8, 1), "dtype": "float32", "device": {}} | changes)
