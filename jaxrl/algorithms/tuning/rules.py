"""The settings that follow from a task that nobody has tuned for: from its budget and its env.

The constants were chosen on half of the tasks of `bench.untuned`.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxrl.algorithms import alphazero, crossq, ppo, pqn, sac, td3, tqc, xqc
from jaxrl.algorithms.parts import configs, q_learning

Layer = dict[str, Any]

# A learner with replay makes an update for each env step until it has about this many in all.
_UPDATES = 100_000
_LEAST_BUFFER, _USUAL_BUFFER, _MOST_BUFFER, _MOST_BUFFER_BYTES = 10_000, 100_000, 1_000_000, 2**32
_MOST_WARMUP, _LEAST_ROLLOUTS = 5000, 8
_LEAST_MINIBATCHES, _MOST_MINIBATCHES = 4, 16
_MOST_HOST_ENVS, _MOST_COMPILED_ENVS = 8, 64
# An accelerator takes hundreds of rows in the time of one. So it makes half as many updates, of
# batches that are four times as large.
_MOST_ACCELERATED_ENVS, _ACCELERATED_BATCH = 4096, 512
# A call that updates has a cost of its own, so on the host it makes those of so many steps.
_HOST_ROUND = 8


class Task(NamedTuple):
    """What is known before a run begins.

    Attributes:
        steps: The budget, unless that is in episodes.
        time_limit: The most steps in an episode, if the env says.
        is_compiled: Whether the envs step inside the compiled loop.
        num_envs: How many step together, if that is settled.
        settled: The settings of the config that are.
        is_paced: Whether the caller has said how often to update.
        row_bytes: What one step takes in a replay buffer.
        is_accelerated: Whether it trains on an accelerator.
        has_image: Whether the default networks have the Nature CNN.
        is_self_play: Whether it plays both sides of a game.
    """

    steps: int | None
    time_limit: int | None
    is_compiled: bool
    num_envs: int | None = None
    settled: Mapping[str, Any] = MappingProxyType({})
    is_paced: bool = False
    row_bytes: int = 1
    is_accelerated: bool = False
    has_image: bool = False
    is_self_play: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether further envs cost next to nothing."""
        return self.is_compiled and self.is_accelerated


def num_envs(kind: type, task: Task) -> int:
    """How many envs to step together, for an algorithm with this class of config."""
    if task.num_envs or task.steps is None or not issubclass(kind, configs.Config):
        return task.num_envs or 1
    if issubclass(kind, configs.OnPolicy):
        is_short = issubclass(kind, pqn.Config | alphazero.Config) or task.is_wide
        length = task.settled.get("rollout_steps") or (32 if is_short else 128)
        wanted = min(_rollout_rows(kind, task), task.steps / _LEAST_ROLLOUTS) / length
    else:  # On the host, each further env would cost a Python object and gain nothing.
        wanted = task.steps / _UPDATES * (2 if task.is_wide else 0.5) if task.is_compiled else 1
    wanted = min(wanted, task.steps / (4 * (task.time_limit or 1)))  # A few episodes for each.
    most = _MOST_COMPILED_ENVS if task.is_compiled else _MOST_HOST_ENVS
    return _power_of_two(wanted, 1, _MOST_ACCELERATED_ENVS if task.is_wide else most)


