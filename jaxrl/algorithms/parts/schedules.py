"""Counters and schedules that algorithms share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import INT32_MAX, check_number
from jaxrl.types import PyTree


def count(counter: jax.Array, events: Any) -> jax.Array:
    """Adds to an int32 counter, which stops at its largest value rather than wrap."""
    return jnp.minimum(counter, INT32_MAX - events) + events


def linear(start: Any, end: Any, length: Any, step: jax.Array) -> jax.Array:
    """Goes from `start` to `end` over `length` steps, and stays there."""
    return end + (start - end) * jnp.maximum(1 - step / length, 0)


def exponential(start: Any, end: Any, length: Any, step: jax.Array) -> jax.Array:
    """Goes from `start` towards `end`; the gap shrinks by a factor of e every `length` steps."""
    return end + (start - end) * jnp.exp(-step / length)


def cosine(start: Any, end: Any, length: Any, step: jax.Array) -> jax.Array:
    """Goes from `start` to `end` along half a cosine of `length` steps, and stays there."""
    return end + (start - end) * (1 + jnp.cos(jnp.pi * jnp.minimum(step / length, 1))) / 2


def check_decay(config: Any) -> None:
    """Checks the settings that `decayed` reads."""
    check_number("decay_to", config.decay_to, 0, 1)
    if config.decay_updates is not None:
        check_number("decay_updates", config.decay_updates, 1, integer=True)


def decayed(rate: Any, config: Any, updates: jax.Array, curve: Any = linear) -> Any:
    """A learning rate after some updates, by the config's `decay_updates` and `decay_to`."""
    if config.decay_updates is None:
        return rate
    return rate * curve(1, config.decay_to, config.decay_updates, updates)


def countdown(left: jax.Array, events: Any, period: Any) -> tuple[jax.Array, jax.Array]:
    """Counts events off a repeating period.

    Returns:
        The events left in the current period, and how many periods have just ended. Events past
        a period's end count towards the next one, so the period holds however they are grouped.
    """
    periods, remainder = jnp.divmod(left - events - 1, period)
    return (remainder + 1).astype(left.dtype), -periods


def mix(target: PyTree, params: PyTree, rate: Any) -> PyTree:
    """Moves `target` a share `rate` of the way to `params`."""
    return jax.tree.map(lambda t, p: ((1 - rate) * t + rate * p).astype(t.dtype), target, params)


def follow(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
    """Does what `mix` does, `times` times over (0 or more)."""

    def by_looping() -> PyTree:
        return jax.lax.fori_loop(0, times, lambda _, tree: mix(tree, params, rate), target)

    def by_arithmetic() -> PyTree:
        return mix(target, params, jnp.where(times > 1, 1 - (1 - rate) ** times, times * rate))

    # Most steps move nothing. On a CPU, a loop of no turns then saves a pass over the weights;
    # an accelerator would have to stop to learn the number of turns.
    return jax.lax.platform_dependent(cpu=by_looping, default=by_arithmetic)
