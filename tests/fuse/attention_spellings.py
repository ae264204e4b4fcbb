"""Ways to write attention. Each is a function of a namespace of the `operands`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from fuse.compare import wide

B, T, S, K, G, D, E = 2, 40, 48, 2, 3, 16, 8
H = K * G
softmax, einsum, where = jax.nn.softmax, jnp.einsum, jnp.where


def operands(dtype="float16"):
    """`holes` and `padding` leave some queries with no key, at least under a causal mask."""
    rng = np.random.default_rng(0)
    shapes = {
        "q": (B, T, H, D),
        "k": (B, S, K, D),
        "v": (B, S, K, E),
        "bias": (H, T, S),
        "pairs": (T, S, 8),
        "sink": (H,),
        "scalar": (),
    }
    floats = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    floats["q"] /= 2
    holes = rng.random((B, 1, T, S)) < 0.6
    holes[0, :, 3] = holes[1, :, 30:] = False
    fixed = {
        "holes": holes,
        "padding": (np.arange(S) >= np.array([[0], [9]]))[:, None, None],
        "kept": rng.random((B, H, T, S)) < 0.75,
        "lengths": np.array([17, 0], np.int32),
    }
    return {name: array.astype(dtype) for name, array in floats.items()}, fixed


def causal():
    return jnp.tril(jnp.ones((T, S), bool))


def scores(a, q=None):
    return einsum("bthd,bshd->bhts", a.q if q is None else q, jnp.repeat(a.k, G, 2))


def mixed(a, weights):
    return einsum("bhts,bshe->bthe", weights.astype(a.v.dtype), jnp.repeat(a.v, G, 2))


def between(before=lambda a, x: x, after=lambda a, w: w):
    return lambda a: mixed(a, after(a, softmax(before(a, scores(a)))))


def added(mask, x, fill=None):
    fill = jnp.finfo(x.dtype).min if fill is None else fill
    return x + where(mask, 0, fill).astype(x.dtype)


def grouped(a):
    """The heads are merged around the softmax, and the keys' axis leaves the product early."""
    x = einsum("btkgd,bskd->btkgs", (a.q / 4).reshape(B, T, K, G, D), a.k).reshape(B, T, H, S)
    x = where(a.holes.swapaxes(1, 2), jnp.tanh(x / 3) * 3, -1e4)
    return einsum("btkgs,bske->btkge", softmax(x).reshape(B, T, K, G, S), a.v).reshape(B, T, H, E)


def divided_late(a, divide=lambda out, total: out / total):
    x = einsum("btkgd,bskd->bkgts", a.q.reshape(B, T, K, G, D), a.k)
    x = where(a.holes[:, None], x, -1e4)
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    total = jnp.moveaxis(powers.sum(-1, keepdims=True), -2, 1).reshape(B, T, H, 1)
    return divide(einsum("bkgts,bske->btkge", powers, a.v).reshape(B, T, H, E), total)


def heads_in_the_batch(a):
    q, k, v = (
        jnp.repeat(x, H // x.shape[2], 2).swapaxes(1, 2).reshape(B * H, x.shape[1], -1)
        for x in (a.q, a.k, a.v)
    )
    mask = jnp.broadcast_to(a.holes, (B, H, T, S)).reshape(B * H, T, S)
    return softmax(where(mask, q @ k.mT, -1e4)) @ v


def less_the_logsumexp(a, mask, fill):
    x = where(mask, wide(scores(a)), fill)
    return mixed(a, jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)))


def one_head(q, k, v):
    return softmax(where(causal(), q @ k.T, -jnp.inf)) @ v


def sink_column(a, x):
    column = jnp.broadcast_to(a.sink[:, None, None], (B, H, T, 1))
    return jnp.concatenate([x, column], -1)


def sink_divided_late(a):
    x = sink_column(a, scores(a))
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    return mixed(a, powers[..., :S]) / powers.sum(-1).mT[..., None]


def masked_sum(a, is_product_masked=False):
    powers = jnp.exp(scores(a) / 8)
    kept = where(a.padding, powers, 0)
    return mixed(a, kept if is_product_masked else powers) / kept.sum(-1).mT[..., None]


