"""The env steps to a score in HalfCheetah: from scratch, and with a start from medium data."""

import functools
import sys
from typing import Any

import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning import cheetah
from jaxrl.algorithms import bc, ppo, sac
from jaxrl.data import Episodes

# It is above the return of every episode in the data.
SCORE = 5000
# Each way's algorithm, what it is given, and the steps between its evaluations.
WAYS = {
    "SAC from scratch": (sac, None, 2000),
    "SAC with `prior`": (sac, "prior", 2000),
    "SAC from a clone": (sac, "state", 2000),
    "PPO from scratch": (ppo, None, 20_480),
    "PPO from a clone": (ppo, "state", 20_480),
}


def measure(data: Episodes, job: tuple[str, int]) -> float:
    """The steps until an evaluation first reaches the score; infinite if none does."""
    (algorithm, given, every), seed = WAYS[job[0]], job[1]
    options: dict[str, Any] = {"seed": seed, "progress": False}
    if given == "state":
        config = bc.Config(hidden=(128, 128), decay_updates=10_000)
        options["state"] = jaxrl.train(bc, data=data, config=config, steps=10_000, **options).state
    elif given == "prior":
        options["prior"] = data

    def has_scored(run: jaxrl.Run) -> bool:
        return bool(run.latest[0]["evaluation/return_mean"] >= SCORE)

    options |= {"steps": 50 * every, "eval_every": every, "eval_episodes": 3}
    run = jaxrl.train(algorithm, env=cheetah.ENV, callbacks=[has_scored], **options)
    print(*job, [round(row["evaluation/return_mean"]) for row in run.history], file=sys.stderr)
    return run.steps if has_scored(run) else np.inf


def main(seeds: int = 3, seed: int = 0, cores: int = machine.CORES) -> None:
    """Trains in each way with the tuned settings, and prints the steps that each took.

    Args:
        seeds: How many seeds each way has.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        cores: How many seeds train at once, each on a core of its own.
    """
    data = cheetah.datasets(0)["medium"]
    jobs = [(way, seed + i) for way in WAYS for i in range(seeds)]
    steps = np.reshape(workers.each(functools.partial(measure, data), jobs, cores), (-1, seeds))
    rows = [
        [way, _text(np.median(own)), "; ".join(map(_text, own))]
        for way, own in zip(WAYS, steps, strict=True)
    ]
    report.table([f"env steps to {SCORE:,}", "median", "each seed"], rows)


def _text(steps: float) -> str:
    return f"{steps:,.0f}" if np.isfinite(steps) else "not reached"


if __name__ == "__main__":
    tyro.cli(main)
