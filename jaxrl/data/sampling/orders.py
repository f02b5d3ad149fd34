"""The order in which rows are drawn: a function of a key and the update's number."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers import draws

# A row is left in its place, or beside its neighbour, with a chance of 2⁻²⁰ more than is due.
_ROUNDS = 20


def batch(key: jax.Array, step: Any, batch_size: int, size: Any, replacement: bool) -> jax.Array:
    """The rows of the `step`th batch, from `range(size)`. That `size` may be traced."""
    return (with_replacement if replacement else by_epochs)(key, step, batch_size, size)


def with_replacement(key: jax.Array, step: Any, batch_size: int, size: Any) -> jax.Array:
    """Independent uniform draws from `range(size)`."""
    return draws.integers(draws.fold_in(key, step), (batch_size,), size)


def by_epochs(key: jax.Array, step: Any, batch_size: int, size: Any) -> jax.Array:
    """The `step`th batch of one permutation of `range(size)` after another.

    A batch may span two epochs, so none is short and no row is left out. No permutation is stored.
    """
    epoch, place = _divided_product(jnp.uint32(step), batch_size, size)
    more, places = jnp.divmod(place + jnp.arange(batch_size, dtype=jnp.uint32), jnp.uint32(size))
    words = draws.bits(draws.fold_in(key, 0), (_ROUNDS, 1))
    return _permute(draws.scramble(words ^ ((epoch + more) * draws.SPREAD)[None]), places, size)


def shuffles(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` permutations of `range(size)`. JAX's own would sort, which is slow on a CPU."""
    places = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return _permute(draws.bits(key, (_ROUNDS, count, 1)), places, size)


def _divided_product(x: jax.Array, factor: int, size: Any) -> tuple[jax.Array, jax.Array]:
    """`divmod(x * factor, size)`, by doubling and adding, since the product may pass 32 bits."""
    whole, part = jnp.divmod(x, jnp.uint32(size))
    quotient = remainder = jnp.uint32(0)
    for bit in f"{factor:b}":
        carried, remainder = jnp.divmod(2 * remainder, jnp.uint32(size))
        quotient = 2 * quotient + carried
        if bit == "1":
            carried, remainder = jnp.divmod(remainder + part, jnp.uint32(size))
            quotient += whole + carried
    return quotient, remainder


def _permute(round_keys: jax.Array, places: jax.Array, size: Any) -> jax.Array:
    """The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), whose work is fixed for any size.

    Each round pairs x with pivot − x, and a coin that both can toss says whether they swap.
    """

    def swap_or_not(x: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        pivot = key % jnp.uint32(size)
        partner = jnp.where(x > pivot, jnp.uint32(size), 0) + pivot - x
        coin = draws.scramble(jnp.maximum(x, partner) ^ key) >> 31
        return jnp.where(coin == 1, partner, x), None

    return jax.lax.scan(swap_or_not, places, round_keys)[0].astype(jnp.int32)
