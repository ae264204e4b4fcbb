"""`attention` with its gradients, beside stock JAX and cuDNN.

A shape is batch, tokens, heads, key heads and depth. Each mask is given as flags, and as an array.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_softmax
from benchmarks import tables, targets
from benchmarks.case import Case, Draw, Shape, halved
from benchmarks.results import Result, Run, ratio
from benchmarks.suite import Suite
from benchmarks.targets import Verdict
from benchmarks.work import Function, Noise, Work, widened

_SOFTCAP, _SEGMENTS = 50.0, 6
_CUDNN_MULTIPLE = 8  # It refuses odd lengths with a gradient.
# With microseconds on an H200: within 10% of the best peer that takes any mask, and 10% better.
_TABLE: dict[tuple[Shape, tuple[str, ...]], tuple[int, int]] = {
    ((8, 1024, 12, 12, 64), ("causal",)): (340, 220),
    ((1, 4096, 32, 8, 128), ("causal",)): (1800, 1180),
    ((32, 577, 16, 16, 64), ()): (925, 760),
    ((32, 512, 12, 12, 64), ("padding",)): (525, 355),
    ((16, 512, 12, 12, 64), ("bias",)): (375, 310),
    ((4, 2048, 16, 16, 128), ("causal", "segments")): (655, 535),
    ((1, 2048, 64, 8, 64), ("sinks", "window 128")): (295, 240),
    ((2, 4096, 8, 4, 256), ("softcap", "window 1024")): (2220, 1820),
}
_SHORT = (16, 32, 50, 77)  # Lengths around that at which XLA is as fast.
HEADS = ((8, 8), (12, 12), (16, 4), (24, 8), (28, 4), (16, 1))
DEPTHS = (64, 64, 80, 96, 128, 128, 256)

# The queries, keys and values, and any bias or sink; and the lengths, segments or mask array.
Arrays = dict[str, Any]


def window_of(case: Case) -> int | None:
    """How many keys a query sees, its own included."""
    return next((int(o.split()[1]) for o in case.options if o.startswith("window")), None)


def ours(case: Case, inputs: Arrays, **masks: Any) -> Array:
    softcap = _SOFTCAP if "softcap" in case.options else None
    return jax_softmax.attention(**inputs, softcap=softcap, **masks)


def stock(
    case: Case, inputs: Arrays, keep: Array | None, repeats: bool = False, widens: bool = True
) -> Array:
    """Grouped heads share their keys through the products, or with `repeats` through copies."""
    query, key, value = (inputs[name] for name in ("query", "key", "value"))
    batch, tokens, heads, depth = query.shape
    if repeats:
        key, value = (jnp.repeat(x, heads // x.shape[2], 2) for x in (key, value))
    grouped = query.reshape(batch, tokens, key.shape[2], -1, depth)
    scores = jnp.einsum("btkgd,bskd->bkgts", grouped, key)
    logits = scores.reshape(batch, heads, tokens, -1)
    logits = (widened(logits) if widens else logits) * depth**-0.5
    if "softcap" in case.options:
        logits = _SOFTCAP * jnp.tanh(logits / _SOFTCAP)
    if "bias" in inputs:
        logits += inputs["bias"]
    if keep is not None:
        logits = jnp.where(keep, logits, -1e30)
    if "sink" in inputs:
        column = jnp.broadcast_to(inputs["sink"][:, None, None], (batch, heads, tokens, 1))
        weights = jax.nn.softmax(jnp.concatenate([logits, column.astype(logits.dtype)], -1))[
            ..., :-1
        ]
    else:
        weights = jax.nn.softmax(logits)
    weights = weights.astype(value.dtype).reshape(scores.shape)
    return jnp.einsum("bkgts,bskd->btkgd", weights, value).reshape(query.shape)


def cudnn(inputs: Arrays, **options: Any) -> Array:
    return jax.nn.dot_product_attention(**inputs, **options, implementation="cudnn")


def cudnn_can_run(case: Case) -> bool:
    return not {"softcap", "sinks"} & set(case.options)


def _cases() -> Iterator[Case]:
    for shape, options in _TABLE:
        yield Case("attention", "attention", shape, direction="both", options=options)
    for tokens in _SHORT:
        shape = 2**14 // tokens, tokens, 12, 12, 64
        yield Case("short_attention", "attention", shape, direction="both")


def _drawn(draw: Draw) -> Iterator[Case]:
    window = f"window {draw.size(64, 512)}"
    rounds = ("causal",), ("padding",), (window,), (), ("causal", "segments"), ("softcap", "causal")
    for options in rounds:
        tokens, (heads, key_heads) = draw.size(600, 4096), draw.choice(HEADS)
        batch = max(1, draw.size(2**26, 2**28) // (heads * tokens**2))
        shape = batch, tokens, heads, key_heads, draw.choice(DEPTHS)
        yield Case("drawn attention", "attention", shape, direction="both", options=options)


def _shrunk(case: Case, max_elements: int) -> Case:
    heads = case.shape[2]
    sizes = halved(case.shape[:2], max_elements, lambda size: size[0] * heads * size[1] ** 2)
    return dataclasses.replace(case, shape=(*sizes, *case.shape[2:]))


def _operands(case: Case, noise: Noise) -> tuple[Arrays, Arrays, Array]:
    batch, tokens, heads, key_heads, depth = case.shape
    inputs = {"query": noise.normal((batch, tokens, heads, depth))}
    inputs |= {name: noise.normal((batch, tokens, key_heads, depth)) for name in ("key", "value")}
    if "bias" in case.options:
        inputs["bias"] = noise.normal((1, heads, tokens, tokens))
    if "sinks" in case.options:
        inputs["sink"] = noise.normal((heads,), jnp.float32)

    masks, parts = {}, []
    distance = jnp.arange(tokens)[:, None] - jnp.arange(tokens)
    if _is_causal(case):
        parts.append((distance >= 0) & (distance < (window_of(case) or tokens)))
    if "padding" in case.options:
        masks["lengths"] = tokens - noise.integers((batch,), tokens // 2)
        parts.append(jnp.arange(tokens) < masks["lengths"][:, None, None, None])
    if "segments" in case.options:
        starts = noise.integers((batch, 1, _SEGMENTS - 1), tokens)
        segments = (jnp.arange(tokens)[:, None] >= starts).sum(-1)
        masks["same_segment"] = segments[:, None, :, None] == segments[:, None, None, :]
        parts.append(masks["same_segment"])
    if parts:
        keep = functools.reduce(jnp.logical_and, parts)
        masks["keep"] = jnp.broadcast_to(keep, (batch, 1, tokens, tokens))
    return inputs, masks, noise.normal(inputs["query"].shape)


def _is_causal(case: Case) -> bool:
    return "causal" in case.options or window_of(case) is not None


def _padded_cudnn(inputs: Arrays, lengths: Array | None, mask: Array | None, **flags: Any) -> Array:
    batch, tokens = inputs["query"].shape[:2]
    spare = -tokens % _CUDNN_MULTIPLE
    if spare:
        inputs = {n: jnp.pad(x, [(0, 0), (0, spare), (0, 0), (0, 0)]) for n, x in inputs.items()}
        if mask is not None:  # The added queries see a key, so that their rows are finite.
            mask = jnp.pad(mask, [(0, 0), (0, 0), (0, spare), (0, 0)], constant_values=True)
            mask = jnp.pad(mask, [(0, 0), (0, 0), (0, 0), (0, spare)])
        elif lengths is None and not flags["is_causal"]:
            lengths = jnp.full(batch, tokens, jnp.int32)
    return cudnn(inputs, key_value_seq_lengths=lengths, mask=mask, **flags)[:, :tokens]


def _work(case: Case) -> Work:
    causal, size = _is_causal(case), window_of(case)
    window = size and (size - 1, 0)

    def with_gradients(function: Callable[[Arrays, Arrays], Array]) -> Function:
        def both(inputs: Arrays, masks: Arrays, cotangent: Array) -> Any:
            output, pullback = jax.vjp(lambda inputs: function(inputs, masks), inputs)
            return output, *jax.tree.leaves(pullback(cotangent))

        return both

    def with_flags(inputs: Arrays, masks: Arrays) -> Array:
        arrays = {"lengths": masks.get("lengths"), "where": masks.get("same_segment")}
        return ours(case, inputs, causal=causal, window=window, **arrays)

    peers: dict[str, Callable[[Arrays, Arrays], Array]] = {
        "xla/16-bit": lambda inputs, masks: stock(case, inputs, masks.get("keep"), widens=False)
    }
    has_mask = causal or "padding" in case.options
    if has_mask:
        peers["ours_array"] = lambda inputs, masks: ours(case, inputs, where=masks["keep"])
    if case.shape[2] != case.shape[3]:
        peers["xla/repeat"] = lambda inputs, masks: stock(case, inputs, masks.get("keep"), True)
    if cudnn_can_run(case) and "segments" not in case.options:
        peers["cudnn"] = lambda inputs, masks: _padded_cudnn(
            inputs, masks.get("lengths"), None, is_causal=causal, local_window_size=window
        )
    if cudnn_can_run(case) and has_mask:
        peers["cudnn_array"] = lambda inputs, masks: _padded_cudnn(inputs, None, masks["keep"])
    return Work(
        functools.partial(_operands, case),
        with_gradients(with_flags),
        with_gradients(lambda inputs, masks: stock(case, inputs, masks.get("keep"))),
        "like_stock",
        peers={name: with_gradients(function) for name, function in peers.items()},
        tolerance=0.03,
    )


def both_ways(result: Result, peer: str) -> str:
    """The time with flags, and with the mask as an array if that was timed."""
    ways = [peer, *[f"{peer}_array"] * (f"{peer}_array" in result.peers)]
    return "; ".join(tables.time(result, way) for way in ways)


def slower_way(result: Result) -> float | None:
    return max(filter(None, map(result.time, ("ours", "ours_array"))), default=None)


def _title(case: Case) -> str:
    sizes = "{}, {}, {} / {}, {}".format(*case.shape)
    return "; ".join(filter(None, [sizes, ", ".join(case.options)]))


def _table(run: Run) -> str:
    rows = [
        [_title(r.case), tables.time(r, "xla")]
        + [both_ways(r, peer) for peer in ("cudnn", "ours")]
        + [tables.megabytes(r.scratch(peer)) for peer in ("xla", "ours")]
        for r in run.of("attention", "short_attention")
    ]
    header = ["Batch, tokens, heads / key heads, depth", "Stock", "cuDNN", "attention"]
    caption = "Microseconds with flags; with a mask array. Then temporary memory:"
    drawn = tables.drawn(run.results, "the time over cuDNN's with flags", lambda r: r.over("cudnn"))
    return tables.join(
        [tables.table(caption, [*header, "Stock, MB", "attention, MB"], rows), drawn]
    )


def _targets(run: Run) -> Iterator[Verdict]:
    def over_target(stage: int, result: Result) -> float | None:
        limits = _TABLE.get((result.case.shape, result.case.options))
        return limits and ratio(slower_way(result), limits[stage])

    def scratch_over_inputs(result: Result) -> float | None:
        inputs, *_ = jax.eval_shape(lambda: _operands(result.case, Noise()))
        scratch = max(result.scratch(way) or 0 for way in ("ours", "ours_array"))
        return scratch / sum(x.size * x.dtype.itemsize for x in inputs.values())

    for stage, name in enumerate(["first", "final"]):
        metric = functools.partial(over_target, stage)
        yield targets.each(
            f"attention: time over the {name} target", run.of("attention"), metric, 1
        )
    yield targets.each(
        "attention with a mask array: time over cuDNN's with that array",
        run.results,
        lambda result: result.over("cudnn_array", of="ours_array"),
        1.1,
    )
    yield targets.over_peer("attention with flags", run.results, "cudnn", 1.15)
    yield targets.each(
        "attention: temporaries over its inputs", run.results, scratch_over_inputs, 3
    )


SUITE = Suite(
    ("attention", "short_attention"),
    _cases,
    _work,
    _table,
    {"cuda": _targets},
    _drawn,
    draws=6,
    shrunk=_shrunk,
)
