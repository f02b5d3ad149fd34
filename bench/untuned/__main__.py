"""Scores from random (0) to a reference (1), with no settings given, at equal steps."""

import functools
from typing import Literal

import numpy as np
import scipy.stats
import tyro

from bench.harness import machine, report, workers
from bench.untuned.contestants import PROGRAMS, Job, measure
from bench.untuned.tasks import CHOSEN_ON, REPORTED, TASKS, mean_return

# Each of our algorithms, and Stable-Baselines3's that it stands beside.
PEERS = {"ppo": "ppo", "dqn": "dqn", "sac": "sac", "xqc": "sac"}
_RANDOM_EPISODES = 200


@functools.cache
def ends(title: str) -> tuple[float, float]:
    """The returns that score 0 and 1."""
    task = TASKS[title]
    (env := task.make()).action_space.seed(0)
    random = mean_return(task, lambda _: env.action_space.sample(), _RANDOM_EPISODES)
    return random, mean_return(task, env.rule) if task.reference is None else task.reference


def jobs_of(algorithm: str, title: str, library: str, seeds: int) -> list[Job]:
    """None, if the algorithm does not take this task's actions."""
    if algorithm != "ppo" and TASKS[title].is_discrete != (algorithm == "dqn"):
        return []
    name = algorithm if library == "jaxrl" else PEERS[algorithm]
    return [Job(library, name, title, seed) for seed in range(seeds)]


def main(
    half: Literal["reported", "chosen-on"] = "reported",
    libraries: tuple[str, ...] = tuple(PROGRAMS),
    algorithms: tuple[str, ...] = tuple(PEERS),
    seeds: int = 3,
    cores: int = machine.CORES,
) -> None:
    """Results are kept in build/untuned, so a stopped suite goes on. Delete it to measure afresh.

    Args:
        half: The tasks that were only run to report, or those that the defaults were chosen on.
        libraries: Those that take part.
        algorithms: Ours.
        seeds: How many runs each gets. Choose defaults on seeds from 100 upwards.
        cores: How many runs train at once. Each has one core.
    """
    titles = REPORTED if half == "reported" else CHOSEN_ON
    cells = {
        (algorithm, title, library): jobs
        for algorithm in algorithms
        for title in titles
        for library in libraries
        if (jobs := jobs_of(algorithm, title, library, seeds))
    }
    jobs = list(dict.fromkeys(job for own in cells.values() for job in own))
    returns = dict(zip(jobs, workers.each(measure, jobs, cores), strict=True))
    scores = {
        cell: (np.array([returns[job] for job in own]) - low) / (high - low)
        for cell, own in cells.items()
        for low, high in [ends(cell[1])]
    }

    def interquartile_mean(algorithm: str, library: str) -> str:
        own = [x for cell, x in scores.items() if cell[::2] == (algorithm, library)]
        return f"{scipy.stats.trim_mean(np.concatenate(own), 0.25):.2f}"

    report.table(
        ["interquartile mean", *libraries],
        [[name, *(interquartile_mean(name, own) for own in libraries)] for name in algorithms],
    )
    report.table(
        ["algorithm", "task", "steps", "random", "reference", *libraries],
        [
            [
                *(algorithm, title, f"{TASKS[title].steps[algorithm == 'ppo']:,}"),
                *(f"{x:,.{0 if abs(x) > 100 else 2}f}" for x in ends(title)),
                *("; ".join(f"{x:.2f}" for x in scores[algorithm, title, k]) for k in libraries),
            ]
            for algorithm, title in dict.fromkeys(cell[:2] for cell in cells)
        ],
    )


if __name__ == "__main__":
    tyro.cli(main)
