"""SAC's speed against other libraries, in gymnasium's envs and in the JAX Pendulum."""

import sys

import tyro

from bench import report
from bench.race import Entry, race


def main(peers: str = ".venv-peers/bin/python", rounds: int = 7) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        peers: The Python of an environment that has bench/peers.txt installed.
        rounds: How many turns each contestant gets.
    """

    def entry(workload: str, **arguments: object) -> Entry:
        python = sys.executable if workload.startswith("jaxrl") else peers
        return Entry(f"bench.sac_workloads:{workload}", arguments, python)

    print(report.machine(), end="\n\n")
    for env in ("Pendulum-v1", "HalfCheetah-v5"):
        entries = {
            "jaxrl": entry("jaxrl_host", env=env, steps=1000),
            "sbx": entry("sbx", env=env, steps=200),
            "Stable-Baselines3, 1 thread": entry("sb3", env=env, steps=100, threads=1),
            "Stable-Baselines3, 2 threads": entry("sb3", env=env, steps=100, threads=2),
        }
        report.compare(f"gymnasium's {env}", race(entries, rounds))
    entries = {
        "jaxrl": entry("jaxrl_loop", env="Pendulum-v1", steps=300),
        "rejax, 1k buffer": entry("rejax", env="Pendulum-v1", steps=300, buffer_size=1000),
        "rejax": entry("rejax", env="Pendulum-v1", steps=300),
    }
    report.compare("Pendulum-v1 in JAX", race(entries, rounds))


if __name__ == "__main__":
    tyro.cli(main)
