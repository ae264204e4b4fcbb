"""Builds calls of attention, runs them with their gradients, and compares them with float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_softmax
from jax_softmax._api.attention import attention_with_added_mask
from jax_softmax._backends.attention.plan import obstacle_of_inputs
from support import attention_oracle, custom_calls

LOWEST = float(np.finfo(np.float32).min)
FORWARD, BACKWARD = "jax_softmax_attention_v1", "jax_softmax_attention_grad_v1"
_MOST_SCORES = 500_000  # The float64 reference would take most of the time.
DIFFERENTIABLE = ("query", "key", "value", "bias", "scale", "sink")


def normal(rng, shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def inputs(queries, keys, *, batch=(2,), heads=(4, 2), depths=(64, 64), dtype=jnp.bfloat16, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "query": normal(rng, (*batch, queries, heads[0], depths[0]), dtype),
        "key": normal(rng, (*batch, keys, heads[1], depths[0]), dtype),
        "value": normal(rng, (*batch, keys, heads[1], depths[1]), dtype),
    }


def split(call):
    """Into the arrays, and what must be known at trace time."""
    arrays = {name: x for name, x in call.items() if isinstance(x, np.ndarray | jax.Array)}
    return arrays, {name: x for name, x in call.items() if name not in arrays}


def attend(*, mask_is_added=False, return_lse=False, **call):
    """The results by name."""
    if mask_is_added:
        return {"output": attention_with_added_mask(**call)}
    found = jax_softmax.attention(**call, return_lse=return_lse)
    return {"output": found[0], "lse": found[1]} if return_lse else {"output": found}


def cotangents(call):
    rng, (*rows, _), value = np.random.default_rng(1), call["query"].shape, call["value"]
    found = {"output": normal(rng, (*rows, value.shape[-1]), value.dtype)}
    return found | {"lse": normal(rng, rows)} if call.get("return_lse") else found


def with_gradients(static, function=attend):
    def run(arrays, cotangents):
        moving = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
        results, pullback = jax.vjp(lambda moving: function(**static, **arrays | moving), moving)
        return results | {f"d_{name}": x for name, x in pullback(cotangents)[0].items()}

    return run


def run(call, backend, *, trains=True):
    """Also proves which kernels ran."""
    arrays, static = split(call | {"backend": backend})
    step = with_gradients(static) if trains else lambda arrays, _: attend(**static, **arrays)
    operands = arrays, cotangents(call)
    lowered = jax.jit(step).lower(*operands)
    targets = set(custom_calls(lowered))
    if backend == "cuda" and obstacle_of_inputs(call["query"], call["value"]) is None:
        assert targets >= ({FORWARD, BACKWARD} if trains else {FORWARD})
    else:
        assert targets == (set() if backend == "xla" else {"jax_softmax_rows_v1"})
    return jax.device_get(lowered.compile()(*operands))


def assert_right(found, call):
    given = {f"d_{name}": x for name, x in cotangents(call).items()}
    options = {name: x for name, x in call.items() if name != "return_lse"}
    attention_oracle.assert_matches(found, **options, **given)


def check(call, backend, *, trains=True):
    found = run(call, backend, trains=trains)
    assert_right(found, call)
    return found


def drawn(seed, *, longest, decodes=False):
    """A call with drawn sizes and options."""
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def sometimes(share=0.3):
        return rng.random() < share

    def length():
        return int(one_of(rng.integers(1, longest), rng.integers(1, longest // 64 + 2) * 64, 65))

    keys = length() * (4 if decodes else 1)
    queries = int(one_of(1, 1, rng.integers(2, 9), 33)) if decodes else one_of(keys, length())
    batch, key_heads = one_of((), (2,), (3,), (2, 2)), one_of(1, 2, 3)
    heads = key_heads * one_of(1, 2, 4, 7 if decodes else 3)
    if math.prod((*batch, heads, queries, keys)) > _MOST_SCORES:
        batch = batch[:1] and (2,)
        key_heads, heads = one_of((1, 2), (2, 2))
    depth = int(one_of(64, 128, 256, rng.integers(1, 33) * 8))
    call = inputs(
        queries,
        keys,
        batch=batch,
        heads=(heads, key_heads),
        depths=(depth, int(rng.integers(1, 33) * 8) if sometimes(0.2) else depth),
        dtype=one_of(jnp.bfloat16, jnp.float16),
        seed=seed,
    )

    def broadcast_shape():
        sizes = zip(
            (*batch, heads, queries, keys), (*[0.5] * len(batch), 0.5, 0.25, 0.1), strict=True
        )
        return tuple(1 if sometimes(share) else size for size, share in sizes)

    def integers(low, high):
        return np.asarray(rng.integers(low, high, one_of((), batch)), np.int32)

    if sometimes():
        call["scale"] = np.asarray(one_of(0.3, 1, -1, 2) * depth**-0.5, np.float32)
    if sometimes():
        call["softcap"] = one_of(0.5, 5.0, 50.0)
    if sometimes():
        call["bias"] = normal(rng, broadcast_shape(), one_of(np.float32, call["query"].dtype))
    if sometimes(0.5):
        call["where"] = _mask(rng, broadcast_shape())
    if sometimes():
        call["window"] = one_of(int(rng.integers(200)), tuple(map(int, rng.integers(0, 200, 2))))
    if sometimes(0.4):
        call["causal"] = True
    if call.keys() & {"causal", "window"} and (queries < keys or sometimes()):
        call["query_offset"] = integers(-10, max(keys - queries, 0) + 10)
    if sometimes():
        call["lengths"] = integers(-keys // 4, keys + 10)
    if sometimes(0.4):
        call["fill"] = one_of(LOWEST, -1e9, -3.0)
    if sometimes():
        call["sink"] = normal(rng, heads) * 3
    if sometimes(0.2):
        call["dropout_mask"] = rng.random(broadcast_shape()) < 0.8
    if call.get("fill") == LOWEST and sometimes(0.5):
        return call | {"mask_is_added": True}
    return call | {"return_lse": sometimes()}


def _mask(rng, shape):
    """Patches that are empty, full or mixed, with no regard for the kernels' tiles."""
    *heads, queries, keys = shape
    side = int(rng.choice([50, 128, 200]))
    shares = rng.choice([0, 0, 0.5, 1, 1], (*heads, queries // side + 1, keys // side + 1))
    return rng.random(shape) < shares.repeat(side, -2).repeat(side, -1)[..., :queries, :keys]
