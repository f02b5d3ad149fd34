"""Sums along a rollout: λ-returns, and what advantages are made of."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import check_size
from jaxrl.algorithms.parts.batches import future, per_value, with_signs
from jaxrl.types import Transition


def lambda_returns(
    batch: Transition,
    next_value: jax.Array,
    *,
    discount: Any,
    lambda_: Any,
    steps: int,
    stop_gradient: bool = True,
) -> jax.Array:
    """Returns each row's λ-return. Less V(s), that is GAE's advantage.

        Gₜ = rₜ + γ · (1 − terminatedₜ) · ((1 − λ) · V(s′ₜ) + λ · Gₜ₊₁)

    Where an episode is truncated, and at the batch's last step, V(s′ₜ) stands in for Gₜ₊₁. In a
    game that plays itself, γ is negative where the turn passes to the other player.

    Args:
        batch: `steps` steps of every env, as `RecentBuffer` gives them: row t · num_envs + i is
            env i's step t.
        next_value: V(s′) for each row, and with agents, in the shape of `batch.log_prob`.
        discount: γ, unless the rows have their own.
        lambda_: λ. At 0 these are one-step targets, and at 1 sums to the episode's or batch's end.
        steps: The steps of each env in the batch.
        stop_gradient: Whether the returns have no gradient. Where they are computed outside the
            loss, turn it off, so that a meta-gradient passes through them.
    """
    check_size("steps", steps)
    for name in ("reward", "truncated"):
        if getattr(batch, name) is None:
            raise ValueError(f"batch.{name} is missing")
    if (
        jnp.ndim(batch.reward) != 1 + (batch.next_active is not None)
        or (rows := len(batch.reward)) % steps
    ):
        raise ValueError(
            f"batch.reward has shape {jnp.shape(batch.reward)}, but a batch has one axis of rows: "
            f"steps = {steps} of each env"
        )
    if jnp.shape(next_value) not in [(rows,), np.shape(batch.log_prob) or (rows,)]:
        raise ValueError(f"next_value has shape {jnp.shape(next_value)}, for {rows} rows")
    returns = returns_of(with_signs(batch, discount), next_value, discount, lambda_, steps)
    return jax.lax.stop_gradient(returns) if stop_gradient else returns


def returns_of(
    batch: Transition, next_value: jax.Array, discount: Any, lambda_: Any, steps: int
) -> jax.Array:
    """`lambda_returns` with their gradient, for a batch that has been checked."""
    rows = len(batch.reward)
    decay = lambda_ * carried(batch, discount)
    decay *= per_value(jnp.arange(rows) < rows - rows // steps, decay)
    one_step = per_value(batch.reward, next_value) + future(batch, discount, next_value)
    own = one_step - per_value(decay, next_value) * next_value
    return running_sums(own, decay, steps, reverse=True)


def carried(batch: Transition, discount: Any) -> jax.Array:
    """The discount from each row to its env's next, which is 0 where an episode ends.

    If agents may leave, each has its own.
    """
    discount = discount if batch.discount is None else batch.discount
    of_team = jnp.where(jnp.logical_or(batch.terminated, batch.truncated), 0, discount)
    return of_team if batch.next_active is None else of_team[:, None] * batch.next_active


def running_sums(x: jax.Array, decay: jax.Array, steps: int, *, reverse: bool) -> jax.Array:
    """xₜ + decayₜ · (the sum that comes next), along each env's steps in a rollout."""
    pairs = x.reshape(steps, len(x) // steps, -1), decay.reshape(steps, len(x) // steps, -1)

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (pair[0] + pair[1] * total,) * 2

    sums = jax.lax.scan(add, jnp.zeros_like(pairs[0][0]), pairs, reverse=reverse)[1]
    return sums.reshape(x.shape)
