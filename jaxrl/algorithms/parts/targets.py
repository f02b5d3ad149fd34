"""What values are fitted to: one-step targets, λ-returns, and target networks."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl._helpers.checks import check_size
from jaxrl.algorithms.parts import schedules, teams
from jaxrl.algorithms.parts.batches import spread
from jaxrl.algorithms.parts.overriding import is_built_in
from jaxrl.types import PyTree, Transition

# False while an update calls a function whose targets it does not differentiate.
_IS_CUT = contextvars.ContextVar("is_cut", default=True)


def td_target(batch: Transition, discount: Any, next_value: jax.Array) -> jax.Array:
    """Returns `bootstrapped` with no gradient, except within `uncut`."""
    target = bootstrapped(batch, discount, next_value)
    return jax.lax.stop_gradient(target) if _IS_CUT.get() else target


def bootstrapped(batch: Transition, discount: Any, next_value: jax.Array) -> jax.Array:
    """Returns r + γ · (1 − terminated) · `next_value`, for each of a row's values."""
    return spread(batch.reward, next_value) + future(batch, discount, next_value)


def uncut(config: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in function as `update` calls it, with a `td_target` that lets gradients through.

    The update's own gradient never reaches that target, and a stop would cut one that is taken
    through the whole update. A user's function may count on the stop, so it keeps it.
    """

    def call(*args: Any) -> Any:
        token = _IS_CUT.set(not is_built_in(config, function))
        try:
            return function(*args)
        finally:
            _IS_CUT.reset(token)

    return call


def future(batch: Transition, discount: Any, next_value: jax.Array) -> jax.Array:
    """Returns γ · (1 − terminated) · `next_value`. A row's own discount replaces γ."""
    discount = spread(discount if batch.discount is None else batch.discount, next_value)
    is_over = spread(batch.terminated, next_value)
    if batch.next_active is not None:
        is_over = jnp.logical_or(is_over, ~teams.bootstraps(batch))
    return jnp.where(is_over, 0, discount * next_value)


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

    Where an episode is truncated, and at the batch's last step, V(s′ₜ) stands in for Gₜ₊₁.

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
    returns = returns_of(batch, next_value, discount, lambda_, steps)
    return jax.lax.stop_gradient(returns) if stop_gradient else returns


def returns_of(
    batch: Transition, next_value: jax.Array, discount: Any, lambda_: Any, steps: int
) -> jax.Array:
    """`lambda_returns` with their gradient, for a batch that has been checked."""
    rows = len(batch.reward)
    decay = lambda_ * carried(batch, discount)
    decay *= spread(jnp.arange(rows) < rows - rows // steps, decay)
    own = bootstrapped(batch, discount, next_value) - spread(decay, next_value) * next_value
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


def mix(target: PyTree, params: PyTree, rate: Any) -> PyTree:
    """Moves `target` a share `rate` of the way to `params`."""
    return optax.tree.cast_like(optax.incremental_update(params, target, rate), target)


def move_targets(state: Any, params: dict[str, PyTree] | None = None) -> Any:
    """The state with each target `target_rate` of the way to the network of its name."""
    networks = {name: (params or state.params)[name] for name in state.target_params}
    return state.replace(target_params=mix(state.target_params, networks, state.config.target_rate))


def move_target_if_due(state: Any, events: Any) -> Any:
    """Counts events off `target_period`, and moves the target once for each period that ends."""
    config = state.config
    left, due = schedules.countdown(state.until_target, events, config.target_period)
    target_params = follow(state.target_params, state.params, config.target_rate, due)
    return state.replace(target_params=target_params, until_target=left)


@jax.custom_jvp
def follow(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
    """Does what `mix` does, `times` times over (0 or more)."""

    def by_looping(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
        return jax.lax.fori_loop(0, times, lambda _, tree: mix(tree, params, rate), target)

    # Most steps move nothing. On a CPU, a loop of no turns then saves a pass over the weights;
    # an accelerator would have to stop to learn the number of turns.
    arguments = target, params, rate, times
    return jax.lax.platform_dependent(*arguments, cpu=by_looping, default=_follow_at_once)


def _follow_at_once(target: PyTree, params: PyTree, rate: Any, times: jax.Array) -> PyTree:
    often = 1 - (1 - rate) ** jnp.maximum(times, 2)
    return mix(target, params, jnp.where(times > 1, often, times * rate))


# A loop of unknown length has no reverse-mode gradient.
follow.defjvp(lambda primals, tangents: jax.jvp(_follow_at_once, primals, tangents))