def sink_in_the_sum(a):
    x, sink = scores(a), a.sink[None, :, None, None]
    peak = jnp.maximum(x.max(-1, keepdims=True), sink)
    powers = jnp.exp(x - peak)
    return mixed(a, powers / (powers.sum(-1, keepdims=True) + jnp.exp(sink - peak)))


def by_hand(a, divisor):
    x = wide(scores(a))
    peak = x.max(-1, keepdims=True)
    powers = jnp.exp(x - peak)
    return mixed(a, powers / divisor(powers.sum(-1, keepdims=True), peak))


def positions(a):
    """Latent attention adds this product, whose keys all heads share."""
    return einsum("bthd,bsd->bhts", a.q[..., :4] * 2, a.v[:, :, 0, :4])


def decoding(a, order="bskd"):
    k, v = (einsum(f"bskd->{order}", x) + 0 for x in (a.k, a.v))
    x = einsum(f"btkgd,{order}->bkgts", a.q[:, :1].reshape(B, 1, K, G, D), k)
    x = where(jnp.arange(S) < a.lengths[:, None, None, None, None], x, -1e4)
    return einsum(f"bkgts,{order}->btkgd", softmax(x), v)


def pictures(a):
    q, k, v = (x[:, :, 0].reshape(B, 4, -1, x.shape[-1]) for x in (a.q, a.k, a.v))
    return einsum("bxyuv,buve->bxye", softmax(einsum("bxyd,buvd->bxyuv", q, k), (-2, -1)), v)


def with_unused_weights(a):
    @jax.checkpoint
    def layer(q):
        weights = softmax(scores(a, q))
        return mixed(a, weights), weights.max()

    return layer(a.q)[0]


def scanned(a):
    def layer(q, _):
        return jnp.tile(mixed(a, softmax(scores(a, q))), 2), None

    policy = jax.checkpoint_policies.dots_saveable
    return jax.lax.scan(jax.checkpoint(layer, policy=policy), a.q, length=2)[0]


def window():
    distance = jnp.arange(T)[:, None] - jnp.arange(S)
    return (distance >= -2) & (distance < 7)


