"""The speed of PPO, IQL and TD3+BC against other libraries, and that of rollouts alone."""

import sys
from typing import Literal

import numpy as np
import tyro

from bench import report
from bench.race import Entry, race

Part = Literal["ppo", "offline", "rollouts"]


def main(
    peers: str = ".venv-peers/bin/python",
    gymnax: str = ".venv-gymnax/bin/python",
    rounds: int = 5,
    parts: tuple[Part, ...] = ("ppo", "offline", "rollouts"),
) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        peers: The Python of an environment that has bench/peers.txt installed.
        gymnax: That of one with the current gymnax, which rejax cannot use.
        rounds: How many turns each contestant gets.
        parts: The comparisons to make.
    """

    def entry(workload: str, **arguments: object) -> Entry:
        pythons = {"jaxrl": sys.executable, "gymnasium": sys.executable, "gymnax": gymnax}
        python = pythons.get(workload.partition("_")[0], peers)
        return Entry(f"bench.baseline_workloads:{workload}", arguments, python)

    def threaded(name: str, workload: str, /, **arguments: object) -> dict[str, Entry]:
        counts = {"1 thread": 1, "2 threads": 2}
        return {f"{name}, {k}": entry(workload, threads=n, **arguments) for k, n in counts.items()}

    print(report.machine(), end="\n\n")
    if "ppo" in parts:
        sizes = {"envs": 8, "length": 128}
        entries = {
            "jaxrl": entry("jaxrl_ppo", rollouts=30, how="loop", **sizes),
            "jaxrl, through `train`": entry("jaxrl_ppo", rollouts=30, how="train", **sizes),
            "rejax": entry("rejax_ppo", rollouts=30, **sizes),
            "jaxrl, in gymnasium's envs": entry("jaxrl_ppo", rollouts=8, how="hosted", **sizes),
            **threaded("Stable-Baselines3", "sb3_ppo", **sizes),
        }
        report.compare("PPO", race(entries, rounds))
    for title, name in {"IQL": "iql", "TD3+BC": "td3"}.items() if "offline" in parts else ():
        entries = {
            "jaxrl": entry("jaxrl_offline", name=name, steps=150),
            **threaded("d3rlpy", "d3rlpy_offline", name=name, steps=50),
        }
        report.compare(title, race(entries, rounds))
    rows, libraries = [], ("jaxrl", "gymnax", "gymnasium")
    for envs, length in (
        {1: 5000, 16: 2000, 256: 1000, 4096: 200}.items() if "rollouts" in parts else ()
    ):
        entries = {name: entry(f"{name}_rollouts", envs=envs, length=length) for name in libraries}
        ours, *others = race(entries, 3 * rounds).values()
        ratios = (report.spread(np.divide(other, ours), 2) for other in others)
        rows.append([f"{envs:,}", report.spread(np.multiply(ours, 1000)), *ratios])
    if rows:
        report.table(["envs", "ns per step", "gymnax ÷ jaxrl", "gymnasium ÷ jaxrl"], rows)


if __name__ == "__main__":
    tyro.cli(main)
