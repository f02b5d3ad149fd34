"""The cart and pole of Barto, Sutton and Anderson (1983)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl.envs.classic import rendering
from jaxrl.envs.classic.physics import Physics
from jaxrl.types import Box, Discrete, Spec, TimeStep

_HIGH = np.array([4.8, np.inf, math.radians(24), np.inf])


class CartPole(Physics, kw_only=True):
    """Gymnasium's CartPole: push a cart left (0) or right (1) to keep its pole up.

    State and observation are position, velocity, angle and angular velocity. Each step earns 1.
    """

    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    pole_half_length: float = 0.5
    force: float = 10.0
    dt: float = 0.02
    max_position: float = 2.4
    max_angle: float = math.radians(12)

    _positive = ("cart_mass", "pole_mass", "pole_half_length", "dt", "max_position", "max_angle")
    spec = Spec(Box(-_HIGH, _HIGH), Discrete(2))
    render_fps = 50

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = draws.uniform(key, (4,), -0.05, 0.05)
        return state, TimeStep(state)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        _, velocity, angle, spin = state
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        mass = self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.pole_half_length / mass

        push = jnp.where(action == 1, self.force, -self.force) / mass + lever * spin**2 * sin
        angular = (self.gravity * sin - push * cos) / (
            4 / 3 * self.pole_half_length - lever * cos**2
        )
        linear = push - lever * angular * cos

        state = state + self.dt * jnp.stack([velocity, linear, spin, angular])
        fell = (jnp.abs(state[0]) > self.max_position) | (jnp.abs(state[2]) > self.max_angle)
        return state, TimeStep(state, reward=1.0, terminated=fell)

    def render(self, state: jax.Array) -> NDArray[np.uint8]:
        return rendering.classic(
            "CartPole-v1", state, length=self.pole_half_length, x_threshold=self.max_position
        )


class CartPoleNoVelocity(CartPole, kw_only=True):
    """CartPole that shows only the position and the angle, so a policy must remember the last."""

    spec = Spec(Box(-_HIGH[::2], _HIGH[::2]), Discrete(2))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state, shown = super().reset(key)
        return state, shown.replace(observation=state[::2])

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        state, shown = super().step(key, state, action)
        return state, shown.replace(observation=state[::2])
