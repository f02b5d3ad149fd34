"""Numbers that change from turn to turn, as arrays, so that no program depends on a schedule."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers.trees import with_leaves
from jaxrl.envs import parameters


class Timetable(struct.PyTreeNode):
    """The values of some numbers at each turn from `first` on.

    Attributes:
        first: The turn of each vector's first entry.
        config: A vector for each of some fields of the config.
        env: Likewise for some numbers of a functional env.
    """

    first: Any
    config: dict[str, Any]
    env: dict[str, Any]


def state_at(timetable: Timetable | None, state: Any, turn: jax.Array) -> Any:
    """An algorithm's state, with the config of that turn."""
    if timetable is None:
        return state
    now = _entries(timetable.config, turn - timetable.first)
    return with_leaves(state, {f"config.{name}": value for name, value in now.items()})


def env_at(timetable: Timetable | None, env: Any, turn: jax.Array) -> Any:
    """An env, with the numbers of that turn."""
    if timetable is None:
        return env
    return parameters.with_numbers(env, _entries(timetable.env, turn - timetable.first))


def _entries(vectors: dict[str, Any], index: jax.Array) -> dict[str, jax.Array]:
    return {name: jnp.take(values, index, mode="clip") for name, values in vectors.items()}
