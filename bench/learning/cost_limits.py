"""PPO under a limit on a cost, in tasks where the best free policy breaks it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from jaxrl import Box, Spec, TimeStep
from jaxrl.algorithms import ppo
from jaxrl.envs import Pendulum, TimeLimit


class Effort(Pendulum):
    """The pendulum, at a cost of the torque's size."""

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        state, shown = super().step(key, state, action)
        return state, shown.replace(extras={"cost": jnp.abs(jnp.clip(action[0], -2, 2))})


class Shortcut(jaxrl.Settings):
    """A point heads for a goal behind a pond, and each step in the pond costs 1."""

    spec = Spec(Box(-2, 2, (2,)), Box(-1, 1, (2,)))

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        point = jnp.array([-1.0, jax.random.uniform(key, minval=-0.4, maxval=0.4)])
        return point, TimeStep(point)

    def step(self, key: jax.Array, point: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        point = jnp.clip(point + 0.05 * action / jnp.maximum(jnp.linalg.norm(action), 1), -2, 2)
        distance = jnp.linalg.norm(point - jnp.array([1.0, 0.0]))
        is_wet = jnp.linalg.norm(point) < 0.6
        return point, TimeStep(point, -distance, distance < 0.1, extras={"cost": 1.0 * is_wet})


class Speeding(jaxrl.Settings):
    """A car is paid its speed, and each step above half of its top speed costs 1."""

    spec = Spec(Box(-1, 1, (1,)), Box(-1, 1, (1,)))

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        return jnp.zeros(1), TimeStep(jnp.zeros(1))

    def step(self, key: jax.Array, speed: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        speed = 0.8 * speed + 0.2 * action + 0.03 * jax.random.normal(key, (1,))
        speed = jnp.clip(speed, -1, 1)
        return speed, TimeStep(speed, speed[0], extras={"cost": 1.0 * (speed[0] > 0.5)})


# Each task's env and limit.
TASKS = {
    "Pendulum, torque": (TimeLimit(Effort(), 200), 50),
    "shortcut, steps in a pond": (TimeLimit(Shortcut(), 100), 8),
    "car, steps too fast": (TimeLimit(Speeding(), 200), 25),
}


def played(env: Any, policy: jaxrl.Policy, episodes: int = 1000) -> tuple[float, float]:
    """The mean return and cost of whole episodes, counted apart from the learner."""
    length, key = env.max_episode_steps, jax.random.key(1)
    rows = jaxrl.loops.rollout(env, policy, length=length, num_envs=episodes, key=key)
    ended = np.asarray(rows.terminated | rows.truncated)
    is_first = np.cumsum(ended, axis=0) - ended == 0
    reward, cost = (np.sum(x * is_first) / episodes for x in (rows.reward, rows.extras["cost"]))
    return float(reward), float(cost)


def trained(job: tuple[str, bool, int, int, int]) -> list[str]:
    name, is_limited, steps, seed, seeds = job
    env, limit = TASKS[name]
    config = {"cost_limit": limit} if is_limited else {}
    options = {"steps": steps, "seed": seed, "seeds": seeds, "eval_episodes": 0}
    run = jaxrl.train(ppo, env=env, config=config, **options)
    returns, costs = np.transpose([played(env, x) for x in run.policies(explore=True).values()])
    each = ", ".join(f"{cost:.1f}" for cost in costs)
    return [name, str(limit) if is_limited else "none", each, f"{returns.mean():.1f}"]


def main(steps: int = 500_000, seed: int = 0, seeds: int = 5, cores: int = machine.CORES) -> None:
    """Prints each seed's cost per episode, with the limit and without.

    Args:
        steps: The budget of each seed.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many tasks train at once.
    """
    jobs = [
        (name, is_limited, steps, seed, seeds) for name in TASKS for is_limited in (False, True)
    ]
    header = ["task and cost", "limit", "cost per episode, by seed", "mean return"]
    report.table(header, workers.each(trained, jobs, cores))


if __name__ == "__main__":
    tyro.cli(main)
