"""A Spec as JSON, so that saved data and runs open without their env."""

from typing import Any

import numpy as np

from jaxrl.types import Box, Discrete, Features, PyTree, Spec


def describe(spec: Spec) -> dict[str, Any]:
    """The stored form of a spec."""
    observation, action = _describe(spec.observation), _describe(spec.action)
    stored = {"observation": observation, "action": action, "masked": spec.masked}
    return stored if spec.num_agents is None else stored | {"num_agents": spec.num_agents}


def rebuild(stored: Any) -> Spec:
    """The inverse of `describe`."""
    try:
        observation, action = _rebuild(stored["observation"]), _rebuild(stored["action"])
        return Spec(observation, action, stored.get("num_agents"), stored["masked"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the stored spaces are damaged: {error!r}") from None


def _describe(space: PyTree) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"dict": [[key, _describe(space[key])] for key in sorted(space)]}
    if isinstance(space, tuple):
        return {"tuple": [_describe(part) for part in space]}
    if isinstance(space, Discrete):
        names = {} if space.names is None else {"names": list(space.names)}
        return {"n": space.n, "start": space.start, **names}
    if isinstance(space, Features):
        categories = {name: list(labels) for name, labels in space.categories.items()}
        return {"features": list(space.names), "categories": categories, "slots": list(space.slots)}
    low, high = _bound(space.low), _bound(space.high)
    return {"low": low, "high": high, "shape": list(space.shape), "dtype": space.dtype.name}


def _bound(bound: Any) -> Any:
    """One value if all are the same. As text, since JSON has no infinity."""
    return str(bound.flat[0]) if np.unique(bound).size == 1 else bound.astype(str).tolist()


def _rebuild(stored: dict[str, Any]) -> PyTree:
    if "dict" in stored:
        return {key: _rebuild(part) for key, part in stored["dict"]}
    if "tuple" in stored:
        return tuple(_rebuild(part) for part in stored["tuple"])
    if "n" in stored:
        return Discrete(stored["n"], stored["start"], stored.get("names"))
    if "features" in stored:
        return Features(stored["features"], stored["categories"], stored["slots"])
    return Box(stored["low"], stored["high"], tuple(stored["shape"]), stored["dtype"])
