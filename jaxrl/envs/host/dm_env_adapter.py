"""Envs with DeepMind's dm_env interface, as gymnasium's. Nothing here imports dm_env."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class DmEnv(gymnasium.Env[Any, Any]):
    """That interface has no way to reseed, so a reset with a seed makes the env again."""

    def __init__(self, name: str, make: Callable[[int], Any]) -> None:
        self.spec = gymnasium.envs.registration.EnvSpec(f"dm_env/{name}")
        self.make, self._env = make, make(0)
        if not all(hasattr(self._env, name) for name in ("observation_spec", "action_spec")):
            raise TypeError(f"make must return a dm_env.Environment, got {self._env!r}")
        self.observation_space = _space(self._env.observation_spec())
        self.action_space = _space(self._env.action_spec())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.close()
            self._env = self.make(seed)
        return self._env.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(action)
        is_end = bool(step.last() and step.discount == 0)
        return step.observation, step.reward, is_end, step.last() and not is_end, {}

    def close(self) -> None:
        self._env.close()


def _space(spec: Any) -> spaces.Space[Any]:
    if isinstance(spec, Mapping):
        return spaces.Dict({name: _space(own) for name, own in spec.items()})
    if isinstance(spec, list | tuple):
        return spaces.Tuple(map(_space, spec))
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    if not hasattr(spec, "minimum") or spec.dtype == bool:
        return spaces.Box(-np.inf, np.inf, spec.shape, np.float64)
    low, high = (np.broadcast_to(end, spec.shape) for end in (spec.minimum, spec.maximum))
    return spaces.Box(low, high, spec.shape, spec.dtype)
