"""Actions as networks take and give them, and the action spaces that algorithms can act in."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts.policies import best
from jaxrl.data import columns
from jaxrl.networks.distributions import (
    Categorical,
    Certain,
    allowed,
    check_bounded,
    from_unit,
    to_unit,
)
from jaxrl.types import Box, Discrete, Distribution, Spec


def discrete_actions(name: str, spec: Spec) -> Discrete:
    """The actions' space, after checking that it suits an algorithm for Discrete ones."""
    if not isinstance(spec.action, Discrete):
        raise ValueError(f"{name} needs Discrete actions, but spec.action is {spec.action}")
    return spec.action


def float_actions(name: str, spec: Spec) -> Box:
    """The actions' space, after checking that it suits an algorithm for bounded floats."""
    if not isinstance(spec.action, Box) or spec.action.dtype.kind != "f":
        raise ValueError(f"{name} needs a Box of float actions, but spec.action is {spec.action}")
    check_bounded(f"{name}'s actions", spec.action)
    return spec.action


def check_clonable(name: str, spec: Spec) -> None:
    """Refuses a spec in which an algorithm that clones the data's actions cannot act."""
    if spec.num_agents is not None:
        raise ValueError(f"{name} acts for one agent, but spec.num_agents is {spec.num_agents}")
    if spec.action == columns.NO_ACTIONS:
        raise ValueError(f"{name} learns from actions, and the data has none")
    if isinstance(spec.action, Box):
        check_bounded(f"{name}'s actions", spec.action)


def action_size(space: Box | Discrete) -> int:
    """How many numbers a network gives for an action."""
    return space.n if isinstance(space, Discrete) else math.prod(space.shape)


def encode_action(space: Box | Discrete, action: jax.Array) -> jax.Array:
    """Actions as vectors: one-hot, or with their bounds at −1 and 1."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(action - space.start, space.n, dtype=jnp.float32)
    return to_unit(space, action).reshape(*action.shape[: action.ndim - len(space.shape)], -1)


def predicted_action(space: Box | Discrete, outputs: jax.Array, mask: Any) -> jax.Array:
    """Logits that rule out the illegal actions, or continuous actions in [−1, 1]."""
    if isinstance(space, Box):
        return jnp.tanh(outputs)
    return outputs if mask is None else jnp.where(allowed(mask), outputs, -1e9)


def distribution(
    space: Box | Discrete, outputs: jax.Array, mask: Any, temperature: jax.Array | None
) -> Distribution:
    """The best action for certain; or, given a temperature, a softmax over discrete actions."""
    if isinstance(space, Box):
        return Certain(from_unit(space, jnp.tanh(outputs).reshape(space.shape)), space)
    if temperature is None:
        return Categorical(jax.nn.one_hot(best(outputs, mask), space.n), space.start)
    legal = None if mask is None else allowed(mask)
    return Categorical(jax.nn.softmax(outputs / temperature, where=legal), space.start)


def temperature_of(explore: bool, temperature: Any) -> jax.Array | None:
    """Checks a policy's options, and returns what `distribution` takes."""
    check_number("temperature", temperature, above=0)
    return jnp.asarray(temperature, jnp.float32) if explore else None
