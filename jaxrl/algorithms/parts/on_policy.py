"""What algorithms that learn from whole rollouts share: their checks, and their minibatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers import draws, sharding
from jaxrl.algorithms.parts import optimizers
from jaxrl.algorithms.parts.batches import Batch, canonical, check_shape
from jaxrl.algorithms.parts.networks import Model
from jaxrl.data import RecentBuffer
from jaxrl.data.sampling.orders import shuffles
from jaxrl.spaces import check_structure
from jaxrl.types import Buffer, Metrics, PyTree, Spec, Transition


def buffer(config: Any, spec: Spec) -> Buffer:
    """Returns the buffer that gives a batch every `rollout_steps` steps."""
    return RecentBuffer(config.rollout_steps, overlap=False)


def checked(name: str, state: Any, model: Model, batch: Any, *needs: str) -> Batch:
    """The canonical batch, for the rollout that the algorithm of this name learns from."""
    config, rows = state.config, canonical(state, batch, "truncated", *needs)
    if rows.weight is not None:
        raise ValueError(f"batch.weight is not for {name}, which learns from whole rollouts")
    if (count := len(rows.reward)) % config.rollout_steps or count < config.minibatches:
        raise ValueError(
            f"batch has {count} rows, which must be rollout_steps = {config.rollout_steps} of each "
            f"env, and at least minibatches = {config.minibatches}"
        )
    if config.memory is not None:
        _check_memory(jax.eval_shape(model.network.initial_memory), rows)
    has_rows = all(x.shape[:1] == (count,) for x in jax.tree.leaves(rows.extras))
    return rows if has_rows else rows.replace(extras=None)


def now_and_next(model: Model, batch: Transition, *contexts: dict[str, Any]) -> tuple[Any, Any]:
    """The outputs at each row's observation and at its next one, which no reset precedes."""
    memory, outputs = batch.memory, []
    observations = batch.observation, batch.next_observation
    for observation, context in zip(observations, contexts or ({}, {}), strict=True):
        inputs = model.preprocessor(observation)
        memory, output = model.network.apply(model.params, memory, inputs, **context)
        outputs.append(output)
    return outputs[0], outputs[1]


def unrolled(model: Model, rows: Any, dropout_key: Any, **context: Any) -> Any:
    """The outputs at each of a minibatch's `inputs`."""
    ended = jnp.logical_or(rows.terminated, rows.truncated)
    arguments = model.params, rows.memory, rows.inputs, ended, dropout_key
    return model.network.unroll(*arguments, **context)


def learn(
    state: Any,
    loss: Callable[..., Any],
    rows: Transition,
    orders: jax.Array | None,
    until: Callable[[Metrics], jax.Array] | None = None,
) -> tuple[Any, Metrics]:
    """Goes through the rows `epochs` times in minibatches, and counts that as one update.

    Args:
        state: The state to go on from.
        loss: A function of the parameters, the state, some rows and a key for dropout.
        rows: The rollout. With a memory, the loss gets whole sequences of it.
        orders: A permutation of the rows or sequences for each epoch; by default the state's own.
        until: As for `optimizers.steps`.

    Returns:
        The state, and the means of the loss's metrics.
    """
    config = state.config
    rows = rows if config.memory is None else _in_sequences(config, rows)
    count = len(rows.terminated)
    key, order_key, dropout_key = draws.split(state.key, 3)
    if orders is None:
        orders = shuffles(order_key, config.epochs, count)
    check_shape("orders", orders, (config.epochs, count))

    def minibatch_loss(params: PyTree, drawn: Any) -> Any:
        minibatch = jax.tree.map(lambda x: jnp.take(x, drawn[0], axis=0, mode="clip"), rows)
        return loss(params, state, sharding.split(sharding.whole(minibatch)), drawn[1])

    size = count // config.minibatches
    indices = orders[:, : size * config.minibatches].reshape(-1, size)
    drawn = indices, draws.split(dropout_key, len(indices))
    after, metrics = optimizers.steps(
        state, minibatch_loss, drawn, optimizers.learning_rate(state), until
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


def _check_memory(like: PyTree, batch: Transition) -> None:
    if batch.memory is None:
        raise ValueError(
            "batch.memory is missing; with config.memory, a batch comes from this algorithm's own "
            "policy, through a loop or jaxrl.loops.rollout"
        )
    check_structure("batch.memory", batch.memory, like)
    for given, own in zip(*map(jax.tree.leaves, (batch.memory, like)), strict=True):
        check_shape("batch.memory", given, (len(batch.terminated), *own.shape))
