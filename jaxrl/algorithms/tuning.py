"""Tuned settings for each algorithm and built-in env. docs/benchmarks.md has their scores."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.algorithms import dqn


@dataclasses.dataclass(frozen=True)
class Tuned:
    """Settings that work well together.

    Attributes:
        config: The algorithm's config.
        steps: The budget for which they were tuned.
        loop: Keyword arguments of the loop, which `jaxrl.train` takes too.
    """

    config: Any
    steps: int
    loop: Mapping[str, int]


def tuned(algorithm: Any, env: str) -> Tuned | None:
    """Returns the tuned settings for an algorithm on the env with this id, if there are any."""
    if not isinstance(env, str):
        raise TypeError(f"env must be an id such as 'CartPole-v1', got {env!r}")
    if algorithm is not dqn or env not in _DQN:
        return None
    steps, loop, config = _DQN[env]
    return Tuned(dqn.Config(**config), steps, dict(loop))


# The budget, the loop's settings and the config. Each rate decays, so that the last policy is a
# settled one, but not to 0, so that a longer run still learns.
_DQN: dict[str, tuple[int, dict[str, int], dict[str, Any]]] = {
    "CartPole-v1": (
        50_000,
        {"warmup": 1000},
        {
            "learning_rate": 2.5e-3,
            "decay_updates": 50_000,
            "decay_to": 0.02,
            "epsilon_steps": 8000,
            "batch_size": 128,
        },
    ),
    "Acrobot-v1": (
        100_000,
        {"warmup": 1000},
        {
            "decay_updates": 100_000,
            "decay_to": 0.02,
            "epsilon_steps": 12_000,
            "target_period": 250,
            "buffer_size": 50_000,
        },
    ),
    "MountainCar-v0": (
        120_000,
        {"update_every": 2},
        {
            "learning_rate": 1.5e-3,
            "decay_updates": 60_000,
            "decay_to": 0.01,
            "discount": 0.995,
            "epsilon_start": 0.2,
            "epsilon_end": 0.01,
            "epsilon_steps": 30_000,
            "epsilon_hold": 25,
            "target_period": 200,
            "scale_observations": True,
            "buffer_size": 120_000,
        },
    ),
}
