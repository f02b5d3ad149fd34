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


_DQN: dict[str, tuple[int, dict[str, int], dict[str, Any]]] = {
    "CartPole-v1": (50_000, {"warmup": 1000}, {}),
}
