"""Stored experience: replay buffers, and offline data with its files and samplers."""

from jaxrl.data.episodes import Episodes
from jaxrl.data.files.loading import DataWarning, load
from jaxrl.data.n_step import NStepBuffer
from jaxrl.data.prioritized import PrioritizedBuffer
from jaxrl.data.recent import RecentBuffer
from jaxrl.data.replay import ReplayBuffer
from jaxrl.data.samplers import TransitionSampler, Window, WindowSampler
from jaxrl.data.trajectory import Step, Trajectory

__all__ = [
    "DataWarning",
    "Episodes",
    "NStepBuffer",
    "PrioritizedBuffer",
    "RecentBuffer",
    "ReplayBuffer",
    "Step",
    "Trajectory",
    "TransitionSampler",
    "Window",
    "WindowSampler",
    "load",
]
