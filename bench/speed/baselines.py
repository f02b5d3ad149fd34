"""The speed of PPO, IQL and TD3+BC against other libraries, and that of rollouts alone."""

from typing import Literal

import tyro

from bench.harness import report
from bench.harness.race import Entry, on_cpu, race, subprocesses, threaded

Part = Literal["ppo", "offline", "rollouts"]


def main(
    rounds: int = 5,
    parts: tuple[Part, ...] = ("ppo", "offline", "rollouts"),
) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
        parts: The comparisons to make.
    """

    def entry(workload: str, **arguments: object) -> Entry:
        environments = {"jaxrl": "", "gymnasium": "", "gymnax": "gymnax"}
        environment = environments.get(workload.partition("_")[0], "peers")
        return Entry(f"bench.speed.workloads.baselines:{workload}", arguments, environment)

    if "ppo" in parts:
        sizes = {"envs": 8, "length": 128}
        entries = {
            "jaxrl": entry("jaxrl_ppo", rollouts=30, how="loop", **sizes),
            "jaxrl, through `train`": entry("jaxrl_ppo", rollouts=30, how="train", **sizes),
            "rejax": entry("rejax_ppo", rollouts=30, **sizes),
        }
        report.compare("PPO in 8 JAX CartPoles", race(entries, 3 * rounds))
        ours = entry("jaxrl_ppo", rollouts=16, how="hosted", **sizes)
        theirs = entry("sb3_ppo", rollouts=4, threads=1, **sizes)
        entries = {
            "jaxrl": ours,
            **on_cpu("jaxrl", ours),
            **subprocesses("Stable-Baselines3", theirs),
            **on_cpu("Stable-Baselines3, 1 thread", theirs),
        }
        report.compare("PPO in 8 of gymnasium's CartPoles", race(entries, rounds))
    for title, name in {"IQL": "iql", "TD3+BC": "td3"}.items() if "offline" in parts else ():
        entries = {
            "jaxrl": entry("jaxrl_offline", name=name, steps=150),
            **threaded("d3rlpy", entry("d3rlpy_offline", name=name, steps=50)),
        }
        report.compare(title, race(entries, rounds))
    lengths = {1: 20_000, 16: 5000, 256: 1000, 4096: 200}
    for envs, length in lengths.items() if "rollouts" in parts else ():
        kinds = {name: name for name in ("jaxrl", "gymnax")}
        kinds |= {"gymnax, draws made before the scan": "gymnax_drawn", "gymnasium": "gymnasium"}
        entries = {k: entry(f"{v}_rollouts", envs=envs, length=length) for k, v in kinds.items()}
        report.compare(f"rollouts in {envs:,} env{'s' * (envs > 1)}", race(entries, 3 * rounds))


if __name__ == "__main__":
    tyro.cli(main)
