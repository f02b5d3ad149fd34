"""Settings for a task: those that were tuned for particular envs, and rules for any other."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl._helpers import platforms
from jaxrl.algorithms.tuning import rules, tables
from jaxrl.envs import registry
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
    """Returns the tuned settings for an algorithm on the env with this id, if there are any.

    Where the defaults do as well, only a budget is known, and these are what `train` makes of it.
    """
    if not isinstance(env, str):
        raise TypeError(f"env must be an id such as 'CartPole-v1', got {env!r}")
    if (steps := budget(algorithm, env)) is None:
        return table_for(algorithm, env)
    task = rules.Task(steps, registry.time_limit_of_id(env), registry.is_built_in(env))
    return by_the_rules(algorithm.Config, task._replace(is_accelerated=platforms.has_accelerator()))


def by_the_rules(kind: Any, task: rules.Task) -> Tuned:
    """The settings that follow from a task, less those whose default a user's class has changed."""
    built_in = next(base for base in kind.__mro__ if base.__module__.startswith("jaxrl."))
    config, loop = rules.settings(kind, task)
    config = {k: x for k, x in config.items() if getattr(built_in, k) == getattr(kind, k)}
    return Tuned(dataclasses.replace(built_in(), **config), task.steps or 1, loop, None, (*config,))


def budget(algorithm: Any, env: str) -> int | None:
    """The steps that the defaults need in an env that has no table, if they are known."""
    return next((own for name, own in tables.BUDGETS if name is algorithm), {}).get(env)


def table_for(algorithm: Any, env: str) -> Tuned | None:
    """The settings that were chosen by hand for an env."""
    table = next((table for own, table in tables.ALL if own is algorithm), {})
    game = atari.preprocessed_id(env)
    family = next((prefix for prefix in tables.FAMILIES if (game or env).startswith(prefix)), env)
    if family not in table:
        return None
    steps, loop, config = table[family]
    # With no field named, `train` is free to fit the schedules to another budget.
    whole = dataclasses.replace(algorithm.Config(), **config)
    return Tuned(whole, steps, dict(loop), None if game == env else game, tuple(config))
