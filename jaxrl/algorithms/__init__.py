"""Algorithms: each is a module of pure functions. `jaxrl.types.Algorithm` is the protocol."""

from typing import Any

from jaxrl.algorithms import dqn, sac
from jaxrl.algorithms.tuning import Tuned, tuned

__all__ = ["Tuned", "dqn", "sac", "tuned"]

# By the names that the command line and saved runs use.
BUILT_IN: dict[str, Any] = {"dqn": dqn, "sac": sac}
