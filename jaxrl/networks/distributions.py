"""Distributions over actions."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import draws


class Categorical(struct.PyTreeNode):
    """A distribution over the integers from `start` upwards.

    Attributes:
        probs: The probabilities, along the last axis. Leading axes are independent draws.
        start: The action that the first probability stands for.
    """

    probs: jax.Array
    start: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def uniform(
        cls, shape: tuple[int, ...], mask: jax.Array | None = None, start: int = 0
    ) -> "Categorical":
        """Equal odds for the legal actions, or for all where a mask allows none."""
        legal = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)
        if legal.shape != shape:
            raise ValueError(f"mask has shape {legal.shape}, expected {shape}")
        weights = (legal | ~legal.any(axis=-1, keepdims=True)).astype(jnp.float32)
        return cls(weights / weights.sum(axis=-1, keepdims=True), start)

    def sample(self, key: jax.Array) -> jax.Array:
        """Draws actions by inverting the cumulative sum. One of probability 0 is never drawn."""
        cumulative = jnp.cumsum(self.probs, axis=-1)
        uniform = draws.uniform(key, (*self.probs.shape[:-1], 1))
        reached = (cumulative >= uniform * cumulative[..., -1:]) & (self.probs > 0)
        return jnp.argmax(reached, axis=-1).astype(jnp.int32) + self.start

    def log_prob(self, action: jax.Array) -> jax.Array:
        """The log-probability of each action."""
        return jnp.log(pick(self.probs, action - self.start))


def pick(values: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `values[..., index]` row by row.

    A masked sum, because a gather's gradient is a scatter, which is slow on small arrays.
    """
    chosen = jax.nn.one_hot(index, values.shape[-1], dtype=bool)
    return jnp.sum(jnp.where(chosen, values, 0), axis=-1)
