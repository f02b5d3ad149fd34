"""Learning as a team: each agent's networks, what a critic sees of all, and whose rows count."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl.networks.function import Function
from jaxrl.types import Box, Discrete, PyTree, Spec, Transition


def check(config: Any, spec: Spec) -> None:
    """Refuses a team's settings for one agent, and agents' rewards for any other algorithm."""
    if spec.agent_rewards and not hasattr(config, "agent_weights"):
        name = type(config).__module__.rpartition(".")[2]
        raise ValueError(
            f"{name} needs one reward for the whole team, but each of this env's agents has its "
            "own; ppo, pqn and dqn take those"
        )
    for name, alone in (("agent_weights", "shared"), ("mixer", None)):
        if spec.num_agents is None and (value := getattr(config, name, alone)) != alone:
            raise ValueError(f"{name} is {value!r}, which is for a team, but the env has one agent")


# Networks.


def are_separate(config: Any) -> bool:
    """Whether each agent has weights of its own, along their first axis."""
    return getattr(config, "agent_weights", None) == "separate"


def for_agents(config: Any, spec: Spec, function: Function, *, with_id: bool = True) -> Any:
    """A network as `agent_weights` says. Its inputs' last leading axis is the agents'."""
    if are_separate(config):
        return _Separate(function, spec.agent_shape[0])
    if not with_id or getattr(config, "agent_weights", None) != "with_id":
        return function
    leaves, structure = jax.tree.flatten((function._spaces, Discrete(spec.agent_shape[0])))
    return _WithId(function.replace(spaces=(tuple(leaves), structure)))


class _Separate(struct.PyTreeNode):
    function: Function
    agents: int = struct.field(pytree_node=False)

    def init(self, key: jax.Array) -> PyTree:
        return jax.vmap(self.function.init)(draws.split(key, self.agents))

    def __call__(self, observation: PyTree, dropout_key: jax.Array | None = None) -> jax.Array:
        def own(weights: PyTree, observation: PyTree) -> jax.Array:
            return self.function.replace(params=weights[0])(observation, weights[1])

        keys = None if dropout_key is None else draws.split(dropout_key, self.agents)
        axis = len(_leading(self.function._spaces, observation, self.agents)) - 1
        return jax.vmap(own, (0, axis), axis)((self.function.params, keys), observation)


class _WithId(struct.PyTreeNode):
    """Its network takes the pair of an agent's inputs and its number, one-hot."""

    function: Function

    def init(self, key: jax.Array) -> PyTree:
        try:
            return self.function.init(key)
        except Exception as error:
            error.add_note('With agent_weights="with_id", a network is given (inputs, one-hot id).')
            raise

    def __call__(self, observation: PyTree, dropout_key: jax.Array | None = None) -> jax.Array:
        spaces, ids = self.function._spaces
        numbers = jnp.broadcast_to(jnp.arange(ids.n), _leading(spaces, observation, ids.n))
        return self.function((observation, numbers), dropout_key)


def _leading(spaces: PyTree, observation: PyTree, agents: int) -> tuple[int, ...]:
    shape, space = jnp.shape(jax.tree.leaves(observation)[0]), jax.tree.leaves(spaces)[0]
    leading = shape[: len(shape) - len(space.shape)]
    if leading[-1:] != (agents,):
        raise ValueError(f"observation has shape {shape}, which lacks an axis of {agents} agents")
    return leading


# What a global critic sees.


def global_spec(spec: Spec) -> Spec:
    """The env's global state, as if it were one agent's observation."""
    return Spec(spec.global_state, spec.action)


def side_by_side(spaces: PyTree, agents: int) -> PyTree:
    """The spaces of all agents' inputs together. Their images are like a stack of frames."""

    def joined(space: Box) -> Box:
        shape = (agents, *space.shape) if len(space.shape) > 1 else (agents * space._size,)
        return Box(space.low.min(), space.high.max(), shape, space.dtype)

    return jax.tree.map(joined, spaces)


def shown_to_each(spaces: PyTree, values: PyTree, leading: tuple[int, ...], spec: Spec) -> PyTree:
    """A team's values in these spaces, repeated along the agent axis that `leading` ends with."""
    rows = leading[: len(leading) - len(spec.agent_shape)]
    once = (*rows, *[1] * len(spec.agent_shape))
    return jax.tree.map(
        lambda space, x: jnp.broadcast_to(x.reshape(once + space.shape), leading + space.shape),
        spaces,
        values,
    )


# Whose rows count.


def mean(values: jax.Array, active: Any) -> jax.Array:
    """The mean over the agents that acted."""
    if active is None:
        return values.mean()
    return jnp.where(active, values, 0).sum() / jnp.maximum(active.sum(), 1)


def variance(values: jax.Array, active: Any, ddof: int = 0) -> jax.Array:
    """The variance over the agents that acted."""
    if active is None:
        return values.var(ddof=ddof)
    squares = jnp.where(active, values - mean(values, active), 0) ** 2
    return squares.sum() / jnp.maximum(active.sum() - ddof, 1)


def bootstraps(batch: Transition) -> jax.Array:
    """The agents whose next observation has a value, unless the whole episode has terminated."""
    if batch.agent_truncated is None:
        return jnp.asarray(batch.next_active)
    return jnp.logical_or(batch.next_active, jnp.logical_and(batch.active, batch.agent_truncated))


class Mixed(struct.PyTreeNode):
    """A batch as `mixer` reads it. VDN (Sunehag et al., 2017) sums the agents' values.

    Attributes:
        batch: Under VDN, rows with the team's reward, as if of one agent.
        acted: Under VDN, the agents whose values count, if not all.
        goes_on: Likewise, at the next observation.
    """

    batch: Transition
    acted: Any
    goes_on: Any
    sums: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, config: Any, spec: Spec, batch: Transition) -> "Mixed":
        if getattr(config, "mixer", None) is None:
            return cls(batch, None, None, sums=False)
        if batch.active is None:
            return cls(batch, None, None, sums=True)
        # Later rewards lack an agent that was truncated, so a sum of them must stop there.
        is_cut = jnp.any(bootstraps(batch) & ~batch.next_active, axis=-1)
        as_one = batch.replace(
            reward=spec._team_reward(batch.reward),
            truncated=is_cut
            if batch.truncated is None
            else jnp.logical_or(batch.truncated, is_cut),
            active=None,
            next_active=None,
        )
        return cls(as_one, batch.active, bootstraps(batch), sums=True)

    def value(self, values: jax.Array) -> jax.Array:
        """What is fitted, given each agent's value of its action."""
        return self._sum(values, self.acted)

    def next_value(self, values: jax.Array) -> jax.Array:
        """What is bootstrapped from, given each agent's value of its next observation."""
        return self._sum(values, self.goes_on)

    def _sum(self, values: jax.Array, counted: Any) -> jax.Array:
        return jnp.sum(values, axis=-1, where=counted) if self.sums else values
