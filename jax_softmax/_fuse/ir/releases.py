"""Reads and rebuilds jaxprs. Every difference between the supported JAX releases is here."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

# Since JAX 0.11, `inline=True` inlines only during lowering.
INLINE_WHILE_TRACING: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)

# Under flags such as `jax_remat3`, one primitive stands for many, and holds an object of these.
_OBJECT = "_prim"
_OBJECT_NAMES = {
    "RematTraced": "remat3",
    "CustomJVPTraced": "custom_jvp3",
    "CustomVJPTraced": "custom_vjp3",
    "CheckpointName": "name",
}


def body(jaxpr: Any) -> Any:
    """Until JAX 0.11, a jaxpr and its constants were two objects."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Any) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def variables(jaxpr: Any) -> list[Any]:
    return [*body(jaxpr).constvars, *body(jaxpr).invars]


def with_changes(jaxpr: Any, **changes: Any) -> Any:
    new = body(jaxpr).replace(**changes)
    return new if body(jaxpr) is jaxpr else jaxpr.replace(jaxpr=new)


def in_form_of(original: Any, traced: Any) -> Any:
    """What `make_jaxpr` gave, without its object of constants if the original has none."""
    return body(traced) if body(original) is original else traced


def function_name(jaxpr: Any) -> str:
    return body(jaxpr).debug_info.func_name


def is_from(jaxpr: Any, package: str) -> bool:
    """Whether the traced function's source is in that package."""
    path = getattr(sys.modules.get(package), "__file__", None)
    source = body(jaxpr).debug_info.func_src_info
    return path is not None and f" at {os.path.dirname(path)}{os.sep}" in source


def name_of(equation: Any) -> str:
    if _OBJECT not in equation.params:
        return equation.primitive.name
    kind = type(equation.params[_OBJECT]).__name__
    return _OBJECT_NAMES.get(kind, kind)


def bodies(equation: Any) -> dict[str, tuple[Any, ...]]:
    """The jaxprs that the equation runs, by the parameter that holds them."""
    found = {}
    for parameter, held in equation.params.items():
        if parameter == _OBJECT:
            held = getattr(getattr(held, "traced", held), "jaxpr", None)
        jaxprs = held if isinstance(held, tuple) else (held,)
        if jaxprs and all(isinstance(body(jaxpr), core.Jaxpr) for jaxpr in jaxprs):
            found[parameter] = jaxprs
    return found


def with_bodies(equation: Any, new: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """The parameters that change if the equation is to run these jaxprs."""
    changed = {}
    for parameter, jaxprs in new.items():
        held = equation.params[parameter]
        if parameter == _OBJECT:
            changed[parameter] = type(held)(**held.params | {"jaxpr": jaxprs[0]})
        else:
            changed[parameter] = tuple(jaxprs) if isinstance(held, tuple) else jaxprs[0]
    return changed


def requests(equation: Any) -> list[str]:
    """What the code asks of a step beyond its result, as the user would spell it."""
    params = equation.params
    asked = {
        "`accuracy=`": params.get("accuracy"),
        "`reduction_order=`": params.get("reduction_order"),
        "`set_xla_metadata`": equation.ctx.xla_metadata,
        "`compute_on`": getattr(equation.ctx, "compute_type", None),  # A call since JAX 0.12.
    }
    return [name for name, wish in asked.items() if wish]


def is_inlined_by_request(jit: Any) -> bool:
    """Whether the call tells XLA when to inline it, as it can since JAX 0.11."""
    return getattr(jit.params.get("inline"), "name", "").startswith("XLA")


def revive(tracer: Any) -> None:
    """Lets a later trace take a tracer of a finished one for a constant. No public call does."""
    tracer._trace = copy.copy(tracer._trace)  # JAX 0.12 refuses a rule that uses the call's own.
    tracer._trace._invalidated = False
