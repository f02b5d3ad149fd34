"""What a gymnasium env declares and returns, read as jaxrl's spaces and TimeSteps."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.spaces import check_within
from jaxrl.types import Box, Discrete, PyTree, Spec, TimeStep

MASK = "action_mask"

_OLD_API = (
    "env has the old gym API. Port it to gymnasium, where reset(seed=...) returns (observation, "
    "info) and step returns (observation, reward, terminated, truncated, info), or wrap it in "
    "shimmy.GymV21CompatibilityV0 (GymV26CompatibilityV0 for gym 0.26)"
)


class Reader:
    """Converts between an env's values and jaxrl's. It learns of masks from the first reset.

    It reads what several like envs returned, and stacks that along a new leading axis. All of it
    is copied, as an env may reuse its arrays.

    Args:
        env: Anything with gymnasium's interface.
        rows: For a vector env, its number of envs: its values have that axis already.
    """

    def __init__(self, env: Any, rows: int | None = None) -> None:
        prefix = "" if rows is None else "single_"
        observation, action = (
            getattr(env, f"{prefix}{x}_space") for x in ("observation", "action")
        )
        parameters = inspect.signature(env.reset).parameters.values()
        takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
        if not takes_seed or type(action).__module__.partition(".")[0] == "gym":
            raise TypeError(_OLD_API)
        self.spec = spec_of(observation, action, "env.")
        self._action_dtype = action.dtype
        self._leading = () if rows is None else (rows,)
        self._was_reset = False

    def reset(self, results: Sequence[Any]) -> TimeStep:
        """Reads what `env.reset` returned."""
        for result in results:
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError(_OLD_API)
            if not isinstance(result[1], Mapping):
                raise TypeError(f"the env's info must be a dict, got {type(result[1]).__name__}")
        if not self._was_reset and isinstance(self.spec.action, Discrete):
            self.spec = Spec(self.spec.observation, self.spec.action, masked=MASK in results[0][1])
        self._was_reset = True
        zero = np.zeros(self._leading)
        return self.step([(observation, zero, zero, zero, info) for observation, info in results])

    def step(self, results: Sequence[Any]) -> TimeStep:
        """Reads what `env.step` returned."""
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (TypeError, ValueError):
            raise TypeError(_OLD_API) from None
        return TimeStep(
            _read("observation", self.spec.observation, observations, self._leading),
            _array("reward", rewards, self._leading, np.float32),
            _array("terminated", terminated, self._leading, bool),
            _array("truncated", truncated, self._leading, bool),
            self.masks(infos),
        )

    def observations(self, values: Sequence[Any]) -> PyTree:
        """Reads observations of single envs."""
        return _read("observation", self.spec.observation, values, ())

    def masks(self, infos: Sequence[Mapping[str, Any]]) -> NDArray[np.bool_] | None:
        """Reads the masks in infos. Where a masked env gives none, no action is legal."""
        space = self.spec.action
        if not isinstance(space, Discrete):
            return None
        if not self.spec.masked:
            if any(MASK in info for info in infos):
                raise ValueError(f"env gives info[{MASK!r}] now, so its first reset must do so too")
            return None
        shape = (*self._leading, space.n)
        masks = [info[MASK] if MASK in info else np.zeros(shape) for info in infos]
        if getattr(masks[0], "dtype", None) == np.object_:  # A vector env's form for lists.
            masks = [[np.zeros(space.n) if row is None else row for row in m] for m in masks]
        return _array(f"info[{MASK!r}]", masks, shape, bool)

    def actions(self, actions: NDArray[Any]) -> Any:
        """Actions, along a leading axis, as the envs expect them."""
        if isinstance(self.spec.action, Discrete) and not self._leading:
            return actions.tolist()
        return np.array(actions, self._action_dtype)


def spec_of(observation: Any, action: Any, owner: str) -> Spec:
    """Converts gymnasium's spaces. An error puts `owner` before their names."""
    spaces = _observation_space(f"{owner}observation_space", observation)
    return Spec(spaces, _action_space(f"{owner}action_space", action))


def check_playable(shown: TimeStep) -> None:
    """Refuses a mask that allows no action, unless the episode is over."""
    if shown.mask is None:
        return
    if not np.all(shown.mask.any(axis=-1) | shown.terminated | shown.truncated):
        raise ValueError(
            f"the env's info[{MASK!r}] is missing or allows no action, but its episode goes on"
        )


def _observation_space(name: str, space: Any) -> PyTree:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict) and space.spaces:
        return {key: _observation_space(f"{name}[{key!r}]", s) for key, s in space.items()}
    if isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(_observation_space(f"{name}[{i}]", s) for i, s in enumerate(space))
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiBinary):
        return Box(0, 1, space.shape, np.int8)
    if isinstance(space, spaces.Box):
        with np.errstate(over="ignore"):
            return Box(space.low, space.high, space.shape, _narrowed(space))
    raise TypeError(
        f"{name} is {space!r}, but only Box, Discrete and MultiBinary spaces, and Dicts and "
        "Tuples of them, are supported; convert it with gymnasium.wrappers.FlattenObservation or "
        "TransformObservation, or drop it with FilterObservation"
    )


def _action_space(name: str, space: Any) -> Box | Discrete:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f":
        with np.errstate(over="ignore"):
            low, high = space.low.astype(np.float32), space.high.astype(np.float32)
        # Rounded inwards, so that a float32 action at a bound is within float64 bounds too.
        low = np.where(low < space.low, np.nextafter(low, high), low)
        high = np.where(high > space.high, np.nextafter(high, low), high)
        return Box(low, high, space.shape)
    raise TypeError(
        f"{name} is {space!r}, but only Discrete and a Box of floats are supported; "
        "offer one of those through gymnasium.wrappers.TransformAction"
    )


def _narrowed(space: Any) -> Any:
    """A dtype of at most 32 bits for a Box."""
    if space.dtype.itemsize <= 4:
        return space.dtype
    widest = np.iinfo(np.int32)
    fits = (space.low >= widest.min).all() and (space.high <= widest.max).all()
    return np.int32 if fits and space.dtype.kind in "iu" else np.float32


def _read(name: str, space: PyTree, values: Sequence[Any], leading: tuple[int, ...]) -> PyTree:
    if not isinstance(space, dict | tuple):
        if space.dtype.kind == "f":
            return _array(name, values, leading + space.shape, space.dtype)
        given = _array(name, values, leading + space.shape, None)
        array = given.astype(space.dtype, copy=False)
        if array is not given and (array != given).any():
            raise ValueError(f"the env's {name} has values that {space.dtype} cannot hold")
        check_within(f"the env's {name}", space, array)
        return array
    parts = {}
    for key, part in space.items() if isinstance(space, dict) else enumerate(space):
        try:
            inner = [value[key] for value in values]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"the env's {name} has no part {key!r}, but its space has") from None
        parts[key] = _read(f"{name}[{key!r}]", part, inner, leading)
    return parts if isinstance(space, dict) else tuple(parts.values())


def _array(name: str, values: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    try:
        array = np.array(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the env's {name} is not an array of numbers: {error}") from None
    if values[0] is None:  # NumPy would make it NaN or False.
        raise ValueError(f"the env's {name} is None")
    if array.shape[1:] == shape:
        return array
    if array.size == len(array) and not shape:  # Rewards often keep a one-entry action's axis.
        return array.ravel()
    raise ValueError(f"the env's {name} has shape {array.shape[1:]}, expected {shape}")
