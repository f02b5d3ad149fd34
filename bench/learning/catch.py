"""Catch from pixels, as a gymnasium env."""

from typing import Any

import gymnasium
import numpy as np

CELLS, PIXELS = 11, 4


class Catch(gymnasium.Env):
    """Move a paddle of one cell left or right, to be under a ball when it lands.

    A catch earns 1 and a miss −1. The observation is a grey picture of 44 × 44 pixels.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * PIXELS, CELLS * PIXELS, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(CELLS, size=2)
        return self._picture(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, CELLS - 1)
        landed = self.row == CELLS - 1
        reward = landed * (1.0 if self.ball == self.paddle else -1.0)
        return self._picture(), reward, landed, False, {}

    def _picture(self) -> Any:
        cells = np.zeros((CELLS, CELLS, 1), np.uint8)
        cells[self.row, self.ball] = cells[-1, self.paddle] = 255
        return cells.repeat(PIXELS, axis=0).repeat(PIXELS, axis=1)
