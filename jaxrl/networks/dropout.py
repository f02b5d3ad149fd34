"""Dropout whose masks are a hash, which costs a fraction of `jax.random`'s bits on a CPU."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import draws


class Dropout(struct.PyTreeNode):
    """The noise of one update.

    Whether an entry is dropped depends only on its row's seed, on the site, and on its place in the
    row. So a part of a batch, or some of a row's tokens, get the masks that the whole would.

    Attributes:
        seeds: A uint32 for each row of the batch.
        rate: The share of entries to drop.
    """

    seeds: jax.Array
    rate: Any

    def at(self, site: int) -> Self:
        """Independent noise, for one part of a network."""
        return self.replace(seeds=draws.scramble(self.seeds + np.uint32(site + 1)))

    def __call__(self, x: jax.Array, tokens: Any = None) -> jax.Array:
        """Drops entries of a batch. `tokens` numbers its second axis, if that is a selection."""
        tokens = np.arange(x.shape[1]) if tokens is None else tokens
        width = math.prod(x.shape[2:])
        places = jnp.uint32(tokens)[:, None] * width + jnp.arange(width, dtype=jnp.uint32)[None]
        bits = draws.scramble(self.seeds[:, None, None] ^ (places * draws.SPREAD)[None])
        kept = (bits >= jnp.uint32(self.rate * 2.0**32)).reshape(x.shape)
        return jnp.where(kept, x * (1 / (1 - self.rate)), 0)


def drop(noise: Dropout | None, site: int, x: jax.Array, tokens: Any = None) -> jax.Array:
    """Applies one site's dropout, if there is any noise."""
    return x if noise is None else noise.at(site)(x, tokens)
