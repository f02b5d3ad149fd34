"""Reinforcement learning as pure JAX functions."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl._helpers.garbage import collecting_rarely
from jaxrl._version import __version__

if TYPE_CHECKING:
    from jaxrl import algorithms, data, envs, loggers, loops, networks, ope, testing, types
    from jaxrl.experiment.comparison import Comparison, Score, compare
    from jaxrl.experiment.exporter import export
    from jaxrl.experiment.loader import load
    from jaxrl.experiment.predictor import predict
    from jaxrl.experiment.ratings import Ratings, round_robin
    from jaxrl.experiment.recorder import record
    from jaxrl.experiment.run import Run
    from jaxrl.experiment.training import train
    from jaxrl.experiment.tuner import Tuning, tune
    from jaxrl.loops.actor import Actor
    from jaxrl.loops.collection import collect
    from jaxrl.loops.evaluation import Evaluation, evaluate
    from jaxrl.loops.host.episodes import async_run_episode, run_episode
    from jaxrl.loops.policies import random_policy
    from jaxrl.settings import Settings, setting, static
    from jaxrl.types import (
        Box,
        Discrete,
        Features,
        Hybrid,
        MultiDiscrete,
        Policy,
        Spec,
        TimeStep,
        Transition,
    )

__all__ = [
    "Actor",
    "Box",
    "Comparison",
    "Discrete",
    "Evaluation",
    "Features",
    "Hybrid",
    "MultiDiscrete",
    "Policy",
    "Ratings",
    "Run",
    "Score",
    "Settings",
    "Spec",
    "TimeStep",
    "Transition",
    "Tuning",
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
    "predict",
    "random_policy",
    "record",
    "round_robin",
    "run_episode",
    "setting",
    "static",
    "testing",
    "train",
    "tune",
    "types",
]

# A name is imported at its first use, so that `jaxrl --help` does not wait for JAX.
_HOMES = {
    "experiment.comparison": ("Comparison", "Score", "compare"),
    "experiment.exporter": ("export",),
    "experiment.loader": ("load",),
    "experiment.predictor": ("predict",),
    "experiment.ratings": ("Ratings", "round_robin"),
    "experiment.recorder": ("record",),
    "experiment.run": ("Run",),
    "experiment.training": ("train",),
    "experiment.tuner": ("Tuning", "tune"),
    "loops.actor": ("Actor",),
    "loops.collection": ("collect",),
    "loops.host.episodes": ("async_run_episode", "run_episode"),
    "loops.evaluation": ("Evaluation", "evaluate"),
    "loops.policies": ("random_policy",),
    "settings": ("Settings", "setting", "static"),
    "types": (
        *("Box", "Discrete", "Features", "Hybrid", "MultiDiscrete"),
        *("Policy", "Spec", "TimeStep", "Transition"),
    ),
}


@collecting_rarely()
def _find(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(
                name, getattr(importlib.import_module(f"jaxrl.{home}"), name)
            )
    return importlib.import_module(f"jaxrl.{name}")


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # A type checker that saw it would accept any name.
    __getattr__ = _find
