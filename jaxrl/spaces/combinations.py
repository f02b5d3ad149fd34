"""Discrete actions of one part or several, as one choice among all their combinations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.spaces.discrete import Discrete


def count(space: Any) -> int:
    """How many combinations there are."""
    return math.prod(_counts(space))


def actions(space: Any) -> Any:
    """Every action, with the last integer changing fastest."""
    index = np.stack(np.unravel_index(np.arange(count(space)), _counts(space)), axis=1)
    return (index + _starts(space)).reshape(-1, *space.shape).astype(space.dtype)


def index(space: Any, action: jax.Array) -> jax.Array:
    """Each action's place among `actions`."""
    if isinstance(space, Discrete):
        return action - space.start
    flat = action.reshape(*action.shape[: action.ndim - len(space.shape)], -1).astype(jnp.int32)
    strides = np.cumprod([1, *_counts(space)[:0:-1]])[::-1].astype(np.int32)
    return flat @ strides - np.int32(_starts(space) @ strides)


def mask(space: Any, of_parts: Any) -> Any:
    """A combination is legal if each of its parts is."""
    if of_parts is None or isinstance(space, Discrete):
        return of_parts
    places = np.nonzero(space._taken(actions(space)))[1].reshape(-1, len(_counts(space)))
    return space._allowed(jnp.asarray(of_parts, bool))[..., places].all(axis=-1)


def _leaves(space: Any) -> list[Any]:
    return jax.tree.leaves(getattr(space, "parts", space))


def _counts(space: Any) -> list[int]:
    each = (part.n if isinstance(part, Discrete) else part.counts for part in _leaves(space))
    return np.concatenate(list(map(np.ravel, each))).tolist()


def _starts(space: Any) -> Any:
    return np.concatenate([np.ravel(part.start) for part in _leaves(space)])
