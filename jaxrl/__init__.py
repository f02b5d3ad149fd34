"""Reinforcement learning as pure JAX functions."""

from jaxrl import algorithms, data, envs, loggers, loops, networks, ope, testing, types
from jaxrl._version import __version__
from jaxrl.experiment import Comparison, Run, compare, export, load, record, train
from jaxrl.loops import Actor, async_run_episode, collect, evaluate, run_episode
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, Features, Policy, Spec, TimeStep, Transition

__all__ = [
    "Actor",
    "Box",
    "Comparison",
    "Discrete",
    "Features",
    "Policy",
    "Run",
    "Settings",
    "Spec",
    "TimeStep",
    "Transition",
    "__version__",
    "algorithms",
    "async_run_episode",
    "collect",
    "compare",
    "data",
    "envs",
    "evaluate",
    "export",
    "load",
    "loggers",
    "loops",
    "networks",
    "ope",
    "record",
    "run_episode",
    "static",
    "testing",
    "train",
    "types",
]
