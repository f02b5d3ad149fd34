"""A Spec as JSON, so that saved data and runs open without their env."""

import base64
from typing import Any

import numpy as np

from jaxrl.spaces import Candidates, Items
from jaxrl.spaces.hybrid import described
from jaxrl.types import Box, Discrete, Features, Hybrid, MultiDiscrete, PyTree, Spec

# The entries that tell how values are spelled. Spaces are the same with them or without.
NOTES = ("mask_starts", "agent_actions", "unordered")


def describe(spec: Spec) -> dict[str, Any]:
    """The stored form of a spec."""
    observation, action = described(spec.observation), described(spec.action)
    stored = {"observation": observation, "action": action, "masked": spec.masked}
    others = {
        "num_agents": spec.num_agents,
        "agent_rewards": spec.agent_rewards,
        "agent_names": spec.agent_names and list(spec.agent_names),
        "global_state": spec.global_state and described(spec.global_state),
        "two_player": spec.two_player,
        "mask_starts": spec._mask_starts and list(spec._mask_starts),
        "agent_actions": spec._agent_actions and described(spec._agent_actions),
        "unordered": spec._is_unordered,
    }
    return stored | {name: value for name, value in others.items() if value}


def rebuild(stored: Any) -> Spec:
    """The inverse of `describe`."""
    try:
        observation, action = _rebuild(stored["observation"]), _rebuild(stored["action"])
        return Spec(
            observation,
            action,
            stored.get("num_agents"),
            stored["masked"],
            agent_rewards=stored.get("agent_rewards", False),
            agent_names=stored.get("agent_names"),
            global_state=_rebuild(stored["global_state"]) if "global_state" in stored else None,
            two_player=stored.get("two_player", False),
            _mask_starts=tuple(stored.get("mask_starts", ())) or None,
            _agent_actions=_rebuild(stored["agent_actions"]) if "agent_actions" in stored else None,
            _is_unordered=stored.get("unordered", False),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the stored spaces are damaged: {error!r}") from None


def _rebuild(stored: dict[str, Any]) -> PyTree:
    if "dict" in stored:
        return {key: _rebuild(part) for key, part in stored["dict"]}
    if "tuple" in stored:
        return tuple(_rebuild(part) for part in stored["tuple"])
    if "hybrid" in stored:
        return Hybrid(_rebuild(stored["hybrid"]))
    if "counts" in stored:
        return MultiDiscrete(stored["counts"], stored["start"])
    if "candidates" in stored:
        return Candidates(stored["n"], features=_rebuild(stored["candidates"]), key=stored["key"])
    if "n" in stored:
        space = Discrete(stored["n"], stored["start"], stored.get("names"))
        if "items" not in stored:
            return space
        features, raw = _rebuild(stored["items"]), base64.b64decode(stored["values"])
        values = np.frombuffer(raw, "<f4").reshape(space.n, *features.shape)
        return Items.of(space, features, values, stored["key"])
    if "features" in stored:
        return Features(stored["features"], stored["categories"], stored["slots"])
    return Box(stored["low"], stored["high"], tuple(stored["shape"]), stored["dtype"])
