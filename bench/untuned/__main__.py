"""Scores from random (0) to a reference (1), with no settings given, at equal steps."""

import functools
from typing import Literal

import numpy as np
import scipy.stats
import tyro

from bench.harness import machine, report, workers
from bench.untuned.contestants import PROGRAMS, Job, measure
from bench.untuned.tasks import GROUPS, TASKS, mean_return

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
    tasks: Literal["reported", "chosen-on", "units", "locomotion"] = "reported",
    libraries: tuple[str, ...] = tuple(PROGRAMS),
    algorithms: tuple[str, ...] = tuple(PEERS),
    seeds: int = 3,
    cores: int = machine.CORES,
) -> None:
    """Results are kept in build/untuned, so a stopped suite goes on. Delete it to measure afresh.

    Args:
        tasks: Those that were run only to report, those that the defaults were chosen on,
            the tank and the inventory among those, or four of MuJoCo's.
        libraries: Those that take part.
        algorithms: Ours.
        seeds: How many runs each gets. Choose defaults on seeds from 100 upwards.
        cores: How many runs train at once. Each has one core.
    """
    cells = {
        (algorithm, title, library): jobs
        for algorithm in algorithms
        for title in GROUPS[tasks]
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

    def row(algorithm: str, title: str) -> list[str]:
        digits = (
            0 if max(map(abs, ends(title))) > 100 else 1 if max(map(abs, ends(title))) > 1 else 2
        )
        shown = [algorithm, title, f"{TASKS[title].steps[algorithm == 'ppo']:,}"]
        shown.append(" to ".join(f"{x:,.{digits}f}" for x in ends(title)))
        for cell in ((algorithm, title, library) for library in libraries):
            each = "; ".join(f"{returns[job]:,.{digits}f}" for job in cells[cell])
            shown.append(f"**{scores[cell].mean():.2f}**: {each}")
        return shown

    report.table(
        ["algorithm", "task", "steps", "returns that score 0 and 1", *libraries],
        [row(*pair) for pair in dict.fromkeys(cell[:2] for cell in cells)],
    )


if __name__ == "__main__":
    tyro.cli(main)
