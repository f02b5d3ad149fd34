"""Checks a batch against a spec while tracing, so that no wrong shape can broadcast."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.spaces import check_structure
from jaxrl.types import Discrete, Spec, Transition


def check_transitions(spec: Spec, batch: Any, *, needs: Collection[str]) -> Transition:
    """Returns the batch as JAX arrays, or raises an error that names a missing or misshapen field.

    Args:
        spec: What each row must follow.
        batch: Transitions along one leading axis.
        needs: The optional fields that must be present.
    """
    if not isinstance(batch, Transition):
        raise TypeError(f"batch must be a jaxrl.Transition, got {type(batch).__name__}")
    for name in ("observation", "next_observation", "terminated", *needs):
        if getattr(batch, name) is None:
            raise ValueError(f"batch.{name} is missing")
    for name in ("observation", "next_observation"):
        check_structure(f"batch.{name}", getattr(batch, name), spec.observation)

    rows = np.shape(jax.tree.leaves(batch.observation)[0])[:1]
    agents = (*rows, *spec.agent_shape)
    shapes = dict.fromkeys(["reward", "terminated", "truncated", "discount", "weight"], rows)
    shapes["action"] = (*agents, *spec.action.shape)
    if isinstance(spec.action, Discrete):
        shapes["mask"] = shapes["next_mask"] = (*agents, spec.action.n)

    for name in ("observation", "next_observation"):
        leaves = jax.tree.leaves_with_path(getattr(batch, name))
        for (path, leaf), space in zip(leaves, jax.tree.leaves(spec.observation), strict=True):
            _check_shape(name + jax.tree_util.keystr(path), leaf, (*agents, *space.shape))
    for name, shape in shapes.items():
        if getattr(batch, name) is not None:
            _check_shape(name, getattr(batch, name), shape)

    arrays: Transition = jax.tree.map(jnp.asarray, batch)
    is_float = arrays.action is not None and jnp.issubdtype(arrays.action.dtype, jnp.floating)
    if isinstance(spec.action, Discrete) and is_float:
        raise TypeError(f"batch.action must hold integers, got {arrays.action.dtype}")
    return arrays


def _check_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    if not hasattr(value, "shape"):
        raise TypeError(f"batch.{name} must be an array, got {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(f"batch.{name} has shape {value.shape}, expected {shape}")
