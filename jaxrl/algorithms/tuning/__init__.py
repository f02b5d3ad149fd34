"""Settings that were tuned for particular envs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.algorithms.tuning import tables
from jaxrl.envs.host import atari


@dataclasses.dataclass(frozen=True)
class Tuned:
    """Settings that work well together.

    Attributes:
        config: The algorithm's config.
        steps: The budget for which they were tuned.
        loop: Keyword arguments of the loop, which `jaxrl.train` takes too.
        env: The id of the env with the preprocessing that they need, if that is another id.
    """

    config: Any
    steps: int
    loop: Mapping[str, int]
    env: str | None = None
    _names: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # The tuned fields.


def tuned(algorithm: Any, env: str) -> Tuned | None:
    """Returns the tuned settings for an algorithm on the env with this id, if there are any."""
    if not isinstance(env, str):
        raise TypeError(f"env must be an id such as 'CartPole-v1', got {env!r}")
    table = next((table for own, table in tables.ALL if own is algorithm), {})
    game = atari.preprocessed_id(env)
    family = next((prefix for prefix in tables.FAMILIES if (game or env).startswith(prefix)), env)
    if family not in table:
        return None
    steps, loop, config = table[family]
    # With no field named, `train` is free to fit the schedules to another budget.
    whole = dataclasses.replace(algorithm.Config(), **config)
    return Tuned(whole, steps, dict(loop), None if game == env else game, tuple(config))
