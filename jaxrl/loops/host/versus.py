"""One side of a game on the host, as an env whose steps take in the opponent's replies."""

from typing import Any

import jax
import numpy as np

from jaxrl.envs.host import games
from jaxrl.envs.host.reader import MASK
from jaxrl.loops.host.batched_actor import BatchedActor
from jaxrl.types import Spec, TimeStep


class HostVersus(games.Layer):
    """What `Versus` is for a functional game. The policy moves first if the seed is even.

    Without a seed, it takes the side that it did not have in the last game.

    Args:
        env: The game.
        opponent: A function from the spec of one side to what plays the other.

    Attributes:
        after_move: If set, it is called after each move but the last of a step or a reset.
        starts: If set, whether the policy moves first, whatever the seed.
    """

    def __init__(self, env: games.Turns, opponent: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.after_move: Any = None
        self.starts: bool | None = None
        self._opponent, self._reader = opponent, games.GameReader(env)
        self._actor: BatchedActor | None = None
        self._rng, self._games = np.random.default_rng(0), 0

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self._games = self._games + 1 if seed is None else seed
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._stream, self._replies, self._owed = int(self._rng.integers(2**31)), 0, 0.0
        observation, info = result = self.env.reset(seed=seed)
        self._last = observation, 0.0, False, False, info
        self._shown: TimeStep = self._reader.reset([self.env], [result])
        starts = self._games % 2 == 0 if self.starts is None else self.starts
        self._player = self._shown.player[0] ^ (not starts)
        self._reply()
        observation, *_, info = self._last
        if self._is_over and self._reader.spec.masked:  # Any action will collect the pay.
            info = info | {MASK: np.ones(self._reader.spec.action._mask_size, np.int8)}
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._is_over:
            self._move(action)
            self._reply()
        (observation, _, *rest), earned, self._owed = self._last, self._owed, 0.0
        return observation, earned, *rest  # type: ignore[return-value]

    @property
    def _is_over(self) -> bool:
        return self._last[2] or self._last[3]

    def _move(self, action: Any) -> None:
        sign = 1 if self._shown.player[0] == self._player else -1
        self._last = self.env.step(action)
        self._owed += sign * self._last[1]
        self._shown = self._reader.step([self.env], [self._last])

    def _reply(self) -> None:
        if self._actor is None:  # Only a reset has told whether there are masks.
            spec: Spec = self._reader.spec._for_one_side()
            self._actor = BatchedActor(spec, self._opponent(spec), jax.random.key(0))
        while not self._is_over and self._shown.player[0] != self._player:
            if self.after_move:
                self.after_move()
            self._reader.check_playable(self._shown)
            shown = self._shown.replace(reward=np.zeros(1, np.float32))
            choice = self._actor(shown, np.array([not self._replies]), self._stream, self._replies)
            self._replies += 1
            self._move(self._reader.actions([self.env], choice.action)[0])
