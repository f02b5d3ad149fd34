"""What worker processes gain: PPO with all its envs in the caller's process, and by default."""

import time
from typing import Any

import gymnasium
import tyro

from bench.harness import report
from bench.harness.race import Entry, Workload, in_rounds, race

ENVS, ROLLOUT_STEPS, WAIT_SECONDS = 8, 128, 0.005


class Waiting(gymnasium.Wrapper[Any, Any, Any, Any]):
    """CartPole as if its simulator were on another machine."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1").unwrapped)

    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


def ppo_in(env: str, workers: int | None) -> Workload:
    from jaxrl.algorithms import ppo

    gymnasium.register("Waiting-v0", lambda: Waiting(), max_episode_steps=500)
    config = ppo.Config(rollout_steps=ROLLOUT_STEPS)
    options = {"env": env, "config": config, "num_envs": ENVS, "workers": workers}
    return in_rounds(ppo, ENVS * ROLLOUT_STEPS, **options)


def main(rounds: int = 3) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
    """
    titles = {"Waiting-v0": "envs that wait 5 ms a step", "Humanoid-v5": "of Humanoid-v5"}
    for env, title in titles.items():
        entries = {
            name: Entry("bench.speed.workers:ppo_in", {"env": env, "workers": workers})
            for name, workers in [("by default", None), ("`workers=0`", 0)]
        }
        report.compare(f"PPO in {ENVS} {title}", race(entries, rounds))


if __name__ == "__main__":
    tyro.cli(main)
