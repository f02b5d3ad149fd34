"""Random numbers and keys from a hash that is cheap to compile and to run.

On a CPU each `jax.random` call is a loop of its own, of about five kernels. These functions hash a
counter with the key instead, which fuses into the arithmetic around it. The keys that they return
are of the kind that they were given, so an env or a network may draw anything with them. A key
must still not be used twice.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

# 2³² over the golden ratio: its multiples spread a counter over all bits.
SPREAD = np.uint32(0x9E3779B9)


def split(key: jax.Array, shape: int | tuple[int, ...] = 2) -> jax.Array:
    """In place of `jax.random.split`."""
    shape = (shape,) if isinstance(shape, int) else shape
    return _like(key, _split(_spent(key), shape))


def fold_in(key: jax.Array, number: Any) -> jax.Array:
    """In place of `jax.random.fold_in`. It does not spend the key."""
    return _like(key, _fold_in(_words(key), number))


def keys(key: jax.Array, step: Any, shape: int | tuple[int, ...]) -> jax.Array:
    """The keys of one step: `split(fold_in(key, step), shape)`."""
    return split(fold_in(key, step), shape)


def bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform uint32 values."""
    return _hashed(_spent(key), shape)


def integers(key: jax.Array, shape: tuple[int, ...], count: Any) -> jax.Array:
    """Values from `range(count)`. No two's chances differ by more than 2⁻³²."""
    return jax.lax.rem(bits(key, shape), jnp.uint32(count)).astype(jnp.int32)


def uniform(key: jax.Array, shape: tuple[int, ...], low: Any = 0.0, high: Any = 1.0) -> jax.Array:
    """Uniform float32 values between `low` and `high`."""
    unit = (bits(key, shape) >> 8).astype(jnp.float32) / 2**24
    return low + (high - low) * unit


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal float32 values, which are all within ±5.3."""
    inside = ((bits(key, shape) >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    return math.sqrt(2) * jax.lax.erf_inv(inside)


def hashing(key: jax.Array) -> jax.Array:
    """A key with which `jax.random` itself uses this hash, for code that is not ours.

    `jax.random.poisson` refuses such a key, with NotImplementedError.
    """
    return jax.random.wrap_key_data(_hashed(_spent(key), (2,)), impl=_IMPLEMENTATION)


@functools.partial(jax.jit, inline=True)
def scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a one-to-one map of uint32 in which each bit stirs all others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _words(key: jax.Array) -> jax.Array:
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"key must be one key, got an array of shape {words.shape[:-1]}")
    return words


def _spent(key: jax.Array) -> jax.Array:
    words = _words(key)
    if isinstance(key, jax.core.Tracer) and jax.config.values["jax_debug_key_reuse"]:
        jax.random.bits(key)  # Never computed: it tells JAX's checker that `key` is spent.
    return words


def _like(key: Any, words: jax.Array) -> jax.Array:
    is_raw = jnp.issubdtype(key.dtype, jnp.integer)
    return words if is_raw else jax.random.wrap_key_data(words, dtype=key.dtype)


@functools.partial(jax.jit, static_argnames="shape")
def _hashed(words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The numbers from 1 on, with each word stirred into them in turn."""
    return _stirred(_counter(shape) + np.uint32(1), words)


@functools.partial(jax.jit, static_argnames="shape")
def _split(words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _new_words(_counter(shape) * np.uint32(len(words)), list(words), len(words))


@jax.jit
def _fold_in(words: jax.Array, number: Any) -> jax.Array:
    """The number goes in between the words, so two rounds stir it, and it cancels none of them."""
    return _new_words(np.uint32(0), [words[0], jnp.uint32(number), *words[1:]], len(words))


def _new_words(before: Any, words: list[jax.Array], count: int) -> jax.Array:
    """Keys' words, each hashed apart.

    If they came from one array, XLA would fuse a whole chain of keys into one kernel, whose code
    doubles with each link. Seven links then take half a minute to compile.
    """
    return jnp.stack([_stirred(before + np.uint32(i + 1), words) for i in range(count)], axis=-1)


def _counter(shape: tuple[int, ...]) -> jax.Array:
    return jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _stirred(numbers: Any, words: Iterable[jax.Array]) -> jax.Array:
    x = jnp.asarray(numbers) * SPREAD
    for word in words:
        x = scramble(x ^ word)
    return x


def _bits_of_width(words: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    if width <= 32:
        return _hashed(words, tuple(shape)).astype(f"uint{width}")
    return jax.lax.bitcast_convert_type(_hashed(words, (*shape, 2)), np.uint64)


_IMPLEMENTATION: Any = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([0, seed]).astype(jnp.uint32),
    split=_split,
    random_bits=_bits_of_width,
    fold_in=_fold_in,
    name="jaxrl_hash",
    tag="hash",
)
