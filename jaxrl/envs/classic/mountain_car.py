"""The mountain car of Moore (1990), with discrete or continuous actions."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl.envs.classic import rendering
from jaxrl.envs.classic.physics import Physics
from jaxrl.types import Box, Discrete, Spec, TimeStep

_LEFT_WALL, _RIGHT_WALL = -1.2, 0.6
_OBSERVATION = Box([_LEFT_WALL, -0.07], [_RIGHT_WALL, 0.07])


class _Valley(Physics, kw_only=True):
    force: float
    goal_position: float
    goal_velocity: float = 0.0
    gravity: float = 0.0025
    max_speed: float = 0.07

    _positive = ("max_speed",)

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        position = draws.uniform(key, (), -0.6, -0.4)
        state = jnp.stack([position, jnp.zeros_like(position)])
        return state, TimeStep(state)

    def render(self, state: jax.Array) -> NDArray[np.uint8]:
        return rendering.classic("MountainCar-v0", state, goal_position=self.goal_position)

    def _drive(self, state: jax.Array, throttle: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the next state, and whether it is at the goal."""
        position, velocity = state
        velocity += throttle * self.force - self.gravity * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -self.max_speed, self.max_speed)
        position = jnp.clip(position + velocity, _LEFT_WALL, _RIGHT_WALL)
        velocity = jnp.where(position <= _LEFT_WALL, jnp.maximum(velocity, 0), velocity)
        arrived = (position >= self.goal_position) & (velocity >= self.goal_velocity)
        return jnp.stack([position, velocity]), arrived


class MountainCar(_Valley, kw_only=True):
    """Gymnasium's MountainCar: rock a weak car out of a valley.

    State and observation are position and velocity. Actions 0, 1 and 2 push left, coast and push
    right. Each step costs 1.
    """

    force: float = 0.001
    goal_position: float = 0.5

    spec = Spec(_OBSERVATION, Discrete(3))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        state, arrived = self._drive(state, action - 1)
        return state, TimeStep(state, reward=-1.0, terminated=arrived)


class MountainCarContinuous(_Valley, kw_only=True):
    """Gymnasium's MountainCarContinuous: the same car, with a throttle in [−1, 1].

    The goal earns 100, and each step costs a tenth of the squared action, before clipping.
    """

    force: float = 0.0015
    goal_position: float = 0.45

    spec = Spec(_OBSERVATION, Box(-1, 1, (1,)))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        state, arrived = self._drive(state, jnp.clip(action[0], -1, 1))
        return state, TimeStep(state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived)
