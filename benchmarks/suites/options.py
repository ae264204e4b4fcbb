"""softmax with any set of options, beside the ways to write that in stock JAX."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import DIRECTIONS, DTYPES, Case, Draw, Shape, grid
from benchmarks.results import Run
from benchmarks.suite import Suite
from benchmarks.targets import Verdict
from benchmarks.work import Noise, Work, widened

SCALE, SOFTCAP = 0.125, 30.0
_WINDOW, _FILL = 128, -1e30

# What most models use. Each is timed on each of these shapes.
_USUAL_OPTIONS = {
    "A scalar scale": ("scale",),
    "And a mask of keys": ("scale", "key_mask"),
    "A bias of keys": ("key_bias",),
    "A softcap": ("softcap",),
}
_USUAL_SHAPES = (32, 16, 576, 576), (32, 16, 577, 577), (6, 10, 1536, 1536), (1500, 100277)
_DRAWN_OPTIONS = (
    *("scale mask", "scale causal", "scale mask fill", "scale window sink", "scale softcap causal"),
    *("scale bias", "bias mask", "softcap", "scale float32"),
)

Extras = dict[str, Array]


def _cases() -> Iterator[Case]:
    for options in _USUAL_OPTIONS.values():
        yield from grid("usual_options", _USUAL_SHAPES, dtypes=["bfloat16"], options=options)
    scores, images, logits = (1, 8, 4096, 4096), (64, 12, 197, 197), (2048, 128256)
    table: list[tuple[str, list[Shape], Sequence[str]]] = [
        ("bias", [scores], DIRECTIONS),
        ("float32", [(32, 16, 577, 577)], DIRECTIONS),
        ("scale mask", [(8, 12, 1024, 1024), images], DIRECTIONS),
        ("scale causal", [(8, 12, 1024, 1024)], DIRECTIONS),
        ("scale mask fill", [(8, 12, 1024, 1024)], ["forward"]),
        ("scale window sink", [scores], ["forward"]),
        ("scale softcap bias causal", [scores], ["forward"]),
        ("learned_bias", [logits], ["both"]),
        ("learned_scale", [logits], ["both"]),
    ]
    for names, shapes, ways in table:
        options = tuple(names.split())
        yield from grid("options", shapes, dtypes=["bfloat16"], directions=ways, options=options)


def _drawn(draw: Draw) -> Iterator[Case]:
    options = tuple(draw.choice(_DRAWN_OPTIONS).split())
    if {"causal", "window"} & set(options) or draw.random() < 0.5:
        length = draw.size(128, 4096)
        shape = draw.filled(draw.choice((4, 8, 12)), length, length)
    else:
        shape = draw.filled(draw.size(30000, 262144))
    dtype = draw.choice(("bfloat16", "float16") if "float32" in options else DTYPES)
    yield Case("drawn options", "softmax", shape, -1, dtype, draw.choice(DIRECTIONS), options)


def with_options(case: Case) -> Work:
    """A "both" case gives the result, and the gradients of the logits and of what is learned."""
    stock = functools.partial(_stock, case)
    spellings = {}
    if case.item_bytes == 2:
        spellings["16-bit"] = functools.partial(stock, widens=False)
    if "mask" in case.options and _is_attention(case):
        spellings["mask for each batch"] = functools.partial(stock, mask="batch_mask")
    if {"mask", "causal", "window"} & set(case.options) and "fill" not in case.options:
        spellings["additive mask"] = functools.partial(stock, mask="additive")
    wrap = functools.partial(_with_gradients, case) if case.direction == "both" else lambda f: f
    forward_judge: Any = "by_entry" if case.op == "softmax" else "by_log_entry"
    return Work(
        functools.partial(_operands, case),
        wrap(functools.partial(_ours, case)),
        wrap(stock),
        forward_judge if case.direction == "forward" else "by_norm",
        _passes(case) * case.elements,
        {f"xla/{name}": wrap(function) for name, function in spellings.items()},
    )


def _passes(case: Case) -> int:
    """How many times the logits' bytes must move. Small operands and skipped entries count as 0."""
    has = case.options.__contains__
    result = 0 if case.op == "logsumexp" else 4 // case.item_bytes if has("float32") else 1
    inputs = 1 + has("bias")
    needs_logits = has("softcap") or has("learned_scale") or case.op == "logsumexp"
    backward = (inputs if needs_logits else result) + result + 1
    forward = inputs + result
    return {"forward": forward, "backward": backward, "both": forward + backward}[case.direction]


def _is_attention(case: Case) -> bool:
    return len(case.shape) == 4 and case.axis == -1


def _triangle(case: Case, offset: int = 0) -> Array:
    return jnp.tri(case.shape[-2], case.shape[-1], offset, bool)