# Each with what `explain` must name.
MATCHES = {
    "plain": (between(), "repeat"),
    "grouped by a reshape": (grouped, "scale softcap mask"),
    "heads in the batch": (heads_in_the_batch, "repeat mask"),
    "tiled keys": (
        lambda a: einsum(
            "bhts,bshe->bthe",
            softmax(einsum("bthd,bshd->bhts", a.q, jnp.tile(a.k, (G, 1)))),
            jnp.tile(a.v, (G, 1)),
        ),
        "repeat",
    ),
    "one key head": (
        lambda a: einsum(
            "bhts,bse->bthe",
            softmax(where(a.holes, einsum("bthd,bsd->bhts", a.q, a.k[:, :, 0]), -1e4)),
            a.v[:, :, 0],
        ),
        "mask",
    ),
    "keys in the middle": (
        lambda a: einsum(
            "bsth,bshe->hbet",
            softmax(einsum("bshd,bthd->bsth", a.k, a.q[:, :, :K]), 1),
            a.v,
        ),
        "",
    ),
    "no batch": (lambda a: one_head(a.q[0, :, 0], a.k[0, :, 0], a.v[0, :, 0]), "causal"),
    "vmap over heads and examples": (
        lambda a: jax.vmap(jax.vmap(one_head, 1, 1))(a.q[:, :, :K], a.k, a.v),
        "causal",
    ),
    "vmap with shared keys": (
        lambda a: jax.vmap(one_head, (0, None, None))(a.q[:, :, 0], a.k[0, :, 0], a.v[0, :, 0]),
        "causal",
    ),
    "vmap with shared queries": (
        lambda a: jax.vmap(one_head, (None, 0, 0))(a.q[0, :, 0], a.k[:, :, 0], a.v[:, :, 0]),
        "causal",
    ),
    "vmap over a group": (
        lambda a: jax.vmap(
            lambda q: einsum("bhts,bshe->bthe", softmax(einsum("bthd,bshd->bhts", q, a.k)), a.v), 3
        )(a.q.reshape(B, T, K, G, D)),
        "",
    ),
    "two axes of tokens": (pictures, ""),
    "an odd depth": (
        lambda a: one_head(a.q[0, :, 0, :5], a.k[0, :, 0, :5], a.v[0, :, 0, :3]),
        "causal",
    ),
    "decoding": (decoding, "lengths"),
    "decoding with the heads first": (lambda a: decoding(a, "bksd"), "lengths"),
    "decoding with the keys first": (lambda a: decoding(a, "skbd"), "mask"),
    "masked powers divided late": (
        lambda a: masked_sum(a, is_product_masked=True),
        "repeat scale mask",
    ),
    "divided late": (divided_late, "mask"),
    "times a late reciprocal": (lambda a: divided_late(a, lambda o, t: o * (1 / t)), "mask"),
    "scanned with remat": (scanned, "repeat"),
    "unused weights": (with_unused_weights, "repeat"),
    "named scores": (between(lambda a, x: checkpoint_name(x, "scores")), "repeat"),
    "widened queries and keys": (
        lambda a: mixed(
            a, softmax(einsum("bthd,bshd->bhts", wide(a.q) / 3, wide(jnp.repeat(a.k, G, 2)) * 2))
        ),
        "repeat scale",
    ),
    "a learned scale": (between(lambda a, x: wide(x) * a.scalar), "repeat scale"),
    "a negative scale": (between(lambda a, x: -x), "repeat scale"),
    "a scale for each head": (between(lambda a, x: x * a.sink[:, None, None]), "repeat scale"),
    "a scale after the mask": (
        between(lambda a, x: where(a.holes, wide(x), -8) / 4),
        "repeat scale mask",
    ),
    "a pair bias": (between(lambda a, x: (x + a.bias) / 2), "repeat scale bias"),
    "a bias from a product": (
        between(lambda a, x: einsum("tsc,bhc->bhts", a.pairs, a.q[:, 0, :, :8]) + x),
        "repeat bias",
    ),
    "an added product": (
        between(lambda a, x: where(a.holes, wide(x + positions(a)) / 2, -1e30)),
        "repeat added product scale mask",
    ),
    "an added product that comes first": (
        between(lambda a, x: wide(positions(a)) + wide(x)),
        "repeat added product",
    ),
    "a product that is added after a scale": (
        between(lambda a, x: x / 2 + positions(a)),
        "repeat scale bias",
    ),
    "a subtracted product": (between(lambda a, x: x - positions(a)), "repeat bias"),
    "an added product that is shifted, as for relative positions": (
        between(
            lambda a, x: x + einsum("bthd,sd->bhts", a.q, a.k[0, :, 0].repeat(2, 0))[..., 5 : S + 5]
        ),
        "repeat bias",
    ),
    "an added product that is interleaved": (
        between(lambda a, x: x + positions(a).reshape(B, H, S, T).mT),
        "repeat bias",
    ),
    "an added product of float32": (
        between(lambda a, x: x + einsum("bthd,bsd->bhts", jnp.sin(wide(a.q)), a.k[:, :, 0])),
        "repeat bias",
    ),
    "a bias and a mask": (
        between(lambda a, x: where(a.holes, wide(x) - a.bias[0], -1e30)),
        "repeat bias mask",
    ),
    "a bias after -inf": (
        between(lambda a, x: where(causal(), x, -jnp.inf) + a.bias),
        "repeat bias causal",
    ),
    "a bias after a causal fill": (
        between(lambda a, x: where(causal(), wide(x), -1e9) + a.bias),
        "repeat bias causal",
    ),
    "a chain of masks": (
        between(lambda a, x: where(~a.padding, -1e9, where(causal(), wide(x), -1e9))),
        "repeat causal mask",
    ),
    "a chain with two fills": (
        between(lambda a, x: where(a.padding, where(causal(), wide(x), -1e30), -1e9)),
        "repeat mask",
    ),
    "a window": (between(lambda a, x: where(window(), x, -jnp.inf)), "repeat window"),
    "an empty row under -inf": (between(lambda a, x: where(a.holes, x, -jnp.inf)), "repeat mask"),
    "the softmax's own where": (
        lambda a: mixed(a, softmax(scores(a), where=a.holes)),
        "repeat mask",
    ),
    "zeroed after the softmax": (
        between(lambda a, x: where(a.holes, wide(x), -1e30), lambda a, w: w * a.holes),
        "repeat mask",
    ),
    "an added causal mask": (between(lambda a, x: added(causal(), x)), "repeat causal"),
    "an added NumPy mask": (
        between(lambda a, x: x + np.triu(np.full((T, S), -np.inf, np.float16), 1)),
        "repeat mask",
    ),
    "a mild added mask": (between(lambda a, x: added(a.holes, x, -3)), "repeat bias"),
    "a product with a mask": (between(lambda a, x: x * a.holes), "repeat mask"),
    "a product with a mask, less the rest": (
        between(lambda a, x: wide(x) * a.holes - 1e10 * (1.0 - a.holes)),
        "repeat mask",
    ),
    "a product with a triangle, less the rest": (
        between(lambda a, x: wide(x) * jnp.tri(T, S) - 1e10 * (1 - jnp.tri(T, S))),
        "repeat causal",
    ),
    "the exponential of a log_softmax": (
        lambda a: mixed(a, jnp.exp(jax.nn.log_softmax(where(a.holes, wide(scores(a)), -1e30)))),
        "repeat mask",
    ),
    "less the logsumexp": (lambda a: less_the_logsumexp(a, causal(), -jnp.inf), "repeat causal"),
    "a sink's column": (
        lambda a: mixed(a, softmax(sink_column(a, where(a.holes, scores(a), -1e4)))[..., :-1]),
        "repeat mask sink",
    ),
    "a sink and an added mask": (
        lambda a: mixed(a, softmax(sink_column(a, added(a.holes, scores(a))))[..., :-1]),
        "repeat mask sink",
    ),
    "a sink divided late": (sink_divided_late, "repeat sink"),
    "a sink in the sum": (sink_in_the_sum, "repeat sink"),
    "a sink of 0 in the sum": (lambda a: by_hand(a, lambda s, m: s + jnp.exp(-m)), "repeat sink"),
    "a padded sink": (
        lambda a: mixed(a, softmax(jnp.pad(scores(a), [(0, 0)] * 3 + [(0, 1)]))[..., :-1]),
        "repeat sink",
    ),
    "an idle epsilon": (lambda a: by_hand(a, lambda total, _: total + 1e-9), "repeat"),
    "dropout by a select": (
        between(after=lambda a, w: where(a.kept, w / 0.75, 0)),
        "repeat dropout",
    ),
    "dropout by a product": (
        between(after=lambda a, w: w * (a.kept[:1, :1].astype(w.dtype) / 0.75)),
        "repeat dropout",
    ),
    "dropout by a chosen factor": (
        between(after=lambda a, w: where(a.kept, 2, 0).astype(w.dtype) * w),
        "repeat dropout",
    ),
    "factors by einsum": (
        between(*[lambda a, x: einsum("bhts,h->bhts", x, a.sink)] * 2),
        "repeat scale",
    ),
    "a factor for each head": (between(after=lambda a, w: w * a.sink[:, None, None]), "repeat"),
}

