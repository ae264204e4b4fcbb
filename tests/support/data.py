"""Seeded inputs. They are made by NumPy, so they cost no compilation and belong to no device."""

import jax.numpy as jnp
import numpy as np

DTYPES = ("float32", "float16", "bfloat16")


def random_values(shape, dtype="float32", *, seed=0, spread=2.0):
    values = spread * np.random.default_rng(seed).standard_normal(shape)
    return np.asarray(values).astype(jnp.dtype(dtype))


def random_mask(shape, *, seed=0, kept=0.7):
    # A stream of its own, so that the mask is unrelated to values of the same seed.
    return np.asarray(np.random.default_rng([seed, 1]).random(shape) < kept)
