"""Two gymnasium tasks whose actions have parts. Each has a best return that is known."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Dials(gymnasium.Env):
    """Eight dials of five settings, each to be set to one more than its gauge shows.

    A step earns the share that are right, so ten steps earn 10 at best, and 2 by chance.
    """

    observation_space = action_space = spaces.MultiDiscrete([5] * 8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps, self.gauges = 0, self.np_random.integers(5, size=8)
        return self.gauges, {}

    def step(self, action: Any) -> Any:
        right = np.mean(action == (self.gauges + 1) % 5)
        self.steps, self.gauges = self.steps + 1, self.np_random.integers(5, size=8)
        return self.gauges, right, self.steps == 10, False, {"is_success": right == 1}


class Courier(gymnasium.Env):
    """Choose to move or to deliver, and a velocity. A delivery ends the episode.

    Within 0.1 of the address it earns 1, and elsewhere nothing. Moving nearer earns the gain.
    """

    observation_space = spaces.Box(-4, 4, (2,))
    action_space = spaces.Dict(task=spaces.Discrete(2), velocity=spaces.Box(-0.2, 0.2, (2,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps, self.offset = 0, self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.offset, {}

    def step(self, action: Any) -> Any:
        distance = np.linalg.norm(self.offset)
        if action["task"] == 1:
            return self.offset, float(distance < 0.1), True, False, {"is_success": distance < 0.1}
        self.steps, self.offset = self.steps + 1, (self.offset - action["velocity"]).clip(-4, 4)
        gain = distance - np.linalg.norm(self.offset)
        return self.offset, gain, False, self.steps == 30, {"is_success": False}
