"""Actions as networks take and give them, and the action spaces that algorithms can act in."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_number
from jaxrl.data import columns
from jaxrl.spaces import Space
from jaxrl.types import Box, Discrete, Distribution, Spec

ANY_ACTIONS = "ppo takes any actions in an env, and bc from data"


def discrete_actions(name: str, spec: Spec) -> Discrete:
    """The actions' space, after checking that it suits an algorithm for Discrete ones."""
    if not isinstance(spec.action, Discrete):
        raise ValueError(
            f"{name} needs Discrete actions, but spec.action is {spec.action}; {ANY_ACTIONS}"
        )
    return spec.action


def float_actions(name: str, spec: Spec) -> Box:
    """The actions' space, after checking that it suits an algorithm for bounded floats."""
    if not isinstance(spec.action, Box) or spec.action.dtype.kind != "f":
        raise ValueError(
            f"{name} needs a Box of float actions, but spec.action is {spec.action}; {ANY_ACTIONS}"
        )
    spec.action._check_bounded(f"{name}'s actions")
    return spec.action


def check_clonable(name: str, spec: Spec, *, takes_parts: bool = False) -> None:
    """Refuses a spec in which an algorithm that clones the data's actions cannot act."""
    if spec.num_agents is not None:
        raise ValueError(f"{name} acts for one agent, but spec.num_agents is {spec.num_agents}")
    if spec.action == columns.NO_ACTIONS:
        raise ValueError(f"{name} learns from actions, and the data has none")
    if not (takes_parts or isinstance(spec.action, Box | Discrete)):
        raise ValueError(
            f"{name} needs Discrete or Box actions, but spec.action is {spec.action}; {ANY_ACTIONS}"
        )
    spec.action._check_bounded(f"{name}'s actions")


def action_size(space: Space) -> int:
    """How many numbers a network gives for an action."""
    return space._size


def encode_action(space: Space, action: jax.Array) -> jax.Array:
    """Actions as vectors: one-hot, or with their bounds at −1 and 1."""
    return space._as_vector(action)


def predicted_action(space: Space, outputs: jax.Array, mask: Any) -> jax.Array:
    """Logits that rule out the illegal actions, or continuous actions in [−1, 1]."""
    return space._logits(outputs, mask) if isinstance(space, Discrete) else jnp.tanh(outputs)


def distribution(
    space: Space, outputs: jax.Array, mask: Any, temperature: jax.Array | None
) -> Distribution:
    """The best action for certain; or, given a temperature, a softmax over discrete actions."""
    found: Distribution = space._distribution(outputs, mask, None, temperature, squash=True)
    return found


def temperature_of(explore: bool, temperature: Any) -> jax.Array | None:
    """Checks a policy's options, and returns what `distribution` takes."""
    check_number("temperature", temperature, above=0)
    return jnp.asarray(temperature, jnp.float32) if explore else None
