"""The tools that build a wheel for any Linux with glibc 2.28 or newer, from conda-forge."""

import platform
import shlex
import subprocess
import sys
from pathlib import Path

_GLIBC = "2.28"
_MACHINE = platform.machine()
_SUBDIR = {"x86_64": "linux-64"}.get(_MACHINE, f"linux-{_MACHINE}")

TAG = f"manylinux_{_GLIBC.replace('.', '_')}_{_MACHINE}"
PACKAGES = [
    f"gxx_impl_{_SUBDIR}=13",  # Every nvcc from 12.4 on accepts it.
    f"sysroot_{_SUBDIR}={_GLIBC}",
    # A distribution's own Python has headers that the sysroot would hide.
    f"python={sys.version_info.major}.{sys.version_info.minor}",
    "pip",
    "auditwheel",
    "patchelf",
]


def variables(prefix: Path) -> dict[str, str]:
    """What points CMake at the PACKAGES in `prefix`."""
    compiler = str(prefix / "bin" / f"{_MACHINE}-conda-linux-gnu-g++")
    # conda-forge's own rules would make the extension search `prefix` on every user's machine.
    rules = prefix / "built-in.specs"
    rules.write_bytes(subprocess.check_output([compiler, "-dumpspecs"]))
    # The compiler's C++ library is newer than an old system's, so the extension carries its own.
    flags = ["-static-libstdc++", "-static-libgcc", f"-specs={rules}"]
    return {"CXX": compiler, "CUDAHOSTCXX": compiler, "LDFLAGS": shlex.join(flags)}
