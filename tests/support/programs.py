"""Reads a lowered program to prove which backend runs it."""

import re

import jax

from support.compiler import compiled


def custom_calls(lowered):
    """The targets of the program's custom calls, in order."""
    return re.findall(r'stablehlo\.custom_call @"?([\w.$]+)', lowered.as_text())


def backend_of(lowered):
    """One of "native", "ascend" and "xla", or the first two joined by "+" if it calls both."""
    targets = custom_calls(lowered)
    found = {"native" for target in targets if target.startswith("jax_softmax_")}
    found |= {"ascend" for target in targets if "callback" in target}
    return "+".join(sorted(found)) or "xla"


def run_on(backend, function, *args):
    """Returns jit(function)(*args), having proved that `backend`, and no other, computed it."""
    lowered = jax.jit(function).lower(*args)
    assert backend_of(lowered) == {"cpu": "native", "cuda": "native"}.get(backend, backend)
    results = compiled(lowered)(*args)
    if backend in ("cpu", "cuda"):  # They share their targets' names, so the device tells which.
        platforms = {device.platform for r in jax.tree.leaves(results) for device in r.devices()}
        assert platforms == {"gpu" if backend == "cuda" else "cpu"}
    return results
