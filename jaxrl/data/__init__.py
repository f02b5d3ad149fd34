"""Stored experience."""

from jaxrl.data.n_step import NStepBuffer
from jaxrl.data.prioritized import PrioritizedBuffer
from jaxrl.data.recent import RecentBuffer
from jaxrl.data.replay import ReplayBuffer
from jaxrl.data.trajectory import Step, Trajectory

__all__ = [
    "NStepBuffer",
    "PrioritizedBuffer",
    "RecentBuffer",
    "ReplayBuffer",
    "Step",
    "Trajectory",
]
