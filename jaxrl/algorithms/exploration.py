"""The policies that algorithms return."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import draws
from jaxrl.networks.distributions import Categorical, Certain, SquashedNormal, allowed, pick
from jaxrl.types import Box, Distribution, Policy, PyTree, TimeStep


def best(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The index of the best legal action, or of the best of all if none is; the first on a tie."""
    if mask is not None:
        values = jnp.where(allowed(mask), values, -jnp.inf)
    return jnp.argmax(values, axis=-1)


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

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return Categorical(self._mixed(*self._parts(timestep)), self.start)

    def _parts(self, timestep: TimeStep) -> tuple[jax.Array, jax.Array]:
        """Each action's probability when greedy, and when random."""
        values = self.values(timestep.observation)
        greedy = jax.nn.one_hot(best(values, timestep.mask), values.shape[-1], dtype=jnp.float32)
        return greedy, Categorical.uniform(values.shape, timestep.mask).probs

    def _mixed(self, greedy: jax.Array, random: jax.Array) -> jax.Array:
        return (1 - self.epsilon) * greedy + self.epsilon * random


class TeamEpsilonGreedy(EpsilonGreedy):
    """ε-greedy with one coin for all agents: either all act at random, or none does."""

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        greedy, random = (Categorical(probs, self.start) for probs in self._parts(timestep))
        return _EitherForAll(greedy, random, self.epsilon)


class _EitherForAll(struct.PyTreeNode):
    greedy: Categorical
    random: Categorical
    epsilon: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        coin_key, action_key = jax.random.split(key)
        explores = draws.uniform(coin_key, ()) < self.epsilon
        probs = jnp.where(explores, self.random.probs, self.greedy.probs)
        return self.random.replace(probs=probs).sample(action_key)

    def log_prob(self, action: jax.Array) -> jax.Array:
        """Each agent's, given the actions of those before it, so that the sum is the team's."""
        so_far = jnp.logaddexp(
            jnp.log1p(-self.epsilon) + jnp.cumsum(self.greedy.log_prob(action)),
            jnp.log(self.epsilon) + jnp.cumsum(self.random.log_prob(action)),
        )
        return jnp.where(so_far > -jnp.inf, jnp.diff(so_far, prepend=0), so_far)


class HoldingEpsilonGreedy(EpsilonGreedy):
    """ε-greedy, but an action other than the best is kept up for `hold` steps, while it is legal.

    Single random actions cancel out in a task that needs momentum, and runs of one action do not.
    The memory is each agent's last action, as an index, and how many more times it is due.
    """

    hold: int = struct.field(pytree_node=False)
    agent_shape: tuple[int, ...] = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return jnp.zeros(self.agent_shape, jnp.int32), jnp.zeros(self.agent_shape, jnp.int32)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return self._given(memory, timestep, self._mixed(*self._parts(timestep)))

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        greedy, random = self._parts(timestep)
        distribution = self._given(memory, timestep, self._mixed(greedy, random))
        action = distribution.sample(key)
        index = action - self.start
        strays = pick(greedy, index) == 0
        left = jnp.where(_holding(memory, timestep), memory[1] - 1, strays * (self.hold - 1))
        return (index, left.astype(jnp.int32)), action, distribution.log_prob(action)

    def _given(self, memory: PyTree, timestep: TimeStep, free: jax.Array) -> Categorical:
        held = jax.nn.one_hot(memory[0], free.shape[-1], dtype=free.dtype)
        return Categorical(jnp.where(_holding(memory, timestep)[..., None], held, free), self.start)


class SquashedPolicy(Policy):
    """Samples a squashed normal distribution, or takes its squashed mean.

    Attributes:
        actor: A pytree that maps an observation to means and then log standard deviations.
        space: The actions' space.
        explore: Whether to sample.
    """

    actor: Callable[[PyTree], jax.Array]
    space: Box = struct.field(pytree_node=False)
    explore: bool = struct.field(pytree_node=False)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        normal = self._normal(timestep)
        return normal if self.explore else Certain(normal.mode(), self.space)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        normal = self._normal(timestep)
        if self.explore:
            # A saturated action no longer tells which noise gave it, so `log_prob` cannot serve.
            return memory, *normal.draw(key)
        agents = normal.mean.shape[: normal.mean.ndim - len(self.space.shape)]
        return memory, normal.mode(), jnp.zeros(agents, jnp.float32)

    def _normal(self, timestep: TimeStep) -> SquashedNormal:
        return SquashedNormal.from_outputs(self.actor(timestep.observation), self.space)


def _holding(memory: PyTree, timestep: TimeStep) -> jax.Array:
    index, left = memory
    return (left > 0) & (True if timestep.mask is None else pick(timestep.mask, index) > 0)