def settings(kind: type, task: Task) -> tuple[Layer, Layer]:
    """Those of a built-in algorithm's config, and those of its loop."""
    config: Layer = {"discount": _discount(task.time_limit, task.steps)} if task.time_limit else {}
    loop = Layer(num_envs=(envs := num_envs(kind, task)))
    if (steps := task.steps) is None:
        return config, loop

    if issubclass(kind, configs.OnPolicy):
        config |= _for_rollouts(kind, task, steps, envs)
        updates = steps // (config["rollout_steps"] * envs)
    else:
        config["buffer_size"] = _buffer_size(task, steps)
        config |= {} if task.has_image else _for_actor_critics(kind, task, steps)
        if task.is_accelerated and not task.has_image:
            rows = min(max(_ACCELERATED_BATCH, 4 * envs), steps / 40)
            config["batch_size"] = _power_of_two(rows, 128, _LEAST_BUFFER)
        loop |= {"warmup": min(steps // 20, _MOST_WARMUP)} | _pace(task, steps, envs)
        rounds = (steps - loop["warmup"]) // (envs * loop.get("update_every", 1))
        updates = rounds * loop.get("num_updates", 1)
    if issubclass(kind, q_learning.Config | pqn.Config):
        config["epsilon_steps"] = _count(steps // 5)
    # So that the last policy is a settled one; but not to 0, so that a longer run learns.
    # One that must keep to a limit has less room to wander.
    last_share = 0.1 if task.settled.get("cost_limit") is None else 0.01
    return config | {"decay_updates": _count(updates), "decay_to": last_share}, loop


def _discount(time_limit: int, steps: int | None) -> float:
    """It looks a fifth of an episode ahead, as in TD-MPC2 (Hansen et al., 2024).

    But with under 50 steps, pay that comes late in a short episode is given away; and over 100 are
    slow to learn, so they need a budget to match.
    """
    horizon = np.clip(time_limit / 5, 50, np.clip((steps or 0) / 5000, 100, 200))
    return round(float(1 - 1 / horizon), 4)


def _pace(task: Task, steps: int, envs: int) -> Layer:
    """How often a learner with replay updates: at least once in each step of all envs."""
    if task.is_paced:
        return {}
    each_turn = 1 if task.is_wide else max(round(envs * min(_UPDATES / steps, 1)), 1)
    turns = 1 if task.is_compiled else max(min(_HOST_ROUND // envs, steps // 100), 1)
    return {"update_every": turns, "num_updates": turns * each_turn}


def _for_actor_critics(kind: type, task: Task, steps: int) -> Layer:
    """The papers' rates are for a million steps, and their networks for a GPU."""
    layer = Layer()
    if issubclass(kind, sac.Config | tqc.Config | td3.Config | crossq.Config | xqc.Config):
        layer["learning_rate"] = round(2e-3 * math.sqrt(np.clip(_UPDATES / steps, 0.1, 1)), 5)
        layer["target_rate"] = round(float(np.clip(1000 / steps, 0.005, 0.02)), 4)
        layer["batch_size"] = 128
    if issubclass(kind, sac.Config | tqc.Config | td3.Config) and not task.is_accelerated:
        layer["hidden"] = (128, 128)
    if issubclass(kind, td3.Config):  # With no entropy to hold it, its tanh saturates.
        layer["learning_rate"] /= 2
    if issubclass(kind, sac.Config | tqc.Config | crossq.Config):
        layer["temperature"] = 0.1
    if issubclass(kind, crossq.Config):
        layer |= {"critic_hidden": (128, 128), "hidden": (64, 64)}
        del layer["target_rate"]
    return layer


def _for_rollouts(kind: type, task: Task, steps: int, envs: int) -> Layer:
    sequence = task.settled.get("sequence_steps") or 1
    least = math.ceil(task.settled.get("minibatches", _LEAST_MINIBATCHES) / envs)
    sequences = max(math.ceil(max(_rollout_rows(kind, task) // envs, 32) / sequence), least)
    length = task.settled.get("rollout_steps") or sequences * sequence
    suited = length * envs / max(sequence * 2, _ACCELERATED_BATCH if task.is_wide else 128)
    layer: Layer = {"rollout_steps": length}
    layer["minibatches"] = _power_of_two(suited, _LEAST_MINIBATCHES, _MOST_MINIBATCHES)
    if issubclass(kind, ppo.Config) and not task.has_image:
        layer["learning_rate"] = 1e-3
    if issubclass(kind, ppo.Config) and task.is_self_play:
        layer["entropy_weight"] = 0.2  # Or it keeps to a few lines of play, and learns no others.
    return layer


def _rollout_rows(kind: type, task: Task) -> int:
    """The steps of all envs in a rollout. Rollouts grow with the budget, as their number does."""
    rows = math.sqrt(task.steps or 0) * (1 if issubclass(kind, pqn.Config) else 4)
    if task.is_wide:
        return _power_of_two(2 * rows, 64, 32 * _MOST_ACCELERATED_ENVS)
    return _power_of_two(rows, 64, 8192)


def _buffer_size(task: Task, steps: int) -> int:
    """One of few sizes, since each is compiled for."""
    size = _USUAL_BUFFER if steps <= _USUAL_BUFFER else _MOST_BUFFER
    return max(min(size, _MOST_BUFFER_BYTES // task.row_bytes), _LEAST_BUFFER)


def _power_of_two(x: float, low: int, high: int) -> int:
    return int(2 ** round(math.log2(np.clip(x, low, high))))


def _count(x: int) -> int:
    return int(np.clip(x, 1, np.iinfo(np.int32).max))
