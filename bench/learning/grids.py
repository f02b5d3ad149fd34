"""MiniGrid's memory task (Chevalier-Boisvert et al., 2023), in a form that needs memory."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


def memory_grid() -> Any:
    """Find the object in the first room, and go to the one like it at the end of the hallway.

    As in MarcoMeter/recurrent-ppo-truncated-bptt, the view is 3 × 3, and the actions are to turn
    left, turn right and go forward. The agent sees each cell's kind of object.
    """
    env = gymnasium.make("minigrid:MiniGrid-MemoryS7-v0", agent_view_size=3)
    kinds = spaces.MultiDiscrete(np.full((3, 3), 11))
    env = wrappers.TransformObservation(env, lambda seen: seen["image"][..., 0], kinds)
    return wrappers.TransformAction(env, int, spaces.Discrete(3))
