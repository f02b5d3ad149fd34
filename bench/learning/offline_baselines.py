"""Offline learners beside cloning, on data that a learner can improve on."""

import functools
import sys
from typing import Any, Literal

import jax
import numpy as np
import tyro
from scipy import stats

import jaxrl
from bench.harness import machine, report, workers
from bench.learning import cheetah, maze, offline_data
from jaxrl.algorithms import bc, cql, iql, rebrac, td3
from jaxrl.data import Episodes

SEEDS = 5
_LARGE_UPDATES, _SMALL_UPDATES = 30_000, 15_000
_SMALL = {"hidden": (64, 64), "learning_rate": 1e-3, "batch_size": 128}
_SCALED = _SMALL | {"reward_normalization": "d4rl"}
_TWO_RATES = {"actor_learning_rate": 1e-3, "actor_decay_updates": _SMALL_UPDATES}
# Each suite's updates, and its learners.
SUITES: dict[str, tuple[int, dict[str, tuple[Any, Any]]]] = {
    "large": (
        _LARGE_UPDATES,
        {
            "ReBRAC": (rebrac, rebrac.Config()),
            "BC": (bc, bc.Config(decay_updates=_LARGE_UPDATES)),
            "10% BC": (bc, bc.Config(decay_updates=_LARGE_UPDATES, top_fraction=0.1)),
        },
    ),
    "small": (
        _SMALL_UPDATES,
        {
            "ReBRAC": (rebrac, rebrac.Config(**_SMALL)),
            "BC": (bc, bc.Config(decay_updates=_SMALL_UPDATES, **_SMALL)),
            "IQL": (iql, iql.Config(**_TWO_RATES, **_SCALED)),
            "TD3+BC": (td3, td3.Config(**_SMALL)),
            "Cal-QL": (cql, cql.Config(calibrate=True, **_TWO_RATES, **_SMALL)),
        },
    ),
}


def tasks(suite: str) -> dict[str, tuple[Any, Episodes, int]]:
    """Each task's env, its data, and the episodes that a final policy plays."""
    if suite == "small":
        return {
            "Pendulum, mixed": ("Pendulum-v1", offline_data.from_a_learner("Pendulum-v1", 0), 100)
        }
    found = {f"HalfCheetah, {k}": (cheetah.ENV, x, 10) for k, x in cheetah.datasets(0).items()}
    return found | {"maze": (maze.ENV, maze.trips(0), 200)}


def measure(suite: str, job: tuple[str, str, int, Any]) -> float:
    """The mean return of one learner's last policy."""
    method, task, seed, (env, data, episodes) = job
    updates, methods = SUITES[suite]
    algorithm, config = methods[method]
    run = jaxrl.train(algorithm, data=data, config=config, steps=updates, seed=seed, progress=False)
    played = jaxrl.evaluate(env, run.policy(), episodes=episodes, key=jax.random.key(1000 + seed))
    print(method, task, seed, score := float(np.mean(played.returns)), file=sys.stderr)
    return score


def main(
    suite: Literal["large", "small"] = "large", seed: int = 0, cores: int = machine.CORES
) -> None:
    """Collects data, trains on it, and scores the final policies on fresh episodes.

    Args:
        suite: Networks of 256 on HalfCheetah and the maze, or of 64 on Pendulum.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        cores: How many seeds train at once, each on a core of its own.
    """
    given, methods, seeds = tasks(suite), SUITES[suite][1], range(seed, seed + SEEDS)
    jobs = [
        (method, task, i, own) for method in methods for task, own in given.items() for i in seeds
    ]
    scores = np.reshape(
        workers.each(functools.partial(measure, suite), jobs, cores), (len(methods), -1, SEEDS)
    )
    for i, (task, (_, data, _)) in enumerate(given.items()):
        show(task, data, dict(zip(methods, scores[:, i], strict=True)))


def show(task: str, data: Episodes, scores: dict[str, np.ndarray]) -> None:
    rows = [_row(method, own) for method, own in scores.items()]
    if task != "maze":  # Its episodes are short trips, and none is an attempt at the task.
        rows.insert(0, [*_row("the data's episodes", data.returns)[:3], ""])
    report.table([f"{task}: {data.steps:,} steps", "mean", "95% interval", "each seed"], rows)


def _row(name: str, scores: np.ndarray) -> list[str]:
    mean, margin = scores.mean(), stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    interval = f"{mean - margin:,.0f} to {mean + margin:,.0f}"
    return [name, f"{mean:,.0f}", interval, "; ".join(f"{x:,.0f}" for x in scores)]


if __name__ == "__main__":
    tyro.cli(main)
