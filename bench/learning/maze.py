"""A maze, and data in which no episode crosses it: a learner must stitch short trips together.

The layout is that of D4RL's medium maze (Fu et al., 2020).
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

import jaxrl
from jaxrl.data import Episodes

_ROWS = (
    "########",
    "#..##..#",
    "#..#...#",
    "##...###",
    "#..#...#",
    "#.#..#.#",
    "#...#..#",
    "########",
)
WALLS = np.array([[cell == "#" for cell in row] for row in _ROWS])
START, GOAL = np.array([1, 1]), np.array([6, 6])
TIME_LIMIT, TRIP_CELLS, TRIP_STEPS = 100, 4, 25


class Maze(jaxrl.Settings):
    """A ball is pushed through cells of side 1. Each step costs 1, until it reaches the goal."""

    spec = jaxrl.Spec(jaxrl.Box([0, 0, -1, -1], [8, 8, 1, 1]), jaxrl.Box(-1, 1, (2,)))

    def reset(self, key: jax.Array) -> tuple[jax.Array, jaxrl.TimeStep]:
        state = _at_rest(key, START)
        return state, jaxrl.TimeStep(state)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jaxrl.TimeStep]:
        place, speed = state[:2], 0.6 * state[2:] + 0.4 * jnp.clip(action, -1, 1)
        for axis in (0, 1):
            moved = place.at[axis].add(0.3 * speed[axis])
            is_blocked = jnp.asarray(WALLS)[tuple(moved.astype(int))]
            place = jnp.where(is_blocked, place, moved)
            speed = speed.at[axis].multiply(~is_blocked)
        state = jnp.concatenate([place, speed])
        return state, jaxrl.TimeStep(state, -1.0, jnp.all(place.astype(int) == GOAL))


ENV = jaxrl.envs.TimeLimit(Maze(), TIME_LIMIT)


def trips(seed: int, count: int = 4000) -> Episodes:
    """Noisy trips between cells at most 4 apart. From the start to the goal is 10."""
    cells = np.argwhere(~WALLS)
    are_adjacent = np.abs(cells[:, None] - cells[None]).sum(axis=2) == 1
    distance, towards = csgraph.shortest_path(are_adjacent, return_predecessors=True)
    np.fill_diagonal(towards, np.arange(len(cells)))
    is_trip = (distance > 0) & (distance <= TRIP_CELLS) & (cells != GOAL).any(axis=1)[:, None]
    pairs = np.random.default_rng(seed).choice(np.argwhere(is_trip), count)
    number = np.cumsum(~WALLS).reshape(WALLS.shape) - 1

    def trip(key: jax.Array, pair: jax.Array) -> dict[str, jax.Array]:
        def step(state: jax.Array, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            here = jnp.asarray(number)[tuple(state[:2].astype(int))]
            waypoint = jnp.asarray(cells[towards])[pair[1], here] + 0.5
            push = 2 * (waypoint - state[:2]) - state[2:]
            action = jnp.clip(jnp.clip(push, -1, 1) + 0.5 * jax.random.normal(key, (2,)), -1, 1)
            after, result = Maze().step(key, state, action)
            row = {"observation": state, "action": action, "next_observation": after}
            return after, row | {"reward": result.reward, "terminated": result.terminated}

        first, *keys = jax.random.split(key, 1 + TRIP_STEPS)
        return jax.lax.scan(step, _at_rest(first, jnp.asarray(cells)[pair[0]]), jnp.stack(keys))[1]

    rows = jax.device_get(jax.vmap(trip)(jax.random.split(jax.random.key(seed), count), pairs))
    is_played = np.cumsum(rows["terminated"], axis=1) - rows["terminated"] == 0
    played = {name: column[is_played] for name, column in rows.items()}
    return Episodes.from_arrays(**played, lengths=is_played.sum(axis=1), env=ENV)


def _at_rest(key: jax.Array, cell: jax.Array | np.ndarray) -> jax.Array:
    place = cell + jax.random.uniform(key, (2,), minval=0.2, maxval=0.8)
    return jnp.concatenate([place, jnp.zeros(2)])