# A sum absorbs the scores of a row that is masked throughout, which float64 would not do.
ABSORBING = {
    "an added mask": (between(lambda a, x: added(a.holes, x)), "repeat mask"),
    "an added -1e9": (between(lambda a, x: added(a.holes, wide(x), -1e9) / 8), "repeat scale mask"),
    "an added -1e4": (between(lambda a, x: added(a.holes, x, -1e4)), "repeat mask"),
    "one less the mask": (
        between(lambda a, x: x + (1 - a.holes.astype(x.dtype)) * -1e30),
        "repeat mask",
    ),
    "two added masks": (
        between(lambda a, x: added(a.padding, added(causal(), wide(x), -1e9), -1e9)),
        "repeat mask",
    ),
    "an added mask under -inf": (
        between(lambda a, x: where(causal(), added(a.padding, x), -jnp.inf)),
        "repeat mask",
    ),
    "an added mask under a fill": (
        between(lambda a, x: where(causal(), added(a.padding, wide(x), -1e9), -1e30)),
        "repeat mask",
    ),
    "a mask added to a fill": (
        between(lambda a, x: added(a.padding, where(causal(), x, jnp.finfo(x.dtype).min))),
        "repeat mask",
    ),
    "an added mask and a bias that holds one": (
        between(lambda a, x: added(a.padding, x + where(causal(), a.bias, -1e9), -1e9)),
        "repeat bias",
    ),
    "an added mask and a bias": (
        between(lambda a, x: x + added(a.holes, a.bias)),
        "repeat bias mask",
    ),
    "an added mask with dropout": (
        between(lambda a, x: added(a.holes, x), lambda a, w: where(a.kept, w, 0)),
        "repeat mask dropout",
    ),
    "a mask that arrives as a bias": (
        between(lambda a, x: x + jax.lax.optimization_barrier(added(a.holes, a.bias[0], -1e4))),
        "repeat bias",
    ),
}


