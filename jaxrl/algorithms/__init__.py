"""Algorithms: each is a module of pure functions. `jaxrl.types.Algorithm` is the protocol."""

from typing import Any

from jaxrl.algorithms import bc, decision_transformer, dilo, dqn, logged_dqn, recoil, sac
from jaxrl.algorithms.tuning import Tuned, tuned

__all__ = [
    "Tuned",
    "bc",
    "decision_transformer",
    "dilo",
    "dqn",
    "logged_dqn",
    "recoil",
    "sac",
    "tuned",
]

# By the names that the command line and saved runs use.
BUILT_IN: dict[str, Any] = {
    "bc": bc,
    "decision_transformer": decision_transformer,
    "dilo": dilo,
    "dqn": dqn,
    "logged_dqn": logged_dqn,
    "recoil": recoil,
    "sac": sac,
}
