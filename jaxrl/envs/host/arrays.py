"""Values from Python, such as a gymnasium env's, read as arrays in their spaces."""

import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import Alerts
from jaxrl.spaces import Box, Space, check_within
from jaxrl.spaces.base import as_flags
from jaxrl.types import PyTree


def read(
    name: str, space: PyTree, values: Sequence[Any], leading: tuple[int, ...] | None
) -> PyTree:
    """Copies some values of a space into arrays, along a new first axis.

    Args:
        name: What an error calls a value.
        space: A space, or a pytree of them.
        values: Arrays, lists or numbers, in containers like those of `space`.
        leading: The axes that each value has before the space's own, or None for any.
    """
    if isinstance(space, Space):
        return _leaf(name, space, values, leading)
    if type(space) not in (dict, tuple):  # A functional env may have any kind of pytree.
        return jax.tree.map(lambda own, *parts: _leaf(name, own, parts, leading), space, *values)
    parts = {}
    for key, part in space.items() if isinstance(space, dict) else enumerate(space):
        try:
            inner = [value[key] for value in values]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{name} has no part {key!r}, but its space has") from None
        parts[key] = read(f"{name}[{key!r}]", part, inner, leading)
    return parts if isinstance(space, dict) else tuple(parts.values())


def array(name: str, values: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Copies values of this shape into one array. A last axis of length 1 may come or go."""
    return _shaped(name, _numbers(name, values, dtype), shape)


def masks(name: str, values: Sequence[Any], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Likewise, action masks."""
    return as_flags(name, array(name, values, shape, None))


def _leaf(
    name: str, space: Space, values: Sequence[Any], leading: tuple[int, ...] | None
) -> NDArray[Any]:
    is_float = space.dtype.kind == "f"
    given = _numbers(name, values, space.dtype if is_float else None)
    if leading is None:
        leading = given.shape[1 : max(given.ndim - len(space.shape), 1)]
    given = _shaped(name, given, leading + space.shape)
    if getattr(values[0], "dtype", None) != space.dtype and isinstance(space, Box):
        _check_scale(name, space, given, getattr(values[0], "dtype", given.dtype))
    if is_float:
        return given
    if space.dtype == np.uint8 and given.dtype.kind == "f" and len(space.shape) > 1:
        given = np.floor(given)  # Resizing a frame leaves fractions.
    with np.errstate(invalid="ignore"):
        cast = given.astype(space.dtype, copy=False)
    if cast is not given and (cast != given).any():
        raise ValueError(
            f"{name} has values that {space.dtype} cannot hold, such as {given[cast != given][0]}; "
            f"its space is {space}"
        )
    check_within(name, space, cast)
    return cast


def _check_scale(name: str, space: Box, given: NDArray[Any], dtype: Any) -> None:
    """Refuses a frame of 0 to 1 for a space of 0 to 255, and the reverse."""
    if dtype == np.uint8 and space.dtype.kind == "f" and space.high.max() <= 1 < given.max():
        raise ValueError(f"{name} is uint8, but its space is {space}; divide it by 255")
    is_bytes = space.dtype == np.uint8 and given.dtype.kind == "f" and space.high.min() == 255
    if is_bytes and len(space.shape) > 1 and 0 < given.max() <= 1:
        fact = f"{name} has floats from 0 to 1, but its space is {space}"
        if (given % 1).any():
            raise ValueError(f"{fact}; multiply it by 255 and cast it to uint8")
        Alerts()("scale", f"{fact}; cast it to uint8, and if it is a frame, multiply it by 255")


def _numbers(name: str, values: Sequence[Any], dtype: Any) -> NDArray[Any]:
    if types.NoneType in map(type, values):  # NumPy would make it NaN or False.
        raise ValueError(f"{name} is None")
    try:
        found = _stacked(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if found.dtype.kind in "OSU":
        raise ValueError(f"{name} is not an array of numbers: {values[0]!r}")
    return found


def _stacked(values: Sequence[Any], dtype: Any) -> NDArray[Any]:
    try:
        return np.array(values, dtype)
    except ValueError:  # One env may give a number where another gives an array of one.
        if any(np.size(value) != 1 for value in values):
            raise
        return np.array([np.asarray(value, dtype).item() for value in values], dtype)


def _shaped(name: str, given: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    own = given.shape[1:]
    if own == shape:
        return given
    # Rewards often keep a one-entry action's axis, and a one-entry observation is often a float.
    if (*own, 1) == shape or own == (*shape, 1) or (not shape and given.size == len(given)):
        return given.reshape(len(given), *shape)
    raise ValueError(f"{name} has shape {own}, expected {shape}")
