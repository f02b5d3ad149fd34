"""Actions as networks take and give them, and the action spaces that algorithms can act in."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_number
from jaxrl.data import columns
from jaxrl.spaces import Space, combinations
from jaxrl.types import Box, Discrete, Spec

ANY_ACTIONS = "ppo takes any actions in an env, and bc from data"
# A network has an output for each combination of an action's parts, and learns of each apart.
MOST_COMBINATIONS = 4096


def check_discrete(name: str, spec: Spec) -> None:
    """Refuses actions that are not one choice among a few."""
    if (space := spec.action)._spread_size:
        raise ValueError(
            f"{name} needs Discrete actions, but spec.action is {space}; {ANY_ACTIONS}"
        )
    if not isinstance(space, Discrete) and combinations.count(space) > MOST_COMBINATIONS:
        raise ValueError(
            f"{name} takes up to {MOST_COMBINATIONS:,} combinations of discrete parts, but "
            f"{space} has {combinations.count(space):,}; {ANY_ACTIONS}"
        )


def check_continuous(name: str, spec: Spec) -> None:
    """Refuses actions that are not bounded floats."""
    if not isinstance(spec.action, Box) or spec.action.dtype.kind != "f":
        raise ValueError(
            f"{name} needs a Box of float actions, but spec.action is {spec.action}; {ANY_ACTIONS}"
        )
    spec.action._check_bounded(f"{name}'s actions")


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


def predicted_action(space: Space, outputs: jax.Array, mask: Any) -> jax.Array:
    """Logits that rule out the illegal actions, or continuous actions in [−1, 1]."""
    return space._logits(outputs, mask) if isinstance(space, Discrete) else jnp.tanh(outputs)


def temperature_of(explore: bool, temperature: Any) -> jax.Array | None:
    """Checks a policy's options, and returns the temperature to sample at, or None."""
    check_number("temperature", temperature, above=0)
    return jnp.asarray(temperature, jnp.float32) if explore else None
