"""Compiles for an H100 on a machine with no GPU. It needs JAX's CUDA plugin, but no CUDA library.

XLA tunes nothing in such a compilation, so the result shows fusions and memory, but not speed.
"""

import functools
import json
import os
import subprocess
import sys

import jax
import pytest
from jax.experimental import topologies

from jax_softmax._backends import extension

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30

# The SXM5 card, in the fields of XLA's GpuDeviceInfoProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 64 * _KIB,
    "registers_per_core_limit": 64 * _KIB,
    "shared_memory_per_block": 48 * _KIB,
    "shared_memory_per_block_optin": 227 * _KIB,
    "shared_memory_per_core": 228 * _KIB,
    "l2_cache_size": 50 * _MIB,
    "device_memory_size": 79 * _GIB,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


@functools.cache
def devices(count):
    if not extension.native.handlers("cuda"):  # XLA wants a handler, though nothing will run.
        for target, handler in extension.native.handlers("cpu").items():
            jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {fields} }}'
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=target, topology=shape
    ).devices


def compile_for_h100(function, *operands, **jit_options):
    sharding = jax.sharding.SingleDeviceSharding(devices(1)[0])

    def placed(array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.jit(function, **jit_options).lower(*jax.tree.map(placed, operands)).compile()


def printed_by(module, *arguments):
    """The JSON that a module prints last. The plugin must be set up before JAX starts."""
    pytest.importorskip("jax_cuda13_plugin", reason="compiling for an H100 needs the CUDA plugin")
    settings = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}
    settings["PYTHONPATH"] = os.pathsep.join([*filter(None, sys.path)])
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
