"""The implementations that are timed on a case. Making one starts its compilation."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks.case import Case
from benchmarks.measure.compiler import UNTUNED, Compiler, Options
from benchmarks.measure.machine import Machine
from benchmarks.measure.timing import Call
from benchmarks.work import Function, Work

_ONLY_CUBLAS: Options = {"xla_gpu_enable_triton_gemm": False}


class Peer:
    """A JAX function that is called as it is."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def bind(self, operands: Sequence[Any]) -> Call:
        """Does all that is not to be timed."""
        return functools.partial(self.function, *operands)

    def as_jax(self, result: Any) -> Any:
        return result

    def memory(self) -> dict[str, int]:
        return {}


class Jitted(Peer):
    def __init__(
        self, compiler: Compiler, function: Function, operands: Sequence[Any], **settings: Any
    ) -> None:
        self._program = compiler.start(function, *operands, **settings)
        super().__init__(self._program)

    def memory(self) -> dict[str, int]:
        """From XLA's assignment of buffers, which is fixed at compilation."""
        sizes: Any = self._program.compiled.memory_analysis()
        return {"scratch_bytes": sizes.temp_size_in_bytes}


class JittedPullback(Jitted):
    """The backward pass alone, on the residuals that the function's own forward pass keeps."""

    def __init__(self, compiler: Compiler, function: Function, operands: Sequence[Any]) -> None:
        def forward(x: Any, *others: Any) -> Any:
            return jax.vjp(lambda x: function(x, *others), x)[1]

        *inputs, cotangent = operands
        self._forward = compiler.start(forward, *inputs, options=UNTUNED)
        super().__init__(
            compiler, lambda pullback, dy: pullback(dy)[0], (self._forward.outputs, cotangent)
        )

    def bind(self, operands: Sequence[Any]) -> Call:
        *inputs, cotangent = operands
        return super().bind((self._forward(*inputs), cotangent))


class JittedStep(Jitted):
    """Each call gives up the last operand, and gets the next call's as its last result."""

    def bind(self, operands: Sequence[Any]) -> Call:
        fixed, state = operands[:-1], copied(operands[-1])

        def call() -> Any:
            nonlocal state
            *results, state = self.function(*fixed, state)
            return tuple(results)

        return call


class Torch(Peer):
    """`function` takes the operands as tensors and returns the call to time."""

    def __init__(self, machine: Machine, function: Function) -> None:
        super().__init__(function)
        self._machine = machine

    def bind(self, operands: Sequence[Any]) -> Call:
        return self.function(*map(self._machine.to_torch, operands))

    def as_jax(self, result: Any) -> Any:
        return jax.tree.map(self._machine.to_jax, result)


def copied(arrays: Any) -> Any:
    return jax.device_put(arrays, may_alias=False)


def names_for(work: Work, machine: Machine, chosen: Sequence[str]) -> list[str]:
    """Those of the chosen peers that run this work on this machine. Ours always do."""
    has_floor = "floor" in chosen and (work.floor or (work.moved_elements and not work.cold))
    if machine.backend == "ascend":  # "ours" is then on tensors, and "bridge" on JAX's arrays.
        torch = "torch" in chosen and "torch" in work.torch_peers
        return ["ours", "bridge", *["torch"] * torch, *["torch_floor"] * bool(has_floor)]
    # Work that is checked against stock JAX runs that, whatever was chosen.
    wanted = {*chosen, "ours", *["xla"] * (work.judged == "like_stock")}
    if machine.backend != "cuda":
        wanted -= {"cudnn", "liger"}
    if not importlib.util.find_spec("liger_kernel"):
        wanted -= {"liger"}
    names = ["ours", *["xla"] * work.times_stock, *work.peers]
    names = [name for name in names if name.replace("/", "_").partition("_")[0] in wanted]
    on_tensors = [name for name in work.torch_peers if name in wanted - {"ours"}]
    if has_floor:
        names += ["xla_floor"]
        on_tensors += [] if work.floor else ["torch_floor"]
    return names + (on_tensors if on_tensors and machine.torch_device is not None else [])


def make(
    name: str, case: Case, work: Work, operands: Sequence[Any], machine: Machine, compiler: Compiler
) -> Peer:
    """`operands` holds only shapes and dtypes."""
    options = _ONLY_CUBLAS if work.only_cublas else None
    if name == "xla_floor":
        floor = work.floor or (jax.lax.add if case.backward else jax.lax.neg)
        return Jitted(compiler, floor, operands, options=options)
    if name == "torch_floor":
        return Torch(
            machine, lambda x, *other: functools.partial(x.add, *other) if other else x.neg
        )
    if name in work.torch_peers and (name != "ours" or machine.backend == "ascend"):
        return Torch(machine, work.torch_peers[name])
    function = work.stock if name == "xla" else work.peers.get(name, work.ours)
    if not work.jitted:
        return Peer(function)
    if case.backward:
        return JittedPullback(compiler, function, operands)
    if work.carries_state:
        return JittedStep(compiler, function, operands, options=options, donated=len(operands) - 1)
    return Jitted(compiler, function, operands, options=options)
