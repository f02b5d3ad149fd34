"""What algorithms that learn from whole rollouts share: their checks, and their minibatches."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers import draws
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


def check_sequences(config: Any) -> None:
    """Checks that `sequence_steps` goes with the other settings."""
    if (steps := config.sequence_steps) is None:
        return
    if config.memory is None:
        raise ValueError('sequence_steps is used only with memory, as in memory="gru"')
    if config.rollout_steps % steps:
        raise ValueError(
            f"sequence_steps must divide rollout_steps = {config.rollout_steps}, got {steps}"
        )


def fields(batch: Transition) -> dict[str, Any]:
    """A batch's fields by name, for a kind of Transition that has more."""
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(Transition)}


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
        rows: Arrays with one leading axis. With a memory they are a Transition, and the loss gets
            whole sequences of them.
        orders: A permutation of the rows or sequences for each epoch; by default the state's own.
        until: As for `optimizing.steps`.

    Returns:
        The state, and the means of the loss's metrics.
    """
    config = state.config
    rows = rows if config.memory is None else _in_sequences(config, rows)
    count = len(jax.tree.leaves(rows)[0])
    key, order_key, dropout_key = draws.split(state.key, 3)
    if orders is None:
        orders = shuffles(order_key, config.epochs, count)
    check_shape("orders", orders, (config.epochs, count))

    def minibatch_loss(params: PyTree, drawn: Any) -> Any:
        minibatch = jax.tree.map(lambda x: jnp.take(x, drawn[0], axis=0, mode="clip"), rows)
        return loss(params, state, minibatch, drawn[1])

    size = count // config.minibatches
    indices = orders[:, : size * config.minibatches].reshape(-1, size)
    drawn = indices, draws.split(dropout_key, len(indices))
    after, metrics = optimizing.steps(
        state, minibatch_loss, drawn, optimizing.decayed(state), until
    )
    after = after.replace(updates=optax.safe_increment(state.updates), key=key)
    return after, jax.tree.map(jnp.mean, metrics)


def _in_sequences(config: Any, rows: Transition) -> Transition:
    """A rollout with axes (sequence, step), and with only each sequence's first `memory`."""
    count, steps = len(rows.terminated), config.rollout_steps
    longest = min(count // config.minibatches, steps)
    length = config.sequence_steps or next(n for n in range(longest, 0, -1) if steps % n == 0)
    if length > longest:
        raise ValueError(
            f"{count} rows make {count // length} sequences of sequence_steps = {length}, which "
            f"are fewer than minibatches = {config.minibatches}; lower either, or add envs"
        )

    def arranged(x: jax.Array) -> jax.Array:
        by_env = x.reshape(steps, -1, *x.shape[1:]).swapaxes(0, 1)
        return by_env.reshape(-1, length, *x.shape[1:])

    rows = jax.tree.map(arranged, rows)
    return rows.replace(memory=jax.tree.map(lambda x: x[:, 0], rows.memory))
