"""Gymnasium's spaces as jaxrl's, and actions and spaces back again."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.types import Box, Discrete, Hybrid, MultiDiscrete, PyTree, Spec


def spec_of(observation: Any, action: Any, owner: str) -> Spec:
    """Converts gymnasium's spaces. An error puts `owner` before their names."""
    spaces = observation_space(f"{owner}observation_space", observation)
    converted = action_space(f"{owner}action_space", action)
    return Spec(spaces, converted, _mask_starts=_mask_starts(action))


def _mask_starts(action: Any) -> tuple[int, ...] | None:
    """Where `spaces.flatten` puts each discrete part, unless that is in the order of a Hybrid."""
    taken = 0

    def start(parts: PyTree) -> PyTree:
        nonlocal taken
        if isinstance(parts, dict):
            return {key: start(part) for key, part in parts.items()}
        if isinstance(parts, tuple):
            return tuple(map(start, parts))
        taken += parts._mask_size
        return taken - parts._mask_size if parts._mask_size else None

    starts = jax.tree.leaves(start(_action_parts("action", action)))
    return None if starts == sorted(starts) else tuple(starts)


def text_parts(space: Any, name: str) -> list[str]:
    """The names of the parts of a dict that are text, and are left out of the observations."""
    found = []
    for key, part in parts_of(space).items():
        is_left_out = isinstance(key, str) and is_text(part)
        found += [f"{name}[{key!r}]"] if is_left_out else text_parts(part, f"{name}[{key!r}]")
    return found


def is_text(space: Any) -> bool:
    """Whether a space is of strings, as Text and MiniGrid's missions are, in all its parts."""
    if parts := parts_of(space):
        return all(map(is_text, parts.values()))
    return getattr(getattr(space, "dtype", None), "kind", None) == "U"


def action_space(name: str, space: Any) -> Any:
    """Converts gymnasium's space of actions."""
    parts = _action_parts(name, space)
    return Hybrid(parts) if isinstance(parts, dict | tuple) else parts


def as_given(space: Any, action: Any) -> Any:
    """An unpacked action in the types of gymnasium's space."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: as_given(part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(as_given, space, action))
    if isinstance(space, spaces.Discrete) and not action.ndim:
        return int(action)
    return np.array(action, space.dtype)


def each_as_given(space: Any) -> Callable[[Callable[[Any], Any], Any], list[Any]]:
    """`as_given` for several envs: a function of how to unpack an action, and an array of them."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return lambda _, actions: actions.tolist()
    if isinstance(space, spaces.Box) and space.shape:
        return lambda _, actions: list(actions.astype(space.dtype))
    return lambda unpacked, actions: [as_given(space, unpacked(x)) for x in actions]


def gymnasium_space(space: PyTree) -> Any:
    """The inverse of converting a space."""
    from gymnasium import spaces

    if isinstance(space, Hybrid):
        return gymnasium_space(space.parts)
    if isinstance(space, dict):
        return spaces.Dict({key: gymnasium_space(part) for key, part in space.items()})
    if isinstance(space, tuple):
        return spaces.Tuple(map(gymnasium_space, space))
    if isinstance(space, Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, MultiDiscrete):
        return spaces.MultiDiscrete(space.counts, start=space.start)
    low, high = space.low, space.high
    if space.dtype.kind != "f":
        widest = np.iinfo(space.dtype)
        low, high = (np.clip(b.astype(float), widest.min, widest.max) for b in (low, high))
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), space.shape, space.dtype)


def parts_of(space: Any) -> dict[Any, Any]:
    """A Dict's or a Tuple's spaces, by key or by position; none for any other space."""
    from gymnasium import spaces

    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return dict(space) if isinstance(space, spaces.Dict) else {}


def observation_space(name: str, space: Any) -> PyTree:
    """Converts gymnasium's space of observations."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict) and space.spaces and not is_text(space):
        kept = {key: part for key, part in space.items() if not is_text(part)}
        return {key: observation_space(f"{name}[{key!r}]", part) for key, part in kept.items()}
    if isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(observation_space(f"{name}[{i}]", s) for i, s in enumerate(space))
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return _choices(name, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return Box(0, 1, space.shape, np.int8)
    if isinstance(space, spaces.Box):
        with np.errstate(over="ignore"):
            return Box(space.low, space.high, space.shape, _narrowed(space))
    raise TypeError(
        f"{name} is {space!r}, but only Box, Discrete, MultiDiscrete and MultiBinary spaces, and "
        "Dicts and Tuples of them, are supported; convert it with "
        "gymnasium.wrappers.TransformObservation, or drop it with FilterObservation"
    )


def _action_parts(name: str, space: Any) -> PyTree:
    from gymnasium import spaces

    if parts := parts_of(space):
        own = {key: _action_parts(f"{name}[{key!r}]", part) for key, part in parts.items()}
        return own if isinstance(space, spaces.Dict) else tuple(own.values())
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return _choices(name, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return _choices(name, np.full(space.shape, 2), 0)
    if not isinstance(space, spaces.Box):
        raise TypeError(
            f"{name} is {space!r}, but only Box, Discrete, MultiDiscrete and MultiBinary spaces, "
            "and Dicts and Tuples of them, are supported; offer one of those through "
            "gymnasium.wrappers.TransformAction"
        )
    if space.low.dtype.kind != "f":
        counts = np.minimum(space.high.astype(float) - space.low + 1, 2**40).astype(np.int64)
        return _choices(name, counts, space.low.astype(np.int64))
    with np.errstate(over="ignore"):
        low, high = space.low.astype(np.float32), space.high.astype(np.float32)
    # Rounded inwards, so that a float32 action at a bound is within float64 bounds too.
    low = np.where(low < space.low, np.nextafter(low, high), low)
    high = np.where(high > space.high, np.nextafter(high, low), high)
    return Box(low, high, space.shape)


def _choices(name: str, counts: Any, start: Any) -> Discrete | MultiDiscrete:
    try:
        return MultiDiscrete(counts, start) if counts.ndim else Discrete(int(counts), int(start))
    except ValueError as error:
        raise ValueError(
            f"{name} has too many choices: {error}. Declare numbers as a Box of floats"
        ) from None


def _narrowed(space: Any) -> Any:
    """A dtype of at most 32 bits for a Box."""
    if space.dtype.itemsize <= 4:
        return space.dtype
    widest = np.iinfo(np.int32)
    fits = (space.low >= widest.min).all() and (space.high <= widest.max).all()
    return np.int32 if fits and space.dtype.kind in "iu" else np.float32
