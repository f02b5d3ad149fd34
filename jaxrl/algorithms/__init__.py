"""Algorithms: each is a module of pure functions. `jaxrl.types.Algorithm` is the protocol."""

import inspect
from typing import Any

from jaxrl.algorithms import (
    alphazero,
    bandit,
    bc,
    cql,
    crossq,
    decision_transformer,
    dilo,
    discrete_sac,
    dqn,
    flow_bc,
    fql,
    iql,
    logged_dqn,
    parts,
    ppo,
    pqn,
    qr_dqn,
    rainbow,
    rebrac,
    recoil,
    sac,
    td3,
    tqc,
    xqc,
)
from jaxrl.algorithms.tuning import Tuned, tuned
from jaxrl.algorithms.tuning.ranges import search_space

__all__ = [
    "Tuned",
    "alphazero",
    "bandit",
    "bc",
    "cql",
    "crossq",
    "decision_transformer",
    "dilo",
    "discrete_sac",
    "dqn",
    "flow_bc",
    "fql",
    "iql",
    "logged_dqn",
    "parts",
    "ppo",
    "pqn",
    "qr_dqn",
    "rainbow",
    "rebrac",
    "recoil",
    "sac",
    "search_space",
    "td3",
    "tqc",
    "tuned",
    "xqc",
]

# By the names that the command line and saved runs use.
BUILT_IN: dict[str, Any] = {
    "alphazero": alphazero,
    "bandit": bandit,
    "bc": bc,
    "cql": cql,
    "crossq": crossq,
    "decision_transformer": decision_transformer,
    "dilo": dilo,
    "discrete_sac": discrete_sac,
    "dqn": dqn,
    "flow_bc": flow_bc,
    "fql": fql,
    "iql": iql,
    "logged_dqn": logged_dqn,
    "ppo": ppo,
    "pqn": pqn,
    "qr_dqn": qr_dqn,
    "rainbow": rainbow,
    "rebrac": rebrac,
    "recoil": recoil,
    "sac": sac,
    "td3": td3,
    "tqc": tqc,
    "xqc": xqc,
}
_AS_IMPORTED = {module: dict(vars(module)) for module in BUILT_IN.values()}


def assigned(algorithm: Any) -> dict[str, Any]:
    """What a user has put into a built-in algorithm's module in place of its own, by name."""
    own = _AS_IMPORTED.get(algorithm, {}) if inspect.ismodule(algorithm) else {}
    now = {name: getattr(algorithm, name, None) for name in own if not name.startswith("__")}
    return {name: value for name, value in now.items() if value is not own[name]}
