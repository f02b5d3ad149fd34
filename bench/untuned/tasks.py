"""The tasks, their budgets and their references. None has a tuned table."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from bench.untuned import envs


class Task(NamedTuple):
    """An env that a stranger might bring.

    Attributes:
        make: A function that builds it.
        steps: The budget of an algorithm with replay, and that of PPO.
        reference: The return that scores 1. By default, that of the env's `rule`.
        episodes: How many score a run.
    """

    make: Callable[[], Any]
    steps: tuple[int, int]
    reference: float | None = None
    episodes: int = 30

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.make().action_space, gymnasium.spaces.Discrete)


def _registered(id: str, module: str | None = None, **options: Any) -> Any:
    if module and id not in gymnasium.registry:
        getattr(importlib.import_module(module), "register_envs", lambda: None)()
    return gymnasium.make(id, **options)


def _by_id(id: str, module: str | None = None, **options: Any) -> Callable[[], Any]:
    return functools.partial(_registered, id, module, **options)


def _minatar(game: str) -> Callable[[], Any]:
    return _by_id(f"MinAtar/{game}-v1", "minatar.gym", max_episode_steps=2500)


# The defaults were chosen on these.
CHOSEN_ON = {
    "Tank": Task(envs.Tank, (3000, 30_000)),
    "Tank, 3 levels": Task(functools.partial(envs.Tank, 3), (20_000, 30_000)),
    "Inventory, 7 levels": Task(functools.partial(envs.Inventory, 7), (20_000, 50_000)),
    "Battery": Task(envs.Battery, (8000, 50_000)),
    "Seats, 13 prices": Task(functools.partial(envs.Seats, 13), (20_000, 50_000), episodes=100),
    "InvertedDoublePendulum": Task(_by_id("InvertedDoublePendulum-v5"), (10_000, 50_000), 9100, 10),
    "Pusher": Task(_by_id("Pusher-v5"), (10_000, 50_000), 0),
    "MinAtar Breakout": Task(_minatar("Breakout"), (50_000, 100_000), 10),
}
# These were run only to report.
REPORTED = {
    "Reservoir": Task(envs.Reservoir, (8000, 50_000)),
    "Reacher": Task(_by_id("Reacher-v5"), (10_000, 50_000), -3.75),
    "LunarLanderContinuous": Task(_by_id("LunarLanderContinuous-v3"), (10_000, 50_000), 200, 20),
    "Servers, 5 changes": Task(functools.partial(envs.Servers, 5), (20_000, 50_000)),
    "FrozenLake": Task(_by_id("FrozenLake-v1"), (20_000, 50_000), 0.7, 200),
    "MinAtar SpaceInvaders": Task(_minatar("SpaceInvaders"), (50_000, 100_000), 45),
    "highway-env's two-way": Task(_by_id("two-way-v0", "highway_env"), (3000, 3000), 15, 20),
}
# For XQC, whose targets are the references. Its defaults were chosen with an eye on these too.
LOCOMOTION = {
    name: Task(_by_id(f"{name}-v5"), (100_000, 100_000), target, 10)
    for name, target in {"HalfCheetah": 7000, "Hopper": 2400, "Walker2d": 2500, "Ant": 2000}.items()
}
GROUPS = {"reported": REPORTED, "chosen-on": CHOSEN_ON, "locomotion": LOCOMOTION}
GROUPS["units"] = {
    name: CHOSEN_ON[name] for name in CHOSEN_ON if name.startswith(("Tank", "Inventory"))
}
TASKS = CHOSEN_ON | REPORTED | LOCOMOTION


def mean_return(task: Task, act: Callable[[Any], Any], episodes: int | None = None) -> float:
    """Every library's policy plays the same episodes, in a plain env."""
    env, returns = task.make(), np.zeros(episodes or task.episodes)
    for episode in range(len(returns)):
        observation, is_over = env.reset(seed=10_000 + episode)[0], False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            returns[episode] += reward
            is_over = terminated or truncated
    return float(returns.mean())
