"""Says how a call would run, by tracing it and asking the kernel that it reaches."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jax_softmax._api.arguments import Axis
from jax_softmax._api.attention import attention
from jax_softmax._api.cross_entropy import cross_entropy
from jax_softmax._api.distributions import entropy, kl_divergence, log_prob, soft_cross_entropy
from jax_softmax._api.linear_cross_entropy import linear_cross_entropy
from jax_softmax._api.linear_log_prob import linear_log_prob
from jax_softmax._api.logsumexp import logsumexp
from jax_softmax._api.merge import merge_attention, splitk_reduce
from jax_softmax._api.sample import filter_logits, sample
from jax_softmax._api.softmax import log_softmax, softmax
from jax_softmax._backends import choice
from jax_softmax._ops.linear.products import Products
from jax_softmax._primitive.kernel import kernel_p

_ROW_FUNCTIONS = (
    *(softmax, log_softmax, logsumexp, cross_entropy),
    *(log_prob, entropy, kl_divergence, soft_cross_entropy),
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *_ROW_FUNCTIONS,
        attention,
        linear_cross_entropy,
        linear_log_prob,
        splitk_reduce,
        merge_attention,
        filter_logits,
    )
} | {
    "sample": lambda x, key=None, **options: sample(
        jax.random.key(0) if key is None else key, x, **options
    )
}


@dataclasses.dataclass(frozen=True)
class Explanation:
    backend: str
    schedule: str | None  # None in XLA.
    reason: str

    def __str__(self) -> str:
        schedule = "" if self.schedule is None else f", {self.schedule} schedule"
        return f"{self.backend} backend{schedule}. {self.reason}"


def explain(x: Any, axis: Axis = -1, **options: Any) -> Explanation:
    """Which backend and schedule `softmax(x, axis, **options)` gets, and why. It runs nothing.

    Args:
      x: An array, or a `jax.ShapeDtypeStruct`, as any array among the options may be.
      axis: As in `softmax`.
      **options: The call's other arguments, by keyword. `function="log_softmax"`, and so on, asks
        about another function.

    Returns:
      An object with the fields `backend`, `schedule` and `reason`, which prints as one line.
    """
    name = options.pop("function", "softmax")
    if name not in _FUNCTIONS:
        raise ValueError(f"function must be one of {', '.join(_FUNCTIONS)}, not {name!r}")
    function = _FUNCTIONS[name]
    if function in _ROW_FUNCTIONS:
        options["axis"] = axis
    if function in (cross_entropy, log_prob, linear_cross_entropy, linear_log_prob):
        options.setdefault("labels", 0)
    if function in (kl_divergence, soft_cross_entropy):
        options.setdefault("q_logits" if function is kl_divergence else "targets", x)
    arrays = {key: value for key, value in options.items() if _is_abstract_or_large(value)}
    traced = jax.make_jaxpr(lambda x, arrays: function(x, **options | arrays))(x, arrays)

    calls = list(_kernel_calls(traced.jaxpr))
    if not calls:
        return Explanation("xla", None, "There is no kernel for these options.")
    # A small step in XLA may come first, such as looking the labels up in a mask.
    kernel, types = min(calls, key=lambda call: call[0].backend == "xla")
    if isinstance(kernel, Products):
        return _of_a_chunk(kernel, types, name.removeprefix("linear_"), options)
    dtypes = [aval.dtype for aval in (*types.values(), *traced.out_avals)]
    chosen = choice.choose(kernel.backend, _platform_of(x), dtypes)
    reasons = [chosen.reason]
    environment = os.environ.get(choice.ENVIRONMENT_VARIABLE)
    if options.get("backend") is None and (environment, kernel.backend) == ("ascend", "auto"):
        reasons.insert(0, f'{name} has no Ascend kernel, so it runs as "auto".')
    if chosen.backend == "xla":
        return Explanation("xla", None, " ".join(reasons))
    schedule, reason = kernel.describe(types, chosen.backend)
    return Explanation(chosen.backend, schedule, " ".join([*reasons, reason]))


def schedules(jaxpr: Jaxpr, backend: str) -> list[str]:
    """Those that a program's calls get on a kernel backend, each once. The benchmark saves them."""
    names = (kernel.describe(types, backend)[0] for kernel, types in _kernel_calls(jaxpr))
    return [name for name in dict.fromkeys(names) if name != "none"]


def _of_a_chunk(
    kernel: Products, types: dict[str, Any], function: str, options: dict[str, Any]
) -> Explanation:
    cut = kernel.cut(types, types["labels"].shape[0])
    shape, dtype = (cut.size, types["kernel"].shape[1]), kernel.head.logits_dtype(types)
    own = {name: options.get(name) for name in ("softcap", "backend")}
    loss = explain(jax.ShapeDtypeStruct(shape, dtype), function=function, **own)
    reason = f"The tokens go {cut.size} at a time, in {cut.number} chunks. {loss.reason}"
    return dataclasses.replace(loss, reason=reason)


def _is_abstract_or_large(value: Any) -> bool:
    """Scalars stay concrete, since `softcap` must be."""
    is_array = isinstance(value, jax.Array | np.ndarray)
    return isinstance(value, jax.ShapeDtypeStruct) or (is_array and value.ndim > 0)


def _kernel_calls(jaxpr: Jaxpr) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each call's kernel, and the types of its operands."""
    for equation in jaxpr.eqns:
        if equation.primitive is kernel_p:
            types = zip(equation.params["names"], (v.aval for v in equation.invars), strict=True)
            yield equation.params["kernel"], dict(types)
        for inner in jaxprs_in_params(equation.params):
            yield from _kernel_calls(inner)


def _platform_of(x: Any) -> str:
    """Where `jit` would put the call: on a committed input's device, else on the default one."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    with jax.ensure_compile_time_eval():
        placed = x if is_concrete and x.committed else jax.device_put(0)
    device = next(iter(placed.devices()))
    is_cuda = choice.has_devices("cuda") and device in jax.devices("cuda")
    return "cuda" if is_cuda else device.platform
