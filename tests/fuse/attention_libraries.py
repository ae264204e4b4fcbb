"""Attention as libraries write it. Each builder gives a function and the types of its arguments.

The first argument has a gradient.
"""

import importlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

HALF = jnp.bfloat16


class Sizes(NamedTuple):
    batch: int
    tokens: int
    heads: int
    depth: int

    @property
    def width(self):
        return self.heads * self.depth

    @property
    def inputs(self):
        return jax.ShapeDtypeStruct((self.batch, self.tokens, self.width), HALF)

    def is_token(self):
        """All but the first sequence are padded on the left, so some queries have no key."""
        return jnp.arange(self.tokens) >= 3 * jnp.arange(self.batch)[:, None]


def library(name):
    return pytest.importorskip(name, reason=f"{name} does not import here", exc_type=ImportError)


def halved(tree):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, HALF), tree)


def dot_product_attention(sizes, **options):
    def function(x):
        queries = x.reshape(*x.shape[:2], sizes.heads, -1)
        keys = queries[:, ::-1, ::2]
        return jax.nn.dot_product_attention(queries, keys, -keys, **options)

    return function, (sizes.inputs,)


def masked_dot_product_attention(sizes):
    lengths = sizes.is_token().sum(1) - 2
    options = {"key_value_seq_lengths": lengths, "query_seq_lengths": lengths}
    return dot_product_attention(sizes, is_causal=True, local_window_size=(9, 0), **options)


def linen(sizes, **options):
    nn = library("flax.linen")
    layer = nn.MultiHeadAttention(sizes.heads, dtype=HALF, deterministic=False, **options)

    def function(params, x):
        padding = nn.make_attention_mask(sizes.is_token(), sizes.is_token())
        mask = nn.combine_masks(padding, nn.make_causal_mask(x[..., 0]))
        return layer.apply(params, x, mask=mask, rngs={"dropout": jax.random.key(1)})

    params = jax.eval_shape(layer.init, jax.random.key(0), sizes.inputs)
    return function, (halved(params), sizes.inputs)


def linen_decoding(sizes):
    layer = library("flax.linen").MultiHeadAttention(sizes.heads, dtype=HALF, decode=True)

    def function(params, cache, x):
        cache = cache | {"cache_index": jnp.int32(sizes.tokens // 2)}
        return layer.apply({"params": params, "cache": cache}, x[:, :1], mutable="cache")

    variables = halved(jax.eval_shape(layer.init, jax.random.key(0), sizes.inputs))
    return function, (variables["params"], variables["cache"], sizes.inputs)


def nnx(sizes, decode=False):
    flax = library("flax.nnx")

    def new_layer():
        options = {"decode": decode, "dropout_rate": 0.0 if decode else 0.25, "keep_rngs": False}
        return flax.MultiHeadAttention(
            sizes.heads, sizes.width, dtype=HALF, rngs=flax.Rngs(0), **options
        )

    graph, params = flax.split(flax.eval_shape(new_layer))

    def train(params, x):
        return flax.merge(graph, params)(x, deterministic=False, rngs=flax.Rngs(1))

    def step(params, x, keys, values):
        layer = flax.merge(graph, params)
        layer.init_cache(x.shape, HALF)
        layer.cached_key[...], layer.cached_value[...] = keys, values
        layer.cache_index[...] += sizes.tokens // 2
        return layer(x[:, :1]), layer.cached_key[...], layer.cached_value[...]

    if decode:
        return step, (halved(params), sizes.inputs, *[jax.ShapeDtypeStruct(sizes, HALF)] * 2)
    return train, (halved(params), sizes.inputs)


def equinox(sizes, dropout=0.0):
    eqx = library("equinox")
    layer = eqx.filter_eval_shape(
        eqx.nn.MultiheadAttention,
        sizes.heads,
        sizes.width,
        dropout_p=dropout,
        key=jax.random.key(0),
    )
    params, rest = eqx.partition(layer, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def function(params, x):
        layer, mask = eqx.combine(params, rest), jnp.tri(sizes.tokens, dtype=bool)
        keys = jax.random.split(jax.random.key(1), sizes.batch)
        return jax.vmap(lambda x, key: layer(x, x, x, mask, key=key))(x, keys)

    return function, (halved(params), sizes.inputs)


def haiku(sizes):
    hk = library("haiku")

    @hk.transform
    def model(x):
        layer = hk.MultiHeadAttention(sizes.heads, sizes.depth, w_init=jnp.zeros)
        return layer(x, x, x, sizes.is_token()[:, None, None])

    params = jax.eval_shape(model.init, jax.random.key(0), sizes.inputs)
    return lambda params, x: model.apply(params, None, x), (halved(params), sizes.inputs)


def hugging_face(sizes, family, name, **settings):
    if not library("transformers").__version__.startswith("4."):
        pytest.skip("Hugging Face's Flax models are in transformers 4 only")
    models = importlib.import_module(f"transformers.models.{family}.modeling_flax_{family}")
    model_class = getattr(models, name)
    config = model_class.config_class(
        vocab_size=32,
        num_hidden_layers=1,
        hidden_size=sizes.width,
        num_attention_heads=sizes.heads,
        max_position_embeddings=sizes.tokens,
        **settings,
    )
    model = model_class(config, dtype=HALF, _do_init=False)

    def function(params):
        tokens = jnp.arange(sizes.batch * sizes.tokens).reshape(sizes.batch, -1) % 31
        options = {"params": params, "train": True, "dropout_rng": jax.random.key(1)}
        return model(tokens, attention_mask=sizes.is_token().astype(int), **options)[0]

    return function, (halved(model.params_shape_tree),)


BUILDERS = {
    "jax.nn": dot_product_attention,
    "jax.nn with masks": masked_dot_product_attention,
    "linen with dropout": lambda sizes: linen(sizes, dropout_rate=0.25),
    "linen with a cache": linen_decoding,
    "nnx with dropout": nnx,
    "nnx with a cache": lambda sizes: nnx(sizes, decode=True),
    "Equinox": equinox,
    "Equinox with dropout": lambda sizes: equinox(sizes, 0.25),
    "Haiku": haiku,
    "GPT-2": lambda sizes: hugging_face(sizes, "gpt2", "FlaxGPT2Model", n_inner=16),
    "Llama": lambda sizes: hugging_face(
        sizes, "llama", "FlaxLlamaModel", intermediate_size=16, num_key_value_heads=2
    ),
    "BERT": lambda sizes: hugging_face(sizes, "bert", "FlaxBertModel", intermediate_size=16),
}
