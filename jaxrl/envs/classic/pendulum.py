"""The pendulum swing-up."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl.envs.classic import rendering
from jaxrl.envs.classic.physics import Physics, wrap_angle
from jaxrl.types import Box, Spec, TimeStep


class Pendulum(Physics, kw_only=True):
    """Gymnasium's Pendulum: swing a rod upright and hold it there. It never terminates.

    The state is the angle from upright and its velocity; the observation gives the angle as its
    cosine and sine. A step costs angle² + 0.1·velocity² + 0.001·torque².
    """

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    max_speed: float = 8.0
    max_torque: float = 2.0
    dt: float = 0.05

    _positive = ("mass", "length", "max_speed", "max_torque", "dt")
    spec = Spec(Box([-1, -1, -8], [1, 1, 8]), Box(-2, 2, (1,)))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        high = jnp.array([jnp.pi, 1.0], jnp.float32)
        state = draws.uniform(key, (2,), -high, high)
        return state, TimeStep(_observe(state))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        angle, spin = state
        torque = jnp.clip(action[0], -self.max_torque, self.max_torque)
        cost = angle**2 + 0.1 * spin**2 + 0.001 * torque**2

        falling = 1.5 * self.gravity / self.length * jnp.sin(angle)
        driven = 3 * torque / (self.mass * self.length**2)
        spin = jnp.clip(spin + self.dt * (falling + driven), -self.max_speed, self.max_speed)
        # Wrapped at each step, so that a spinning rod loses no float32 precision.
        state = jnp.stack([wrap_angle(angle + self.dt * spin), spin])
        return state, TimeStep(_observe(state), reward=-cost)

    def render(self, state: jax.Array) -> NDArray[np.uint8]:
        return rendering.classic("Pendulum-v1", state)


def _observe(state: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])
