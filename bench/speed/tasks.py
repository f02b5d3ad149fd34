"""The tuned settings on MuJoCo and in Pong, against Stable-Baselines3 at the same settings."""

from typing import Literal

import tyro

from bench.harness import report
from bench.harness.race import Entry, race, subprocesses, threaded

# Each race's algorithm, env, and steps in a round.
RACES = {
    "mujoco": [
        *(("ppo", f"{name}-v5", 4096) for name in ("Hopper", "HalfCheetah")),
        *((algorithm, "HalfCheetah-v5", 600) for algorithm in ("sac", "td3")),
    ],
    "pong": [("dqn", "Atari/Pong-v5", 800), ("ppo", "Atari/Pong-v5", 1024)],
}


def main(part: Literal["mujoco", "pong"], /, rounds: int = 3) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        part: Which races.
        rounds: How many turns each contestant gets.
    """
    for algorithm, env, steps in RACES[part]:
        arguments = {"algorithm": algorithm, "env": env, "steps": steps}
        ours = "bench.speed.workloads.tasks:jaxrl_train"
        entries = {"jaxrl": Entry(ours, arguments)}
        theirs = Entry("bench.speed.workloads.tasks:sb3", arguments, "peers")
        entries |= (subprocesses if algorithm == "ppo" else threaded)("Stable-Baselines3", theirs)
        report.compare(f"{algorithm.upper()} in {env}", race(entries, rounds))


if __name__ == "__main__":
    tyro.cli(main)
