"""Scores on tasks that have a target, each run on one core."""

import json
import pathlib
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning.parts import Courier, Dials
from jaxrl.algorithms import BUILT_IN, dqn, ppo, tuned


class Task(NamedTuple):
    """With no `steps`, it takes the tuned settings' budget."""

    algorithm: str
    env: str
    target: float
    seeds: int = 3
    episodes: int = 20
    steps: int | None = None


TASKS = [
    Task("ppo", "Hopper-v5", 2400),
    Task("ppo", "HalfCheetah-v5", 4000),
    Task("ppo", "Walker2d-v5", 3000),
    Task("sac", "HalfCheetah-v5", 5000, steps=100_000),
    Task("td3", "HalfCheetah-v5", 5000, steps=100_000),
    Task("crossq", "HalfCheetah-v5", 6595),
    Task("crossq", "Pendulum-v1", -200, episodes=100),
    Task("tqc", "Pendulum-v1", -200, episodes=100),
    Task("pqn", "CartPole-v1", 495, seeds=5, episodes=100),
    Task("pqn", "Acrobot-v1", -95, seeds=5, episodes=100),
    Task("qr_dqn", "Acrobot-v1", -80, seeds=5, episodes=100),
    Task("discrete_sac", "CartPole-v1", 475, episodes=100),
    Task("rainbow", "LunarLander-v3", 230, seeds=5, episodes=50),
    Task("dqn", "jaxrl/BitFlipping-v0", -9, episodes=200),
    Task("dqn", "BitFlipping without hindsight", -9, episodes=200, steps=100_000),
    Task("pqn", "pgx/minatar-breakout", 54, seeds=1, episodes=200),
    Task("ppo", "pgx/minatar-breakout", 28, seeds=1, episodes=200),
    Task("ppo", "pgx/minatar-space_invaders", 131, seeds=1, episodes=200),
    Task("ppo", "playground/CartpoleBalance", 950, seeds=1),
    Task("ppo", "Dials", 10, episodes=200, steps=60_000),
    Task("ppo", "Courier", 1.7, episodes=200, steps=60_000),
]
_BITS = tuned(dqn, "jaxrl/BitFlipping-v0")
# The env, the config and the loop's settings, of tasks that have no tuned ones.
OWN_SETTINGS = {
    "Dials": (Dials, ppo.Config(learning_rate=3e-3, discount=0.5), {"num_envs": 8}),
    "Courier": (
        Courier,
        ppo.Config(learning_rate=2e-3, discount=0.9, entropy_weight=0.03),
        {"num_envs": 8},
    ),
    "BitFlipping without hindsight": (
        "jaxrl/BitFlipping-v0",
        _BITS.config.replace(hindsight=None),
        _BITS.loop,
    ),
}
RESULTS = pathlib.Path("build/tasks")


def measure(job: tuple[Task, int]) -> dict[str, Any]:
    """Trains and scores one seed, unless its result is already in the folder."""
    task, seed = job
    file = RESULTS / f"{task.algorithm}-{task.env.replace('/', '-')}-{seed}.json"
    if not file.exists():
        env, config, loop = OWN_SETTINGS.get(task.env, (task.env, None, {}))
        began = (
            time.process_time()
        )  # On one core, what the clock would show with nothing else on it.
        run = jaxrl.train(
            BUILT_IN[task.algorithm],
            env=env,
            steps=task.steps,
            seed=seed,
            eval_episodes=0,
            progress=False,
            config=config,
            **loop,
        )
        seconds = time.process_time() - began
        played = jaxrl.evaluate(
            env, run.policy(), episodes=task.episodes, key=jax.random.key(seed), num_envs=20
        )
        result = {
            "steps": run.steps,
            "seconds": seconds,
            "return": float(np.mean(played.returns)),
            "training": run.latest[0]["training/episode_return_mean"],
            "success": float(np.mean(played.info.get("is_success", np.nan))),
        }
        RESULTS.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
    return json.loads(file.read_text())


def row(task: Task, results: list[dict[str, Any]]) -> list[str]:
    def mean(name: str) -> float:
        return float(np.mean([result[name] for result in results]))

    digits = 0 if abs(task.target) > 20 else 2
    success = "" if np.isnan(mean("success")) else f" ({mean('success'):.0%} succeed)"
    return [
        task.env,
        task.algorithm,
        f"{results[0]['steps']:,}",
        f"{task.target:,g}",
        f"{mean('return'):,.{digits}f}{success}",
        "; ".join(f"{result['return']:,.{digits}f}" for result in results),
        f"{mean('training'):,.{digits}f}",
        f"{mean('seconds'):,.0f}",
    ]


def main(
    only: tuple[str, ...] = (), seeds: tuple[int, ...] = (), cores: int = machine.CORES
) -> None:
    """Results are kept in build/tasks, so a stopped suite goes on. Delete it to measure afresh.

    Args:
        only: Some tasks, as in ppo:Hopper-v5; by default all.
        seeds: By default each task's, from 0. Tune on seeds from 100 upwards.
        cores: How many runs train at once.
    """
    tasks = [task for task in TASKS if not only or f"{task.algorithm}:{task.env}" in only]
    jobs = [(task, seed) for task in tasks for seed in seeds or range(task.seeds)]
    done = dict(zip(jobs, workers.each(measure, jobs, cores), strict=True))
    report.table(
        ["env", "algorithm", "steps", "target", "mean", "each seed", "in training", "seconds"],
        [row(task, [done[job] for job in jobs if job[0] == task]) for task in tasks],
    )


if __name__ == "__main__":
    tyro.cli(main)
