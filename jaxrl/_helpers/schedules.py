"""Counters, and schedules over them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import INT32_MAX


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


def countdown(left: jax.Array, events: Any, period: Any) -> tuple[jax.Array, jax.Array]:
    """Counts events off a repeating period.

    Returns:
        The events left in the current period, and how many periods have just ended. Events past
        a period's end count towards the next one, so the period holds however they are grouped.
    """
    periods, remainder = jnp.divmod(left - events - 1, period)
    return (remainder + 1).astype(left.dtype), -periods