def returning_weights(a):
    weights = softmax(scores(a))
    return mixed(a, weights), weights


def reading_weights(a):
    weights = softmax(scores(a))
    return mixed(a, weights) * weights.max()


# Each with words of the reason.
NEAR_MISSES = {
    "returned weights": (returning_weights, "returns"),
    "weights that are read": (reading_weights, "`reduce_max` also reads"),
    "a mask from the scores": (between(lambda a, x: where(x > -1, x, -1e4)), "also reads|depends"),
    "float32 queries": (
        lambda a: mixed(a, softmax(scores(a, jnp.sin(wide(a.q))))),
        "queries are float32",
    ),
    "a higher precision": (
        lambda a: jax.default_matmul_precision("highest")(between())(a),
        "precision HIGHEST",
    ),
    "a float32 result": (
        lambda a: einsum("bhts,bse->bthe", softmax(wide(scores(a))), a.v[:, :, 0]),
        "kept in float32",
    ),
    "clipped scores": (between(lambda a, x: jnp.minimum(x, 1)), "`min` on the scores"),
    "squared weights": (between(after=lambda a, w: jnp.square(w)), "on the weights"),
    "frozen weights": (between(after=lambda a, w: jax.lax.stop_gradient(w)), "`stop_gradient`"),
    "a softcap after the mask": (
        between(lambda a, x: jnp.tanh(where(a.holes, x, -1e4))),
        "softcap follows",
    ),
    "a learned softcap": (between(lambda a, x: a.scalar * jnp.tanh(x)), "no positive constant"),
    "a bias on the fill": (between(lambda a, x: where(a.holes, x, -9) + a.bias), "finite fill"),
    "a float32 bias on an added 16-bit mask": (
        between(lambda a, x: wide(added(a.holes, x)) + a.bias),
        "finite fill",
    ),
    "two mild fills": (
        between(lambda a, x: where(a.holes, where(causal(), x, -5), -9)),
        "different fills",
    ),
    "a fill that is an array": (between(lambda a, x: where(a.holes, x, a.bias)), "constant"),
    "a scale for each key": (between(lambda a, x: x * a.bias[0, 0]), "from key to key"),
    "weights for each key": (between(after=lambda a, w: w * a.bias[0, 0]), "from key to key"),
    "reversed keys": (between(lambda a, x: x[..., ::-1]), "`rev`"),
    "interleaved scores": (
        between(lambda a, x: x.reshape(B, H, S, T).mT),
        "`reshape` cuts or reorders",
    ),
    "a softmax over the queries": (lambda a: mixed(a, softmax(scores(a), 2)), None),
    "a product with one mask, less another": (
        between(lambda a, x: wide(x) * a.holes - 1e10 * (1.0 - a.padding)),
        "finite fill",
    ),
    "less a logsumexp that a fill absorbs": (lambda a: less_the_logsumexp(a, a.holes, -1e30), None),
    "a late sum of fewer keys": (masked_sum, "leaves out keys"),
    "a late sum with an epsilon": (
        lambda a: divided_late(a, lambda o, t: o / (t + 1)),
        "other things",
    ),
    "a late sum of another row": (
        lambda a: divided_late(a, lambda o, t: o / t.reshape(B, H, T, 1).swapaxes(1, 2)),
        "other things",
    ),
    "a late sum that is read": (lambda a: divided_late(a, lambda o, t: o / t + t), "other things"),
    "a late product with the sum": (lambda a: divided_late(a, lambda o, t: o * t), "other things"),
}
