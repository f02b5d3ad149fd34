"""PettingZoo's turn-based games for two, as envs that show whoever is to move."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.envs.host.reader import Reader
from jaxrl.types import TimeStep

_PLAYER = "jaxrl/player"
_AT_ONCE = "Where all agents act at each step, pass the module's parallel_env"


class Layer:
    """A wrapper with gymnasium's interface, around a game.

    Attributes:
        env: What it wraps.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return getattr(self.env, "metadata", {})

    @property
    def render_mode(self) -> str | None:
        return getattr(self.env, "render_mode", None)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class Turns(Layer):
    """A step is one move, and its reward is that of the player who made it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._agents = agents = tuple(env.possible_agents)
        if self.metadata.get("is_parallelizable"):
            raise TypeError(f"env is the turn-based (AEC) form of a parallel env. {_AT_ONCE}")
        if len(agents) != 2:
            raise TypeError(
                f"env is a turn-based (AEC) env with {len(agents)} agents, but jaxrl takes games "
                f"for two. {_AT_ONCE}"
            )
        first, second = ((env.observation_space(x), env.action_space(x)) for x in agents)
        if first != second:
            raise ValueError(
                f"one policy plays both sides of a game, so they need the same spaces; but "
                f"{agents[0]} has {first}, and {agents[1]} has {second}"
            )
        self.observation_space, self.action_space = first

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self.env.reset(seed=seed)
        return self._shown()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, mover = self.env, self.env.agent_selection
        env.step(action)
        earned = {agent: float(env.rewards.get(agent, 0)) for agent in self._agents}
        first, second = earned.values()
        if math.isfinite(earned[mover]) and not math.isclose(first, -second, abs_tol=1e-6):
            raise ValueError(
                f"after {mover}'s action {action}, the rewards are {earned}, but in a game one "
                "player must lose what the other earns. An illegal action may be why"
            )
        observation, info = self._shown()
        ends = any(env.terminations.values()), any(env.truncations.values())
        return observation, earned[mover], *ends, info

    def _shown(self) -> tuple[Any, dict[str, Any]]:
        agent = self.env.agent_selection
        info = {**self.env.infos.get(agent, {}), _PLAYER: self._agents.index(agent)}
        return self.env.observe(agent), info


class GameReader(Reader):
    """A `Reader` for `Turns`."""

    def _declare(self, env: Any) -> None:
        super()._declare(env)
        self.spec = dataclasses.replace(self.spec, two_player=True)

    def step(self, envs: Sequence[Any], results: Sequence[Any]) -> TimeStep:
        players = np.array([result[4][_PLAYER] for result in results], np.int32)
        return super().step(envs, results).replace(player=players)


def adapted(env: Any) -> Any:
    """A live env as it is; or if it is turn-based, with gymnasium's interface."""
    return Turns(env) if hasattr(env, "agent_iter") else env
