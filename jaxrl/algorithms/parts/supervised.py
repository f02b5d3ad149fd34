"""What algorithms that clone windows of steps share: features, losses and the gradient step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from jaxrl._helpers import sharding
from jaxrl.algorithms.parts import networks, optimizers
from jaxrl.algorithms.parts.preprocessor import blank
from jaxrl.data import Window
from jaxrl.data.steps import where
from jaxrl.networks import modules
from jaxrl.networks.mlp import joined
from jaxrl.spaces import Space
from jaxrl.types import Box, PyTree


def init_encoder(key: jax.Array, state: Any) -> PyTree:
    """The parameters that `features` needs: `{"encoder": …}`, or none."""
    if (encoder := encoder_of(state)) is None:
        return {}
    return {"encoder": modules.init(encoder, key, state.preprocessor(blank(state.spec, 1)))}


def features(
    state: Any, params: PyTree, observation: PyTree, dropout_key: jax.Array | None = None
) -> jax.Array:
    """A vector for each raw observation: the encoder's output, or all its normalised entries."""
    if (encoder := encoder_of(state)) is None:
        return entries(state, observation)
    inputs, leading = state.preprocessor._batched(observation)
    outputs = modules.apply(encoder, params["encoder"], inputs, dropout_key=dropout_key)
    if np.ndim(outputs) != 2 or len(outputs) != math.prod(leading):
        raise ValueError(
            f"encoder must give one vector per row, but gives {jax.tree.map(jnp.shape, outputs)} "
            f"for {math.prod(leading)} rows"
        )
    return jnp.reshape(outputs, (*leading, -1)).astype(jnp.float32)


def entries(state: Any, observation: PyTree) -> jax.Array:
    """Each raw observation, normalised and flattened."""
    inputs, leading = state.preprocessor._batched(observation)
    return joined(inputs).reshape(*leading, -1)


def cleaned(space: Space, batch: Window) -> Window:
    """Puts zeros in the padding, so that nothing there, not even NaN, can reach a gradient.

    An action that was taken against its mask counts as legal, or its loss would be infinite.
    """
    if batch.mask is not None:
        batch = batch.replace(
            mask=space._allowed(batch.mask.astype(bool)) | space._taken(batch.action)
        )
    return jax.tree.map(lambda x: where(batch.valid, x, 0), batch)


def encoder_of(state: Any) -> nn.Module | None:
    """The config's encoder; or the default one, if any is needed."""
    own: nn.Module | None = state.config.encoder
    return own or networks.encoder(state)


def action_losses(
    space: Space, predicted: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each action's loss and error: cross-entropy and a miss, or both the mean squared error."""
    if isinstance(space, Box):
        error = jnp.square(predicted - target).mean(axis=-1)
        return error, error
    missed = predicted.argmax(axis=-1) != target.argmax(axis=-1)
    return optax.softmax_cross_entropy(predicted, target), missed.astype(jnp.float32)


def step(state: Any, params: PyTree, grads: PyTree) -> tuple[Any, dict[str, jax.Array]]:
    """Takes a step with decoupled weight decay, at the rate after its warm-up and decay."""
    config, updates = state.config, optax.safe_increment(state.updates)
    rate = config.learning_rate * jnp.minimum(updates / jnp.maximum(config.warmup_updates, 1), 1)
    rate = optimizers.learning_rate(state, rate)
    state = optimizers.step(state, None, rate, params, grads, shrink=rate * config.weight_decay)
    metrics = {"grad_norm": optax.tree.norm(grads), "learning_rate": rate}
    return state.replace(updates=updates), metrics


def summed_in_parts(function: Callable[[PyTree], PyTree], batch: PyTree, parts: int) -> PyTree:
    """`function(batch)`, for a function that is a sum over the batch's rows.

    A CPU takes the rows in `parts` equal parts, whose activations fit its cache, unless they are
    already split over devices.
    """

    def in_parts() -> PyTree:
        split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
            return optax.tree.add(total, function(part)), None

        return jax.lax.scan(add, zeros, split, unroll=2)[0]  # Two parts run on two cores.

    if parts == 1 or sharding.is_splitting():
        return function(batch)
    function = jax.jit(function)  # So that it is traced once for each shape.
    return jax.lax.platform_dependent(cpu=in_parts, default=lambda: function(batch))
