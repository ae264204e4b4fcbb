"""Compiles kernels with no device. Run as a program, since TRITON_INTERPRET must be unset.

The arguments name chips. It reads a JSON list of kernels, and prints each one's verdicts.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton.language
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from jax_softmax.ascend import _kernels
from jax_softmax.ascend._tiles import Op

POINTERS = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}

# What Triton-Ascend passes by default.
FLAGS = [
    "--enable-auto-multi-buffer=True",
    "--enable-auto-bind-sub-block=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
]


def source_of(kernel, op, dtype, masked, tile):
    function = getattr(_kernels, kernel)
    constants = {"OP": op, "ROWS": tile[0], "COLUMNS": tile[1]}
    signature = {name: "i64" for name in function.arg_names if name not in constants}
    signature |= dict.fromkeys(("out", "values", "cotangent"), POINTERS[dtype]) | {"where": "*i8"}
    if op in (Op.SOFTMAX, Op.LOG_SOFTMAX):
        constants["cotangent"] = None
    if not masked:
        constants["where"] = None
    return ASTSource(function, signature, constants)


def lower_for_ascend(source, chip):
    """The stages of triton.compile up to Huawei's compiler. The whole of it needs CANN."""
    target = GPUTarget("npu", chip, 0)
    backend = make_backend(target)
    options = backend.parse_options({})
    stages, metadata, context = {}, {"target": target, **vars(options)}, ir.context()
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    return stages["ttadapter"](stages["ttir"](module, metadata), metadata)


def verdict_of_huawei_compiler(text, chip):
    import ascendnpuir

    if "ExtractedLoadOrStore" in text or re.search(r"arith\.cmpi .* : tensor<", text):
        return "falls back to scalar code"
    program = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(text.replace(', mix_mode = "aiv"', ""))
        command = [program, "kernel.mlir", f"--target={chip}", *FLAGS, "-o", "kernel"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    # The wheel lacks the code generator, hivmc, so the exit status says nothing. The compiler
    # looks for it at the start, and again after it has laid out the Unified Buffer.
    log = result.stdout + result.stderr
    fits = log.count("Cannot find hivmc") == 2 and "Failed to run BiShengHIR" not in log
    return "fits" if fits else log


if __name__ == "__main__":
    chips = sys.argv[1:]
    del triton.language.standard._elementwise_max  # As in Triton-Ascend 3.2.1.
    for kernel in json.load(sys.stdin):
        text = lower_for_ascend(source_of(**kernel), chips[0])  # It is the same for every chip.
        print(json.dumps({chip: verdict_of_huawei_compiler(text, chip) for chip in chips}))
