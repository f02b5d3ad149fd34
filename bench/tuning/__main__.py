"""Times each contestant from outside its process, one after another, each with all cores."""

import json
import subprocess
import time

import numpy as np
import tyro

from bench.harness import machine, report
from jaxrl.algorithms import ppo, search_space
from jaxrl.experiment.history import statistics

_NAMES = {"halving": "jaxrl", "population": "jaxrl, a population", "peer": "Optuna and SB3"}


def timed(library: str, env: str, seed: int) -> tuple[float, float, list[float]]:
    """The seconds until its winner was known and until it ended, and the fresh seeds' scores."""
    python = machine.PYTHONS["peers" if library == "peer" else ""]
    arguments = library, env, str(seed), json.dumps(search_space(ppo))
    began = time.time()
    printed = subprocess.check_output([python, "-m", "bench.tuning.contestants", *arguments])
    found = json.loads(printed.splitlines()[-1])
    return found["found_at"] - began, time.time() - began, found["scores"]


def main(
    envs: tuple[str, ...] = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1"),
    libraries: tuple[str, ...] = tuple(_NAMES),
    seed: int = 0,
) -> None:
    """Prints a row for each env and contestant.

    Args:
        envs: Those to tune for.
        libraries: The contestants. Times are compared with the first's.
        seed: That of the searches.
    """
    rows = []
    for env in envs:
        each = {library: timed(library, env, seed) for library in libraries}
        for library, (found, ended, scores) in each.items():
            value, low, high = statistics.stratified([np.array(scores)[:, None]], 2000, 0.95, 0)
            score = f"{value[0]:.0f} ({low[0]:.0f} to {high[0]:.0f})"
            times = f"{found:.0f}", f"{ended:.0f}", f"{ended / each[libraries[0]][1]:.1f}"
            rows.append([env, _NAMES[library], score, *times])
    header = ["env", "search", "score on fresh seeds", "winner found, s", "in all, s", "÷ jaxrl's"]
    report.table(header, rows)


if __name__ == "__main__":
    tyro.cli(main)
