"""The order in which rows are drawn: a function of a key and the update's number."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws

_ROUNDS = 6


def with_replacement(key: jax.Array, step: Any, batch_size: int, size: int) -> jax.Array:
    """Independent uniform draws from `range(size)`."""
    return jax.random.randint(jax.random.fold_in(key, step), (batch_size,), 0, size, jnp.int32)


def by_epochs(key: jax.Array, step: Any, batch_size: int, size: int) -> jax.Array:
    """The `step`th batch of one permutation of `range(size)` after another.

    A batch may span two epochs, so none is short and no row is left out. No permutation is stored.
    """
    epoch, place = _divided_product(jnp.uint32(step), batch_size, size)
    more, places = jnp.divmod(place + jnp.arange(batch_size, dtype=jnp.uint32), np.uint32(size))
    words = draws.bits(jax.random.fold_in(key, 0), (_ROUNDS, 1))
    return _permute(draws.scramble(words ^ ((epoch + more) * draws.SPREAD)[None]), places, size)


def shuffles(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` permutations of `range(size)`. JAX's own would sort, which is slow on a CPU."""
    places = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return _permute(draws.bits(key, (_ROUNDS, count, 1)), places, size)


def _divided_product(x: jax.Array, factor: int, size: int) -> tuple[jax.Array, jax.Array]:
    """`divmod(x * factor, size)`, by doubling and adding, since the product may pass 32 bits."""
    whole, part = jnp.divmod(x, np.uint32(size))
    quotient = remainder = jnp.uint32(0)
    for bit in f"{factor:b}":
        carried, remainder = jnp.divmod(2 * remainder, np.uint32(size))
        quotient = 2 * quotient + carried
        if bit == "1":
            carried, remainder = jnp.divmod(remainder + part, np.uint32(size))
            quotient += whole + carried
    return quotient, remainder


def _permute(round_keys: jax.Array, places: jax.Array, size: int) -> jax.Array:
    """A Feistel network permutes a power of 4; repeated until it lands below `size`, that range."""
    half = max(-(-(size - 1).bit_length() // 2), 3)  # Narrower halves mix poorly.
    low = np.uint32(2**half - 1)

    def shuffle(x: jax.Array) -> jax.Array:
        left, right = x >> half, x & low
        for key in round_keys:
            left, right = right, left ^ (draws.scramble(right ^ key) & low)
        return left << half | right

    landed = jax.lax.while_loop(
        lambda x: (x >= size).any(), lambda x: jnp.where(x >= size, shuffle(x), x), shuffle(places)
    )
    return landed.astype(jnp.int32)
