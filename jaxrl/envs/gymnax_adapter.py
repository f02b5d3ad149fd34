"""Gymnax's envs as functional envs. Nothing here imports gymnax."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.extras import need
from jaxrl.envs.registry import is_gymnax
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, MultiDiscrete, PyTree, Spec, TimeStep


class Gymnax(Settings):
    """A gymnax env, with its time limit and without its autoreset."""

    env: Any = static()
    params: PyTree
    spec: Spec = static()

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        observation, state = self.env.reset(key, self.params)
        return state, self._show(observation)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        # Gymnax needs the dtypes that its reset gives, whatever its annotations say.
        like = jax.eval_shape(self.env.reset, key, self.params)[1]
        state = jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), state, like)
        _, after, reward, terminated, truncated, info = self.env.step(
            key, state, action, self.params
        )
        shown = self._show(info["final_observation"])
        return after, shown.replace(
            reward=reward.reshape(()),
            terminated=terminated.reshape(()),
            truncated=truncated.reshape(()),
        )

    def _show(self, observation: PyTree) -> TimeStep:
        spaces = self.spec.observation
        return TimeStep(jax.tree.map(lambda s, x: x.reshape(s.shape), spaces, observation))


def from_gymnax(env: Any, params: PyTree = None, **changes: Any) -> Gymnax:
    """Adapts an env of gymnax 1.1 or later.

    Args:
        env: A gymnax id, such as "Breakout-MinAtar", or an env.
        params: The env's parameters; by default its own. They are leaves, so they can be swept.
        **changes: New values for some of the parameters, such as `max_steps_in_episode`.
    """
    if isinstance(env, str):
        env, _ = need("gymnax", "gymnax's envs", "gymnax").make(env)
    if not is_gymnax(env):
        raise TypeError(f"env must be a gymnax env or its id, got {env!r}")
    params = env.default_params if params is None else params
    params = dataclasses.replace(params, **changes) if changes else params
    if not hasattr(env, "is_truncated"):
        raise ValueError(
            "env is from an old gymnax, which cannot tell a time limit from a termination "
            "and drops an episode's last observation; install 'gymnax>=1.1'"
        )
    action = space_of("action_space", env.action_space(params))
    if not isinstance(action, Box | Discrete):
        raise TypeError(f"env.action_space must be a Box or Discrete, got {action}")
    # Some envs declare another dtype than they give.
    given = jax.eval_shape(lambda: env.reset(jax.random.key(0), params)[0])
    observation = jax.tree.map(
        lambda s, x: Box(s.low, s.high, s.shape, x.dtype) if isinstance(s, Box) else s,
        space_of("observation_space", env.observation_space(params)),
        given,
    )
    return Gymnax(env, params, Spec(observation, action))


def space_of(name: str, space: Any) -> PyTree:
    """Converts a space of gymnax's, or of JaxMARL's."""
    inner = getattr(space, "spaces", None)
    if isinstance(inner, dict):
        return {key: space_of(f"{name}[{key!r}]", part) for key, part in inner.items()}
    if inner is not None:
        return tuple(space_of(f"{name}[{i}]", part) for i, part in enumerate(inner))
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return MultiDiscrete(np.asarray(space.num_categories))
    if hasattr(space, "low"):
        shape = tuple(np.atleast_1d(space.shape).astype(int))
        return Box(space.low, space.high, shape, jax.dtypes.canonicalize_dtype(space.dtype))
    raise TypeError(f"env.{name} is {space!r}; only Box, Discrete, Dict and Tuple are supported")
