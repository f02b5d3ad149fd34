"""Reinforcement learning as pure JAX functions."""

from jaxrl import algorithms, data, envs, loops, networks, types
from jaxrl._version import __version__
from jaxrl.experiment import Run, load, train
from jaxrl.loops import Actor, evaluate
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, Policy, Spec, TimeStep, Transition

__all__ = [
    "Actor",
    "Box",
    "Discrete",
    "Policy",
    "Run",
    "Settings",
    "Spec",
    "TimeStep",
    "Transition",
    "__version__",
    "algorithms",
    "data",
    "envs",
    "evaluate",
    "load",
    "loops",
    "networks",
    "static",
    "train",
    "types",
]
