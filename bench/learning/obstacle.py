"""A wall in the way, and demonstrations that pass it on either side. Their mean hits it."""

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl.data import Episodes

_SPEED, _WALL, _BESIDE = 0.25, (0.3, 0.13), 0.45


class Obstacle(jaxrl.Settings):
    """A point starts below a wall. It earns 1 if it gets well above, and stops if it touches it."""

    spec = jaxrl.Spec(jaxrl.Box(-6, 6, (2,)), jaxrl.Box(-1, 1, (2,)))

    def reset(self, key: jax.Array) -> tuple[jax.Array, jaxrl.TimeStep]:
        place = jnp.array([jax.random.uniform(key, minval=-0.05, maxval=0.05), -1.2])
        return place, jaxrl.TimeStep(place)

    def step(
        self, key: jax.Array, place: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jaxrl.TimeStep]:
        place += _SPEED * jnp.clip(action, -1, 1)
        has_hit, has_arrived = jnp.all(jnp.abs(place) < jnp.array(_WALL)), place[1] > 0.6
        return place, jaxrl.TimeStep(place, 1.0 * has_arrived, has_hit | has_arrived)


ENV = jaxrl.envs.TimeLimit(Obstacle(), 20)


class _Demonstrator(jaxrl.Policy):
    """Its memory is the side that it drew at the start. It turns off when the wall is near."""

    noise: float

    def initial_memory(self) -> jax.Array:
        return jnp.float32(0)

    def act(self, side: jax.Array, key: jax.Array, shown: jaxrl.TimeStep) -> tuple[jax.Array, ...]:
        (x, y), (side_key, key) = shown.observation, jax.random.split(key)
        side = jnp.where(side == 0, jax.random.rademacher(side_key, (), jnp.float32), side)
        turns = (y > -0.5) & (side * x < _BESIDE)
        action = jnp.where(turns, jnp.array([0.9 * side, 0.8]), jnp.array([0, 0.8]))
        action += self.noise * jax.random.normal(key, (2,))
        return side, jnp.clip(action, -1, 1), jnp.float32(jnp.nan)


def demonstrations(seed: int, episodes: int = 200, noise: float = 0.05) -> Episodes:
    """The side does not depend on the start."""
    return jaxrl.collect(ENV, _Demonstrator(noise), episodes=episodes, key=jax.random.key(seed))
