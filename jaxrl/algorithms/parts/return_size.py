"""How large a task's discounted returns are, as far as single steps can tell."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.algorithms.parts import batches
from jaxrl.data import Episodes

# Where nothing ends and nothing is discounted, a return counts as this many steps long.
_LONGEST_HORIZON = 1000
# A rare reward hardly moves the moments. So none counts as more than this many times the size.
_MOST_SIZES = 3
# A dataset's moments weigh as much as those of so many batches.
_BATCHES_IN_DATA = 100_000


class ReturnSize(struct.PyTreeNode):
    """The root mean square that returns would have, if each step were drawn anew from the batches.

    With c = γ · (1 − terminated), that is the root of

        (E[r] / (1 − E[c]))² + Var[r] / (1 − E[c]²)

    It needs no whole episodes, so it follows whatever is learned from: replay, prior data or
    hindsight's rewards.

    Attributes:
        moments: The running means of r, of r² and of 1 − c.
        largest: The largest |r| so far.
        count: How many batches they have come from.
    """

    moments: jax.Array
    largest: jax.Array
    count: jax.Array

    @classmethod
    def unknown(cls) -> Self:
        return cls(jnp.zeros(3, jnp.float32), jnp.float32(0), jnp.float32(0))

    @classmethod
    def fit(cls, data: Episodes, discount: Any) -> Self:
        """That of a dataset's steps."""
        reward = np.asarray(data.reward, np.float64)
        stop = 1 - discount * np.float32(1 - data.terminated.mean())
        moments = jnp.array([reward.mean(), np.square(reward).mean(), stop], jnp.float32)
        return cls(moments, jnp.float32(np.abs(reward).max()), jnp.float32(_BATCHES_IN_DATA))

    def toward(self, batch: batches.Batch, share: Any) -> Self:
        """The same with a batch mixed in, which makes up this share."""
        reward = batch.reward.astype(jnp.float32)
        stop = batches.per_value(
            jnp.where(batch.terminated, 1, 1 - jnp.abs(batch.discount)), reward
        )
        rows = jnp.stack(jnp.broadcast_arrays(reward, reward**2, stop))
        seen = jax.vmap(lambda values: batches.mean(batch, values))(rows)
        return self.replace(
            moments=self.moments + share * (seen - self.moments),
            largest=jnp.maximum(self.largest, jnp.abs(batches.counted(batch, reward)).max()),
            count=self.count + 1,
        )

    def unit(self, size: Any) -> jax.Array:
        """The unit in which the returns have this size; or 1, while every reward has been 0."""
        mean, square, stop = self.moments
        stop = jnp.maximum(stop, 1 / _LONGEST_HORIZON)
        total = (mean / stop) ** 2 + (square - mean**2) / (stop * (2 - stop))
        total = jnp.maximum(total, (self.largest / _MOST_SIZES) ** 2)
        # The unit is a convention, and so no part of a meta-gradient.
        return jax.lax.stop_gradient(jnp.where(total == 0, 1, jnp.sqrt(total) / size))
