"""Sets up an environment, compiles jax_softmax in place, and runs it, its tests or its benchmark.

Arguments that are not listed here go to the program that the command runs.
"""

import argparse
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__" and __spec__ is not None:
    # `python -m build` in this folder means PyPA's tool, and -P takes this folder off the path.
    if getattr(sys.flags, "safe_path", True):
        sys.exit("`python -m build` needs PyPA's tool: run `pip install build`.")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "build", *sys.argv[1:]])

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"jax_softmax needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")

import tomllib

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build"
sys.path.insert(0, str(ROOT / "tools"))

import manylinux  # noqa: E402
import toolchain  # noqa: E402

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
BUILD_TOOLS = ["cmake>=3.25", "ninja"]
CPP_SUFFIXES = [".h", ".cc", ".cuh", ".cu"]
CPU_SANITIZER_FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
CPU_INSTRUCTION_SETS = ["avx512", "avx2", "portable"]
CUDA_SANITIZER_TOOLS = ["memcheck", "racecheck", "initcheck", "synccheck"]

COMMANDS = {
    "build": "only compile",
    "run": "say which backends work here, check and time a softmax, and time a model with fuse",
    "test": "run the tests, on up to 8 cores",
    "bench": "run the benchmark",
    "sanitize": "run the CPU kernels under ASan and UBSan, and the CUDA ones under "
    "compute-sanitizer",
    "lint": "run ruff, mypy and clang-format",
    "wheel": "build the release wheel, for glibc 2.28 and every GPU from sm_75 on, into dist/",
}
MODULES = {"run": "jax_softmax", "test": "pytest", "bench": "benchmarks"}


class Environment:
    """A Python, and the folders that its programs and PyPI's nvcc are in."""

    def __init__(self, venv: Path | None) -> None:
        """With no `venv` it is the current environment, which is never changed."""
        self.venv = venv
        self.python = venv / "bin" / "python" if venv else Path(sys.executable)
        if venv and not (venv / "bin" / "pip").exists():
            if self.python.exists():
                self.run(self.python, "-m", "ensurepip", "--default-pip")
            else:
                self.run(sys.executable, "-m", "venv", venv)

    @property
    def path(self) -> str:
        return os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])

    def run(self, *command: str | Path) -> None:
        words = list(map(str, command))
        print("+", shlex.join(words), file=sys.stderr, flush=True)
        if not shutil.which(words[0], path=self.path):
            sys.exit(f"build.py: {words[0]} was not found. Install it, or put it on PATH.")
        status = subprocess.call(words, cwd=ROOT, env=os.environ | {"PATH": self.path})
        if status != 0:
            sys.exit(status if status > 0 else 128 - status)

    def install(self, *arguments: str | Path) -> None:
        """Asks pip only the first time, so that later runs need no network."""
        if self.venv is None:
            return
        stamp = self.venv / f"installed-{fingerprint(arguments)}"
        if not stamp.exists():
            self.run(self.python, "-m", "pip", "install", *arguments)
            stamp.touch()

    def cuda_definitions(self) -> dict[str, str]:
        if self.venv is None:
            return toolchain.cmake_definitions(sys.path)
        folder = self.venv / "nvcc"  # Apart, since JAX wants its own versions of these packages.
        if toolchain.needs_pypi_nvcc():
            self.install("--target", folder, toolchain.PYPI_NVCC)
        return toolchain.cmake_definitions([folder])

    def compile(self, target: str, definitions: dict[str, str]) -> Path:
        """Builds incrementally, in a folder for these settings, and returns that folder."""
        settings = [f"-D{name}={value}" for name, value in definitions.items()]
        if shutil.which("ninja", path=self.path):
            settings.append("-GNinja")
        folder = BUILD / f"{target.strip('_')}-{fingerprint([self.python, *settings])}"
        self.run("cmake", "-S", ROOT, "-B", folder, *settings)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cores())
        self.run("cmake", "--build", folder, "--target", target, "--parallel", jobs)
        return folder


def fingerprint(words: Sequence[object]) -> str:
    return hashlib.sha256("\0".join(map(str, words)).encode()).hexdigest()[:8]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def requirements_of(extra: str) -> list[str]:
    """An extra's requirements, with those of the extras that it includes."""
    own = PYPROJECT["project"]["name"] + "["
    requirements = []
    for requirement in PYPROJECT["project"]["optional-dependencies"].get(extra, []):
        if requirement.startswith(own):
            for included in requirement.removeprefix(own).removesuffix("]").split(","):
                requirements += requirements_of(included)
        else:
            requirements.append(requirement)
    return requirements


def cuda_jax() -> list[str]:
    driver = toolchain.driver.cuda_version()
    if driver is None:
        return []
    if driver < (12, 0):
        toolchain.say("JAX stays on the CPU: upgrade the NVIDIA driver to one for CUDA 12 or 13")
        return []
    return requirements_of(f"cuda{min(driver[0], 13)}")


def install_dependencies(environment: Environment, extra: str) -> None:
    nanobind = [name for name in PYPROJECT["build-system"]["requires"] if "nanobind" in name]
    dependencies = [*PYPROJECT["project"]["dependencies"], *cuda_jax(), *requirements_of(extra)]
    environment.install(*BUILD_TOOLS, *nanobind, *dependencies)


def lint(environment: Environment) -> None:
    environment.run("ruff", "check")
    environment.run("ruff", "format", "--check")
    environment.run(environment.python, "-m", "mypy")
    files = (file for folder in ("csrc", "tests") for file in (ROOT / folder).rglob("*"))
    sources = sorted(file.relative_to(ROOT) for file in files if file.suffix in CPP_SUFFIXES)
    environment.run("clang-format", "--dry-run", "--Werror", *sources)


