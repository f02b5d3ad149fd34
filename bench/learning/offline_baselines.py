"""IQL and TD3+BC beside BC, on the data that bench/learning/conditioned.py uses."""

import functools
import pathlib
import sys

import jax
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning import offline_data
from jaxrl.algorithms import bc, iql, td3
from jaxrl.experiment.history.statistics import interquartile_mean

UPDATES = 20_000
# Each env's seeds, and the episodes that a final policy plays.
TASKS = {"Pendulum-v1": (5, 100), "Hopper-v5": (3, 30)}
_SMALL = {"hidden": (64, 64), "learning_rate": 1e-3, "batch_size": 128}
METHODS = {
    "BC": (bc, bc.Config(decay_updates=UPDATES, **_SMALL)),
    "IQL": (iql, iql.Config(actor_learning_rate=1e-3, decay_updates=UPDATES, **_SMALL)),
    "TD3+BC": (td3, td3.Config(**_SMALL)),
}


def measure(policies: pathlib.Path | None, job: tuple[str, int]) -> dict[str, float]:
    """Mean returns. A seed has its own data, training and evaluation."""
    env, seed = job
    is_hopper = env == "Hopper-v5"
    data = (
        offline_data.hopper(policies, seed) if is_hopper else offline_data.from_a_learner(env, seed)
    )
    scores = {"the data's episodes": float(data.returns.mean())}
    for name, (algorithm, config) in METHODS.items():
        options = {"config": config, "steps": UPDATES, "seed": seed, "progress": False}
        policy = jaxrl.train(algorithm, data=data, **options).policy()
        played = jaxrl.evaluate(
            env, policy, episodes=TASKS[env][1], key=jax.random.key(1000 + seed)
        )
        scores[name] = float(np.mean(played.returns))
    print(env, seed, {name: round(score) for name, score in scores.items()}, file=sys.stderr)
    return scores


def main(
    policies: pathlib.Path | None = None,
    envs: tuple[str, ...] = tuple(TASKS),
    seed: int = 0,
    cores: int = machine.CORES,
) -> None:
    """Collects data, trains on it, and scores the final policies on fresh episodes.

    Args:
        policies: A folder with hopper_sac.npz and hopper_cs285.npz. Without it Hopper is left out.
        envs: The envs' ids.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        cores: How many seeds train at once, each on a core of its own.
    """
    envs = tuple(env for env in envs if policies or env != "Hopper-v5")
    jobs = [(env, seed + i) for env in envs for i in range(TASKS[env][0])]
    done = workers.each(functools.partial(measure, policies), jobs, cores)
    for env in envs:
        results = [result for job, result in zip(jobs, done, strict=True) if job[0] == env]
        columns = {name: [result[name] for result in results] for name in results[0]}
        rows = [
            [name, f"{interquartile_mean(own):,.0f}", "; ".join(f"{x:,.0f}" for x in own)]
            for name, own in columns.items()
        ]
        report.table([env, "interquartile mean", "each seed"], rows)


if __name__ == "__main__":
    tyro.cli(main)
