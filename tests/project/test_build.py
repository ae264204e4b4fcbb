"""The build's choices on pretended machines, and build.py's command line."""

import os
import subprocess
import sys

import pytest

import index_page
import toolchain


def write_nvcc(home, release):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    (home / "include" / "cccl").mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho release {release}, compute_75 compute_80 compute_90\n")
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(driver=None, gpus=(), toolkit=None, **variables):
        monkeypatch.setattr(toolchain.driver, "cuda_version", lambda: driver)
        monkeypatch.setattr(toolchain.driver, "architectures", lambda: gpus)
        for name in ("JAX_SOFTMAX_CUDA", "JAX_SOFTMAX_JAXLIB", "CUDACXX", "CUDAARCHS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": tmp_path, "CUDA_HOME": tmp_path, **variables}.items():
            monkeypatch.setenv(name, str(value))
        return toolkit and write_nvcc(tmp_path, toolkit)

    return pretend


H100 = {"driver": (13, 0), "gpus": [90]}


@pytest.mark.parametrize(
    ("facts", "downloads"),
    [
        ({}, False),
        (H100, True),
        (H100 | {"toolkit": "12.4"}, False),
        (H100 | {"toolkit": "11.8"}, True),
        (H100 | {"JAX_SOFTMAX_CUDA": "off"}, False),
        ({"driver": (12, 8), "gpus": [90]}, False),
        ({"driver": (13, 0), "gpus": [70]}, False),
        ({"JAX_SOFTMAX_CUDA": "on"}, True),
    ],
    ids=str,
)
def test_who_gets_nvcc_from_pypi(machine, facts, downloads):
    machine(**facts)
    assert (toolchain.PYPI_NVCC in toolchain.requirements()) == downloads


def test_the_headers_come_from_the_oldest_jaxlib_or_the_one_asked_for(machine):
    machine()
    assert toolchain.requirements() == ["jaxlib==0.10.2"]
    machine(JAX_SOFTMAX_JAXLIB="0.12.2")
    assert toolchain.requirements() == ["jaxlib==0.12.2"]
    machine(JAX_SOFTMAX_JAXLIB="0.12.2 @ elsewhere")
    with pytest.raises(SystemExit, match="JAX_SOFTMAX_JAXLIB must look like"):
        toolchain.requirements()


def test_pypi_nvcc_is_found_with_its_libraries(machine, tmp_path):
    machine(**H100)
    home = tmp_path / "packages" / "nvidia" / "cu13"
    nvcc = write_nvcc(home, "13.0")
    (home / "lib").mkdir()
    (home / "lib" / "libcudart_static.a").touch()
    definitions = toolchain.cmake_definitions([tmp_path, tmp_path / "packages"])
    assert definitions["CMAKE_CUDA_COMPILER"] == nvcc
    assert str(home / "lib") in definitions["CMAKE_CUDA_FLAGS"]


@pytest.mark.parametrize(
    ("facts", "architectures"),
    [
        ({"gpus": [80]}, "80"),
        ({"gpus": [90, 61, 75, 90]}, "75;90"),
        ({"gpus": [120]}, "90"),  # Newer than this nvcc.
        ({}, "90"),
        ({"gpus": [90], "CUDAARCHS": "75-real;80"}, "75-real;80"),
    ],
    ids=str,
)
def test_architectures(machine, facts, architectures):
    machine(toolkit="12.4", **facts)
    assert toolchain.cmake_definitions([])["CMAKE_CUDA_ARCHITECTURES"] == architectures


def test_no_nvcc_builds_the_cpu_part_and_says_so(machine, capsys):
    machine()
    assert toolchain.cmake_definitions([]) == {"JAX_SOFTMAX_CUDA": "OFF"}
    assert "CPU kernels only: no nvcc 12 or newer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"JAX_SOFTMAX_CUDA": "on"}, "required, but no nvcc"),
        ({"JAX_SOFTMAX_CUDA": "maybe"}, "must be auto, on or off"),
        ({"CUDACXX": "missing"}, "CUDACXX is 'missing'"),
        ({"toolkit": "13.0", "CUDAARCHS": "all"}, "CUDAARCHS must look like"),
    ],
)
def test_impossible_request_stops_the_build(machine, facts, message):
    machine(**facts)
    with pytest.raises(SystemExit, match=message):
        toolchain.cmake_definitions([])


def test_the_index_page_links_to_no_file_of_the_repository():
    code = "```python\nsteps[0](x)\n```\n"
    readme = (
        f"![Speed](docs/a.png) [two\nlines](docs/b.md#c), [up](#top), [JAX](https://j.ax)\n{code}"
    )
    expected = f" two\nlines (`docs/b.md`), up, [JAX](https://j.ax)\n{code}"
    assert index_page.without_local_links(readme) == expected
    assert "](docs/" not in index_page.dynamic_metadata({}, {})["readme"]["text"]


def run_in_root(*arguments, **variables):
    command, env = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, cwd=toolchain.ROOT, env=env, capture_output=True, text=True)


def test_require_gpu_fails_before_installing(tmp_path):
    venv = tmp_path / "venv"
    result = run_in_root(
        "build.py", "test", "--require-gpu", "--venv", venv, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 1
    assert "a GPU is required" in result.stderr
    assert not venv.exists()


def test_python_m_build_reaches_pypas_tool(tmp_path):
    (tmp_path / "build.py").write_text("import sys; print('PyPA', sys.argv[1:])")
    result = run_in_root("-m", "build", "--sdist", PYTHONPATH=str(tmp_path))
    assert result.stdout.strip() == "PyPA ['--sdist']"


def test_python_m_build_without_that_tool_fails():
    result = run_in_root("-m", "build", PYTHONPATH=str(toolchain.ROOT))
    assert result.returncode == 1
    assert "pip install build" in result.stderr
