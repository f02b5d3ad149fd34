"""Policies that act on action values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.networks.distributions import Categorical, pick
from jaxrl.types import Policy, PyTree, TimeStep


def best(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The index of the best legal action; the first on a tie."""
    return jnp.argmax(values if mask is None else jnp.where(mask, values, -jnp.inf), axis=-1)


class EpsilonGreedy(Policy):
    """Takes the best legal action, or with chance `epsilon` any legal action.

    Attributes:
        values: A pytree that maps an observation to a value per action.
        epsilon: The chance of a random action.
        start: The action that the first value stands for.
    """

    values: Callable[[PyTree], jax.Array]
    epsilon: jax.Array
    start: int = struct.field(pytree_node=False)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Categorical:
        values = self.values(timestep.observation)
        greedy = jax.nn.one_hot(best(values, timestep.mask), values.shape[-1], dtype=jnp.float32)
        uniform = Categorical.uniform(values.shape, timestep.mask).probs
        return Categorical((1 - self.epsilon) * greedy + self.epsilon * uniform, self.start)


class HoldingEpsilonGreedy(EpsilonGreedy):
    """ε-greedy, but an action other than the best is kept up for `hold` steps, while it is legal.

    Single random actions cancel out in a task that needs momentum, and runs of one action do not.
    The memory is each agent's last action, as an index, and how many more times it is due.
    """

    hold: int = struct.field(pytree_node=False)
    agent_shape: tuple[int, ...] = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return jnp.zeros(self.agent_shape, jnp.int32), jnp.zeros(self.agent_shape, jnp.int32)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Categorical:
        free = super().distribution((), timestep).probs
        held = jax.nn.one_hot(memory[0], free.shape[-1], dtype=free.dtype)
        return Categorical(jnp.where(_holding(memory, timestep)[..., None], held, free), self.start)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        _, action, log_prob = super().act(memory, key, timestep)
        index = action - self.start
        strays = index != best(self.values(timestep.observation), timestep.mask)
        left = jnp.where(_holding(memory, timestep), memory[1] - 1, strays * (self.hold - 1))
        return (index, left.astype(jnp.int32)), action, log_prob


def _holding(memory: PyTree, timestep: TimeStep) -> jax.Array:
    index, left = memory
    return (left > 0) & (True if timestep.mask is None else pick(timestep.mask, index) > 0)