def build_extension(environment: Environment) -> None:
    definitions = {"Python_EXECUTABLE": str(environment.python), **environment.cuda_definitions()}
    folder = environment.compile("_native", definitions)
    for extension in folder.glob("_native.*.so"):
        # Replaced, not rewritten: a running process may have the old one mapped.
        copy = ROOT / "jax_softmax" / f"new{extension.name}"
        shutil.copy2(extension, copy)
        copy.replace(copy.with_name(extension.name))
    if environment.venv:
        for packages in environment.venv.glob("lib/python*/site-packages"):
            (packages / "jax_softmax.pth").write_text(f"{ROOT}\n", encoding="utf-8")


def build_wheel(environment: Environment, arguments: list[str]) -> None:
    os.environ.setdefault("JAX_SOFTMAX_CUDA", "on")
    os.environ.setdefault("CUDAARCHS", toolchain.RELEASE_ARCHITECTURES)
    pip_wheel = ["-m", "pip", "wheel", "--verbose", "--no-deps", *arguments, str(ROOT)]
    if environment.venv is None:
        environment.run(
            environment.python, *pip_wheel, "--wheel-dir", "dist", "--no-build-isolation"
        )
        return
    prefix = BUILD / f"manylinux-{fingerprint(manylinux.PACKAGES)}"
    if not (prefix / "complete").exists():
        only_conda_forge = ["--override-channels", "--channel", "conda-forge"]
        create = ["micromamba", "create", "--yes", "--prefix", str(prefix), *only_conda_forge]
        environment.run(*create, *manylinux.PACKAGES)
        (prefix / "complete").touch()
    os.environ |= manylinux.variables(prefix)
    tools = Environment(prefix)
    with tempfile.TemporaryDirectory() as folder:
        tools.run(tools.python, *pip_wheel, "--wheel-dir", folder)
        # It fails if the extension needs anything that such a system lacks.
        repair = ["auditwheel", "repair", "--plat", manylinux.TAG, "--only-plat"]
        tools.run(*repair, "--wheel-dir", "dist", *Path(folder).glob("*.whl"))


def sanitize(environment: Environment, only: str | None, arguments: list[str]) -> None:
    environment.install(*BUILD_TOOLS)
    without_python = {"JAX_SOFTMAX_EXTENSION": "OFF"}
    if only != "cuda":
        checked = {"JAX_SOFTMAX_CPU_CHECK": "ON", "CMAKE_CXX_FLAGS_RELEASE": CPU_SANITIZER_FLAGS}
        folder = environment.compile("cpu_check", without_python | checked)
        for instruction_set in CPU_INSTRUCTION_SETS:
            environment.run("env", f"JAX_SOFTMAX_CPU_ISA={instruction_set}", folder / "cpu_check")
    if only == "cpu":
        return
    if not toolchain.local_gpus():
        toolchain.say("there is no NVIDIA GPU, so compute-sanitizer did not run")
        return
    os.environ["JAX_SOFTMAX_CUDA"] = "on"
    cuda = environment.cuda_definitions()
    folder = environment.compile(
        "cuda_check", without_python | cuda | {"JAX_SOFTMAX_CUDA_CHECK": "ON"}
    )
    beside_nvcc = Path(cuda["CMAKE_CUDA_COMPILER"]).with_name("compute-sanitizer")
    sanitizer = beside_nvcc if beside_nvcc.exists() else beside_nvcc.name
    for tool in CUDA_SANITIZER_TOOLS:
        options = ["--tool", tool, "--error-exitcode", "1"]
        environment.run(sanitizer, *options, folder / "cuda_check", "--exact", *arguments)
        environment.run(sanitizer, *options, folder / "attention_check")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        place = command.add_mutually_exclusive_group()
        place.add_argument(
            "--venv", type=Path, default=ROOT / ".venv", help="the environment to make or reuse"
        )
        place.add_argument(
            "--current-env",
            action="store_true",
            help="use this Python's packages, and download and install nothing",
        )
        command.add_argument(
            "--require-gpu", action="store_true", help="fail, not skip, without a GPU"
        )
        if name == "sanitize":
            command.add_argument("--only", choices=["cpu", "cuda"], help="check one kind of kernel")
    options, rest = parser.parse_known_args()
    if rest and options.command in ("build", "lint"):
        parser.error(f"unrecognized arguments: {shlex.join(rest)}")
    return options, rest[1:] if rest[:1] == ["--"] else rest


def main() -> None:
    options, arguments = parse_arguments()
    only = getattr(options, "only", None)
    if options.require_gpu or only == "cuda":
        if not toolchain.local_gpus():
            sys.exit("build.py: a GPU is required, and none was found. Check `nvidia-smi`.")
        os.environ["JAX_SOFTMAX_CUDA"] = "on"
        if options.command == "test":
            arguments = ["--require-gpu", *arguments]

    environment = Environment(None if options.current_env else options.venv.absolute())
    if options.command == "sanitize":
        sanitize(environment, only, arguments)
    elif options.command == "wheel":
        build_wheel(environment, arguments)
    elif options.command == "lint":
        install_dependencies(environment, extra="lint")
        lint(environment)
    else:
        install_dependencies(environment, extra=options.command)
        build_extension(environment)
        if options.command == "test" and (environment.venv or importlib.util.find_spec("xdist")):
            arguments = ["-n", "auto", "--dist", "worksteal", *arguments]  # A later -n wins.
        if options.command in MODULES:
            environment.run(environment.python, "-m", MODULES[options.command], *arguments)


if __name__ == "__main__":
    main()
