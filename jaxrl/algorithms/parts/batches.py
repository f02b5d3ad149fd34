"""Reading a batch: checked against a spec while tracing, so that no wrong shape can broadcast."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.trees import padded
from jaxrl.algorithms.parts import teams
from jaxrl.data import Window
from jaxrl.spaces import check_structure
from jaxrl.types import Spec, Transition


def check_transitions(spec: Spec, batch: Any, *, needs: Collection[str]) -> Transition:
    """Returns the batch as JAX arrays, or raises an error that names a missing or misshapen field.

    Args:
        spec: What each row must follow.
        batch: Transitions along one leading axis.
        needs: The optional fields that must be present.
    """
    return check_rows("batch", spec, batch, ("next_observation", "terminated", *needs))


def check_rows(name: str, spec: Spec, batch: Any, needs: Collection[str]) -> Transition:
    """`check_transitions` for an argument of any name, where only observations are always due."""
    if not isinstance(batch, Transition):
        raise TypeError(f"{name} must be a jaxrl.Transition, got {type(batch).__name__}")
    for field in ("observation", *needs):
        if getattr(batch, field, None) is None:
            raise ValueError(f"{name}.{field} is missing")
    check_structure(f"{name}.observation", batch.observation, spec.observation)

    rows = np.shape(jax.tree.leaves(batch.observation)[0])[:1]
    agents = (*rows, *spec.agent_shape)
    shapes = dict.fromkeys(["terminated", "truncated", "discount", "weight"], rows)
    shapes |= dict.fromkeys(["active", "next_active", "agent_truncated"], agents)
    shapes["reward"] = (*rows, *spec.reward_shape)
    shapes["action"] = (*agents, *spec.action.shape)
    if size := spec.action._mask_size:
        shapes["mask"] = shapes["next_mask"] = (*agents, size)

    _check_shapes(name, spec, batch, agents, shapes)
    arrays: Transition = _as_arrays(name, spec, batch)
    if not spec.agent_rewards:
        return arrays.replace(active=None, next_active=None, agent_truncated=None)
    everyone = jnp.ones(agents, bool)
    flags = {name: getattr(arrays, name) for name in ("active", "next_active")}
    return arrays.replace(
        **{k: everyone if x is None else x.astype(bool) for k, x in flags.items()}
    )


def check_windows(spec: Spec, batch: Any, *, needs: Collection[str] = ()) -> Window:
    """What `check_transitions` does, for Windows with leading axes (batch, context)."""
    if not isinstance(batch, Window):
        raise TypeError(f"batch must be a jaxrl.data.Window, got {type(batch).__name__}")
    for name in ("observation", "action", "valid", *needs):
        if getattr(batch, name) is None:
            raise ValueError(f"batch.{name} is missing")
    if len(steps := np.shape(batch.valid)) != 2:
        raise ValueError(f"batch.valid has shape {steps}, expected (batch, context)")

    shapes = dict.fromkeys(["reward", "return_to_go", "timestep", "has_next"], steps)
    shapes["action"] = (*steps, *spec.action.shape)
    if size := spec.action._mask_size:
        shapes["mask"] = (*steps, size)
    _check_shapes("batch", spec, batch, steps, shapes)
    arrays: Window = _as_arrays("batch", spec, batch)
    return arrays.replace(valid=arrays.valid.astype(bool))


def mean_loss(batch: Transition, losses: jax.Array) -> jax.Array:
    """The mean over rows and the agents that acted, with each row multiplied by its weight."""
    weighted = losses if batch.weight is None else spread(batch.weight, losses) * losses
    return teams.mean(weighted, batch.active)


def per_row(values: jax.Array, active: Any = None) -> jax.Array:
    """The mean over any agents that acted."""
    if active is not None:
        return jax.vmap(teams.mean)(values, active)
    return values.reshape(len(values), -1).mean(axis=1)


def spread(x: Any, like: jax.Array) -> jax.Array:
    """Gives a row's value an agent axis, if `like` has one."""
    return jnp.asarray(padded(jnp.atleast_1d(x), like))


def _check_shapes(
    name: str,
    spec: Spec,
    batch: Any,
    leading: tuple[int, ...],
    shapes: Mapping[str, tuple[int, ...]],
) -> None:
    for field in ("observation", "next_observation", "next_next_observation"):
        if (observation := getattr(batch, field, None)) is not None:
            check_structure(f"{name}.{field}", observation, spec.observation)
            leaves = jax.tree.leaves_with_path(observation)
            for (path, leaf), space in zip(leaves, jax.tree.leaves(spec.observation), strict=True):
                where = f"{name}.{field}{jax.tree_util.keystr(path)}"
                check_shape(where, leaf, (*leading, *space.shape))
    for field, shape in shapes.items():
        if getattr(batch, field) is not None:
            check_shape(f"{name}.{field}", getattr(batch, field), shape)


def _as_arrays(name: str, spec: Spec, batch: Any) -> Any:
    arrays = jax.tree.map(jnp.asarray, batch)
    is_float = arrays.action is not None and jnp.issubdtype(arrays.action.dtype, jnp.floating)
    if spec.action._is_one_hot and is_float:
        raise TypeError(f"{name}.action must hold integers, got {arrays.action.dtype}")
    return arrays


def check_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    """Checks one array of a batch."""
    if not hasattr(value, "shape"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(f"{name} has shape {value.shape}, expected {shape}")


def checked_noise(noise: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """An update's argument named `noise`, or without it standard normal draws."""
    noise = draws.normal(key, shape) if noise is None else noise
    if jnp.shape(noise) != shape:
        raise ValueError(f"noise has shape {jnp.shape(noise)}, expected {shape}")
    return jnp.asarray(noise)
