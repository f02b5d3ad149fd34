"""JaxMARL's envs as functional envs. Nothing here imports JaxMARL."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.extras import need
from jaxrl.envs.agent_padding import AgentPadding
from jaxrl.envs.gymnax_adapter import space_of
from jaxrl.envs.registry import is_jaxmarl
from jaxrl.settings import Settings, static
from jaxrl.types import Box, PyTree, Spec, TimeStep

_STATE = "world_state"


class JaxMarl(Settings):
    """A JaxMARL env without its autoreset. Its state is the env's, the steps, and who is active.

    JaxMARL has one flag for every ending. From the env's time limit on, it counts as truncation.
    """

    env: Any = static()
    padding: AgentPadding = static()
    spec: Spec = static()

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        observations, state = self.env.reset(key)
        everyone = jnp.ones(self.spec.agent_shape, bool)
        return (state, jnp.int32(0), everyone), self._show(observations, state)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        (before, steps, was_active), padding = state, self.padding
        actions = {agent: padding.action(i, action[i]) for i, agent in enumerate(padding.agents)}
        observations, after, rewards, dones, _ = self.env.step_env(key, before, actions)
        after = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, before)

        def each(values: Any) -> jax.Array:
            return jnp.stack([jnp.reshape(values[agent], ()) for agent in padding.agents])

        ended, active = jnp.bool_(dones["__all__"]).reshape(()), ~each(dones).astype(bool)
        truncated = ended & (steps + 1 >= _time_limit(self.env))
        return (after, steps + 1, active), self._show(observations, after).replace(
            reward=each(rewards),
            terminated=ended & ~truncated,
            truncated=truncated,
            active=active,
            agent_truncated=was_active & truncated,
        )

    def _show(self, observations: Any, state: PyTree) -> TimeStep:
        padding, agents, mask = self.padding, list(enumerate(self.padding.agents)), None
        seen = [padding.observation(i, observations[agent]) for i, agent in agents]
        if self.spec.masked:
            legal = jax.tree.map(lambda x: x.astype(bool), _legal_actions(self.env, state))
            mask = jnp.stack([padding.mask(i, legal.get(agent)) for i, agent in agents])
        observation = jax.tree.map(lambda *own: jnp.stack(own), *seen)
        return TimeStep(observation, mask=mask, global_state=observations.get(_STATE))


def from_jaxmarl(env: Any, **settings: Any) -> JaxMarl:
    """Adapts an env of JaxMARL, with its action masks and any `world_state`.

    Args:
        env: A JaxMARL id, such as "MPE_simple_spread_v3", or an env without JaxMARL's wrappers.
        **settings: With an id, the arguments of `jaxmarl.make`.
    """
    if isinstance(env, str):
        make = functools.partial(need("jaxmarl", "JaxMARL's envs", "jaxmarl").make, env, **settings)
        if getattr(env := make(), "auto_reset", False) and "auto_reset" not in settings:
            env = make(auto_reset=False)
    elif settings:
        raise TypeError(f"{min(settings)} is for an id, and env is already made")
    if not is_jaxmarl(env) or type(env).__module__.startswith("jaxmarl.wrappers"):
        raise TypeError(f"env must be a JaxMARL env with no wrapper, or its id; got {env!r}")
    if getattr(env, "auto_reset", False):
        raise ValueError(
            "env resets inside its step, which loses each episode's last observation; make it with "
            "auto_reset=False"
        )
    given, state = jax.eval_shape(env.reset, jax.random.key(0))

    def spec_of(agent: str) -> Spec:
        action = space_of(f"action_space({agent!r})", env.action_space(agent))
        return Spec(jax.tree.map(_holding, given[agent]), action)

    padding = AgentPadding(tuple(env.agents), tuple(map(spec_of, env.agents)))
    has_masks = padding.spec.action._mask_size > 0 and bool(
        jax.eval_shape(lambda state: _legal_actions(env, state), state)
    )
    spec = dataclasses.replace(
        padding.spec,
        masked=padding.spec.masked or has_masks,
        global_state=jax.tree.map(_holding, given.get(_STATE)),
    )
    return JaxMarl(env, padding, spec)


def _time_limit(env: Any) -> float:
    """MaBrax has a name of its own for it, and counts each repeat of an action."""
    if hasattr(env, "episode_length"):
        return float(env.episode_length / getattr(env, "action_repeat", 1))
    return getattr(env, "max_steps", np.inf)


def _holding(array: Any) -> Box:
    """The space of such arrays. Some envs declare other shapes and dtypes than they give."""
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape, np.uint8)
    return Box(-np.inf, np.inf, array.shape)


def _legal_actions(env: Any, state: PyTree) -> dict[str, jax.Array]:
    """Each agent's mask, or none. Hanabi has a name of its own for the method."""
    try:
        return dict(getattr(env, "get_legal_moves", env.get_avail_actions)(state))
    except NotImplementedError:
        return {}
