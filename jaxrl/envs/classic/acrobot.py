"""The acrobot, with the equations of Sutton and Barto's book."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl.envs.classic import rendering
from jaxrl.envs.classic.physics import Physics, wrap_angle
from jaxrl.types import Box, Discrete, Spec, TimeStep

_HIGH = np.array([1, 1, 1, 1, 4 * np.pi, 9 * np.pi])


class Acrobot(Physics, kw_only=True):
    """Gymnasium's Acrobot: swing a two-link chain above a line, with torque at the elbow only.

    The state is both angles, then both angular velocities; the observation gives each angle as
    its cosine and sine. Actions 0, 1 and 2 apply −1, 0 and 1 times `torque`. Each step costs 1,
    but for the one that reaches the line.
    """

    gravity: float = 9.8
    mass_1: float = 1.0
    mass_2: float = 1.0
    length_1: float = 1.0
    centre_1: float = 0.5
    centre_2: float = 0.5
    inertia: float = 1.0
    torque: float = 1.0
    max_speed_1: float = 4 * math.pi
    max_speed_2: float = 9 * math.pi
    dt: float = 0.2

    _positive = ("mass_1", "mass_2", "length_1", "max_speed_1", "max_speed_2", "dt")
    spec = Spec(Box(-_HIGH, _HIGH), Discrete(3))
    render_fps = 15

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = draws.uniform(key, (4,), -0.1, 0.1)
        return state, TimeStep(_observe(state))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        torque = (action - 1) * self.torque
        # One step of the classical Runge-Kutta method.
        k1 = self._rates(state, torque)
        k2 = self._rates(state + self.dt / 2 * k1, torque)
        k3 = self._rates(state + self.dt / 2 * k2, torque)
        k4 = self._rates(state + self.dt * k3, torque)
        state = state + self.dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        limit = jnp.array([self.max_speed_1, self.max_speed_2], jnp.float32)
        state = jnp.concatenate([wrap_angle(state[:2]), jnp.clip(state[2:], -limit, limit)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, TimeStep(_observe(state), jnp.where(above, 0.0, -1.0), above)

    def render(self, state: jax.Array) -> NDArray[np.uint8]:
        return rendering.classic("Acrobot-v1", state, LINK_LENGTH_1=self.length_1)

    def _rates(self, state: jax.Array, torque: jax.Array) -> jax.Array:
        """Solves M·acceleration = forces, where M is the chain's 2 × 2 inertia matrix."""
        shoulder, elbow, spin_1, spin_2 = state
        coupling = self.mass_2 * self.length_1 * self.centre_2
        m22 = self.mass_2 * self.centre_2**2 + self.inertia
        m12 = m22 + coupling * jnp.cos(elbow)
        m11 = (
            self.mass_1 * self.centre_1**2
            + self.mass_2 * self.length_1**2
            + self.inertia
            + m12
            + coupling * jnp.cos(elbow)
        )

        moment_1 = self.mass_1 * self.centre_1 + self.mass_2 * self.length_1
        weight_2 = self.gravity * self.mass_2 * self.centre_2 * jnp.sin(shoulder + elbow)
        weight_1 = self.gravity * moment_1 * jnp.sin(shoulder) + weight_2
        whirl = coupling * jnp.sin(elbow)
        force_1 = whirl * spin_2 * (spin_2 + 2 * spin_1) - weight_1
        force_2 = torque - whirl * spin_1**2 - weight_2

        acceleration_2 = (force_2 - m12 / m11 * force_1) / (m22 - m12**2 / m11)
        acceleration_1 = (force_1 - m12 * acceleration_2) / m11
        return jnp.stack([spin_1, spin_2, acceleration_1, acceleration_2])


def _observe(state: jax.Array) -> jax.Array:
    cos, sin = jnp.cos(state[:2]), jnp.sin(state[:2])
    return jnp.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]])
