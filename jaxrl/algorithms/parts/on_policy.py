"""What algorithms that learn from whole rollouts share: their checks, and their minibatches."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.algorithms.parts import optimizing
from jaxrl.algorithms.parts.batches import check_shape, check_transitions
from jaxrl.data import RecentBuffer
from jaxrl.data.sampling.orders import shuffles
from jaxrl.types import Buffer, Metrics, PyTree, Spec, Transition


def buffer(config: Any, spec: Spec) -> Buffer:
    """Returns the buffer that gives a batch every `rollout_steps` steps."""
    return RecentBuffer(config.rollout_steps, overlap=False)


def checked(name: str, state: Any, batch: Any, needs: Collection[str]) -> Transition:
    """`check_transitions`, for the rollout that the algorithm of this name learns from."""
    config = state.config
    rows = check_transitions(state.spec, batch, needs=["action", "reward", "truncated", *needs])
    if rows.weight is not None:
        raise ValueError(f"batch.weight is not for {name}, which learns from whole rollouts")
    if (count := len(rows.reward)) % config.rollout_steps or count < config.minibatches:
        raise ValueError(
            f"batch has {count} rows, which must be rollout_steps = {config.rollout_steps} of each "
            f"env, and at least minibatches = {config.minibatches}"
        )
    return rows


def learn(
    state: Any,
    loss: Callable[..., Any],
    rows: PyTree,
    orders: jax.Array | None,
    until: Callable[[Metrics], jax.Array] | None = None,
) -> tuple[Any, Metrics]:
    """Goes through the rows `epochs` times in minibatches, and counts that as one update.

    Args:
        state: The state to go on from.
        loss: A function of the parameters, the state, some rows and a key for dropout.
        rows: Arrays with one leading axis.
        orders: A permutation of the rows for each epoch; by default the state's own.
        until: As for `optimizing.steps`.

    Returns:
        The state, and the means of the loss's metrics.
    """
    config, count = state.config, len(jax.tree.leaves(rows)[0])
    key, order_key, dropout_key = jax.random.split(state.key, 3)
    if orders is None:
        orders = shuffles(order_key, config.epochs, count)
    check_shape("orders", orders, (config.epochs, count))

    def minibatch_loss(params: PyTree, draws: Any) -> Any:
        minibatch = jax.tree.map(lambda x: jnp.take(x, draws[0], axis=0, mode="clip"), rows)
        return loss(params, state, minibatch, draws[1])

    size = count // config.minibatches
    indices = orders[:, : size * config.minibatches].reshape(-1, size)
    draws = indices, jax.random.split(dropout_key, len(indices))
    after, metrics = optimizing.steps(
        state, minibatch_loss, draws, optimizing.decayed(state), until
    )
    after = after.replace(updates=optax.safe_increment(state.updates), key=key)
    return after, jax.tree.map(jnp.mean, metrics)
