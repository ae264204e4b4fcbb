"""Each missing part of the stack gets its own message. Small packages stand in for the real."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from jax_softmax.ascend import _diagnostics

STACK = ("torch", "torch_npu", "triton")

TORCH = """
from types import SimpleNamespace
npu = SimpleNamespace(device_count=lambda: {npus})
cuda = SimpleNamespace(device_count=lambda: {gpus})
"""

# A working machine with an NPU. Each case changes some of these; None removes one.
FILES = {
    "torch.py": TORCH.format(npus=1, gpus=0),
    "torch_npu.py": "",
    "triton/__init__.py": "",
    "triton/backends.py": "backends = {'ascend': None}",
    "bishengir-compile": "",
}
VARIABLES = {
    "ASCEND_HOME_PATH": "/cann",
    "TRITON_INTERPRET": None,
    "TRITON_NPU_COMPILER_PATH": None,
    "JAX_SOFTMAX_ASCEND_DEVICE": None,
}

NO_TRITON = {"triton/__init__.py": None, "triton/backends.py": None}
UPSTREAM_TRITON = {"triton/backends.py": "backends = {'nvidia': None}"}
NVIDIA = {"JAX_SOFTMAX_ASCEND_DEVICE": "cuda", "torch.py": TORCH.format(npus=0, gpus=1)}
INTERPRETER = {"TRITON_INTERPRET": "1", "torch_npu.py": None, "ASCEND_HOME_PATH": None}


def releases(torch, torch_npu):
    return {
        f"{name}-0.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"
        for name, version in {"torch": torch, "torch_npu": torch_npu}.items()
    }


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    def on_machine(changes, numpy="2.3.5"):
        with monkeypatch.context() as patch:
            for name, value in (VARIABLES | FILES | changes).items():
                if name in VARIABLES:
                    patch.delenv(name, raising=False)
                    if value is not None:
                        patch.setenv(name, value)
                elif value is not None:
                    (tmp_path / name).parent.mkdir(exist_ok=True)
                    (tmp_path / name).write_text(value)
                    (tmp_path / name).chmod(0o755)
            patch.setenv("PATH", str(tmp_path))
            patch.setattr(sys, "path", [str(tmp_path)])
            patch.setattr(np, "__version__", numpy)
            patch.setattr(_diagnostics, "_diagnose", _diagnostics._diagnose.__wrapped__)
            real = take_stack_modules()
            try:
                return _diagnostics.unavailable_reason()
            finally:
                take_stack_modules()
                sys.modules.update(real)

    return on_machine


def take_stack_modules():
    names = [name for name in (*STACK, "triton.backends") if name in sys.modules]
    return {name: sys.modules.pop(name) for name in names}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        INTERPRETER,
        INTERPRETER | UPSTREAM_TRITON,
        NVIDIA | UPSTREAM_TRITON,
        releases("2.7.1+cpu", "2.7.1.post2"),
    ],
)
def test_a_whole_stack_is_accepted(diagnose, changes):
    assert diagnose(changes) is None


@pytest.mark.parametrize(
    ("changes", "cause", "cure"),
    [
        ({"torch_npu.py": None}, "torch_npu is not installed", "torch_npu==2.7.1"),
        ({"torch_npu.py": None}, "torch_npu is not installed", "2.7.1.post4 for CANN 9.0"),
        (releases("2.13.0+cpu", "2.7.1"), "2.7.1 is not made for torch 2.13.0", "matches your"),
        ({"ASCEND_HOME_PATH": None}, "CANN is not set up", "set_env.sh"),
        ({"torch_npu.py": "raise ImportError('libhccl.so')"}, "libhccl.so", "set_env.sh"),
        ({"torch_npu.py": "raise RuntimeError('Two accelerators')"}, "Two", "CPU build of torch"),
        ({"bishengir-compile": None}, "bishengir-compile is not on the PATH", "set_env.sh"),
        ({"torch.py": TORCH.format(npus=0, gpus=0)}, "no NPU 0", "npu-smi"),
        ({"JAX_SOFTMAX_ASCEND_DEVICE": "npu:1"}, "no NPU 1", "ASCEND_RT_VISIBLE_DEVICES"),
        ({"JAX_SOFTMAX_ASCEND_DEVICE": "cpu"}, "is 'cpu'", "npu:N"),
        (NO_TRITON, "triton is not installed", "--no-deps triton-ascend==3.2.0"),
        (UPSTREAM_TRITON, "upstream", "--no-deps triton-ascend==3.2.0"),
        ({"triton/__init__.py": "import missing"}, "No module named 'missing'", "pybind11"),
        (NVIDIA, "Triton-Ascend cannot compile for an NVIDIA GPU", "pip install triton`"),
        ({"JAX_SOFTMAX_ASCEND_DEVICE": "cuda"}, "torch sees 0", "CUDA build of torch"),
        (INTERPRETER | {"torch.py": None}, "torch is not installed", "pip install torch"),
        (INTERPRETER | {"torch.py": "raise OSError('libhccl.so')"}, "libhccl", "AUTOLOAD=0"),
    ],
)
def test_the_message_has_the_cause_and_the_cure(diagnose, changes, cause, cure):
    reason = diagnose(changes)
    assert cause in reason
    assert cure in reason


def test_the_extra_leaves_the_stack_alone():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extra = " ".join(project["optional-dependencies"]["ascend"])
    assert not [name for name in ("torch", "triton", "numpy") if name in extra]


def test_an_nvidia_gpu_is_never_taken_unasked(diagnose):
    assert "no NPU" in diagnose({"torch.py": NVIDIA["torch.py"]} | UPSTREAM_TRITON)


def test_a_numpy_that_breaks_the_interpreter(diagnose):
    assert "numpy<2.4" in diagnose(INTERPRETER, numpy="2.4.1")


def test_importing_needs_none_of_the_stack_and_calling_names_what_is_wrong():
    program = f"""
import sys, numpy, jax_softmax
assert not set({STACK}) & set(sys.modules)
for call in jax_softmax.ascend.softmax, lambda x: jax_softmax.softmax(x, backend="ascend"):
    try:
        call(numpy.zeros(3, "float32"))
    except RuntimeError as error:
        print(error)
"""
    variables = {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "0", "JAX_SOFTMAX_ASCEND_DEVICE": "x"}
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", program], env=os.environ | variables, text=True
    )
    assert output.count("JAX_SOFTMAX_ASCEND_DEVICE is 'x'") == 2
