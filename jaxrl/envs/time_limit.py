"""The time limit, for any functional env."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_number
from jaxrl.envs import env_calls
from jaxrl.envs.wrappers import Wrapper
from jaxrl.types import PyTree, TimeStep


class TimeLimit(Wrapper):
    """Truncates an env's episodes after `max_episode_steps` steps.

    Its state is the pair of the env's state and the steps taken. As in gymnasium, a step can be
    both terminated and truncated.
    """

    max_episode_steps: int

    def validate(self) -> None:
        check_number("max_episode_steps", self.max_episode_steps, 1, integer=True)

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        inner, timestep = env_calls.reset(self.env, key)
        return (inner, jnp.int32(0)), timestep

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        inner, taken = state
        inner, timestep = env_calls.step(self.env, key, inner, action)
        truncated = jnp.logical_or(timestep.truncated, taken + 1 >= self.max_episode_steps)
        return (inner, taken + 1), timestep.replace(truncated=truncated)

    def render(self, state: PyTree) -> Any:
        """Draws the inner env, if it can be drawn."""
        return env_calls.render(self.env, state[0])
