"""Cheap random numbers for the few small draws that every step of a loop makes.

On a CPU each `jax.random` call is a loop of its own, and three of them cost a twentieth of a small
DQN step. These functions hash a counter with the key instead, which fuses into the arithmetic
around it. A key must still not be used twice.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# 2³² over the golden ratio: its multiples spread a counter over all bits.
SPREAD = np.uint32(0x9E3779B9)


def bits(key: jax.Array, shape: tuple[int, ...], part: Any = 0) -> jax.Array:
    """Uniform uint32 values. Each `part` is another stretch of the key's sequence of 2³²."""
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"key must be one key, got an array of shape {words.shape[:-1]}")
    if isinstance(key, jax.core.Tracer):
        # Never computed: it tells JAX's key-reuse checker that `key` is spent.
        jax.random.bits(key)
    size = math.prod(shape)
    x = (jnp.arange(1, size + 1, dtype=jnp.uint32) + jnp.uint32(part) * size).reshape(
        shape
    ) * SPREAD
    for word in words:
        x = scramble(x ^ word)
    return x


def keys(key: jax.Array, step: Any, count: int) -> jax.Array:
    """The keys of one step, in place of `split(fold_in(key, step), count)`."""
    words = bits(jax.random.clone(key), (count, *jax.random.key_data(key).shape), step)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a one-to-one map of uint32 in which each bit stirs all others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def uniform(key: jax.Array, shape: tuple[int, ...], low: Any = 0.0, high: Any = 1.0) -> jax.Array:
    """Uniform float32 values between `low` and `high`."""
    unit = (bits(key, shape) >> 8).astype(jnp.float32) / 2**24
    return low + (high - low) * unit


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal float32 values, which are all within ±5.3."""
    inside = ((bits(key, shape) >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    return math.sqrt(2) * jax.lax.erf_inv(inside)
