"""Recurrent PPO's speed against sb3-contrib's."""

import tyro

from bench.harness import report
from bench.harness.race import Entry, race, threaded


def main(rounds: int = 5) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
    """
    ours, theirs = (f"bench.speed.workloads.memory:{name}" for name in ("jaxrl_train", "sb3"))
    in_jax, hosted = (Entry(ours, {"rollouts": 12, "is_hosted": x}) for x in (False, True))
    peers = threaded("sb3-contrib", Entry(theirs, {"rollouts": 3}, "peers"))
    times = race({"JAX": in_jax, "gymnasium": hosted, **peers}, rounds)
    for kind in ("gymnasium", "JAX"):
        own = {"jaxrl": times[kind]} | {name: times[name] for name in peers}
        report.compare(f"Recurrent PPO, with jaxrl in a {kind} env", own)


if __name__ == "__main__":
    tyro.cli(main)
