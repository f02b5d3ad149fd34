"""What beginning on cheap code gains a short run, and costs a longer one, in whole processes."""

import functools
import os
import subprocess
import sys
import time
from typing import Any

import numpy as np
import tyro

from bench.harness import report

# The algorithm, and `train`'s arguments. The rest are the tuned settings, or else the defaults.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "PPO in CartPole, its whole budget": ("ppo", {"env": "CartPole-v1"}),
    "PPO in gymnasium's FrozenLake, 10,000 steps": (
        "ppo",
        {"env": "FrozenLake-v1", "steps": 10_000},
    ),
    "DQN in CartPole, its whole budget": ("dqn", {"env": "CartPole-v1"}),
    "SAC in Pendulum, 5,000 steps": ("sac", {"env": "Pendulum-v1", "steps": 5000}),
    "Rainbow in CartPole, 3,000 steps": ("rainbow", {"env": "CartPole-v1", "steps": 3000}),
    "PPO in CartPole, 64 seeds of 10,000 steps": (
        "ppo",
        {"env": "CartPole-v1", "steps": 10_000, "seeds": 64},
    ),
    "PPO in MinAtar's Breakout, 20,000 steps": (
        "ppo",
        {"env": "pgx/minatar-breakout", "steps": 20_000},
    ),
}
# These compile both programs, so they are also made with a second core for that.
CROSSING = ("DQN in CartPole, its whole budget", "SAC in Pendulum, 5,000 steps")


def seconds(run: str, quick_start: bool, cores: int) -> float:
    name, options = RUNS[run]
    options = options | {"quick_start": quick_start, "progress": False}
    program = f"import jaxrl; jaxrl.train(jaxrl.algorithms.{name}, **{options})"
    pin = functools.partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores])
    variables = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True, env=variables, preexec_fn=pin)
    return time.perf_counter() - began


def main(rounds: int = 3, only: str = "") -> None:
    """Prints medians over the rounds. It needs Linux. Run nothing else meanwhile.

    Args:
        rounds: How often each run is made each way, in turns.
        only: A part of the names of the runs to make.
    """
    rows = []
    cases = [(run, 1) for run in RUNS] + [(run, 2) for run in CROSSING]
    for run, cores in (case for case in cases if only in case[0]):
        times = [[seconds(run, is_on, cores) for is_on in (True, False)] for _ in range(rounds)]
        with_it, without = np.transpose(times)
        medians = (f"{np.median(own):.1f}" for own in (with_it, without))
        rows.append([run, str(cores), *medians, report.spread(with_it / without, 2)])
    report.table(["run", "cores", "seconds", "with `quick_start=False`", "ratio"], rows)


if __name__ == "__main__":
    tyro.cli(main)
