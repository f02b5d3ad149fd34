"""Stored experience: replay buffers, and offline data with its files and samplers."""

from jaxrl.data.buffers.frames import FrameBuffer
from jaxrl.data.buffers.hindsight import HindsightBuffer
from jaxrl.data.buffers.n_step import NStepBuffer
from jaxrl.data.buffers.prioritized import PrioritizedBuffer
from jaxrl.data.buffers.recent import RecentBuffer
from jaxrl.data.buffers.uniform import ReplayBuffer
from jaxrl.data.episodes import Episodes
from jaxrl.data.files.loader import DataWarning, load
from jaxrl.data.files.on_disk import OnDisk
from jaxrl.data.mixtures import mix
from jaxrl.data.sampling.decisions import Decision, DecisionSampler
from jaxrl.data.sampling.pairs import PairedSampler, paired_batch
from jaxrl.data.sampling.samplers import (
    ChunkSampler,
    TransitionSampler,
    Triple,
    TripleSampler,
    Window,
    WindowSampler,
)
from jaxrl.data.trajectory import Step, Trajectory

__all__ = [
    "ChunkSampler",
    "DataWarning",
    "Decision",
    "DecisionSampler",
    "Episodes",
    "FrameBuffer",
    "HindsightBuffer",
    "NStepBuffer",
    "OnDisk",
    "PairedSampler",
    "PrioritizedBuffer",
    "RecentBuffer",
    "ReplayBuffer",
    "Step",
    "Trajectory",
    "TransitionSampler",
    "Triple",
    "TripleSampler",
    "Window",
    "WindowSampler",
    "load",
    "mix",
    "paired_batch",
]
