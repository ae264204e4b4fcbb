"""One case from start to end: compile its programs, then check and time each peer."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.case import Case
from benchmarks.measure import accuracy, peers
from benchmarks.measure.compiler import UNTUNED, Compiler, Program
from benchmarks.measure.machine import Machine
from benchmarks.measure.timing import Clock
from benchmarks.results import FLOORS, Result
from benchmarks.work import Noise, Work
from jax_softmax._api.explain import schedules

_LONGEST_FAILURE = 300
_COLD_CACHES = 8  # A cold call's operands were last read this many L2 caches of reads ago.


@dataclasses.dataclass
class Trial:
    """Whatever goes wrong is recorded under the peer's name, and the others carry on."""

    case: Case
    work: Work
    machine: Machine
    chosen_peers: Sequence[str]

    def __post_init__(self) -> None:
        self.peer_names = peers.names_for(self.work, self.machine, self.chosen_peers)
        self._moved_bytes = self.work.moved_elements * self.case.item_bytes
        self._peers: dict[str, peers.Peer] = {}
        self._figures: dict[str, dict[str, Any]] = {name: {} for name in self.peer_names}

    def numbers_needed(self) -> int:
        noise = Noise()
        self._attempt(self.peer_names, jax.eval_shape, lambda: self._operands(noise))
        return noise.needed

    def start_peers(self, compiler: Compiler, numbers: jax.Array) -> None:
        self._attempt(self._unfailed(), self._start_operands, compiler, numbers)
        for name in self._unfailed():
            self._attempt([name], self._start_peer, name, compiler)

    def start_checks(self, compiler: Compiler) -> None:
        if self.work.jitted and "ours" in self._unfailed():
            self._attempt(["ours"], self._say_how_ours_runs)
        if self.work.judged:
            self._attempt(self._unfailed(), self._start_check, compiler)

    def run(self, clock: Clock, numbers: jax.Array) -> Result:
        self._attempt(self._unfailed(), self._measure_all, clock, numbers)
        return Result(self.case, self._moved_bytes, self._figures)

    def _unfailed(self) -> list[str]:
        return [name for name in self.peer_names if "failure" not in self._figures[name]]

    def _attempt(self, names: Sequence[str], step: Callable[..., Any], *arguments: Any) -> None:
        try:
            if names:
                step(*arguments)
        except Exception as error:
            failure = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_FAILURE]
            self._figures.update({name: {"failure": failure} for name in names})

    def _operands(self, noise: Noise) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The case's operands, and its floor's: one to negate, or two to add."""
        operands = self.work.operands(noise)
        if self.work.floor or not set(FLOORS) & set(self.peer_names):
            return operands, operands if self.work.floor else ()
        inputs = 1 + self.case.backward
        length = self.work.moved_elements // (inputs + 1)
        # Flat, and in whole vectors at a cost under 0.1%, since XLA is slow on other shapes.
        length -= length % 256 if length >= 2**18 else 0
        return operands, tuple(noise.normal((length,), self.case.dtype) for _ in range(inputs))

    def _start_operands(self, compiler: Compiler, numbers: jax.Array) -> None:
        self._make = compiler.start(lambda n: self._operands(Noise(n)), numbers, options=UNTUNED)

    def _start_peer(self, name: str, compiler: Compiler) -> None:
        operands = self._make.outputs[name in FLOORS]
        self._peers[name] = peers.make(name, self.case, self.work, operands, self.machine, compiler)

    def _say_how_ours_runs(self) -> None:
        def with_pullback(x: Any, *rest: Any) -> Any:
            return jax.vjp(lambda x: self.work.ours(x, *rest[:-1]), x)[1](rest[-1])

        operands, figures = self._make.outputs[0], self._figures["ours"]
        if self.work.note:
            figures["note"] = self.work.note(*operands)
        else:
            traced = jax.make_jaxpr(with_pullback if self.case.backward else self.work.ours)
            figures["schedules"] = schedules(traced(*operands).jaxpr, self.machine.backend)

    def _start_check(self, compiler: Compiler) -> None:
        operands, _ = self._make.outputs
        result = operands[0] if self.case.backward else jax.eval_shape(self.work.stock, *operands)
        result = result[:-1] if self.work.carries_state else result
        basis = result if self.work.judged == "like_stock" else operands
        check = functools.partial(accuracy.errors, self.work, self.case.backward)
        with jax.enable_x64(True):
            self._check: Program = compiler.start(check, result, basis, options=UNTUNED)

    def _measure_all(self, clock: Clock, numbers: jax.Array) -> None:
        operands, floor_operands = jax.block_until_ready(self._make(numbers))
        basis, copies = operands, [operands]
        if self.work.judged == "like_stock":
            if "xla" not in self._peers:
                raise RuntimeError(f"stock JAX failed: {self._figures['xla']['failure']}")
            basis = self._peers["xla"].bind(operands)()
        if self.work.cold:
            count = math.ceil(_COLD_CACHES * self.machine.l2_bytes / self._moved_bytes)
            copies += [peers.copied(operands) for _ in range(count - 1)]
        for name in self._unfailed():
            own_copies = [floor_operands] if name in FLOORS else copies
            self._attempt([name], self._measure, name, clock, own_copies, basis)

    def _measure(self, name: str, clock: Clock, copies: Sequence[Any], basis: Any) -> None:
        peer, figures = self._peers[name], self._figures[name]
        calls = itertools.cycle([peer.bind(operands) for operands in copies])
        if name not in FLOORS and self.work.judged:
            errors = self._check(peer.as_jax(next(calls)()), basis)
            error = accuracy.require_right(errors, is_ours=name.startswith(("ours", "bridge")))
            figures.update(error=float(f"{error:.2g}"), **peer.memory())
        figures["us"] = round(clock.microseconds(lambda: next(calls)()), 3)
