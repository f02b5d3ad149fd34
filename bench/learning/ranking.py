"""How well `ope.compare` ranks policies of varied quality, against their true returns."""

import time
import warnings
from typing import Any

import jax
import numpy as np
import scipy.stats
import tyro

import jaxrl
from bench.harness import machine, report, workers
from jaxrl.algorithms import ppo, tuned

# The steps over which PPO goes from poor to good.
STEPS = {"CartPole-v1": 20_480, "Acrobot-v1": 81_920, "Pendulum-v1": 245_760}
_CHECKPOINTS, _POLICIES, _LOGGERS, _EPISODES, _DISCOUNT = 20, 10, 10, 20, 0.99


def measure(job: tuple[str, int]) -> dict[str, Any]:
    """Ranks checkpoints of two runs, from the episodes of a third run's exploring checkpoints."""
    (id, seed), keys = job, iter(jax.random.split(jax.random.key(job[1]), 100))
    preset, every = tuned(ppo, id), STEPS[id] // _CHECKPOINTS
    run = jaxrl.train(
        ppo,
        env=id,
        config=preset.config,
        tuned=False,
        adapt=False,
        **preset.loop,
        **{"steps": STEPS[id], "eval_every": every, "keep_at": range(every, STEPS[id] + 1, every)},
        **{"seed": 3 * seed, "seeds": 3, "eval_episodes": 0, "progress": False},
    )
    kept = list(run.checkpoints.values())
    loggers = [own.policy(3 * seed, explore=True) for own in kept[:: _CHECKPOINTS // _LOGGERS]]
    parts = [jaxrl.collect(id, own, episodes=_EPISODES, key=next(keys)) for own in loggers]
    data = jaxrl.data.Episodes.concatenate(parts)

    policies = [own.policy(number) for own in kept for number in run.seeds[1:]]
    returns = np.array(
        [jaxrl.evaluate(id, x, episodes=200, key=next(keys)).returns.mean() for x in policies]
    )
    chosen: list[int] = []
    for level in np.linspace(returns.min(), returns.max(), _POLICIES):
        chosen.append(next(int(i) for i in np.argsort(np.abs(returns - level)) if i not in chosen))

    began = time.process_time()
    with warnings.catch_warnings(action="ignore", category=jaxrl.ope.SupportWarning):
        ranking = jaxrl.ope.compare(
            {i: policies[i] for i in chosen}, data, discount=_DISCOUNT, refits=0
        )
    truth = returns[list(ranking)]
    return {
        "steps": f"{data.steps:,}",
        "true returns": f"{truth.min():,.0f} to {truth.max():,.0f}",
        "estimator": f"`{ranking.estimator}`",
        "rank correlation": f"{scipy.stats.spearmanr(truth, -np.arange(len(truth)))[0]:.2f}",
        "the top pick's loss": f"{(truth.max() - truth[0]) / np.ptp(truth):.0%}",
        "seconds": f"{time.process_time() - began:.0f}",
    }


def main(seed: int = 0, seeds: int = 2, cores: int = machine.CORES) -> None:
    """Each seed has its own runs, and so its own policies and logs.

    Args:
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many are measured at once.
    """
    jobs = [(id, number) for id in STEPS for number in range(seed, seed + seeds)]
    results = workers.each(measure, jobs, cores)
    rows = [[*job, *own.values()] for job, own in zip(jobs, results, strict=True)]
    report.table(["env", "seed", *results[0]], rows)


if __name__ == "__main__":
    tyro.cli(main)
