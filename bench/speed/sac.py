"""SAC's speed against other libraries, in gymnasium's envs and in the JAX Pendulum."""

import tyro

from bench.harness import report
from bench.harness.race import Entry, race, threaded


def main(rounds: int = 5) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
    """

    def entry(workload: str, **arguments: object) -> Entry:
        environment = "" if workload.startswith("jaxrl") else "peers"
        return Entry(f"bench.speed.workloads.sac:{workload}", arguments, environment)

    for env in ("Pendulum-v1", "HalfCheetah-v5"):
        entries = {
            "jaxrl": entry("jaxrl_host", env=env, steps=600),
            "sbx": entry("sbx", env=env, steps=200),
            **threaded("Stable-Baselines3", entry("sb3", env=env, steps=100)),
        }
        report.compare(f"SAC in gymnasium's {env}", race(entries, rounds))
    entries = {
        "jaxrl": entry("jaxrl_loop", env="Pendulum-v1", steps=300),
        "rejax, 1k buffer": entry("rejax", env="Pendulum-v1", steps=300, buffer_size=1000),
        "rejax": entry("rejax", env="Pendulum-v1", steps=300),
    }
    report.compare("SAC in the JAX Pendulum-v1", race(entries, rounds))


if __name__ == "__main__":
    tyro.cli(main)
