"""The time from a process's start to a solved CartPole, importing and compiling included."""

import os
import subprocess
import tempfile
import time

import tyro

from bench.harness import machine, report


def seconds(workload: str, seed: int, where: str = "", cache: str | None = None) -> float:
    command = [machine.PYTHONS[where], "-m", "bench.speed.workloads.start", workload, str(seed)]
    variables = {"JAX_COMPILATION_CACHE_DIR": cache} if cache else {}
    variables |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    began = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | variables)
    return time.perf_counter() - began


def main(seeds: int = 7) -> None:
    """Prints medians over the seeds, with the quartiles. Run nothing else meanwhile.

    Args:
        seeds: How many seeds each contestant trains, in turns.
    """
    cold, warm, theirs = [], [], []
    with tempfile.TemporaryDirectory() as filled:
        # Another seed fills the cache, and both bring their libraries' files into memory.
        seconds("jaxrl_tuned", seeds, cache=filled)
        seconds("sb3_zoo", seeds, "peers")
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as empty:
                cold.append(seconds("jaxrl_tuned", seed, cache=empty))
            theirs.append(seconds("sb3_zoo", seed, "peers"))
            warm.append(seconds("jaxrl_tuned", seed, cache=filled))
    for name, ours in {"an empty": cold, "a warm": warm}.items():
        title = f"process start to solved CartPole, PPO, with {name} compile cache"
        report.compare(title, {"jaxrl": ours, "Stable-Baselines3": theirs}, in_seconds=True)


if __name__ == "__main__":
    tyro.cli(main)