def _operands(case: Case, noise: Noise) -> tuple[Any, ...]:
    axis = case.axis % len(case.shape)
    classes = tuple(size if at == axis else 1 for at, size in enumerate(case.shape))
    rows = tuple(1 if at == axis else size for at, size in enumerate(case.shape))
    extras = {}
    if "mask" in case.options and _is_attention(case):
        extras["mask"] = _triangle(case)
        extras["batch_mask"] = jnp.broadcast_to(extras["mask"], (case.shape[0], 1, *case.shape[2:]))
    elif {"mask", "key_mask"} & set(case.options):
        extras["mask"] = (jnp.arange(case.width) % 7 != 6).reshape(classes)
    if "bias" in case.options:
        extras["bias"] = noise.normal(case.shape, case.dtype)
    if {"key_bias", "learned_bias"} & set(case.options):
        extras["bias"] = noise.normal(classes, case.dtype)
    if "learned_scale" in case.options:
        extras["scale"] = 1 + noise.normal(rows, case.dtype, 0.1)
    if "sink" in case.options:
        extras["sink"] = noise.normal(rows, jnp.float32).squeeze(axis)
    x = noise.logits(case.shape, case.dtype)
    if case.direction == "forward":
        return x, extras
    result = jax.eval_shape(functools.partial(_stock, case), x, extras)
    return x, extras, noise.normal(result.shape, result.dtype)


def _ours(case: Case, x: Array, extras: Extras) -> Array:
    constants: dict[str, dict[str, Any]] = {
        "scale": {"scale": SCALE},
        "softcap": {"softcap": SOFTCAP},
        "causal": {"causal": True},
        "window": {"window": (_WINDOW, 0)},
        "fill": {"fill": _FILL},
        "float32": {"dtype": jnp.float32},
    }
    keywords: dict[str, Any] = {n: extras[n] for n in ("scale", "bias", "sink") if n in extras}
    for option in case.options:
        keywords |= constants.get(option, {})
    function = getattr(jax_softmax, case.op)
    return function(x, axis=case.axis, where=extras.get("mask"), **keywords)


def _stock(case: Case, x: Array, extras: Extras, widens: bool = True, mask: str = "mask") -> Array:
    has = case.options.__contains__
    z = widened(x) if widens else x
    if has("scale") or has("learned_scale"):
        z *= extras.get("scale", SCALE)
    if has("softcap"):
        z = SOFTCAP * jnp.tanh(z / SOFTCAP)
    if "bias" in extras:
        z += extras["bias"]

    keep = extras.get(mask, extras.get("mask"))
    if has("causal") or has("window"):
        keep = _triangle(case)
        keep &= ~_triangle(case, -_WINDOW - 1) if has("window") else True
    if keep is not None and mask == "additive":
        z += jnp.where(keep, 0, -jnp.inf).astype(z.dtype)
    elif keep is not None:
        fill = max(_FILL, float(jnp.finfo(z.dtype).min)) if has("fill") else -jnp.inf
        z = jnp.where(keep, z, fill)

    if has("sink"):
        sink = jnp.expand_dims(extras["sink"], case.axis).astype(z.dtype)
        y = jax.nn.softmax(jnp.concatenate([z, sink], case.axis), case.axis)
        y = jax.lax.slice_in_dim(y, 0, case.width, axis=case.axis)
    else:
        y = getattr(jax.nn, case.op)(z, case.axis)
    return widened(y) if has("float32") else y.astype(x.dtype)


def _with_gradients(case: Case, function: Callable[[Array, Extras], Array]) -> Callable[..., Any]:
    names = [name for name in ("scale", "bias") if f"learned_{name}" in case.options]

    def both(x: Array, extras: Extras, cotangent: Array) -> Any:
        learned = {name: extras[name] for name in names}
        y, pullback = jax.vjp(lambda x, learned: function(x, extras | learned), x, learned)
        return y, pullback(cotangent)

    return both


def _target(case: Case) -> tuple[str, float]:
    if "learned_scale" in case.options:  # 1.25 of six passes, where the floor makes five.
        return "gradient of scale", 1.5
    if "learned_bias" in case.options:
        return "gradient of bias", 1.25
    if "softcap" in case.options:
        return "softcap", 1.6
    # The plain softmax takes up to 1.12 of the floor on these shapes.
    return ("a scale alone", 1.12) if case.options == ("scale",) else ("options", 1.25)


def _targets(run: Run) -> Iterator[Verdict]:
    for name, limit in dict.fromkeys(_target(result.case) for result in run.results):
        group = [result for result in run.results if _target(result.case)[0] == name]
        yield targets.over_floor(name, group, limit)
    yield targets.over_peer("options", run.results, "xla", 1)
    learned = [result for result in run.results if result.case.direction == "both"]
    yield targets.scratch_within("learned options: scratch over 1% of the logits", learned, percent)


def percent(case: Case) -> float:
    return 0.01 * case.elements * case.item_bytes


def _table(run: Run) -> str:
    figures: dict[tuple[Shape, tuple[str, ...]], list[str]] = {}
    for result in run.of("usual_options"):
        cell = figures.setdefault((result.case.shape, result.case.options), [])
        cell.append(tables.number(result.over("floor")))
    rows = [
        [shape, *("; ".join(figures.get((shape, one), "-")) for one in _USUAL_OPTIONS.values())]
        for shape in dict.fromkeys(shape for shape, _ in figures)
    ]
    usual = tables.table(
        "Time over the floor, forward; backward:", ["Shape", *_USUAL_OPTIONS], rows
    )
    groups = {"Those above": "usual_options", "Others": "options", "Drawn": "drawn options"}
    return tables.join([usual, tables.means({name: run.of(of) for name, of in groups.items()})])


SUITE = Suite(
    ("usual_options", "options"), _cases, with_options, _table, {"cuda": _targets}, _drawn, draws=9
)
