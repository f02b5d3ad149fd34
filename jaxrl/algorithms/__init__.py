"""Algorithms: each is a module of pure functions. `jaxrl.types.Algorithm` is the protocol."""

from typing import Any

from jaxrl.algorithms import (
    bc,
    decision_transformer,
    dilo,
    dqn,
    iql,
    logged_dqn,
    parts,
    ppo,
    recoil,
    sac,
    td3,
)
from jaxrl.algorithms.parts.overriding import WatchedModule
from jaxrl.algorithms.tuning import Tuned, tuned

__all__ = [
    "Tuned",
    "bc",
    "decision_transformer",
    "dilo",
    "dqn",
    "iql",
    "logged_dqn",
    "parts",
    "ppo",
    "recoil",
    "sac",
    "td3",
    "tuned",
]

# By the names that the command line and saved runs use.
BUILT_IN: dict[str, Any] = {
    "bc": bc,
    "decision_transformer": decision_transformer,
    "dilo": dilo,
    "dqn": dqn,
    "iql": iql,
    "logged_dqn": logged_dqn,
    "ppo": ppo,
    "recoil": recoil,
    "sac": sac,
    "td3": td3,
}
for _module in BUILT_IN.values():
    _module.__class__ = WatchedModule
